//! Plans some work's tasks, by giving the planner what dry runs of them cost.

use std::collections::BTreeSet;

use lorakiln_shaders::Variant;
use lorakiln_shaders::plain::PIECE_BYTES;
use rayon::prelude::*;

use super::cost::{CostRates, Footprint};
use super::rehearsal::Rehearsal;
use super::search::{self, Budget, Problem};
use super::shape::Shape;
use super::spill::{Lists, Spill};
use super::target::{MemorySize, Target};
use super::workload::Task;
use crate::autograd::Types;
use crate::executor::Plan;
use crate::hardware::Engine;

/// The shapes that are measured between two looks at whether a plan still fits.
const GROUP: usize = 64;

/// The allowances that a piece of plain Burn work may have, and the most of a device's budget that
/// any but the smallest may take. Larger pieces are faster, until they crowd out the model.
const PIECES: [usize; 4] = [PIECE_BYTES, PIECE_BYTES / 4, PIECE_BYTES / 16, PIECE_BYTES / 64];
const PIECE_SHARE: u64 = 12;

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

/// Tasks that share a device, one after another.
pub trait Plannable {
    fn rehearsals(&self) -> Vec<Box<dyn Rehearsal + '_>>;

    /// Host memory outside tensors.
    fn fixed_bytes(&self, spill: Spill) -> u64;

    /// What it holds in memory or else on the disk.
    fn lists(&self) -> Lists {
        Lists::default()
    }

    /// The fastest plan for each task within `allowed`, if every task has one. Lists go to the disk
    /// only where no plan fits otherwise.
    fn plan(&self, target: &Target, allowed: MemorySize) -> Option<Vec<Phase>> {
        let tasks = self.rehearsals();
        let within =
            |spill: &Spill| plan_all(&tasks, target, allowed, self.fixed_bytes(*spill), *spill);
        let mut phases = self.lists().levels().iter().find_map(within)?;
        for Phase { footprint, spill, .. } in
            phases.iter_mut().filter(|phase| phase.task == Task::Train)
        {
            footprint.seconds += 2.0 * self.lists().on_disk(*spill) as f64 / CostRates::FILE;
        }
        Some(phases)
    }

    /// The least memory in which there is a plan.
    fn min_memory(&self, target: &Target) -> MemorySize {
        let fixed_bytes = self.lists().levels().iter().map(|spill| self.fixed_bytes(*spill)).min();
        target.memory_for(leanest(&self.rehearsals(), target), fixed_bytes.unwrap_or(0))
    }

    /// The variants of lorakiln's kernels that the phases launch on a GPU, at any of their shapes.
    fn variants(&self, target: &Target, phases: &[Phase]) -> BTreeSet<Variant> {
        // A dry run on Burn does not reach the kernels that it calls there.
        let target = &Target { engine: Engine::Native, ..target.clone() };
        let rehearsals = self.rehearsals();
        let uses = rehearsals.iter().zip(phases).filter(|_| !target.is_cpu());
        let uses = uses
            .flat_map(|(task, phase)| task.shapes().iter().map(move |shape| (task, phase, shape)));
        let variants =
            Vec::from_iter(uses).into_par_iter().flat_map_iter(|(task, phase, shape)| {
                let device = target.dry();
                device.variants(|| drop(task.measure(shape, target, &phase.plan, &device)))
            });
        variants.collect()
    }

    fn memory_for(&self, target: &Target, phases: &[Phase]) -> MemorySize {
        target.memory_for(footprint(phases), self.fixed_bytes(spill(phases)))
    }
}

