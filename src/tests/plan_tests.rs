//! Every plan gives the same results, and every plan that the planner picks keeps its budget.

use std::sync::LazyLock;

use lorakiln_shaders::{DType, Device};
use proptest::prelude::*;
use proptest::test_runner::TestRunner;

use crate::adapters::{Adapters, Dropout, Trainable};
use crate::autograd::{Limit, Types};
use crate::checkpoint::Checkpoint;
use crate::commands::bench::made_up_example;
use crate::config::{ModelOptions, Quantize, TrainConfig};
use crate::diffusion::Example;
use crate::executor::{Activations, Home, Plan, StagePlan};
use crate::families::flux::FLUX1;
use crate::families::stable_diffusion::presets::{SD1, SDXL};
use crate::families::{Architecture, Preset, Scale};
use crate::hardware::Precision;
use crate::models::Size;
use crate::planner::{MemorySize, Plannable, Target, Task, Workload};
use crate::random::{generator, normal};
use crate::size::MIB;
use crate::testing::{distance, gpu, seeded, tiny};
use crate::train::optimizer::{self, Optimizer, tensor_shapes};
use crate::train::{AdapterTrainer, Gradient, LossScale, targets};

pub const F32: Types = Types { activations: DType::F32, native: [true; 3], quantize: None };

static TINY: LazyLock<Fixture> = LazyLock::new(|| {
    Fixture::new(tiny(), |config| {
        config.rank = 3;
        config.alpha = Some(2.0);
    })
});
static SD15: LazyLock<Fixture> =
    LazyLock::new(|| Fixture::new(SD1.architecture(Scale::Published), |_| ()));

pub struct Fixture {
    pub checkpoint: Checkpoint,
    adapters: Adapters,
}

impl Fixture {
    pub fn new(architecture: Architecture, change: impl FnOnce(&mut TrainConfig)) -> Self {
        let checkpoint = Checkpoint::made_up(architecture);
        let mut config = TrainConfig::new("", "", "");
        change(&mut config);
        let choose = if config.full { targets::whole } else { targets::choose };
        Self { adapters: choose(&config, &checkpoint).unwrap(), checkpoint }
    }

    pub fn workload(&self, tasks: &[Task], sizes: &[Size], batch: usize) -> Workload<'_> {
        Workload { batch, ..Workload::new(&self.checkpoint, &self.adapters, tasks, sizes) }
    }

    pub fn stages(&self) -> usize {
        self.workload(&[], &[], 1).model(Task::Train).stages.len()
    }

    pub fn examples(&self, sizes: &[Size]) -> Vec<Example> {
        (0..)
            .zip(sizes)
            .map(|(place, size)| made_up_example(&self.checkpoint.architecture, *size, place))
            .collect()
    }

    pub fn gradient(
        &self,
        device: &Device,
        types: Types,
        plan: &Plan,
        examples: &[Example],
        scale: &mut LossScale,
    ) -> Vec<f32> {
        let values: Vec<f32> = normal(&mut generator(1, "lora", &[]), self.adapters.len())
            .iter()
            .map(|value| 0.1 * value)
            .collect();
        let pipeline = self.workload(&[], &[], 1).load(Task::Train, types, plan, device, &|| ());
        let lora = Trainable { adapters: &self.adapters, values: &values };
        let mut flat_gradient = vec![1.0; values.len()];
        Gradient::of(&pipeline, lora, examples, scale, &mut flat_gradient).unwrap();
        flat_gradient
    }

    fn plain_gradient(&self, examples: &[Example]) -> Vec<f32> {
        let plan = Plan::all_on_device(self.stages(), examples.len());
        self.gradient(&Device::cpu(), F32, &plan, examples, &mut LossScale::default())
    }
}

fn open(gpu: &crate::device::Gpu, bytes: u64) -> Device {
    let device = Device::gpu(gpu.open().unwrap());
    device.reserve(bytes).unwrap();
    device
}

