//! The Burn engine gives the native one's gradients.

use lorakiln_shaders::Device;
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use super::plan_tests::{F32, Fixture, any_plan};
use crate::config::{AdapterKind, TrainConfig};
use crate::executor::Plan;
use crate::families::anima::ANIMA;
use crate::families::chroma::CHROMA;
use crate::families::flux::FLUX1;
use crate::families::klein::KLEIN_4B;
use crate::families::krea2::KREA2;
use crate::families::stable_diffusion::presets::{SD1, SDXL};
use crate::families::z_image::Z_IMAGE;
use crate::families::{Preset, Scale};
use crate::testing::{distance, seeded};
use crate::train::LossScale;

/// Under `cases` plans, whose pieces are small enough to cut every layer.
fn assert_engines_agree(preset: &'static Preset, cases: u32, change: fn(&mut TrainConfig)) {
    let fixture = Fixture::new(preset.architecture(Scale::Tiny), |config| {
        config.rank = 2;
        change(config);
    });
    let examples = fixture.examples(&[[16, 24]; 2]);
    let gradient = |device: &Device, plan: &Plan| {
        fixture.gradient(device, F32, plan, &examples, &mut LossScale::default())
    };
    let native = gradient(&Device::cpu(), &Plan::all_on_device(fixture.stages(), 1));
    let device = Device::cpu().on_burn(true);
    let result = TestRunner::new(seeded(cases)).run(&any_plan(fixture.stages()), |plan| {
        let plan = Plan { piece_bytes: 200_000, ..plan };
        prop_assert!(distance(&gradient(&device, &plan), &native) < 1e-4, "{preset:?}");
        prop_assert_eq!(device.in_use() + device.allowed(), 0);
        Ok(())
    });
    result.unwrap();
}

#[test]
fn every_family_has_the_same_gradient_on_burn() {
    for preset in [&SD1, &SDXL, &FLUX1, &CHROMA, &Z_IMAGE, &KLEIN_4B, &KREA2, &ANIMA] {
        assert_engines_agree(preset, 2, |_| ());
        assert_engines_agree(preset, 1, |config| config.full = true);
    }
}

#[test]
fn every_adapter_has_the_same_gradient_on_burn() {
    let changes: [fn(&mut TrainConfig); 4] = [
        |config| config.adapter.conv_rank = Some(2),
        |config| config.adapter.kind = AdapterKind::Lokr,
        |config| config.adapter.kind = AdapterKind::Loha,
        |config| (config.adapter.dora, config.adapter.norms) = (true, true),
    ];
    changes.into_iter().for_each(|change| assert_engines_agree(&SD1, 1, change));
}
