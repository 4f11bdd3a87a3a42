//! Plans a workload's tasks, by giving the planner what dry runs of them cost.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::slice;

use lorakiln_shaders::{DType, Device, DeviceError, Speeds, Variant};
use rayon::prelude::*;

use super::cost::{CostRates, Footprint, StageCost};
use super::search::{self, Budget, Problem};
use super::shape::Shape;
use super::spill::Spill;
use super::target::{MemorySize, Target};
use super::workload::{Task, Workload};
use crate::autograd::{Limit, Types};
use crate::config::Quantize;
use crate::executor::Plan;
use crate::models::Stage;
use crate::text_encoders::TextEncoder;

/// The shapes that are measured between two looks at whether a plan still fits.
const GROUP: usize = 64;

/// What a plan takes at one shape.
type Measured<'a> = (Footprint, &'a Shape);

/// A task, planned.
#[derive(Clone)]
pub struct Phase {
    pub task: Task,
    pub types: Types,
    pub plan: Plan,
    pub footprint: Footprint,
    /// The shape that takes the most memory.
    pub largest: Shape,
    /// All of a workload's phases have the same.
    pub spill: Spill,
}

pub fn spill(phases: &[Phase]) -> Spill {
    phases.first().map_or(Spill::Nothing, |phase| phase.spill)
}

/// The most that any of `phases` takes.
pub fn footprint(phases: &[Phase]) -> Footprint {
    phases.iter().map(|phase| phase.footprint).fold(Footprint::default(), Footprint::max)
}

