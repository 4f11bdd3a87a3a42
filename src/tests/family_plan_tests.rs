//! What `plan_tests` shows holds for the families whose texts, VAEs and blocks are of other kinds.

use lorakiln_shaders::Device;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use super::plan_tests::{F32, Fixture, any_plan};
use crate::autograd::Limit;
use crate::config::ModelOptions;
use crate::executor::{Home, Plan};
use crate::families::Scale;
use crate::families::anima::ANIMA;
use crate::families::chroma::CHROMA;
use crate::families::klein::{KLEIN_4B, KLEIN_9B};
use crate::families::krea2::KREA2;
use crate::families::z_image::Z_IMAGE;
use crate::hardware::Precision;
use crate::planner::{MemorySize, Plannable, Target, Task};
use crate::random::{generator, normal};
use crate::size::MIB;
use crate::testing::{distance, gpu, seeded};
use crate::train::LossScale;

#[test]
fn every_plan_gives_the_same_gradient_with_texts_of_several_lengths() {
    for preset in [&Z_IMAGE, &KLEIN_4B, &KREA2, &ANIMA, &CHROMA] {
        for is_full in [false, true] {
            let mut architecture = preset.architecture(Scale::Tiny);
            let options = ModelOptions { max_tokens: Some(64), ..ModelOptions::default() };
            architecture.networks.apply(&options).unwrap();
            let fixture = Fixture::new(architecture, |config| {
                config.rank = 2;
                config.full = is_full;
                config.adapter.norms = !is_full;
            });
            let architecture = &fixture.checkpoint.architecture;
            let mut examples = fixture.examples(&[[24, 32]; 3]);
            let values = |purpose: &str, count| normal(&mut generator(4, purpose, &[]), count);
            let length = architecture.shorter_texts().pop();
            examples[1].input.text = architecture.made_up_text_of(
                length,
                &[3; 40][..length.map_or(9, |length| length - 27)],
                values,
            );

            let device = Device::cpu();
            let gradient = |plan: &Plan| {
                fixture.gradient(&device, F32, plan, &examples, &mut LossScale::default())
            };
            let singly = gradient(&Plan::all_on_device(fixture.stages(), 1));
            let result = TestRunner::new(seeded(3)).run(&any_plan(fixture.stages()), |plan| {
                prop_assert!(distance(&gradient(&plan), &singly) < 1e-4, "{preset:?}");
                prop_assert_eq!(device.in_use(), 0);
                Ok(())
            });
            result.unwrap();
        }
    }
}

#[test]
fn weights_larger_than_a_cards_buffers_give_the_same_gradient_from_every_home() {
    const LARGEST_BUFFER: u64 = 64 << 10;
    let Some(gpu) = gpu() else { return };
    let device = Device::gpu(gpu.open().unwrap().with_largest_buffer(LARGEST_BUFFER));
    device.reserve(4 * MIB).unwrap();
    let fixture = Fixture::new(KLEIN_4B.architecture(Scale::SelfCheck), |config| config.rank = 2);
    let model = fixture.checkpoint.architecture.networks.denoiser();
    let mut weights = model.stages.iter().flat_map(|stage| &stage.weights);
    assert!(weights.any(|weight| 4 * weight.form.count() as u64 > LARGEST_BUFFER));

    let examples = fixture.examples(&[[24, 32]]);
    let gradient = |device: &Device, plan: &Plan| {
        fixture.gradient(device, F32, plan, &examples, &mut LossScale::default())
    };
    let mut plan = Plan::all_on_device(fixture.stages(), 1);
    let expected = gradient(&Device::cpu(), &plan);
    plan.limit = Limit::Chunks(LARGEST_BUFFER as usize / 2);
    for (home, overlap) in [(Home::Device, false), (Home::Host, true), (Home::File, false)] {
        plan.stages.iter_mut().for_each(|stage| stage.weights = home);
        plan.overlap = overlap;
        assert!(distance(&gradient(&device, &plan), &expected) < 1e-4, "{home:?}");
    }
}

#[test]
fn a_plan_holds_a_text_of_any_length() {
    let fixture = Fixture::new(KREA2.architecture(Scale::Tiny), |_| ());
    let size = [64, 48];
    let workload = fixture.workload(&[Task::Train], &[size], 1);
    let target = Target::imagined(Precision::F32);
    let phase = workload.plan(&target, workload.min_memory(&target)).unwrap().remove(0);
    let shapes = workload.with_texts(Task::Train, &[size.into()]);
    assert_eq!(shapes.len(), 512 / 32);
    for shape in shapes {
        let device = target.dry();
        let pipeline = workload.load(Task::Train, phase.types, &phase.plan, &device, &|| ());
        workload.rehearse(Task::Train, &pipeline, &shape, 1, &mut []).unwrap();
        assert!((1..=phase.footprint.device).contains(&device.peak()), "{shape:?}");
    }
}

#[test]
fn bands_leave_no_seams_in_wans_vae() {
    let fixture = Fixture::new(ANIMA.architecture(Scale::Tiny), |_| ());
    let workload = fixture.workload(&[], &[], 1);
    let pixels = normal(&mut generator(2, "", &[]), 48 * 24 * 3);
    let device = Device::cpu();
    let both_ways = |limit| {
        let [encoding, decoding] = [Task::EncodeImage, Task::Decode].map(|task| Plan {
            limit,
            ..Plan::all_on_device(workload.model(task).stages.len(), 1)
        });
        let encoder = workload.load(Task::EncodeImage, F32, &encoding, &device, &|| ());
        let moments = encoder.encode([48, 24], &pixels).unwrap();
        let decoder = workload.load(Task::Decode, F32, &decoding, &device, &|| ());
        decoder.decode([48, 24], &moments[..moments.len() / 2]).unwrap()
    };
    let whole = both_ways(Limit::None);
    for limit in [1, 5_000, 20_000] {
        assert!(distance(&both_ways(Limit::Bands(limit)), &whole) < 1e-4, "in bands of {limit}");
    }
}

/// With the smallest buffers that WebGPU and Vulkan allow.
#[test]
fn the_published_models_fit_their_small_cards() {
    let all = [Task::EncodeText, Task::EncodeImage, Task::Train, Task::Denoise, Task::Decode];
    for (preset, gibibytes) in
        [(&ANIMA, 2), (&Z_IMAGE, 2), (&KLEIN_4B, 3), (&KLEIN_9B, 4), (&KREA2, 4)]
    {
        let fixture = Fixture::new(preset.architecture(Scale::Published), |_| ());
        let allowed = MemorySize { vram: gibibytes << 30, ram: 16 << 30 };
        let target = Target { largest_buffer: 128 * MIB, ..Target::imagined(Precision::F16) };
        let plan = fixture.workload(&all, &[[1024; 2]], 1).plan(&target, allowed);
        assert!(plan.is_some(), "{preset:?}");
    }
}
