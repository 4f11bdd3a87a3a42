//! Each optimizer on a GPU, against the same on the host.

use std::ops::Range;

use lorakiln_shaders::optimizer::{OptimizerSpec, ParamBuffer, State};
use lorakiln_shaders::{DType, Device, Tensor, Work};

use super::*;
use crate::checkpoint::Checkpoint;
use crate::commands::bench::made_up_example;
use crate::config::{OptimizerKind, TrainConfig, native};
use crate::device::Gpu;
use crate::executor::Plan;
use crate::families::Scale;
use crate::families::stable_diffusion::presets::SDXL;
use crate::hardware::Precision;
use crate::pipeline::DeviceOptimizer;
use crate::planner::{MemorySize, Plannable, Target, Task, Workload};
use crate::random;
use crate::size::MIB;
use crate::testing::{distance, gpu, tiny};
use crate::train::gradient::LossScale;
use crate::train::step::AdapterTrainer;
use crate::train::targets;

const KINDS: [&str; 5] = ["adamw", "adamw8bit", "adafactor", "lion", "prodigy"];

/// Every option is in at least one of these.
const CASES: [&str; 12] = [
    "kind=adamw",
    "kind=adamw average=0.8 beta1=0.8 beta2=0.9 epsilon=1e-3 weight_decay=0.5 largest_norm=0.0",
    "kind=adamw8bit",
    "kind=adamw8bit average=0.8 beta1=0.8 beta2=0.9 epsilon=1e-3 weight_decay=0.5",
    "kind=lion",
    "kind=lion average=0.8 beta1=0.8 beta2=0.9 weight_decay=0.5",
    "kind=adafactor",
    "kind=adafactor average=0.8 beta1=0.8 epsilon=1e-6 weight_decay=0.5
        adafactor.scale_parameter=true adafactor.least_scale=0.1 adafactor.clip_threshold=0.5
        adafactor.decay_rate=-0.5",
    "kind=adafactor adafactor.relative_step=true adafactor.warmup_init=true",
    "kind=prodigy prodigy.d0=1e-3",
    "kind=prodigy average=0.8 weight_decay=0.1 prodigy.d0=1e-3 prodigy.beta3=0.9
        prodigy.use_bias_correction=true prodigy.d_coef=20.0 prodigy.growth_rate=1.5",
    "kind=prodigy weight_decay=0.1 prodigy.d0=1e-3 prodigy.decouple=false
        prodigy.safeguard_warmup=true",
];

/// Matrices on both sides of 8-bit AdamW's threshold, with long and short rows and columns, and
/// convolutions of 3 × 3 and 1 × 1.
const SHAPES: [&[usize]; 9] = [
    &[16, 256],
    &[63, 65],
    &[3, 1403],
    &[7, 10, 3, 3],
    &[830, 5],
    &[5, 100, 3, 3],
    &[130, 1030],
    &[4, 1025, 1, 1],
    &[1, 1],
];
/// The tensor at which the second buffer starts.
const SECOND_BUFFER: usize = 3;

fn configured(settings: &str) -> OptimizerOptions {
    let set = |config, setting| native::set(config, &format!("optimizer.{setting}"));
    settings.split_whitespace().try_fold(TrainConfig::new("", "", ""), set).unwrap().optimizer
}

fn open(gpu: &Gpu, bytes: u64) -> Device {
    let device = Device::gpu(gpu.open().unwrap());
    device.reserve(bytes).unwrap();
    device
}

fn normal(purpose: &str, step: usize, count: usize) -> Vec<f32> {
    random::normal(&mut random::generator(5, purpose, &[step]), count)
}

fn bits(optimizer: &Optimizer) -> [Vec<u32>; 5] {
    optimizer.lists().map(|list| bytemuck::cast_slice(list).to_vec())
}

/// A run on made-up gradients, whose steps may be taken in either place.
struct Run {
    options: OptimizerOptions,
    spec: OptimizerSpec,
    optimizer: Optimizer,
}

