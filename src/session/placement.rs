//! Chooses the device and the plans for a workload, from the memory that is free now.

use lorakiln_shaders::{Card, Device, FastPath};
use serde::{Deserialize, Serialize};

use super::work::Placeable;
use crate::config::Fallback;
use crate::device::Gpu;
use crate::error::{Error, ErrorKind, Result};
use crate::event::Event;
use crate::hardware::{Backend, DeviceName, Engine, Hardware, Precision};
use crate::planner::{FIRST_BLOCK, MemorySize, Phase, Spill, Target, Task, Workload, phases};
use crate::size::{MIB, describe};
use crate::{cancel, device};

/// What cuBLASLt and recorded launches are allowed, on the device and on the host alike. The driver
/// gives them their memory, outside the arena.
const EXTRAS: u64 = 512 * MIB;
/// On CUDA that much is set aside for them, unless the plan would then be slower by more than this.
const MAX_EXTRAS_SLOWDOWN: f64 = 1.05;

/// What failures have taught about memory, beyond what the drivers say.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Caps {
    /// The GPU has refused more than this.
    pub vram: u64,
    /// A soft limit, which is passed only if no plan fits within it.
    pub soft_limit: MemorySize,
}

impl Caps {
    pub const NONE: Self = Self { vram: MemorySize::ENDLESS.vram, soft_limit: MemorySize::ENDLESS };
}

#[derive(Clone)]
pub struct Request<'a, W = Workload<'a>> {
    pub workload: W,
    pub hardware: &'a Hardware,
    pub fallback: Fallback,
    pub caps: Caps,
    /// GPUs that have proved unusable.
    pub avoid: Vec<DeviceName>,
    /// GPUs that have failed their self-check in a narrower type.
    pub only_f32: Vec<DeviceName>,
    /// GPUs on which the native engine has failed.
    pub on_burn: Vec<DeviceName>,
    /// Whether a supervisor will try again after a failure.
    pub supervised: bool,
    /// Whether this run has had a GPU. If there is none now, it may come back.
    pub had_gpu: bool,
    /// Whether to do without cuBLASLt and recorded launches, as after any failure.
    pub plain: bool,
    /// Whether `--vram` describes a card to plan for, rather than limiting the real one.
    pub imagine: bool,
    pub report: &'a dyn Fn(Event),
    /// Called with each GPU before it is opened.
    pub opening: &'a dyn Fn(DeviceName),
}

/// A device, open but holding no memory yet, and the plans that fit it.
pub struct Placement {
    /// `None` for the CPU, and for an imagined card.
    pub gpu: Option<Gpu>,
    pub device: Device,
    pub target: Target,
    pub phases: Vec<Phase>,
    /// What the plans were allowed, and what they take.
    pub budget: MemorySize,
    pub usage: MemorySize,
    /// The faster paths to try.
    pub paths: Vec<FastPath>,
    /// What opening the GPU cost, beyond our slack.
    pub driver_bytes: u64,
    /// The GPU that had too little memory, and the memory that there was.
    pub passed_over: Option<(Gpu, MemorySize)>,
}

impl<'a, W: Placeable> Request<'a, W> {
    /// A request that may fall back to the CPU only if no device was named.
    pub fn new(workload: W, hardware: &'a Hardware, report: &'a dyn Fn(Event)) -> Self {
        let fallback = if hardware.device.is_none() { Fallback::Cpu } else { Fallback::Stop };
        Self {
            workload,
            hardware,
            fallback,
            caps: Caps::NONE,
            avoid: Vec::new(),
            only_f32: Vec::new(),
            on_burn: Vec::new(),
            supervised: false,
            had_gpu: false,
            plain: false,
            imagine: false,
            report,
            opening: &|_| (),
        }
    }

