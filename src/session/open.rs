//! A device that holds its memory and has passed its self-check.

use std::cell::Cell;

use lorakiln_shaders::check::Fault;

use super::placement::{Caps, Placement, Request};
use super::work::Placeable;
use crate::device::{Checker, Records};
use crate::error::{Error, ErrorKind, Result, from_device};
use crate::event::Event;
use crate::hardware::{DeviceName, Engine, Precision};
use crate::pipeline::{LiveWeights, Pipeline};
use crate::planner::{MemorySize, Phase, Task, Workload};

/// What the user is told when the native engine has failed on a card.
pub const ON_BURN: &str = "going on with the Burn engine on the same device, which is slower";

pub struct Session<'a, W = Workload<'a>> {
    pub request: Request<'a, W>,
    pub placement: Placement,
    /// The most memory in which planning again was found to bring nothing.
    considered: Cell<MemorySize>,
}

impl<'a, W: Placeable> Session<'a, W> {
    /// Places the work, shows the placement to `placed`, and takes its memory. A GPU that fails
    /// its self-check is tried in f32, then on Burn, and then gives way to the next device. A
    /// precision, an engine or a device that was named is kept.
    pub fn open(
        mut request: Request<'a, W>,
        placed: impl Fn(&Request<'a, W>, &Placement),
    ) -> Result<Self> {
        loop {
            let placement = request.place()?;
            placed(&request, &placement);
            let name = placement.target.name;
            let may_try_f32 = request.hardware.precision == Precision::Auto
                && placement.target.precision() != Precision::F32;
            let may_try_burn = request.hardware.engine == Engine::Auto
                && placement.target.engine == Engine::Native;
            // A device that failed outright may only have been reset, so a supervisor tries again.
            let unfit = |kind| {
                kind == ErrorKind::Unsound || kind == ErrorKind::Device && !request.supervised
            };
            match Self::checked(request.clone(), placement) {
                Err(error) if unfit(error.kind()) && may_try_f32 => {
                    (request.report)(Event::notice(format!("{error}; trying it in f32")));
                    request.only_f32.push(name);
                }
                Err(error) if unfit(error.kind()) && may_try_burn => {
                    (request.report)(Event::notice(format!("{error}; {ON_BURN}")));
                    request.only_f32.retain(|other| *other != name);
                    request.on_burn.push(name);
                }
                Err(error)
                    if unfit(error.kind())
                        && request.hardware.device.is_none()
                        && name != DeviceName::CPU =>
                {
                    (request.report)(Event::notice(format!("{error}; it will not be used")));
                    request.avoid.push(name);
                }
                result => return result,
            }
        }
    }

    /// Takes a placement's memory and runs the self-check. Wrong results are [`ErrorKind::Unsound`].
    pub fn checked(request: Request<'a, W>, placement: Placement) -> Result<Self> {
        let session = Self::unchecked(request, placement)?;
        let Placement { gpu, device, target, .. } = &session.placement;
        let demands = session.request.workload.demands(&session.placement);

        let count = Cell::new(0);
        let report = session.request.report;
        let tick = || {
            count.update(|count| count + 1);
            report(Event::progress("checking kernels", count.get(), 0))
        };
        let checker = Checker::new(gpu.as_ref(), device, Records::Used, &tick);
        let verdict = checker.check(demands, &|rejected| report(Event::notice(rejected)));
        match verdict {
            Ok(()) => Ok(session),
            Err(Fault::Failed { error, .. }) => Err(from_device(error)),
            Err(fault) => {
                let on = if target.engine == Engine::Burn { " on Burn" } else { "" };
                Err(Error::device(format!("{} failed its self-check{on}: {fault}", target.name))
                    .of_kind(ErrorKind::Unsound))
            }
        }
    }

    /// For rehearsals, whose values are ignored. The paths are chosen as for a run where that can
    /// be done, and are otherwise all on.
    pub fn for_rehearsal(request: Request<'a, W>, placement: Placement) -> Result<Self> {
        let session = Self::unchecked(request, placement)?;
        let Placement { gpu, device, paths, target, .. } = &session.placement;
        Checker::new(gpu.as_ref(), device, Records::Read, &|| ()).rehearse(target.dtype, paths);
        Ok(session)
    }

    fn unchecked(request: Request<'a, W>, placement: Placement) -> Result<Self> {
        placement.device.reserve(placement.arena()).map_err(from_device)?;
        placement.device.reserve_pools(placement.pools()).map_err(from_device)?;
        let considered =
            placement.passed_over.as_ref().map_or(placement.budget, |(_, budget)| *budget);
        Ok(Self { request, placement, considered: Cell::new(considered) })
    }

    /// The GPU memory held: by the driver's account where it gives one, and at least the arena
    /// and Burn's pools.
    pub fn vram_held(&self) -> u64 {
        let by_driver = self
            .placement
            .gpu
            .as_ref()
            .filter(|_| !self.placement.target.shared)
            .and_then(|gpu| gpu.memory()?.ours);
        let Placement { device, driver_bytes, .. } = &self.placement;
        let pools = if self.placement.pools() > 0 { device.pools_held() } else { 0 };
        by_driver.unwrap_or(0).max(self.placement.arena() + pools + driver_bytes)
    }

    /// Whether a GPU or memory has come back that would allow clearly faster training.
    /// Once the run has `settled`, what earlier failures taught no longer counts.
    pub fn could_be_faster(&self, settled: bool) -> bool {
        let caps = if settled { Caps::NONE } else { self.request.caps };
        let Placement { gpu, target, usage, passed_over, .. } = &self.placement;
        if target.is_cpu() && passed_over.is_none() && self.request.had_gpu {
            return settled && self.request.gpus().is_ok_and(|gpus| !gpus.is_empty());
        }

        let gpu = gpu.as_ref().or(passed_over.as_ref().map(|(gpu, _)| gpu));
        let budget =
            Request { caps, ..self.request.clone() }.available(gpu, *usage).min(caps.soft_limit);
        let then = self.considered.get();
        let grew = |now: u64, then: u64| now > then + then / 8;
        if !(gpu.is_some() && grew(budget.vram, then.vram) || grew(budget.ram, then.ram)) {
            return false;
        }
        self.considered.set(budget);

        let on_gpu = passed_over.as_ref().and_then(|(gpu, _)| self.request.target(gpu, None).ok());
        if on_gpu.is_some_and(|target| self.request.workload.plan(&target, budget).is_some()) {
            return true;
        }
        let seconds = |phases: &[Phase]| -> f64 {
            let training = phases.iter().filter(|phase| phase.task == Task::Train);
            training.map(|phase| phase.footprint.seconds).sum()
        };
        let phases = self.request.workload.plan(target, budget);
        phases.is_some_and(|phases| seconds(&phases) < 0.9 * seconds(&self.placement.phases))
    }
}

impl Session<'_> {
    /// Loads the model for one task. Drop it before loading another.
    pub fn load<'b>(&'b self, task: Task, tick: &'b dyn Fn()) -> Pipeline<'b> {
        self.load_trained(task, &[], tick)
    }

    /// The same with the run's `values`, which a full fine-tune's weights are read from.
    pub fn load_trained<'b>(
        &'b self,
        task: Task,
        values: &'b [f32],
        tick: &'b dyn Fn(),
    ) -> Pipeline<'b> {
        self.load_weights(task, self.request.workload.weights(values), tick)
    }

    /// The same for drawing, which as a rule leaves the base LoRAs out.
    pub fn load_to_draw<'b>(
        &'b self,
        task: Task,
        values: &'b [f32],
        tick: &'b dyn Fn(),
    ) -> Pipeline<'b> {
        let mut weights = self.request.workload.weights(values);
        weights.mutes_base = !weights.checkpoint.base.are_drawn;
        self.load_weights(task, weights, tick)
    }

    fn load_weights<'b>(
        &'b self,
        task: Task,
        mut weights: LiveWeights<'b>,
        tick: &'b dyn Fn(),
    ) -> Pipeline<'b> {
        let Phase { types, plan, .. } = self.placement.phase(task);
        let workload = &self.request.workload;
        weights.bypasses_guidance = task == Task::Train && workload.bypasses_guidance;
        let model = workload.model(task);
        Pipeline::load(weights, model, *types, plan, &self.placement.device, tick)
    }
}
