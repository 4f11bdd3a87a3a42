//! Benchmarks on made-up weights: a whole training step, and attention alone.

use std::time::Instant;

use lorakiln_shaders::attention::Attention;
use lorakiln_shaders::{DType, Device, DeviceError, Tensor, Totals, layout};
use serde::Serialize;

use crate::adapters::Adapters;
use crate::checkpoint::Checkpoint;
use crate::config::{Quantize, TrainConfig, check_range, check_side};
use crate::diffusion::Example;
use crate::error::{Error, Result, from_device};
use crate::event::Event;
use crate::families::{Architecture, FAMILIES, Preset, Scale};
use crate::hardware::{DeviceName, Engine, Hardware};
use crate::models::{DenoiserInput, Size};
use crate::planner::{Footprint, Target, Task, Workload};
use crate::random;
use crate::session::{Placeable, Placement, Request, Session};
use crate::train::optimizer::{self, Optimizer, tensor_shapes};
use crate::train::{AdapterTrainer, LossScale, targets};

#[derive(Debug, Serialize)]
pub struct Timing {
    pub device: DeviceName,
    pub engine: Engine,
    /// The median, after warming up.
    pub seconds_per_step: f64,
    pub peak_vram_bytes: u64,
    /// The most that tensors took on the device, or on the CPU in the host's memory, with what
    /// Burn was allowed.
    pub peak_tensor_bytes: u64,
    /// The rest is for one step.
    pub flops: f64,
    /// What the host sent to a GPU. A recording of many counts as one.
    pub launches: u64,
    pub waits: u64,
    /// Between the host and the device.
    pub moved_bytes: u64,
    /// From one more step, in which each call is timed alone. The slowest is first.
    pub breakdown: Vec<KernelTiming>,
    /// What the breakdown leaves of a step: the host's own work, and gaps between launches.
    pub idle_seconds: f64,
}

/// One kind of kernel or copy.
#[derive(Debug, Serialize)]
pub struct KernelTiming {
    pub name: &'static str,
    pub calls: u64,
    pub seconds: f64,
    pub flops: f64,
    pub bytes: f64,
}

/// Times the step of a rank 16 LoRA on a published model, with its encodings cached. With `blocks`,
/// its denoiser has only so many of each kind.
pub fn step(
    preset: &'static Preset,
    pixels: usize,
    batch: usize,
    blocks: Option<usize>,
    quantize: Option<Quantize>,
    hardware: &Hardware,
    report: &dyn Fn(Event),
) -> Result<Timing> {
    let checkpoint = Checkpoint::made_up(shortened(preset, blocks)?);
    let architecture = &checkpoint.architecture;
    let size = [pixels; 2];
    check_side("the size", pixels, architecture.side_multiple())?;
    check_range("--batch", batch, 1..=4096)?;
    let adapters = targets::choose(&TrainConfig::new("", "", ""), &checkpoint)?;
    let workload = Workload {
        batch,
        quantize,
        held: 16 * adapters.len() as u64,
        device_optimizer: Some(optimizer::spec(&Default::default(), &adapters)),
        ..Workload::new(&checkpoint, &adapters, &[Task::Train], &[size])
    };
    let announce = |request: &Request, placement: &Placement| {
        for line in placement.forecast(request, 0, Vec::new()).description {
            report(Event::notice(line));
        }
    };
    let session = Session::open(Request::new(workload, hardware, report), announce)?;

    let examples: Vec<_> =
        (0..batch).map(|index| made_up_example(architecture, size, index)).collect();
    let options = Default::default();
    let pipeline = session.load(Task::Train, &|| ());
    let mut optimizer = Optimizer::new(
        adapters.first_values(0, &|weight, axis| checkpoint.norms(weight, axis)),
        &options,
        &tensor_shapes(&adapters),
    );
    let mut scale = LossScale::default();
    let mut trainer = AdapterTrainer::new(&pipeline, &adapters, &options, &optimizer);
    let rates = [(0..adapters.len(), 1e-4)];
    time(&session, || {
        trainer.step(&mut optimizer, &mut scale, &examples, &rates, &|| Ok(())).map(drop)
    })
}

fn shortened(preset: &'static Preset, blocks: Option<usize>) -> Result<Architecture> {
    let mut architecture = preset.architecture(Scale::Published);
    let Some(count) = blocks else { return Ok(architecture) };
    check_range("--blocks", count, 1..=4096)?;
    if !architecture.networks.keep_blocks(count) {
        let message = format!("the denoiser of {} is not a stack of like blocks", preset.name);
        return Err(Error::input(message, "leave --blocks out"));
    }
    Ok(architecture)
}

/// Random latents, noise and text, which differ with `index`.
pub fn made_up_example(architecture: &Architecture, size: Size, index: usize) -> Example {
    let normal =
        |purpose: &str, count| random::normal(&mut random::generator(0, purpose, &[index]), count);
    let latents = architecture.latents(size);
    let text = architecture.made_up_text(&vec![2 + index; 1 + index % 5], normal);
    let input = DenoiserInput {
        timestep: (500 + 30 * index % 500) as f32,
        ..DenoiserInput::new(size, text)
    };
    Example::noised(
        &architecture.schedule,
        input,
        &normal("latents", latents),
        &normal("noise", latents),
    )
}

