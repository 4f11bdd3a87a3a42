//! The dry runs of a diffusion model's tasks.

use lorakiln_shaders::{DType, Device, DeviceError, Speeds};

use super::cost::{Footprint, StageCost};
use super::phases::{Phase, Plannable};
use super::rehearsal::{Meter, Rehearsal};
use super::shape::Shape;
use super::spill::{Lists, Spill};
use super::target::Target;
use super::vision::VisionRun;
use super::workload::{Task, Workload};
use crate::autograd::{Limit, Types};
use crate::config::Quantize;
use crate::executor::Plan;
use crate::models::Stage;
use crate::text_encoders::TextEncoder;
use crate::vision::Encoder;

struct DryRun<'a> {
    workload: &'a Workload<'a>,
    task: Task,
    shapes: Vec<Shape>,
}

impl Plannable for Workload<'_> {
    fn rehearsals(&self) -> Vec<Box<dyn Rehearsal + '_>> {
        let of = |(task, shapes): &(Task, Vec<Shape>)| {
            Box::new(DryRun { workload: self, task: *task, shapes: self.with_texts(*task, shapes) })
                as _
        };
        let scoring = self.scorer.map(|encoder| Box::new(VisionRun::seeing(encoder)) as _);
        self.tasks.iter().map(of).chain(scoring).collect()
    }

    fn lists(&self) -> Lists {
        self.lists
    }

    fn fixed_bytes(&self, spill: Spill) -> u64 {
        let architecture = &self.checkpoint.architecture;
        let areas = || self.tasks.iter().flat_map(|(_, shapes)| shapes).map(Shape::areas);
        let area = areas().map(|(_, own)| own).max().unwrap_or(0);
        let shown = areas().map(|(whole, own)| whole - own).max().unwrap_or(0);
        // A picture's values on their way in or out, and each example's latents, references and text.
        let latents = |area| area / architecture.vae.factor().pow(2) * architecture.vae.channels;
        let text = architecture.context_len();
        let example = 28 * latents(area) + 16 * latents(shown) + 8 * text;
        let pictures = 32 * area + self.batch * example;
        // The text encoders' inputs are built on the host first, at another time.
        let text_inputs =
            architecture.networks.text_encoders().into_iter().map(TextEncoder::input_bytes).sum();
        let pictures = pictures.max(text_inputs);
        let reading = self.checkpoint.largest_read() + self.scorer.map_or(0, Encoder::held_bytes);
        self.held + self.lists.in_memory(spill) + reading + pictures as u64
    }
}

impl Workload<'_> {
    /// The seconds of one pass of a phase at its largest shape, or of one step, at measured speeds.
    pub fn seconds(&self, target: &Target, phase: &Phase, speeds: Speeds) -> f64 {
        let rates = target.rates.measured(speeds, phase.types.activations != target.dtype);
        let target = Target { rates, ..target.clone() };
        let task: &dyn Rehearsal = match self.scorer.filter(|_| phase.task == Task::See) {
            Some(encoder) => &VisionRun::seeing(encoder),
            None => &DryRun { workload: self, task: phase.task, shapes: Vec::new() },
        };
        let footprint = task.measure(&phase.largest, &target, &phase.plan, &target.dry());
        footprint.unwrap_or(Footprint::IMPOSSIBLE).seconds
    }
}