impl Run {
    fn new(settings: &str) -> Self {
        let options = configured(settings);
        let shapes = SHAPES.map(TensorShape::new);
        let count = shapes.iter().map(|shape| shape.count()).sum();
        let values = normal("values", 0, count).iter().map(|value| 0.01 * value).collect();
        let optimizer = Optimizer::new(values, &options, &shapes);
        let spec = OptimizerSpec {
            algorithm: algorithm(&options).unwrap(),
            ema_decay: options.ema_decay,
            shapes: shapes.map(TensorShape::matrices).into(),
        };
        Self { options, spec, optimizer }
    }

    /// The flat list, cut in two before this tensor.
    fn halves(&self, tensor: usize) -> [Range<usize>; 2] {
        let border = self.spec.shapes[..tensor].iter().map(|shape| shape.count()).sum();
        [0..border, border..self.optimizer.values.len()]
    }

    /// The third step has the rate 0, as in a warm-up.
    fn rates(&self, step: usize) -> Vec<(Range<usize>, f32)> {
        let is_prodigy = self.options.kind == OptimizerKind::Prodigy;
        let rates = if is_prodigy { [1.0; 3] } else { [1e-3, 3e-3, 2e-3] };
        let share = if step == 3 { 0.0 } else { 1.0 };
        let start = |tensor| self.halves(tensor)[0].end;
        let part = |tensor| (start(tensor)..start(tensor + 1), share * rates[tensor % 3]);
        (0..SHAPES.len()).map(part).collect()
    }

    /// A gradient and its norm. As for a LoRA's down matrices, some of the first is all zeros.
    fn gradient(&self, step: usize) -> (Vec<f32>, f32) {
        let count = self.optimizer.values.len();
        let parts = normal("trend", 0, count).into_iter().zip(normal("noise", step, count));
        let mut gradient: Vec<_> = parts.map(|(trend, noise)| 0.01 * (trend + noise)).collect();
        if step == 1 {
            gradient[self.halves(2)[0].clone()].fill(0.0);
        }
        let norm = gradient.iter().map(|slope| slope * slope).sum::<f32>().sqrt();
        (gradient, norm)
    }

    fn on_host(&mut self, steps: usize) {
        for _ in 0..steps {
            let step = self.optimizer.step + 1;
            let (mut gradient, norm) = self.gradient(step);
            let rates = self.rates(step);
            let shapes = &SHAPES.map(TensorShape::new);
            assert!(self.optimizer.apply(&self.options, shapes, &mut gradient, norm, &rates));
        }
    }

    /// Sends the state, takes the steps and reads it back. Returns the last step's work.
    fn on_device(&mut self, device: &Device, steps: usize) -> Work {
        let buffers = self.halves(SECOND_BUFFER);
        let send = |list: &[f32]| {
            buffers.clone().map(|buffer| {
                Tensor::from_values(device, &[buffer.len()], DType::F32, &list[buffer])
            })
        };
        let [values, stored @ ..] = self.optimizer.lists();
        let mut values = send(values);
        let mut state = State::upload(device, &self.spec, &buffers, Some(stored));
        let mut work = Work::default();
        for _ in 0..steps {
            self.optimizer.step += 1;
            let step = self.optimizer.step;
            let (gradient, norm) = self.gradient(step);
            let gradients = send(&gradient);
            let pairs = values.iter_mut().zip(&gradients);
            let mut weights =
                Vec::from_iter(pairs.map(|(values, gradient)| ParamBuffer { values, gradient }));
            device.take_work();
            state
                .step(&mut weights, step, clipping(&self.options, norm), &self.rates(step))
                .unwrap();
            work = device.take_work();
        }
        let [on_host, stored @ ..] = self.optimizer.lists_mut();
        on_host.copy_from_slice(&values.map(|buffer| buffer.read().unwrap()).concat());
        state.read_into(stored).unwrap();
        work
    }