pub fn any_plan(stages: usize) -> impl Strategy<Value = Plan> {
    let activations =
        prop::sample::select(vec![Activations::Keep, Activations::Recompute, Activations::Offload]);
    let homes = prop::sample::select(vec![Home::Device, Home::Host, Home::File]);
    let stage =
        (activations, homes, any::<bool>()).prop_map(|(activations, weights, stream_adapters)| {
            StagePlan { activations, weights, stream_adapters }
        });
    let stages = prop::collection::vec(stage, stages);
    (stages, 1..=3usize, prop::option::of(20_000..90_000usize), any::<[bool; 2]>()).prop_map(
        |(stages, micro_batch, chunk, [overlap, streams_gradient])| Plan {
            stages,
            micro_batch,
            limit: chunk.map_or(Limit::None, Limit::Chunks),
            piece_bytes: MIB as usize,
            overlap,
            device_optimizer: false,
            streams_gradient,
        },
    )
}

#[test]
fn every_plan_gives_the_same_gradient() {
    let mut examples = TINY.examples(&[[20, 28], [24, 16], [20, 28], [20, 28]]);
    let whole = TINY.plain_gradient(&examples);
    for (seed, example) in (0..).zip(&mut examples) {
        example.dropout = Dropout { rates: [0.1; 3], seed };
    }
    let plain = TINY.plain_gradient(&examples);
    assert!(distance(&whole, &plain) > 0.1);
    for (device, cases) in
        gpu().map(|gpu| (open(&gpu, 32 * MIB), 6)).into_iter().chain([(Device::cpu(), 48)])
    {
        let result = TestRunner::new(seeded(cases)).run(&any_plan(TINY.stages()), |plan| {
            let gradient = TINY.gradient(&device, F32, &plan, &examples, &mut LossScale::default());
            prop_assert!(distance(&gradient, &plain) < 1e-4);
            prop_assert_eq!(device.in_use() + device.host().in_use(), 0);
            Ok(())
        });
        result.unwrap();
    }
}

#[test]
fn every_plan_gives_the_same_gradient_of_every_weight() {
    let whole = Fixture::new(tiny(), |config| config.full = true);
    let examples = whole.examples(&[[20, 28], [24, 16], [20, 28]]);
    let plain = whole.plain_gradient(&examples);
    for (device, cases) in
        gpu().map(|gpu| (open(&gpu, 32 * MIB), 3)).into_iter().chain([(Device::cpu(), 24)])
    {
        let result = TestRunner::new(seeded(cases)).run(&any_plan(whole.stages()), |plan| {
            let gradient =
                whole.gradient(&device, F32, &plan, &examples, &mut LossScale::default());
            prop_assert!(distance(&gradient, &plain) < 1e-4);
            prop_assert_eq!(device.in_use() + device.host().in_use(), 0);
            Ok(())
        });
        result.unwrap();
    }
}

/// The device's steps are seen, recorded and replayed, with two sizes of picture in turn.
#[test]
fn steps_learn_the_same_with_the_optimizer_on_the_device_and_launches_replayed() {
    let Some(gpu) = gpu() else { return };
    let examples = TINY.examples(&[[16, 16], [8, 24]]);
    let len = TINY.adapters.len();
    let options = Default::default();
    let border = TINY.adapters.modules[3].parameters().next().unwrap().1.start;
    let learn = |device: &Device, device_optimizer| {
        let plan = Plan { device_optimizer, ..Plan::all_on_device(TINY.stages(), 1) };
        let pipeline = TINY.workload(&[], &[], 1).load(Task::Train, F32, &plan, device, &|| ());
        let mut optimizer = Optimizer::new(
            TINY.adapters.first_values(0, &|_, _| unreachable!()),
            &options,
            &tensor_shapes(&TINY.adapters),
        );
        let mut trainer = AdapterTrainer::new(&pipeline, &TINY.adapters, &options, &optimizer);
        for step in 0..7 {
            device.take_work();
            let examples = &examples[step % 2..][..1];
            let rates = [(0..border, 1e-3), (border..len, 3e-3)];
            trainer
                .step(&mut optimizer, &mut LossScale::default(), examples, &rates, &|| Ok(()))
                .unwrap();
        }
        let work = device.take_work();
        trainer.settle(&mut optimizer).unwrap();
        (optimizer, work)
    };
    let device = open(&gpu, 32 * MIB);
    let (plain, _) = learn(&Device::cpu(), false);
    let (launched, _) = learn(&device, true);
    device.card().unwrap().turn_on(lorakiln_shaders::FastPath::Replay);
    let (replayed, work) = learn(&device, true);
    assert_eq!(replayed, launched);
    assert!(plain.lists().iter().zip(replayed.lists()).take(3).all(|(a, b)| distance(a, b) < 1e-3));
    assert!(work.launches <= 6 && work.syncs == 2, "{work:?}");
}

