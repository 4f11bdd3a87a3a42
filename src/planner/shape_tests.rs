//! The shapes that are measured stand for all that a run meets.

use rand::RngExt;

use super::{MemorySize, Phase, Shape, Target, Task, Workload};
use crate::checkpoint::Checkpoint;
use crate::config::TrainConfig;
use crate::families::{self, Scale};
use crate::hardware::Precision;
use crate::random::generator;
use crate::train::targets;

/// Calls `test` with a LoRA's workload for each model that takes references.
fn for_each_model(scale: Scale, test: impl Fn(Workload)) {
    let all = families::presets().map(|preset| preset.architecture(scale));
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

/// Pictures of about 1024 × 1024 pixels in a few buckets, each with a reference of any size.
fn many(count: usize) -> Vec<Shape> {
    let mut generator = generator(1, "shapes", &[]);
    let shape = |_| {
        let height = 64 * generator.random_range(12..=20);
        let reference = [0, 1].map(|_| 16 * generator.random_range(32..=64));
        Shape { size: [height, (1 << 20) / height / 64 * 64], references: vec![reference] }
    };
    (0..count).map(shape).collect()
}

#[test]
fn the_denoisers_memory_goes_by_the_areas_alone() {
    let target = Target::imagined(Precision::Auto);
    let alike = [
        Shape { size: [32, 64], references: vec![[32, 32], [32, 96]] },
        Shape { size: [64, 32], references: vec![[64, 64]] },
    ];
    assert_eq!(Shape::for_denoiser(alike.clone()).len(), 1);
    for_each_model(Scale::Tiny, |workload| {
        let workload = workload.only(Task::Train, &alike[0]);
        let phase = &workload.plan(&target, MemorySize::ENDLESS).unwrap()[0];
        let at = |shape: &Shape| peaks(&workload, &target, phase, shape);
        assert_eq!(at(&alike[1]), [phase.footprint.device, phase.footprint.host]);
        assert!(at(&alike[1].size.into())[0] < phase.footprint.device);
    });
}

#[test]
#[ignore]
fn experiment() {
    use rayon::prelude::*;
    let target = Target::imagined(Precision::Auto);
    let all = many(3000);
    let measured = Shape::for_denoiser(all.clone());
    let mut classes = std::collections::BTreeMap::new();
    for s in &all { classes.insert((s.area(), s.size[0]*s.size[1]), s.clone()); }
    let classes = Vec::from_iter(classes.into_values());
    println!("{} classes {} measured", classes.len(), measured.len());
    for_each_model(Scale::Published, |workload| {
        let name = workload.checkpoint.architecture.name();
        if !name.contains("4B") { println!("skip {name}"); return }
        for gib in [2u64, 4, 12] {
            let t = std::time::Instant::now();
            let w = workload.only(Task::Train, classes.last().unwrap());
            let Some(ph) = w.plan(&target, MemorySize { vram: gib << 30, ram: 16 << 30 }) else { println!("none"); continue };
            println!("{name} {gib} plan {:?} {:?}", t.elapsed(), ph[0].plan.limit);
            let t = std::time::Instant::now();
            let some = Vec::from_iter(classes.iter().step_by(classes.len() / 100).chain(&classes[classes.len()-20..]));
            let p: Vec<_> = some.par_iter().map(|s| (s.area() / 256, peaks(&w, &target, &ph[0], s)[0] >> 20)).collect();
            println!("{:?} {p:?}", t.elapsed());
        }
    });
}