impl Workload<'_> {
    /// The fastest plan for each task within `allowed`, if every task has one. Lists go to the disk
    /// only where no plan fits otherwise.
    pub fn plan(&self, target: &Target, allowed: MemorySize) -> Option<Vec<Phase>> {
        let mut levels = self.lists.levels().iter();
        let mut phases = levels.find_map(|spill| self.plan_with(*spill, target, allowed))?;
        for Phase { footprint, spill, .. } in
            phases.iter_mut().filter(|phase| phase.task == Task::Train)
        {
            footprint.seconds += 2.0 * self.lists.on_disk(*spill) as f64 / CostRates::FILE;
        }
        Some(phases)
    }

    fn plan_with(&self, spill: Spill, target: &Target, allowed: MemorySize) -> Option<Vec<Phase>> {
        let budget = target.budget(allowed, self.fixed_bytes(spill))?;
        let within = |budget| -> Option<Vec<Phase>> {
            self.tasks
                .iter()
                .map(|(task, shapes)| {
                    self.plan_task(*task, &self.with_texts(*task, shapes), target, budget, spill)
                })
                .collect()
        };
        let phases = within(budget)?;
        let Some(pool) = budget.pool.filter(|_| self.memory_for(target, &phases).ram > allowed.ram)
        else {
            return Some(phases);
        };

        // The arena lasts the whole run, so in one pool it adds to the host's share in every phase.
        // Where that is too much, the pool is divided between the two first.
        let leanest = self.leanest(target);
        let host = leanest.host + pool.checked_sub(target.arena(leanest) + leanest.host)? / 4;
        within(Budget { device: budget.device.min(pool - host), host, ..budget })
    }

    /// The least memory in which there is a plan.
    pub fn min_memory(&self, target: &Target) -> MemorySize {
        let fixed_bytes = self.lists.levels().iter().map(|spill| self.fixed_bytes(*spill)).min();
        target.memory_for(self.leanest(target), fixed_bytes.unwrap_or(0))
    }

    fn leanest(&self, target: &Target) -> Footprint {
        let each = self.tasks.iter().map(|(task, shapes)| {
            let (plan, _) =
                self.solve(*task, &[largest_by_area(shapes).clone()], target, |problem| {
                    search::leanest(problem, target.shared)
                });
            self.measure(*task, &self.with_texts(*task, shapes), target, &plan)
        });
        each.fold(Footprint::default(), Footprint::max)
    }

    pub fn memory_for(&self, target: &Target, phases: &[Phase]) -> MemorySize {
        target.memory_for(footprint(phases), self.fixed_bytes(spill(phases)))
    }

    /// The variants of kernels that the phases launch on a GPU, at any of their shapes.
    pub fn variants(&self, target: &Target, phases: &[Phase]) -> BTreeSet<Variant> {
        let uses = self.tasks.iter().zip(phases).filter(|_| !target.is_cpu());
        let uses = uses.flat_map(|((task, shapes), phase)| {
            self.with_texts(*task, shapes).into_iter().map(move |shape| (phase, shape))
        });
        let of = |(phase, shape): (&Phase, Shape)| {
            let device = target.dry();
            device.variants(|| {
                drop(self.measure_at(phase.task, &shape, target, &phase.plan, &device))
            })
        };
        Vec::from_iter(uses).into_par_iter().flat_map_iter(of).collect()
    }

    /// The seconds of one pass of a phase at its largest shape, or of one step, at measured speeds.
    pub fn seconds(&self, target: &Target, phase: &Phase, speeds: Speeds) -> f64 {
        let rates = target.rates.measured(speeds, phase.types.activations != target.dtype);
        let target = Target { rates, ..target.clone() };
        self.measure(phase.task, slice::from_ref(&phase.largest), &target, &phase.plan).seconds
    }

    /// Plans for the largest picture, then checks the others, and plans again for any that fails.
    /// A smaller picture may fragment the arena more, so none can be passed over.
    fn plan_task(
        &self,
        task: Task,
        shapes: &[Shape],
        target: &Target,
        budget: Budget,
        spill: Spill,
    ) -> Option<Phase> {
        let mut probes = vec![largest_by_area(shapes).clone()];
        loop {
            let (plan, _) =
                self.solve(task, &probes, target, |problem| search::fastest(problem, budget))?;
            let mut each = Vec::new();
            for group in shapes.rchunks(GROUP) {
                each.extend(self.measure_each(task, group, target, &plan));
                if !budget.holds(most(&each)) {
                    break;
                }
            }
            let footprint = most(&each);
            let largest = worst(&each, |footprint| (footprint.device, footprint.host));
            if budget.holds(footprint) {
                let types = self.types(task, target);
                return Some(Phase { task, types, plan, footprint, largest, spill });
            }
            // The plan fits the probes, so at least one of these is new.
            for shape in [largest, worst(&each, |footprint| (footprint.host, footprint.device))] {
                if !probes.contains(&shape) {
                    probes.push(shape);
                }
            }
        }
    }

    fn solve<R>(
        &self,
        task: Task,
        shapes: &[Shape],
        target: &Target,
        solver: impl FnOnce(&Problem) -> R,
    ) -> R {
        let limit: Option<fn(usize) -> Limit> = match task {
            Task::EncodeText => None,
            Task::EncodeImage | Task::Decode => Some(Limit::Bands),
            Task::Train | Task::Denoise => Some(Limit::Chunks),
        };
        // From 256 bytes a pixel, a quarter of the VAE's largest value, down to 4.
        let area = shapes[0].area().next_power_of_two();
        let bytes = [256, 64, 16, 4]
            .map(|each| each * area)
            .into_iter()
            .filter(|bytes| *bytes as u64 <= target.largest_buffer);
        solver(&Problem {
            batch: (task == Task::Train).then_some(self.batch),
            limits: [Limit::None]
                .into_iter()
                .chain(bytes.filter_map(|bytes| Some(limit?(bytes))))
                .collect(),
            rates: target.rates,
            overlaps: target.overlaps,
            device_optimizer: self.device_optimizer.is_some()
                && task == Task::Train
                && !target.shared,
            costs: &|micro_batch, limit| {
                self.stage_costs(task, &shapes[0], target, micro_batch, limit)
            },
            measure: &|plan| self.measure(task, shapes, target, plan),
        })
    }

    /// The most that `plan` takes at any of `shapes`.
    fn measure(&self, task: Task, shapes: &[Shape], target: &Target, plan: &Plan) -> Footprint {
        most(&self.measure_each(task, shapes, target, plan))
    }

    fn measure_each<'a>(
        &self,
        task: Task,
        shapes: &'a [Shape],
        target: &Target,
        plan: &Plan,
    ) -> Vec<Measured<'a>> {
        let at = |shape: &'a Shape| {
            let footprint = self.measure_at(task, shape, target, plan, &target.dry());
            (footprint.unwrap_or(Footprint::IMPOSSIBLE), shape)
        };
        shapes.par_iter().map(at).collect()
    }

    fn measure_at(
        &self,
        task: Task,
        shape: &Shape,
        target: &Target,
        plan: &Plan,
        device: &Device,
    ) -> Result<Footprint, DeviceError> {
        let pipeline = self.load(task, self.types(task, target), plan, device, &|| ());
        let loading = device.take_work();
        let is_full = !self.adapters.full.is_empty();
        self.rehearse(task, &pipeline, shape, plan.micro_batch, &mut [])?;

        let passes_in_step = if task == Task::Train { self.batch / plan.micro_batch } else { 1 };
        let seconds = target.rates.seconds(device.take_work()) * passes_in_step as f64;
        // A full fine-tune's weights change, so each step loads them again.
        let seconds = seconds
            + if is_full && task == Task::Train { target.rates.seconds(loading) } else { 0.0 };
        let read = pipeline.executor.bytes_read() * passes_in_step as u64;
        if plan.micro_batch > 1 {
            self.rehearse(task, &pipeline, shape, 1, &mut [])?;
        }
        Ok(Footprint {
            device: if target.is_cpu() { 0 } else { device.peak() },
            host: device.host().peak(),
            seconds,
            read,
        })
    }

    /// Each stage's costs, from one dry pass that keeps everything.
    fn stage_costs(
        &self,
        task: Task,
        shape: &Shape,
        target: &Target,
        micro_batch: usize,
        limit: Limit,
    ) -> Vec<StageCost> {
        let model = self.model(task);
        let types = self.types(task, target);
        let device = Target { largest_buffer: u64::MAX / 2, ..target.clone() }.dry();
        let ticks = RefCell::new(Vec::new());
        let held = Cell::new(0);
        let tick = || {
            let kept = device.in_use().saturating_sub(held.replace(device.in_use()));
            ticks.borrow_mut().push((kept, target.rates.seconds(device.take_work())));
        };

        let plan = Plan { limit, ..Plan::all_on_device(model.stages.len(), micro_batch) };
        let pipeline = self.load(task, types, &plan, &device, &tick);
        ticks.borrow_mut().clear();
        self.rehearse(task, &pipeline, shape, micro_batch, &mut [])
            .expect("a dry device with no limit refuses nothing");

        let adapters = |stage: &Stage| self.adapters.of_stage(stage.number?);
        let cost =
            |(index, (stage, (kept_bytes, forward_seconds))): (usize, (&Stage, _))| StageCost {
                weight_bytes: pipeline.executor.weight_bytes(index),
                adapter_bytes: adapters(stage).map_or(0, |(range, _)| 4 * range.len() as u64),
                kept_bytes,
                forward_seconds,
            };
        model.stages.iter().zip(ticks.take()).enumerate().map(cost).collect()
    }

    /// The encoders and the decoder run in f32: some of them overflow in f16, and cached
    /// encodings then serve every precision.
    fn types(&self, task: Task, target: &Target) -> Types {
        let activations =
            if matches!(task, Task::Train | Task::Denoise) { target.dtype } else { DType::F32 };
        let native = DType::ALL.map(|dtype| target.dtypes.contains(&dtype));
        Types { activations, native, quantize: self.quantize.map(Quantize::format) }
    }

    /// Host memory outside tensors.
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
        self.held + self.lists.in_memory(spill) + self.checkpoint.largest_read() + pictures as u64
    }
}

fn most(each: &[Measured]) -> Footprint {
    each.iter().map(|(footprint, _)| *footprint).fold(Footprint::default(), Footprint::max)
}

/// The shape whose footprint has the greatest `key`.
fn worst(each: &[Measured], key: fn(&Footprint) -> (u64, u64)) -> Shape {
    let worst = each.iter().max_by_key(|(footprint, _)| key(footprint));
    worst.expect("a task has a shape").1.clone()
}

fn largest_by_area(shapes: &[Shape]) -> &Shape {
    shapes.iter().max_by_key(|shape| shape.area()).expect("a task has a shape")
}