/// Copies cut the step into many graphs, and are still made at every step.
#[test]
fn a_streamed_step_is_replayed_with_the_same_gradient_in_fewer_launches() {
    let Some(gpu) = gpu() else { return };
    let device = open(&gpu, 32 * MIB);
    device.card().unwrap().turn_on(lorakiln_shaders::FastPath::Replay);
    let stage =
        StagePlan { activations: Activations::Offload, weights: Home::Host, stream_adapters: true };
    let plan = Plan {
        stages: vec![stage; TINY.stages()],
        overlap: true,
        ..Plan::all_on_device(TINY.stages(), 1)
    };
    let pipeline = TINY.workload(&[], &[], 1).load(Task::Train, F32, &plan, &device, &|| ());
    let values = Vec::from_iter(
        normal(&mut generator(1, "lora", &[]), TINY.adapters.len()).iter().map(|value| 0.1 * value),
    );
    let launches = Vec::from_iter(TINY.examples(&[[16, 16]; 3]).chunks(1).map(|example| {
        let lora = Trainable { adapters: &TINY.adapters, values: &values };
        let mut flat_gradient = values.clone();
        device.take_work();
        Gradient::of(&pipeline, lora, example, &mut LossScale::default(), &mut flat_gradient)
            .unwrap();
        assert!(distance(&flat_gradient, &TINY.plain_gradient(example)) < 1e-4);
        device.take_work().launches
    }));
    assert!(4 * launches[2] < launches[0], "{launches:?}");
}

#[test]
fn with_dropout_the_gradient_is_still_the_slope_of_the_loss() {
    let mut examples = TINY.examples(&[[16, 16], [16, 16]]);
    for (seed, example) in (0..).zip(&mut examples) {
        example.dropout = Dropout { rates: [0.3; 3], seed };
    }
    let plan = Plan::all_on_device(TINY.stages(), 2);
    let device = Device::cpu();
    let pipeline = TINY.workload(&[], &[], 1).load(Task::Train, F32, &plan, &device, &|| ());
    let at = |values: &[f32]| {
        let lora = Trainable { adapters: &TINY.adapters, values };
        let mut flat_gradient = vec![0.0; values.len()];
        let scale = &mut LossScale::default();
        let gradient = Gradient::of(&pipeline, lora, &examples, scale, &mut flat_gradient).unwrap();
        (gradient, flat_gradient)
    };
    let values = crate::random::uniform(&mut generator(1, "", &[]), TINY.adapters.len(), 0.1);
    let (gradient, flat_gradient) = at(&values);
    let step = 0.02;
    let loss_at = |step: f64| {
        let moved = crate::diffusion::blend(
            (1.0, step / f64::from(gradient.norm)),
            &values,
            &flat_gradient,
        );
        at(&moved).0.loss
    };
    let ahead = loss_at(step);
    let behind = loss_at(-step);
    assert!(((ahead - behind) / (2.0 * step as f32) / gradient.norm - 1.0).abs() < 0.01);
}