fn plan_all(
    tasks: &[Box<dyn Rehearsal + '_>],
    target: &Target,
    allowed: MemorySize,
    fixed_bytes: u64,
    spill: Spill,
) -> Option<Vec<Phase>> {
    let within = |budget| -> Option<Vec<Phase>> {
        tasks.iter().map(|task| plan_task(&**task, target, budget, spill)).collect()
    };
    let fits = |phases: &[Phase]| {
        let usage = target.memory_for(footprint(phases), fixed_bytes);
        usage.ram <= allowed.ram && usage.vram <= allowed.vram
    };
    let mut budget = target.budget(allowed, fixed_bytes)?;
    let phases = within(budget)?;
    if fits(&phases) {
        return Some(phases);
    }

    // The arena and Burn's pools last the whole run, so the most that any phase takes of one adds
    // to what every phase takes of the others. Where that is too much, the memory is divided first.
    let leanest = leanest(tasks, target);
    let lasting = target.arena(leanest) + leanest.pools;
    let on_device = budget.device.checked_sub(lasting)?;
    let shared =
        budget.shared.map_or(Some(u64::MAX), |all| all.checked_sub(lasting + leanest.host));
    let mut spare = shared?;
    let wanted = footprint(&phases).pools;
    if wanted > 0 {
        let pools = wanted.clamp(leanest.pools, leanest.pools + on_device.min(spare) / 2);
        spare -= pools - leanest.pools;
        budget.pools = Some(pools);
        if let Some(phases) = within(budget).filter(|phases| fits(phases)) {
            return Some(phases);
        }
    }
    let host = leanest.host + spare / 4;
    within(Budget { device: budget.device.min(budget.shared? - host), host, ..budget })
}

fn leanest(tasks: &[Box<dyn Rehearsal + '_>], target: &Target) -> Footprint {
    let each = tasks.iter().map(|task| {
        let largest = [largest_by_area(task.shapes()).clone()];
        let (plan, _) = solve(&**task, &largest, target, PIECES[PIECES.len() - 1], |problem| {
            search::leanest(problem, target.shared)
        });
        most(&measure_each(&**task, task.shapes(), target, &plan))
    });
    each.fold(Footprint::default(), Footprint::max)
}

/// With the largest pieces that have a plan.
fn plan_task(task: &dyn Rehearsal, target: &Target, budget: Budget, spill: Spill) -> Option<Phase> {
    let (smallest, larger) = PIECES.split_last()?;
    let is_plain = target.engine == Engine::Burn || task.has_plain_layers();
    let larger =
        larger.iter().filter(|bytes| is_plain && **bytes as u64 * PIECE_SHARE <= budget.device);
    larger.chain([smallest]).find_map(|bytes| plan_shapes(task, target, budget, *bytes, spill))
}

/// Plans for the largest picture, then checks the others, and plans again for any that fails.
/// A smaller picture may fragment the arena more, so none can be passed over.
fn plan_shapes(
    task: &dyn Rehearsal,
    target: &Target,
    budget: Budget,
    piece_bytes: usize,
    spill: Spill,
) -> Option<Phase> {
    let mut probes = vec![largest_by_area(task.shapes()).clone()];
    loop {
        let (plan, _) =
            solve(task, &probes, target, piece_bytes, |problem| search::fastest(problem, budget))?;
        let mut each = Vec::new();
        for group in task.shapes().rchunks(GROUP) {
            each.extend(measure_each(task, group, target, &plan));
            if !budget.holds(most(&each)) {
                break;
            }
        }
        let footprint = most(&each);
        let largest = worst(&each, |footprint| (footprint.device, footprint.host));
        if budget.holds(footprint) {
            let types = task.types(target);
            return Some(Phase { task: task.task(), types, plan, footprint, largest, spill });
        }
        // The plan fits the probes, so at least one of these is new.
        let of_host = worst(&each, |footprint| (footprint.host, footprint.device));
        for shape in [largest, of_host, worst(&each, |footprint| (footprint.pools, 0))] {
            if !probes.contains(&shape) {
                probes.push(shape);
            }
        }
    }
}

fn solve<R>(
    task: &dyn Rehearsal,
    shapes: &[Shape],
    target: &Target,
    piece_bytes: usize,
    solver: impl FnOnce(&Problem) -> R,
) -> R {
    let has_kernels = target.engine == Engine::Native && !target.shared;
    solver(&Problem {
        batch: task.batch(),
        limits: task.limits(&shapes[0], target),
        piece_bytes,
        rates: target.rates,
        overlaps: target.overlaps,
        device_optimizer: task.has_device_optimizer() && has_kernels,
        streams_gradient: task.streams_gradient(),
        may_copy_weights: task.may_copy_weights(),
        costs: &|micro_batch, limit| task.stage_costs(&shapes[0], target, micro_batch, limit),
        measure: &|plan| most(&measure_each(task, shapes, target, plan)),
    })
}

fn measure_each<'a>(
    task: &dyn Rehearsal,
    shapes: &'a [Shape],
    target: &Target,
    plan: &Plan,
) -> Vec<Measured<'a>> {
    let at = |shape: &'a Shape| {
        let footprint = task.measure(shape, target, plan, &target.dry());
        (footprint.unwrap_or(Footprint::IMPOSSIBLE), shape)
    };
    shapes.par_iter().map(at).collect()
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