    /// The largest relative error in what the steps did to any tensor, and in any list of the state.
    fn error(&self, plain: &Self, start: &[f32]) -> f32 {
        let [values, first, second, extra, average] = self.optimizer.lists();
        let expected = plain.optimizer.lists();
        let moved =
            |list: &[f32], range: Range<usize>| Vec::from_iter(range.map(|i| list[i] - start[i]));
        let mut pairs = Vec::new();
        for tensor in 0..SHAPES.len() {
            let range = self.halves(tensor)[0].end..self.halves(tensor + 1)[0].end;
            pairs.push([values, expected[0]].map(|list| moved(list, range.clone())));
        }
        pairs.push([average, expected[4]].map(|list| moved(list, 0..list.len())));
        // Bytes are no numbers. An error in them shows in the values of the steps that follow.
        if self.options.kind != OptimizerKind::AdamW8bit {
            pairs.push([first, expected[1]].map(<[f32]>::to_vec));
            pairs.push([second, expected[2]].map(<[f32]>::to_vec));
        }
        if self.options.kind == OptimizerKind::Prodigy {
            let lists = [extra, expected[3]].map(|list| list.split_last_chunk::<8>().unwrap());
            pairs.push(lists.map(|(list, _)| list[..start.len()].to_vec()));
            pairs.push(lists.map(|(list, _)| list[start.len()..].to_vec()));
            let numbers = lists.map(|(_, numbers)| bytemuck::cast::<_, [f64; 4]>(*numbers));
            pairs.extend((0..4).map(|which| numbers.map(|numbers| vec![numbers[which] as f32])));
        }
        let differing = pairs.iter().filter(|[ours, plain]| ours != plain);
        let errors = differing.map(|[ours, plain]| relative_error(ours, plain));
        errors.map(f32::abs).max_by(f32::total_cmp).unwrap_or(0.0)
    }
}

/// As [`distance`], in f64, where the squares of Prodigy's second moments do not underflow.
fn relative_error(ours: &[f32], plain: &[f32]) -> f32 {
    let gaps: f64 = ours.iter().zip(plain).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    (gaps / plain.iter().map(|b| f64::from(*b).powi(2)).sum::<f64>()).sqrt() as f32
}

#[test]
fn each_optimizer_takes_the_hosts_steps_on_a_device_and_moves_between_the_two() {
    let Some(gpu) = gpu() else { return };
    let device = open(&gpu, 16 * MIB);
    for settings in CASES {
        let [mut plain, mut resident, mut again, mut moving] = [settings; 4].map(Run::new);
        let start = plain.optimizer.values.to_vec();
        plain.on_host(8);
        resident.on_device(&device, 8);
        // Coming back and going again changes no bit.
        again.on_device(&device, 5);
        again.on_device(&device, 3);
        assert!(bits(&again.optimizer) == bits(&resident.optimizer), "{settings}");
        moving.on_host(2);
        moving.on_device(&device, 4);
        moving.on_host(2);

        let errors = [resident, moving].map(|run| run.error(&plain, &start));
        println!("{:.1e} and {:.1e} for {settings}", errors[0], errors[1]);
        // Rounding moves the odd 8-bit moment to the next level.
        let limit = if plain.options.kind == OptimizerKind::AdamW8bit { 1e-3 } else { 1e-4 };
        assert!(errors.iter().all(|error| *error < limit), "{errors:?} for {settings}");
    }
}

/// There are two buffers, and each tensor has another rate than its neighbours.
#[test]
fn a_step_takes_a_few_launches_for_each_buffer_and_only_prodigy_waits() {
    let Some(gpu) = gpu() else { return };
    let device = open(&gpu, 16 * MIB);
    for (kind, (launches, waits)) in KINDS.into_iter().zip([(2, 0), (2, 0), (8, 0), (2, 0), (5, 1)])
    {
        for (average, more) in [("", 0), ("average=0.9", 2)] {
            let work = Run::new(&format!("kind={kind} {average}")).on_device(&device, 1);
            let expected = (launches + more, launches + more, waits);
            assert_eq!((work.launches, work.kernels, work.syncs), expected, "{kind} {average}");
        }
    }
}

