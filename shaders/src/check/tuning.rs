//! Runs matmul and attention at sizes that fill the device, on each path in turn. That proves them
//! under load, shows which paths are really faster, and gives the device's speeds.
//!
//! The inputs repeat a small block, so the CPU has little to compute for the reference.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::trial::{Fault, Trial};
use super::{Rejected, reject};
use crate::attention::Attention;
use crate::matmul::{Matmul, Matrix};
use crate::{DType, Device, FastPath, Speeds, Tensor, layout, pointwise};

/// The largest is a product of 4096 × 2048 × 2048, which has several tiles for each SM of any card.
const SIDES: [usize; 5] = [128, 256, 512, 1024, 2048];
/// Sizes grow until one call takes this long, which only a device that it fills does.
const LONG_ENOUGH: f64 = 0.01;
/// The rows that the left factor repeats. A prime shares no pattern with any tile.
const PERIOD: usize = 61;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    pub speeds: Speeds,
    /// Paths that are right, and no faster than their fallback.
    pub slower: Vec<FastPath>,
}

/// Some work at one size: what it computes, what that should be, and its arithmetic.
struct Load {
    name: &'static str,
    run: Box<dyn Fn() -> Vec<Tensor>>,
    expected: Vec<Tensor>,
    flops: f64,
}

impl Tuning {
    /// The largest side that the device's memory allows. A tuning holds for that side alone.
    pub fn largest_side(device: &Device, dtype: DType) -> usize {
        // The host has no arena, and may be as short of memory as a card.
        let room =
            device.card().map_or(16 << 20, |card| device.reserved().min(card.largest_buffer()));
        let fits = |side: &usize| (12 * side * side * dtype.size()) as u64 <= room;
        SIDES.into_iter().rfind(fits).unwrap_or(SIDES[0])
    }

    /// Has a card pace its launches by these speeds, and do without the slower paths.
    pub fn apply(&self, device: &Device) {
        if let Some(card) = device.card() {
            card.set_speeds(self.speeds);
            self.slower.iter().for_each(|path| card.set(*path, None));
        }
    }
}

/// Times the paths that are on, bars any that is wrong, and applies the result. Those in `kept`
/// stay on even where they are slower. An error means that a portable kernel is wrong.
pub fn tune(
    device: &Device,
    dtype: DType,
    kept: &[FastPath],
    tick: &dyn Fn(),
) -> Result<(Tuning, Vec<Rejected>), Fault> {
    let mut slower = Vec::new();
    let mut rejected = Vec::new();
    let trial = Trial::new(device, dtype, 200).ticking(tick);
    // The speeds of the portable kernel, and of the best.
    let mut race = |paths: &[FastPath], load: fn(&Trial, usize) -> Load| {
        let card = device.card().filter(|_| dtype != DType::F32);
        let on = |path: &FastPath| Some((card?, *path, card?.width_of(*path)?));
        let entrants: Vec<_> = paths.iter().filter_map(on).collect();
        entrants.iter().for_each(|(card, path, _)| card.set(*path, None));
        let portable = speed(&trial, load)?;
        let mut best = portable;
        for (card, path, width) in entrants {
            card.set(path, Some(width));
            match speed(&trial, load) {
                Ok(speed) if speed > best || kept.contains(&path) => best = speed,
                Ok(_) => {
                    card.set(path, None);
                    slower.push(path);
                }
                Err(fault) => rejected.push(reject(device, path, fault)),
            }
        }
        Ok([portable, best])
    };
    let [portable, matmul] =
        race(&[FastPath::MatmulUnits, FastPath::TunedMatmul, FastPath::Cublas], matmul)?;
    let [_, attention] = race(&[FastPath::AttentionUnits, FastPath::TunedAttention], attention)?;

    let side = Tuning::largest_side(device, dtype);
    let values = repeated(&trial.random(&[1, side], dtype), 3 * side);
    let there = values.to(device);
    let bytes = values.byte_size() as f64;
    let memory = 2.0 * bytes / seconds(device, &|| drop(pointwise::add(&there, &there)))?;
    let link = if device.is_cpu() {
        memory
    } else {
        bytes / seconds(device, &|| drop(values.to(device)))?
    };
    let few = trial.random(&[1, 4], dtype).to(device);
    let launch =
        seconds(device, &|| (0..10).for_each(|_| drop(pointwise::add(&few, &few))))? / 10.0;
    let tuning =
        Tuning { speeds: Speeds { portable, matmul, attention, memory, link, launch }, slower };
    tuning.apply(device);
    Ok((tuning, rejected))
}

