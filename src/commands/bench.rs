//! Benchmarks on made-up weights: a whole training step, and attention alone.

use std::time::Instant;

use lorakiln_shaders::attention::Attention;
use lorakiln_shaders::{DType, Device, DeviceError, Tensor, layout};
use serde::Serialize;

use crate::config::{DeviceName, Hardware, check_range, check_side};
use crate::error::{Error, Result, from_device};
use crate::event::Event;
use crate::memory::Lora;
use crate::models::{Architecture, UnetConfig};
use crate::pipeline::{Placement, Request, Session, Task, Workload};
use crate::random;
use crate::train::gradient::{Gradient, LossScale, example};
use crate::train::optimizer::Optimizer;
use crate::weights::Checkpoint;

#[derive(Debug, Serialize)]
pub struct Timing {
    pub device: DeviceName,
    /// The median, after warming up.
    pub seconds_per_step: f64,
    pub peak_vram_bytes: u64,
    /// The most that tensors took on the device, or on the CPU in the host's memory.
    pub peak_tensor_bytes: u64,
}

/// Times the step of a rank 16 LoRA on Stable Diffusion 1.5, with its encodings cached.
pub fn step(
    pixels: usize,
    batch: usize,
    hardware: &Hardware,
    report: &dyn Fn(Event),
) -> Result<Timing> {
    let checkpoint = Checkpoint::made_up(Architecture::sd1());
    let Architecture { vae, clip, .. } = &checkpoint.architecture;
    check_side("the size", pixels, vae.factor())?;
    check_range("--batch", batch, 1..=4096)?;
    let adapters = UnetConfig::adapters(&checkpoint.models.unet, 16, 16.0);
    let tasks = vec![(Task::Train, vec![[pixels; 2]])];
    let workload = Workload {
        checkpoint: &checkpoint,
        tasks,
        batch,
        unet_adapters: &adapters,
        text_adapters: None,
        held: 16 * adapters.len() as u64,
    };
    let announce = |request: &Request, placement: &Placement| {
        placement
            .forecast(request, 0, Vec::new())
            .description
            .into_iter()
            .for_each(|line| report(Event::notice(line)));
    };
    let session = Session::open(Request::new(workload, hardware, report), announce)?;

    let normal =
        |purpose, place, count| random::normal(&mut random::generator(0, purpose, &[place]), count);
    let (cells, words) =
        ((pixels / vae.factor()).pow(2) * vae.channels, clip.positions * clip.width);
    let made_up = |place| {
        example(
            &checkpoint.architecture,
            [pixels; 2],
            &normal("latents", place, cells),
            normal("noise", place, cells),
            500.0,
            normal("text", place, words),
        )
    };
    let examples: Vec<_> = (0..batch).map(made_up).collect();
    let (passes, mut optimizer, mut scale) =
        (session.load(Task::Train, &|| ()), Optimizer::new(&adapters, 0), LossScale::default());
    let seconds_per_step = median_seconds(&session.placement, report, || {
        let gradient = Gradient::of(
            &passes,
            Lora { adapters: &adapters, values: &optimizer.values },
            &examples,
            &mut scale,
        )?;
        optimizer.apply(&gradient, 1e-4);
        Ok(())
    })?;
    Ok(timing(&session, seconds_per_step))
}

/// Times the self-attention of that model's finest level, 8 heads of 40, forward and backward.
pub fn attention(
    tokens: usize,
    batch: usize,
    hardware: &Hardware,
    report: &dyn Fn(Event),
) -> Result<Timing> {
    check_range("the number of tokens", tokens, 1..=1 << 20)?;
    check_range("--batch", batch, 1..=4096)?;
    let shape = [batch, tokens, 320];
    // The smallest training stands in, so that the device is chosen and checked as for a run.
    let checkpoint = Checkpoint::made_up(Architecture::sd1());
    let workload = Workload {
        checkpoint: &checkpoint,
        tasks: vec![(Task::Denoise, vec![[64; 2]])],
        batch: 1,
        unet_adapters: &Default::default(),
        text_adapters: None,
        held: 0,
    };
    let request = Request::new(workload, hardware, report);
    let mut placement = request.place()?;
    let (dry, dtype) = (placement.target.dry(), placement.target.dtype);
    let fits = attend(&inputs(&dry, shape, dtype)).is_ok()
        && dry.peak() <= if dry.is_cpu() { placement.room.ram } else { placement.room.vram };
    if !fits {
        return Err(Error::input(
            format!("attention over {tokens} tokens does not fit {}", placement.target.name),
            "give fewer tokens",
        ));
    }
    placement.phases[0].footprint.device = dry.peak();
    let session = Session::checked(request, placement)?;

    let inputs = inputs(&session.placement.device, shape, dtype);
    let seconds_per_step =
        median_seconds(&session.placement, report, || attend(&inputs).map_err(from_device))?;
    Ok(timing(&session, seconds_per_step))
}

/// Queries, keys, values, and the result's gradient.
fn inputs(device: &Device, shape: [usize; 3], dtype: DType) -> [Tensor; 4] {
    let values = |which| {
        random::normal(&mut random::generator(0, "attention", &[which]), shape.iter().product())
    };
    [0, 1, 2, 3].map(|which| {
        Tensor::from_bytes(device, &shape, dtype, |bytes| dtype.narrow(&values(which), bytes))
    })
}

fn attend(inputs: &[Tensor; 4]) -> Result<(), DeviceError> {
    let [q, k, v, grad] = inputs.clone();
    let attention = Attention { q, k, v, heads: 8, causal: false, bias: None };
    let [.., last] = attention.backward(&attention.forward(), &grad);
    layout::narrow(&last, 1, 0..1).read().map(drop)
}

/// As for PyTorch: of 11 runs on a GPU the last 8 count, and of 3 on the CPU the last 2.
fn median_seconds(
    placement: &Placement,
    report: &dyn Fn(Event),
    mut run: impl FnMut() -> Result,
) -> Result<f64> {
    let (warm_up, runs) =
        if placement.adapter.as_ref().is_none_or(|gpu| gpu.emulates()) { (1, 3) } else { (3, 11) };
    let mut times = Vec::new();
    for index in 0..runs {
        report(Event::progress("timing", index, runs));
        let start = Instant::now();
        run()?;
        times.extend((index >= warm_up).then(|| start.elapsed().as_secs_f64()));
    }
    times.sort_by(f64::total_cmp);
    Ok(times[times.len() / 2 - 1].midpoint(times[times.len() / 2]))
}

fn timing(session: &Session, seconds_per_step: f64) -> Timing {
    let Placement { target, device, .. } = &session.placement;
    Timing {
        device: target.name,
        seconds_per_step,
        peak_vram_bytes: session.vram_held(),
        peak_tensor_bytes: device.peak(),
    }
}