    /// An error of the kind [`ErrorKind::OutOfMemory`] means that waiting may help.
    pub fn place(&self) -> Result<Placement> {
        let gpus = self.gpus()?;

        let mut out_of_memory = None;
        let imagined = self
            .hardware
            .vram
            .filter(|_| self.imagine && gpus.is_empty() && self.hardware.device.is_none());
        if let Some(vram) = imagined {
            let target = self.on_engine(Target::imagined(self.hardware.precision));
            let budget = MemorySize { vram, ram: self.ram(0) };
            match self.fit(None, target.dry(), &target, budget) {
                Some(placement) => return Ok(placement),
                None => out_of_memory = Some((None, target, budget)),
            }
        }

        let may_move_on = self.hardware.device.is_none() || self.had_gpu;
        for gpu in gpus {
            // WGSL is there for a card whose own backend is faulty. It has no more memory.
            if out_of_memory.is_some() && gpu.name.backend == Backend::WebGpu {
                continue;
            }
            match self.try_gpu(&gpu) {
                Ok(Ok(placement)) => return Ok(placement),
                Ok(Err((target, budget))) => {
                    out_of_memory = out_of_memory.or(Some((Some(gpu), target, budget)))
                }
                Err(error) if error.kind() == ErrorKind::Device && may_move_on => {
                    (self.report)(Event::notice(error))
                }
                Err(error) => return Err(error),
            }
        }
        self.fall_back(out_of_memory)
    }

    /// The GPUs to try, best first.
    pub fn gpus(&self) -> Result<Vec<Gpu>> {
        let (gpus, notices) = match device::candidates(self.hardware.device) {
            Err(_) if self.had_gpu => Default::default(),
            found => found?,
        };
        notices.into_iter().for_each(|notice| (self.report)(Event::notice(notice)));
        Ok(gpus.into_iter().filter(|gpu| !self.avoid.contains(&gpu.name)).collect())
    }

    /// The memory that a GPU, or else the CPU, could be given if we let go of what we hold.
    pub fn available(&self, gpu: Option<&Gpu>, held: MemorySize) -> MemorySize {
        let free =
            gpu.and_then(Gpu::memory).map(|memory| (memory.free + held.vram).min(memory.total));
        // The desktop and other programs go on allocating.
        let free = free.map_or(MemorySize::ENDLESS.vram, |free| free - (free / 16).min(512 * MIB));
        let limit = self.hardware.vram.unwrap_or(u64::MAX).min(self.caps.vram);
        MemorySize {
            vram: if self.imagine && self.hardware.vram.is_some() {
                limit
            } else {
                limit.min(free)
            },
            ram: self.ram(held.ram),
        }
    }

    pub fn target(&self, gpu: &Gpu, card: Option<&Card>) -> Result<Target> {
        let precision = if self.only_f32.contains(&gpu.name) {
            Precision::F32
        } else {
            self.hardware.precision
        };
        Ok(self.on_engine(self.workload.suit(Target::gpu(gpu, card, precision)?, precision)))
    }

    fn on_engine(&self, target: Target) -> Target {
        let has_failed = self.on_burn.contains(&target.name);
        Target {
            engine: if has_failed { Engine::Burn } else { self.hardware.engine.first() },
            ..target
        }
    }

    fn ram(&self, held: u64) -> u64 {
        let free = device::free_ram() + held;
        let limit = self.hardware.ram.unwrap_or(u64::MAX).min(MemorySize::ENDLESS.ram);
        if self.imagine && self.hardware.ram.is_some() {
            limit
        } else {
            limit.min(free - free / 16)
        }
    }

