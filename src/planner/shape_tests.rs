//! The shapes that are measured stand for all that a run meets.

use rand::RngExt;

use super::{MemorySize, Phase, Plannable, Shape, Target, Task, Workload};
use crate::checkpoint::Checkpoint;
use crate::config::TrainConfig;
use crate::families::{self, Scale};
use crate::hardware::Precision;
use crate::random::generator;
use crate::train::targets;

/// Calls `test` with a LoRA's workload for each model that takes references.
fn for_each_model(test: impl Fn(Workload)) {
    let all = families::presets().map(|preset| preset.architecture(Scale::Tiny));
    let editors = Vec::from_iter(all.filter(|one| one.networks.takes_references()));
    assert!(!editors.is_empty());
    for checkpoint in editors.into_iter().map(Checkpoint::made_up) {
        let adapters = targets::choose(&TrainConfig::new("", "", ""), &checkpoint).unwrap();
        test(Workload::new(&checkpoint, &adapters, &[], &[]));
    }
}

/// The bytes of the device and of the host that a phase takes at `shape`.
fn peaks(workload: &Workload, target: &Target, phase: &Phase, shape: &Shape) -> [u64; 2] {
    let device = target.dry();
    let pipeline = workload.load(phase.task, phase.types, &phase.plan, &device, &|| ());
    workload.rehearse(phase.task, &pipeline, shape, 1, &mut []).unwrap();
    [device.peak(), device.host().peak()]
}

/// Small pictures, each with a reference of any size.
fn many(count: usize) -> Vec<Shape> {
    let mut generator = generator(1, "shapes", &[]);
    let mut size = |most: usize| [0, 1].map(|_| 16 * generator.random_range(2..=most));
    (0..count).map(|_| Shape::new(size(6), vec![size(24)])).collect()
}

#[test]
fn the_denoisers_memory_goes_by_the_areas_alone() {
    let target = Target::imagined(Precision::Auto);
    let alike =
        [Shape::new([32, 64], vec![[32, 32], [32, 96]]), Shape::new([64, 32], vec![[64, 64]])];
    assert_eq!(Shape::for_denoiser(alike.clone()).len(), 1);
    for_each_model(|workload| {
        let workload = workload.only(Task::Train, &alike[0]);
        let phase = &workload.plan(&target, MemorySize::ENDLESS).unwrap()[0];
        let at = |shape: &Shape| peaks(&workload, &target, phase, shape);
        assert_eq!(at(&alike[1]), [phase.footprint.device, phase.footprint.host]);
        assert!(at(&alike[1].size.into())[0] < phase.footprint.device);
    });
}

#[test]
fn a_tight_plans_footprint_is_the_most_of_all_shapes() {
    let target = Target::imagined(Precision::Auto);
    let all = many(100);
    for_each_model(|workload| {
        let tasks = vec![(Task::Train, Shape::for_denoiser(all.clone()))];
        let workload = Workload { tasks, ..workload };
        let allowed = MemorySize { vram: workload.min_memory(&target).vram, ..MemorySize::ENDLESS };
        let phases = workload.plan(&target, allowed).unwrap();
        let most = all.iter().map(|shape| peaks(&workload, &target, &phases[0], shape)[0]).max();
        assert_eq!(most, Some(phases[0].footprint.device));
        assert!(workload.memory_for(&target, &phases).vram <= allowed.vram);
    });
}