#[test]
fn bands_leave_no_seams() {
    let workload = TINY.workload(&[], &[], 1);
    let pixels = normal(&mut generator(2, "", &[]), 44 * 20 * 3);
    let latents = normal(&mut generator(3, "", &[]), 11 * 5 * 4);
    let both_ways = |device: &Device, limit| {
        let plan = |model: &crate::models::Model| Plan {
            limit,
            ..Plan::all_on_device(model.stages.len(), 1)
        };
        let encoder = plan(&TINY.checkpoint.models.encoder);
        let decoder = plan(&TINY.checkpoint.models.decoder);
        let encoded = workload
            .load(Task::EncodeImage, F32, &encoder, device, &|| ())
            .encode([44, 20], &pixels)
            .unwrap();
        let decoded = workload
            .load(Task::Decode, F32, &decoder, device, &|| ())
            .decode([44, 20], &latents)
            .unwrap();
        (encoded, decoded)
    };
    let whole = both_ways(&Device::cpu(), Limit::None);
    for (device, limits) in gpu()
        .map(|gpu| (open(&gpu, 32 * MIB), vec![30_000]))
        .into_iter()
        .chain([(Device::cpu(), vec![1, 9_000, 30_000, 120_000])])
    {
        for limit in limits {
            let banded = both_ways(&device, Limit::Bands(limit));
            assert!(
                distance(&banded.0, &whole.0) < 1e-4 && distance(&banded.1, &whole.1) < 1e-4,
                "in bands of {limit}"
            );
        }
    }
}

#[test]
fn a_planned_run_takes_exactly_its_forecast_and_keeps_its_budget() {
    let Some(gpu) = gpu() else { return };
    let sizes = [[64, 48], [40, 72]];
    let workload = TINY.workload(&[Task::Train], &sizes, 2);
    let examples = TINY.examples(&sizes);
    let target = Target::gpu(&gpu, Some(&gpu.open().unwrap()), Precision::F32)
        .map(|target| Target { shared: false, ..target })
        .unwrap();
    let plain = TINY.plain_gradient(&examples);
    let least = workload.min_memory(&target).vram;
    let unconstrained =
        workload.memory_for(&target, &workload.plan(&target, MemorySize::ENDLESS).unwrap()).vram;
    let result = TestRunner::new(seeded(3)).run(
        &(least..unconstrained, any::<bool>()),
        |(vram, overlaps)| {
            let target = Target { overlaps, ..target.clone() };
            let phases =
                workload.plan(&target, MemorySize { vram, ..MemorySize::ENDLESS }).unwrap();
            prop_assert!(workload.memory_for(&target, &phases).vram <= vram);
            // With not a byte to spare, a forecast that was too low would fail the run.
            let device = open(&gpu, phases[0].footprint.device);
            let gradient = TINY.gradient(
                &device,
                phases[0].types,
                &phases[0].plan,
                &examples,
                &mut LossScale::default(),
            );
            prop_assert!(distance(&gradient, &plain) < 1e-4);
            Ok(())
        },
    );
    result.unwrap();
}

#[test]
fn full_size_plans_keep_any_budget_and_exist_for_all_above_the_least() {
    let all = [Task::EncodeText, Task::EncodeImage, Task::Train, Task::Denoise, Task::Decode];
    let cases = (0.0..1.0f64, 0.0..1.0f64, 1..=4usize, any::<[bool; 3]>());
    let result = TestRunner::new(seeded(24)).run(
        &cases,
        |(vram, ram, batch, [shared, overlaps, small_buffers])| {
            let workload = SD15.workload(&all, &[[512, 512], [384, 640]], batch);
            let device_optimizer = Some(optimizer::spec(&Default::default(), &SD15.adapters));
            let workload = Workload { device_optimizer, ..workload };
            let largest_buffer = if small_buffers { 128 * MIB } else { 2048 * MIB };
            let target = Target {
                shared,
                overlaps: overlaps && !shared,
                largest_buffer,
                ..Target::imagined(Precision::Auto)
            };
            let least = workload.min_memory(&target);
            let above = |least: u64, share: f64| least + (share.powi(3) * 4e9) as u64;
            let allowed = MemorySize { vram: above(least.vram, vram), ram: above(least.ram, ram) };
            let taken =
                workload.memory_for(&target, &workload.plan(&target, allowed).expect("a plan"));
            prop_assert_eq!(taken.min(allowed), taken);
            let too_little = MemorySize { vram: least.vram / 10 * 9, ..allowed };
            // With one pool, the least is that of the sum, and not of either part.
            prop_assert!(shared || workload.plan(&target, too_little).is_none());
            Ok(())
        },
    );
    result.unwrap();
}