    /// A placement on `gpu`, or the memory in which none was found.
    fn try_gpu(&self, gpu: &Gpu) -> Result<Result<Placement, (Target, MemorySize)>> {
        let before = gpu.memory();
        let unopened = self.target(gpu, None)?;
        let mut budget = self.available(Some(gpu), MemorySize { vram: 0, ram: 0 });
        if unopened.budget(budget, 0).is_none() {
            return Ok(Err((unopened, budget)));
        }

        (self.opening)(gpu.name);
        let card: Card = match gpu.open() {
            Err(error) if error.kind() == ErrorKind::OutOfMemory => {
                return Ok(Err((unopened, MemorySize { vram: 0, ..budget })));
            }
            opened => opened?,
        };
        let target = self.target(gpu, Some(&card))?;

        let taken = before.zip(gpu.memory()).map_or(0, |(before, after)| {
            match before.ours.zip(after.ours) {
                Some((before, after)) => after.saturating_sub(before),
                None => before.free.saturating_sub(after.free),
            }
        });
        // wgpu's first block is part of our slack, and the rest is the driver's.
        let driver_bytes = taken.saturating_sub(FIRST_BLOCK);
        budget = budget.min(
            self.available(Some(gpu), MemorySize { vram: taken - driver_bytes, ram: budget.ram }),
        );
        let placement =
            self.fit(Some(gpu.clone()), target.on_engine(Device::gpu(card)), &target, budget);
        Ok(placement
            .map(|placement| Placement { driver_bytes, ..placement })
            .ok_or((target, budget)))
    }

    fn fit(
        &self,
        gpu: Option<Gpu>,
        device: Device,
        target: &Target,
        budget: MemorySize,
    ) -> Option<Placement> {
        let plan = |budget: MemorySize| Some((budget, self.workload.plan(target, budget)?));
        let preferred = match self.caps.soft_limit {
            MemorySize::ENDLESS => budget,
            soft_limit => budget.min(soft_limit.max(self.workload.min_memory(target))),
        };
        let (budget, phases) = if preferred == budget {
            plan(budget)
        } else {
            plan(preferred).or_else(|| plan(budget))
        }?;

        let is_wanted = |path: &FastPath| gpu.as_ref().is_some_and(|gpu| gpu.wants(*path));
        let with_extras =
            gpu.as_ref().and_then(|gpu| self.with_extras(gpu, target, budget, &phases));
        let extras = if with_extras.is_some() { EXTRAS } else { 0 };
        let paths = FastPath::ALL.into_iter().filter(is_wanted);
        let paths = paths.filter(|path| extras > 0 || !FastPath::EXTRAS.contains(path)).collect();
        let phases = with_extras.unwrap_or(phases);

        let MemorySize { vram, ram } = self.workload.memory_for(target, &phases);
        Some(Placement {
            gpu,
            device,
            target: target.clone(),
            phases,
            budget,
            usage: MemorySize { vram: vram + extras, ram: ram + extras },
            paths,
            driver_bytes: 0,
            passed_over: None,
        })
    }

    /// Plans that leave room for [`EXTRAS`], if training is to have them. `best` sets none aside.
    fn with_extras(
        &self,
        gpu: &Gpu,
        target: &Target,
        budget: MemorySize,
        best: &[Phase],
    ) -> Option<Vec<Phase>> {
        let step = |phases: &[Phase]| {
            Some(phases.iter().find(|phase| phase.task == Task::Train)?.footprint.seconds)
        };
        let is_wanted =
            !self.plain && target.engine == Engine::Native && gpu.wants(FastPath::Replay);
        let fastest = step(best).filter(|_| is_wanted)?;
        let rest = MemorySize {
            vram: budget.vram.saturating_sub(EXTRAS),
            ram: budget.ram.saturating_sub(EXTRAS),
        };
        let usage = self.workload.memory_for(target, best);
        let is_cuda = gpu.name.backend == Backend::Cuda;
        if usage.min(rest) == usage || is_cuda && gpu.insists_on(FastPath::Replay) {
            return Some(best.into());
        }
        // Elsewhere there is no library, and a recording saves too little.
        let phases = is_cuda.then(|| self.workload.plan(target, rest))??;
        (step(&phases)? <= MAX_EXTRAS_SLOWDOWN * fastest).then_some(phases)
    }