/// FLOP/s at the largest size that is quick, where the results are checked too.
fn speed(trial: &Trial, load: fn(&Trial, usize) -> Load) -> Result<f64, Fault> {
    let largest = Tuning::largest_side(trial.device, trial.dtype);
    for side in SIDES {
        let Load { name, run, expected, flops } = load(trial, side);
        let seconds = seconds(trial.device, &|| drop(run()))?;
        if seconds >= LONG_ENOUGH || side == largest {
            for (ours, plain) in run().iter().zip(&expected) {
                trial.compare_values(name, ours, &plain.values())?;
            }
            return Ok(flops / seconds);
        }
    }
    unreachable!("the largest side is one of them")
}

/// For one call. The first compiles its kernels, and short ones are timed many at a time.
fn seconds(device: &Device, call: &dyn Fn()) -> Result<f64, Fault> {
    let timed = |calls: usize| {
        let start = Instant::now();
        (0..calls).for_each(|_| call());
        device.sync().map_err(|error| Fault::Failed { kernel: "a timed kernel", error })?;
        Ok(start.elapsed().as_secs_f64() / calls as f64)
    };
    timed(1)?;
    let once = timed(1)?;
    if once >= LONG_ENOUGH {
        return Ok(once);
    }
    let calls = ((LONG_ENOUGH / once) as usize).min(20);
    Ok(timed(calls)?.min(timed(calls)?))
}

/// An adapted layer with a bias, as most of a model's are.
fn matmul(trial: &Trial, side: usize) -> Load {
    let dtype = trial.dtype;
    let rows = 2 * side / PERIOD * PERIOD;
    let layer = move |[x, hidden, weight, up, bias]: &[Tensor; 5]| {
        let matmul = Matmul::new(Matrix::of(x), Matrix::of(weight).t());
        let adapted = matmul.with_lora(Some((hidden, Matrix::of(up).t()))).with_bias(Some(bias));
        vec![adapted.compute(&[x.rows(), side], dtype)]
    };
    let x = trial.random(&[PERIOD, side], dtype);
    let weight = repeated(&trial.random(&[67, side], dtype), side);
    let [hidden, up, bias] =
        [&[PERIOD, 16][..], &[side, 16], &[side]].map(|shape| trial.random(shape, DType::F32));
    let small = [x, hidden, weight, up, bias];
    let large = std::array::from_fn(|index| match index {
        0 | 1 => repeated(&small[index], rows).to(trial.device),
        _ => small[index].to(trial.device),
    });
    let name = "matmul at a real size";
    let flops = (2 * rows * side * side) as f64;
    Load { name, expected: layer(&small), run: Box::new(move || layer(&large)), flops }
}

/// Forward and backward, for many pictures with one head of 64.
fn attention(trial: &Trial, side: usize) -> Load {
    let pictures = side / 32;
    let tokens = side / 2;
    let both_ways = |[q, k, v, grad]: [Tensor; 4]| {
        let attention = Attention { q, k, v, heads: 1, causal: false, bias: None };
        let output = attention.forward();
        attention.backward(&output, &grad).into_iter().chain([output.out]).collect()
    };
    let small = [(); 4].map(|()| trial.random(&[1, tokens, 64], trial.dtype));
    let large = small.each_ref().map(|tensor| repeated(tensor, pictures).to(trial.device));
    let name = "attention at a real size";
    let flops = (7 * 2 * pictures * tokens * tokens * 64) as f64;
    Load {
        name,
        expected: both_ways(small),
        run: Box::new(move || both_ways(large.clone())),
        flops,
    }
}

/// A host tensor over and over, until its first axis has `len` places.
fn repeated(block: &Tensor, len: usize) -> Tensor {
    let period = block.shape()[0];
    let shape = [&[len], &block.shape()[1..]].concat();
    let mut whole = Tensor::empty(block.device(), &shape, block.dtype());
    for start in (0..len).step_by(period) {
        layout::slice_assign(
            &mut whole,
            0,
            start,
            &layout::narrow(block, 0, 0..period.min(len - start)),
        );
    }
    whole
}