#[test]
fn as_the_budget_shrinks_each_technique_comes_into_use_and_time_rises() {
    let workload = SD15.workload(&[Task::Train], &[[1024, 1024]], 2);
    let target = Target::imagined(Precision::Auto);
    let planned = |vram, ram| workload.plan(&target, MemorySize { vram, ram }).unwrap().remove(0);
    let least = workload.min_memory(&target);
    let phases = [64 << 30, 6 << 30, 3 << 30, 2 << 30, 1 << 30, least.vram]
        .map(|vram| planned(vram, MemorySize::ENDLESS.ram));
    assert!(phases.is_sorted_by(|a, b| a.footprint.seconds < b.footprint.seconds));
    let roomy = Plan::all_on_device(phases[0].plan.stages.len(), 2);
    assert_eq!(phases[0].plan, Plan { piece_bytes: 2 << 20, ..roomy });

    let leanest = &phases[5].plan;
    assert!(leanest.micro_batch == 1 && matches!(leanest.limit, Limit::Chunks(_)));
    assert!(leanest.count(|stage| stage.activations == Activations::Offload) > 0);
    assert!(
        leanest.count(|stage| stage.stream_adapters) > 0
            && leanest.count(|stage| stage.weights == Home::Host) > 0
    );
    assert!(planned(least.vram, least.ram).plan.count(|stage| stage.weights == Home::File) > 0);
}

#[test]
fn batch_32_fits_where_batch_1_does_and_has_the_gradient_of_the_unsplit_batch() {
    let target = Target::cpu(Precision::F32);
    let [one, many] = [1, 32].map(|batch| TINY.workload(&[Task::Train], &[[32, 32]], batch));
    let allowed = one.memory_for(&target, &one.plan(&target, MemorySize::ENDLESS).unwrap());
    let phase = many.plan(&target, allowed).unwrap().remove(0);
    assert!(phase.plan.micro_batch < 32);

    let device = Device::cpu();
    let examples = TINY.examples(&[[32, 32]; 32]);
    let gradient =
        TINY.gradient(&device, phase.types, &phase.plan, &examples, &mut LossScale::default());
    assert!(distance(&gradient, &TINY.plain_gradient(&examples)) < 1e-4);
    assert_eq!(device.peak(), phase.footprint.host);

    let card = Target::imagined(Precision::Auto);
    let sizes = [[512, 512]];
    let [one, many] = [1, 32].map(|batch| SD15.workload(&[Task::Train], &sizes, batch));
    assert_eq!(one.min_memory(&card).vram, many.min_memory(&card).vram);
}

#[test]
fn a_step_that_overflows_f16_is_redone_at_a_lower_scale() {
    let mut examples = TINY.examples(&[[16, 16]]);
    examples[0].target.iter_mut().for_each(|target| *target *= 300.0);
    let half = Types { activations: DType::F16, ..F32 };
    let mut scale = LossScale::default();
    let plan = Plan::all_on_device(TINY.stages(), 1);
    let gradient = TINY.gradient(&Device::cpu(), half, &plan, &examples, &mut scale);
    assert!(scale.factor < LossScale::default().factor);
    assert!(distance(&gradient, &TINY.plain_gradient(&examples)) < 2e-2);
}

#[test]
fn every_plan_gives_the_same_gradient_through_text_encoders_doras_kernels_and_packed_weights() {
    for (preset, dora) in [(&SDXL, true), (&FLUX1, false), (&FLUX1, true)] {
        let mut architecture = preset.architecture(Scale::Tiny);
        let is_flux = preset.name == FLUX1.name;
        let options = ModelOptions {
            max_tokens: Some(if is_flux { 110 } else { 150 }),
            t5_mask: is_flux,
            ..ModelOptions::default()
        };
        architecture.networks.apply(&options).unwrap();
        let fixture = Fixture::new(architecture, |config| {
            config.rank = 2;
            config.adapter.text = true;
            config.adapter.dora = dora;
            config.adapter.conv_rank = (!is_flux).then_some(3);
        });
        let examples = fixture.examples(&[[24, 32], [16, 16], [24, 32]]);
        let device = Device::cpu();
        let types = Types { quantize: Some(Quantize::Nf4.format()), ..F32 };
        let gradient = |plan: &Plan| {
            fixture.gradient(&device, types, plan, &examples, &mut LossScale::default())
        };
        let unconstrained = gradient(&Plan::all_on_device(fixture.stages(), 1));
        let result = TestRunner::new(seeded(8)).run(&any_plan(fixture.stages()), |plan| {
            prop_assert!(distance(&gradient(&plan), &unconstrained) < 1e-4);
            prop_assert_eq!(device.in_use(), 0);
            Ok(())
        });
        result.unwrap();
    }
}

