use std::path::Path;

use lorakiln_shaders::{Device, FastPath};
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use super::passes::Passes;
use super::training::first_values;
use super::workload::whole_step;
use super::*;
use crate::containers::TensorFile;
use crate::executor::{Activations, Home, Plan, StagePlan};
use crate::hardware::Precision;
use crate::planner::{MemorySize, Plannable, Target, phases};
use crate::size::MIB;
use crate::testing::{distance, gpu, seeded};

/// What `scripts/reference/singan.py` wrote.
fn reference(key: &str) -> Vec<f32> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/singan/step.safetensors");
    TensorFile::open(&path).unwrap().get(key).unwrap().values()
}

fn on_device(scale: &Scale) -> [Plan; 5] {
    Use::ALL.map(|of| Plan::all_on_device(scale.model(of).stages.len(), 1))
}

/// Compares one update of each network with PyTorch's, parameter by parameter.
fn assert_matches_pytorch(device: &Device, scale: &Scale, plans: &[Plan; 5]) {
    let [real, noisy, coarse, fixed_noisy, fixed_coarse] =
        &["real", "noisy", "coarse", "fixed_noisy", "fixed_coarse"]
            .map(|key| Picture { size: scale.size, values: reference(key) });
    let [generator, critic] = &["generator", "critic"].map(reference);
    let passes =
        Passes { scale, generator, critic, device, plan: &|of| &plans[of as usize], tick: &|| () };

    let fake = passes.draw(noisy, coarse).unwrap();
    assert!(distance(&fake.values, &reference("fake")) < 1e-5);
    let of_critic = passes.critic_gradient(real, &fake, 0.3).unwrap();
    let (of_generator, error) =
        passes.generator_gradient([noisy, coarse], [fixed_noisy, fixed_coarse], real).unwrap();
    assert!(distance(&[error], &reference("error")) < 1e-5);
    for (layout, ours, key) in [
        (&scale.critic, of_critic, "critic.grad"),
        (&scale.generator, of_generator, "generator.grad"),
    ] {
        let theirs = reference(key);
        assert_eq!(ours.len(), theirs.len());
        for (weight, range) in &layout.full.weights {
            let error = distance(&ours[range.clone()], &theirs[range.clone()]);
            assert!(error < 1e-3, "{}: {error}", weight.name);
        }
    }
    assert_eq!(device.in_use() + device.allowed(), 0);
}

#[test]
fn a_step_has_pytorchs_gradients_on_each_engine_and_device() {
    let scale = Scale::new([19, 23], 8);
    let card = gpu().map(|gpu| Device::gpu(gpu.open().unwrap()));
    if let Some(device) = &card {
        device.reserve(4 * MIB).unwrap();
        device.card().unwrap().turn_on(FastPath::Narrow);
    }
    for device in [Device::cpu(), Device::cpu().on_burn(true)].into_iter().chain(card) {
        assert_matches_pytorch(&device, &scale, &on_device(&scale));
    }
}

#[test]
fn every_plan_gives_the_same_gradients() {
    let scale = Scale::new([19, 23], 8);
    let activations = vec![Activations::Keep, Activations::Recompute, Activations::Offload];
    let stage =
        (prop::sample::select(activations), prop::sample::select(vec![Home::Device, Home::Host]))
            .prop_map(|(activations, weights)| StagePlan {
                activations,
                weights,
                stream_adapters: false,
            });
    let plans = on_device(&scale).map(|plan| {
        let stages = prop::collection::vec(stage.clone(), plan.stages.len());
        stages.prop_map(move |stages| Plan { stages, piece_bytes: 100_000, ..plan.clone() })
    });
    let result = TestRunner::new(seeded(8)).run(&plans, |plans| {
        assert_matches_pytorch(&Device::cpu(), &scale, &plans);
        Ok(())
    });
    result.unwrap();
}

#[test]
fn the_self_check_has_a_whole_step_that_a_sound_device_passes() {
    assert_eq!(whole_step(&Device::cpu()), Ok(()));
}

/// At this width the CPU takes Winograd's way to all three of a convolution's results.
#[test]
fn wide_networks_have_the_same_gradients_on_both_engines() {
    let scale = &Scale::new([63, 58], 32);
    let [generator, critic] =
        &[&scale.generator, &scale.critic].map(|layout| first_values(layout, 0, 0));
    let [real, fake] = &[0, 1]
        .map(|place| Picture::noise(&mut crate::random::generator(0, "", &[place]), 1, scale.size));
    let plans = on_device(scale);
    let [native, burn] = [false, true].map(|is_on_burn| {
        let device = &Device::cpu().on_burn(is_on_burn);
        let plan = &|of| &plans[of as usize];
        let passes = Passes { scale, generator, critic, device, plan, tick: &|| () };
        let gradient = passes.critic_gradient(real, fake, 0.5).unwrap();
        assert!((1..=device.allowance_peak()).contains(&device.pooled_peak()));
        gradient
    });
    assert!(distance(&native, &burn) < 1e-2, "{}", distance(&native, &burn));
}

#[test]
fn the_default_size_fits_one_gibibyte_and_1024_pixels_fit_eight() {
    let target = Target { largest_buffer: 1 << 31, ..Target::imagined(Precision::F32) };
    for (side, vram) in [(250, 768 * MIB), (1024, 8 << 30)] {
        let finest = Scale::all(&sizes([side; 2])).pop().unwrap();
        let workload = Workload { scales: &[finest], uses: &Use::ALL };
        let phases = workload.plan(&target, MemorySize { vram, ram: 16 << 30 }).unwrap();
        let footprint = phases::footprint(&phases);
        assert!(footprint.device + footprint.pools <= vram, "{footprint:?}");
    }
}

#[test]
fn scales_grow_by_at_most_a_third_from_25_pixels() {
    assert_eq!(sizes([20, 40]), [[20, 40]]);
    assert_eq!(sizes([25, 25]), [[25, 25]]);
    for finest in [[26, 26], [64, 96], [250, 167], [1024, 4096]] {
        let sizes = sizes(finest);
        assert_eq!((sizes[0].iter().min(), sizes.last()), (Some(&25), Some(&finest)));
        assert!(sizes.is_sorted_by(|a, b| a[1] < b[1] && 3 * b[1] <= 4 * a[1] + 3), "{sizes:?}");
    }
    assert_eq!(fitted([400, 600], 250), [167, 250]);
    assert_eq!(fitted([40, 60], 250), [40, 60]);
}

#[test]
fn a_file_gives_back_the_scales_that_were_trained() {
    let sizes = sizes([34, 40]);
    let scales = Scale::all(&sizes[..2]);
    let values =
        scales.iter().zip(0..).flat_map(|(scale, seed)| first_values(&scale.generator, seed, 0));
    let picture = Picture::noise(&mut crate::random::generator(0, "", &[]), 1, [34, 40]);
    let trained =
        Trained { picture, sizes, values: values.collect(), noise_levels: vec![1.0, 0.02] };
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("singan.safetensors");
    crate::files::write(&path, &trained.to_bytes()).unwrap();
    assert_eq!(Trained::read(&path).unwrap(), trained);
}