/// Times the self-attention of a UNet's finest level, 8 heads of 40, forward and backward.
pub fn attention(
    tokens: usize,
    batch: usize,
    hardware: &Hardware,
    report: &dyn Fn(Event),
) -> Result<Timing> {
    check_range("the number of tokens", tokens, 1..=1 << 20)?;
    check_range("--batch", batch, 1..=4096)?;
    let shape = [batch, tokens, 320];
    let stand_in = StandIn::new()?;
    let session = stand_in.open(hardware, report, |target, budget| {
        let dry = target.dry();
        let attended = attend(&inputs(&dry, shape, target.dtype));
        if let Some(taken) = attended.ok().and_then(|()| within(target, &dry, budget)) {
            return Ok(taken);
        }
        let message = format!("attention over {tokens} tokens does not fit {}", target.name);
        Err(Error::input(message, "give fewer tokens"))
    })?;

    let inputs = inputs(&session.placement.device, shape, session.placement.target.dtype);
    time(&session, || attend(&inputs).map_err(from_device))
}

/// The smallest training. It stands in for work on single kernels, so that the device is chosen,
/// checked and tuned as for a run.
pub(super) struct StandIn {
    checkpoint: Checkpoint,
    adapters: Adapters,
}

impl StandIn {
    pub fn new() -> Result<Self> {
        let checkpoint = Checkpoint::made_up(FAMILIES[0].presets[0].architecture(Scale::Tiny));
        let adapters = targets::choose(&TrainConfig::new("", "", ""), &checkpoint)?;
        Ok(Self { checkpoint, adapters })
    }

    /// `needed` is given the budget for tensors, in bytes, and returns what they will take.
    pub fn open<'a>(
        &'a self,
        hardware: &'a Hardware,
        report: &'a dyn Fn(Event),
        needed: impl FnOnce(&Target, u64) -> Result<Footprint>,
    ) -> Result<Session<'a>> {
        let workload = Workload::new(&self.checkpoint, &self.adapters, &[Task::Train], &[[16; 2]]);
        let request = Request::new(workload, hardware, report);
        let mut placement = request.place()?;
        let Placement { target, budget, usage, .. } = &placement;
        let budget = match target.is_cpu() {
            true => budget.ram.saturating_sub(usage.ram),
            false => budget.vram.saturating_sub(usage.vram) + placement.arena() + placement.pools(),
        };
        let needed = needed(target, budget)?;
        let footprint = &mut placement.phases[0].footprint;
        *footprint = footprint.max(needed);
        Session::checked(request, placement)
    }
}

/// What a dry run has taken, if that is within `budget`.
pub(super) fn within(target: &Target, dry: &Device, budget: u64) -> Option<Footprint> {
    let taken = target.footprint(dry);
    (dry.status().is_ok() && dry.peak() + taken.pools <= budget).then_some(taken)
}

/// Queries, keys, values, and the result's gradient.
fn inputs(device: &Device, shape: [usize; 3], dtype: DType) -> [Tensor; 4] {
    let values = |which| {
        random::normal(&mut random::generator(0, "attention", &[which]), shape.iter().product())
    };
    [0, 1, 2, 3].map(|which| {
        Tensor::from_bytes(device, &shape, dtype, |bytes| dtype.encode(&values(which), bytes))
    })
}

fn attend(inputs: &[Tensor; 4]) -> Result<(), DeviceError> {
    let [q, k, v, grad] = inputs.clone();
    let attention = Attention { q, k, v, heads: 8, causal: false, bias: None };
    let [.., last] = attention.backward(&attention.forward(), &grad);
    layout::narrow(&last, 1, 0..1).read().map(drop)
}

/// Times `run` as the PyTorch benchmark does: of 11 runs on a GPU the last 8 count, and of 3 on the
/// CPU the last 2.
pub(super) fn time<W: Placeable>(
    session: &Session<W>,
    mut run: impl FnMut() -> Result,
) -> Result<Timing> {
    let Placement { target, device, .. } = &session.placement;
    let report = session.request.report;
    let (warmup, runs) = if session.placement.is_slow() { (1, 3) } else { (3, 11) };
    let mut times = Vec::new();
    for index in 0..runs {
        report(Event::progress("timing", index, runs + 1));
        device.take_work();
        let start = Instant::now();
        run()?;
        if index >= warmup {
            times.push(start.elapsed().as_secs_f64());
        }
    }
    times.sort_by(f64::total_cmp);
    let seconds_per_step = times[times.len() / 2 - 1].midpoint(times[times.len() / 2]);
    let work = device.take_work();

    report(Event::progress("timing", runs, runs + 1));
    let (result, profile) = device.profile(run);
    result?;
    let share = |(name, Totals { calls, seconds, flops, bytes })| KernelTiming {
        name,
        calls,
        seconds,
        flops,
        bytes,
    };
    let mut breakdown: Vec<_> = profile.into_iter().map(share).collect();
    breakdown.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    let busy: f64 = breakdown.iter().map(|share| share.seconds).sum();
    Ok(Timing {
        device: target.name,
        engine: target.engine,
        seconds_per_step,
        peak_vram_bytes: session.vram_held(),
        peak_tensor_bytes: device.peak() + device.allowance_peak(),
        flops: work.flops,
        launches: work.launches,
        waits: work.syncs,
        moved_bytes: (work.bytes_copied + work.bytes_copied_async) as u64,
        breakdown,
        idle_seconds: (seconds_per_step - busy).max(0.0),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::families;

    #[test]
    fn every_flow_model_can_be_shortened_and_a_unet_cannot() {
        for preset in families::presets() {
            let adapted = |blocks| -> Result<usize> {
                let checkpoint = Checkpoint::made_up(shortened(preset, blocks)?);
                Ok(targets::choose(&TrainConfig::new("", "", ""), &checkpoint)?.len())
            };
            assert!(adapted(Some(0)).is_err());
            if preset.family.is_flow {
                let [one, two, many, all] =
                    [Some(1), Some(2), Some(4096), None].map(|blocks| adapted(blocks).unwrap());
                assert!(one < two && two < all && many == all, "{preset:?}");
            } else {
                assert_eq!(adapted(Some(1)).unwrap_err().remedy(), "leave --blocks out");
            }
        }
    }
}