impl Rehearsal for DryRun<'_> {
    fn task(&self) -> Task {
        self.task
    }

    fn shapes(&self) -> &[Shape] {
        &self.shapes
    }

    /// The encoders and the decoder run in f32: some of them overflow in f16, and cached
    /// encodings then serve every precision.
    fn types(&self, target: &Target) -> Types {
        let is_denoiser = matches!(self.task, Task::Train | Task::Denoise);
        let activations = if is_denoiser { target.dtype } else { DType::F32 };
        let native = DType::ALL.map(|dtype| target.dtypes.contains(&dtype));
        Types { activations, native, quantize: self.workload.quantize.map(Quantize::format) }
    }

    fn batch(&self) -> Option<usize> {
        (self.task == Task::Train).then_some(self.workload.batch)
    }

    fn limits(&self, shape: &Shape, target: &Target) -> Vec<Limit> {
        let limit: Option<fn(usize) -> Limit> = match self.task {
            Task::EncodeText | Task::See | Task::Write => None,
            Task::EncodeImage | Task::Decode => Some(Limit::Bands),
            Task::Train | Task::Denoise => Some(Limit::Chunks),
        };
        // From 256 bytes a pixel, a quarter of the VAE's largest value, down to 4.
        let area = shape.area().next_power_of_two();
        let bytes = [256, 64, 16, 4].map(|each| each * area).into_iter();
        let bytes = bytes.filter(|bytes| *bytes as u64 <= target.largest_buffer);
        [Limit::None].into_iter().chain(bytes.filter_map(|bytes| Some(limit?(bytes)))).collect()
    }

    fn has_device_optimizer(&self) -> bool {
        self.workload.device_optimizer.is_some() && self.task == Task::Train
    }

    fn streams_gradient(&self) -> bool {
        self.workload.is_replica && self.task == Task::Train
    }

    /// Replicas share the mapped file. Only quantizing is too slow to do at every step.
    fn may_copy_weights(&self) -> bool {
        !self.workload.is_replica || self.workload.quantize.is_some()
    }

    fn stage_costs(
        &self,
        shape: &Shape,
        target: &Target,
        micro_batch: usize,
        limit: Limit,
    ) -> Vec<StageCost> {
        let Self { workload, task, .. } = *self;
        let model = workload.model(task);
        let meter = Meter::new(target);
        let tick = || meter.tick();
        let plan = Plan { limit, ..Plan::all_on_device(model.stages.len(), micro_batch) };
        let pipeline = workload.load(task, self.types(target), &plan, &meter.device, &tick);
        let costs = meter
            .costs(|| workload.rehearse(task, &pipeline, shape, micro_batch, &mut []).map(drop));

        let adapter_len = |stage: &Stage| {
            let layouts = workload.other_adapters.iter().chain([&workload.adapters]);
            layouts.filter_map(|layout| Some(layout.of_stage(stage.number?)?.0.len())).max()
        };
        let cost = |(index, (stage, cost)): (usize, (&Stage, StageCost))| StageCost {
            weight_bytes: pipeline.executor.weight_bytes(index),
            adapter_bytes: 4 * adapter_len(stage).unwrap_or(0) as u64,
            ..cost
        };
        model.stages.iter().zip(costs).enumerate().map(cost).collect()
    }

    fn measure(
        &self,
        shape: &Shape,
        target: &Target,
        plan: &Plan,
        device: &Device,
    ) -> Result<Footprint, DeviceError> {
        let Self { workload, task, .. } = *self;
        let pipeline = workload.load(task, self.types(target), plan, device, &|| ());
        let loading = device.take_work();
        let is_full = !workload.adapters.full.is_empty();
        workload.rehearse(task, &pipeline, shape, plan.micro_batch, &mut [])?;

        let passes_in_step = self.batch().map_or(1, |batch| batch / plan.micro_batch);
        let seconds = target.rates.seconds(device.take_work()) * passes_in_step as f64;
        // A full fine-tune's weights change, so each step loads them again.
        let seconds = seconds
            + if is_full && task == Task::Train { target.rates.seconds(loading) } else { 0.0 };
        let read = pipeline.executor.bytes_read() * passes_in_step as u64;
        if plan.micro_batch > 1 {
            workload.rehearse(task, &pipeline, shape, 1, &mut [])?;
        }
        for adapters in workload.other_adapters {
            Workload { adapters, ..workload.clone() }.rehearse(
                task,
                &pipeline,
                shape,
                1,
                &mut [],
            )?;
        }
        Ok(Footprint { seconds, read, ..target.footprint(device) })
    }
}