    fn fall_back(
        &self,
        out_of_memory: Option<(Option<Gpu>, Target, MemorySize)>,
    ) -> Result<Placement> {
        let shortage = out_of_memory
            .as_ref()
            .map(|(gpu, target, budget)| self.shortage(gpu.as_ref(), target, *budget));
        let gone = || Error::device("the GPU has gone away").of_kind(ErrorKind::OutOfMemory);
        let shortage = shortage.or_else(|| self.had_gpu.then(gone));
        let asked_for = self.hardware.device == Some(DeviceName::CPU);
        match shortage {
            Some(error) if self.fallback != Fallback::Cpu => return Err(error),
            None if self.fallback != Fallback::Cpu && !asked_for => return Err(device::no_gpu()),
            _ => {}
        }

        let target = self.on_engine(Target::cpu(self.hardware.precision));
        let budget = MemorySize { vram: 0, ram: self.ram(0) };
        let placement = self
            .fit(None, target.on_engine(Device::cpu()), &target, budget)
            .ok_or_else(|| self.too_large(&target, budget))?;
        match shortage {
            Some(error) => (self.report)(Event::notice(format!(
                "{error}; running on the CPU, which is much slower"
            ))),
            None if !asked_for => {
                (self.report)(Event::notice("no usable GPU was found; running on the CPU"))
            }
            None if self.hardware.vram.is_some() => (self.report)(Event::notice(
                "--vram has no effect on the CPU; --ram limits its memory",
            )),
            None => {}
        }
        Ok(Placement {
            passed_over: out_of_memory.and_then(|(gpu, _, budget)| Some((gpu?, budget))),
            ..placement
        })
    }

    fn shortage(&self, gpu: Option<&Gpu>, target: &Target, budget: MemorySize) -> Error {
        let needed = self.workload.min_memory(target);
        let name = target.name;
        let vram_limit = gpu
            .and_then(Gpu::memory)
            .map_or(budget.vram, |memory| memory.total)
            .min(self.hardware.vram.unwrap_or(u64::MAX));
        if needed.vram >= MemorySize::ENDLESS.vram {
            let message = format!(
                "{name} has no buffer large enough for this work: its largest is {}",
                describe(target.largest_buffer)
            );
            Error::input(message, "use smaller pictures, or --precision f16")
        } else if needed.vram > budget.vram {
            let message = format!(
                "this work needs at least {} on {name}, and may have {}",
                describe(needed.vram),
                describe(budget.vram)
            );
            let error = Error::input(
                message,
                "close other programs that use the GPU, raise --vram, or use the CPU",
            );
            // Another program may give memory back, but the user's own limit will not move.
            if needed.vram <= vram_limit || self.hardware.vram.is_none() {
                error.of_kind(ErrorKind::OutOfMemory)
            } else {
                error
            }
        } else {
            self.too_large(target, budget)
        }
    }

    /// The refusal for a host that is too small, with what would fit instead.
    fn too_large(&self, target: &Target, budget: MemorySize) -> Error {
        let needed = self.workload.min_memory(target).ram;
        let smaller = self.workload.smaller(target, budget.ram);
        let instead = smaller.map(|remedy| format!(", or {remedy}")).unwrap_or_default();
        Error::input(
            format!(
                "on {} this work needs at least {} of host memory, and may have {}",
                target.name,
                describe(needed),
                describe(budget.ram)
            ),
            format!(
                "it would fit in {}: close other programs or raise --ram{instead}",
                describe(needed)
            ),
        )
    }
}

impl Placement {
    pub fn phase(&self, task: Task) -> &Phase {
        self.phases
            .iter()
            .find(|phase| phase.task == task)
            .expect("every task of the workload is planned")
    }

    /// For an executor to call after each stage. A pass on the CPU may take minutes, so once the call
    /// has been cancelled the device is made to fail, which skips the rest of the pass.
    pub fn heed_cancel(&self) {
        if cancel::check().is_err() {
            self.device.refuse_allocation(self.device.allocations());
        }
    }

    pub fn spill(&self) -> Spill {
        phases::spill(&self.phases)
    }

    /// Whether it is the CPU, or a GPU that is only emulated.
    pub fn is_slow(&self) -> bool {
        self.gpu.as_ref().is_none_or(Gpu::emulates)
    }

    pub fn arena(&self) -> u64 {
        self.target.arena(phases::footprint(&self.phases))
    }

    /// What Burn's pools are allowed.
    pub fn pools(&self) -> u64 {
        phases::footprint(&self.phases).pools
    }
}