#[test]
fn no_optimizer_takes_more_than_forty_launches_in_a_step_of_sdxl() {
    let checkpoint = Checkpoint::made_up(SDXL.architecture(Scale::Published));
    let adapters = targets::choose(&TrainConfig::new("", "", ""), &checkpoint).unwrap();
    let workload = Workload::new(&checkpoint, &adapters, &[Task::Train], &[[64; 2]]);
    let target = Target::imagined(Precision::Auto);
    let phase = workload.plan(&target, MemorySize::ENDLESS).unwrap().remove(0);
    let plan = Plan { device_optimizer: true, ..phase.plan };
    let device = target.dry();
    let pipeline = workload.load(Task::Train, phase.types, &plan, &device, &|| ());
    // As with LoRA+.
    let ranges =
        adapters.modules.iter().flat_map(|module| module.parameters().map(|(_, range)| range));
    let rates = Vec::from_iter(ranges.zip([1.0, 16.0].into_iter().cycle()));
    for kind in KINDS {
        let spec = spec(&configured(&format!("kind={kind} average=0.9")), &adapters);
        let mut resident = DeviceOptimizer::place(&pipeline, &adapters, &spec, &[], None).unwrap();
        device.take_work();
        resident.update(1, 1.0, &rates).unwrap();
        let launches = device.take_work().kernels;
        println!(
            "{launches} launches for {kind} and its average, on {} tensors",
            spec.shapes.len()
        );
        assert!((2..=40).contains(&launches), "{launches} for {kind}");
    }
}

#[test]
fn a_planned_run_of_each_optimizer_takes_exactly_its_forecast_and_learns_as_on_the_host() {
    let Some(gpu) = gpu() else { return };
    let checkpoint = Checkpoint::made_up(tiny());
    let mut config = TrainConfig::new("", "", "");
    config.rank = 3;
    config.adapter.conv_rank = Some(16);
    let adapters = targets::choose(&config, &checkpoint).unwrap();
    let examples = [made_up_example(&checkpoint.architecture, [16; 2], 0)];
    let target = Target::gpu(&gpu, Some(&gpu.open().unwrap()), Precision::F32).unwrap();
    let target = Target { shared: false, ..target };
    let start = random::uniform(&mut random::generator(1, "lora", &[]), adapters.len(), 0.1);
    for kind in KINDS {
        let is_prodigy = kind == "prodigy";
        let d0 = if is_prodigy { "prodigy.d0=1e-3" } else { "" };
        let options = configured(&format!("kind={kind} average=0.5 {d0}"));
        let rates = [(0..adapters.len(), if is_prodigy { 1.0 } else { 1e-3 })];
        let workload = Workload {
            device_optimizer: Some(spec(&options, &adapters)),
            ..Workload::new(&checkpoint, &adapters, &[Task::Train], &[[16; 2]])
        };
        let phase = workload.plan(&target, MemorySize::ENDLESS).unwrap().remove(0);
        assert!(phase.plan.device_optimizer);
        let learn = |device_optimizer, bytes| {
            let plan = Plan { device_optimizer, ..phase.plan.clone() };
            let device = open(&gpu, bytes);
            let pipeline = workload.load(Task::Train, phase.types, &plan, &device, &|| ());
            let mut optimizer = Optimizer::new(start.clone(), &options, &tensor_shapes(&adapters));
            let mut trainer = AdapterTrainer::new(&pipeline, &adapters, &options, &optimizer);
            for _ in 0..2 {
                trainer
                    .step(&mut optimizer, &mut LossScale::default(), &examples, &rates, &|| Ok(()))
                    .unwrap();
            }
            trainer.settle(&mut optimizer).unwrap();
            let moved = optimizer.result().iter().zip(&start).map(|(value, start)| value - start);
            (Vec::from_iter(moved), [device.peak(), device.host().peak()])
        };
        let (ours, peaks) = learn(true, phase.footprint.device);
        assert_eq!(peaks, [phase.footprint.device, phase.footprint.host], "{kind}");
        let error = distance(&ours, &learn(false, 32 * MIB).0);
        println!("{error:.1e} for {kind}, in {} bytes", peaks[0]);
        assert!(error < 1e-3, "{error} for {kind}");
    }
}