#[test]
fn every_plan_gives_the_same_gradient_through_lokrs_lohas_and_their_dropout() {
    let cases: [(&Preset, &[&str]); 4] = [
        (&FLUX1, &["kind=lokr", "lokr.factor=5", "dora=true", "dora_axis=output"]),
        (&FLUX1, &["kind=loha", "dora=true"]),
        (&SDXL, &["kind=loha", "preset=full", "tucker=true"]),
        (&SDXL, &["preset=full", "norms=true"]),
    ];
    for (preset, settings) in cases {
        let mut architecture = preset.architecture(Scale::Tiny);
        let options = ModelOptions { max_tokens: Some(75), ..ModelOptions::default() };
        architecture.networks.apply(&options).unwrap();
        let fixture = Fixture::new(architecture, |config| {
            config.rank = 5;
            config.adapter.module_dropout = 0.1;
            settings.iter().for_each(|setting| config.set(&format!("adapter.{setting}")).unwrap());
        });
        let mut examples = fixture.examples(&[[16, 32], [16, 32]]);
        let device = Device::cpu();
        let types = Types { quantize: Some(Quantize::Nf4.format()), ..F32 };
        let gradient = |plan: &Plan, examples: &[Example]| {
            fixture.gradient(&device, types, plan, examples, &mut LossScale::default())
        };
        let roomy = Plan::all_on_device(fixture.stages(), 1);
        let whole = gradient(&roomy, &examples);
        for (seed, example) in (0..).zip(&mut examples) {
            example.dropout = Dropout { rates: [0.0, 0.1, 0.1], seed };
        }
        let unconstrained = gradient(&roomy, &examples);
        assert!(distance(&whole, &unconstrained) > 0.01, "{settings:?}");
        let result = TestRunner::new(seeded(4)).run(&any_plan(fixture.stages()), |plan| {
            prop_assert!(distance(&gradient(&plan, &examples), &unconstrained) < 1e-4);
            prop_assert_eq!(device.in_use(), 0);
            Ok(())
        });
        result.unwrap();
    }
}

#[test]
fn the_published_models_fit_their_small_cards() {
    let all = [Task::EncodeText, Task::EncodeImage, Task::Train, Task::Denoise, Task::Decode];
    for (preset, runs, batch, vram, ram) in
        [(&SDXL, 1, 1, 2, 10), (&SDXL, 3, 3, 3, 10), (&FLUX1, 1, 1, 4, 16)]
    {
        let mut architecture = preset.architecture(Scale::Published);
        architecture.networks.fit_prompt(75 * runs);
        let fixture = Fixture::new(architecture, |config| config.adapter.text = runs > 1);
        let allowed = MemorySize { vram: vram << 30, ram: ram << 30 };
        let phases = fixture
            .workload(&all, &[[1024; 2]], batch)
            .plan(&Target::imagined(Precision::Auto), allowed)
            .unwrap();
        // Only FLUX is larger than the host, and packed it is not.
        assert_eq!(phases[2].footprint.read > 0, preset.name == FLUX1.name);
        let packed = Workload {
            quantize: Some(Quantize::Int8),
            ..fixture.workload(&[Task::Train], &[[512; 2]], 1)
        };
        assert_eq!(
            packed.plan(&Target::imagined(Precision::Auto), allowed).unwrap()[0].footprint.read,
            0
        );
    }
}
