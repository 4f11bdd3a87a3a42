//! The GPU kernels.

use std::ops::Range;

use cubecl::prelude::*;

use super::{AdamW, PARTS};
use crate::Tensor;
use crate::gpu::reduce::{UNITS, total};
use crate::gpu::{Card, grid, spread};

#[derive(CubeType, CubeLaunch)]
struct Moment {
    beta: f32,
    bias: f32,
}

#[derive(CubeType, CubeLaunch)]
struct Step {
    start: usize,
    end: usize,
    rate: f32,
    epsilon: f32,
    decay: f32,
    factor: f32,
    first: Moment,
    second: Moment,
}

#[cube(launch)]
fn adamw(values: &mut [f32], first: &mut [f32], second: &mut [f32], gradient: &[f32], step: &Step) {
    let i = step.start + ABSOLUTE_POS;
    if i < step.end {
        let slope = gradient[i] * step.factor;
        let mean = step.first.beta * first[i] + (1.0 - step.first.beta) * slope;
        let square = step.second.beta * second[i] + (1.0 - step.second.beta) * slope * slope;
        first[i] = mean;
        second[i] = square;
        values[i] = values[i] * (1.0 - step.rate * step.decay)
            - step.rate * (mean / step.first.bias)
                / ((square / step.second.bias).sqrt() + step.epsilon);
    }
}

#[cube(launch)]
fn sum_squares(x: &[f32], sums: &mut [f32], factor: f32) {
    let mut own = 0.0f32;
    for i in range_stepped(ABSOLUTE_POS, x.len(), PARTS * UNITS) {
        own += (x[i] * factor) * (x[i] * factor);
    }
    let all = total(own);
    if UNIT_POS == 0 {
        sums[CUBE_POS] += all;
    }
}

pub fn apply(
    card: &Card,
    step: AdamW,
    lists: [&Tensor; 3],
    gradient: &Tensor,
    range: Range<usize>,
) {
    let (AdamW { rate, betas, epsilon, decay, factor, .. }, (count, dim)) =
        (step, spread(range.len()));
    let [first, second] = [0, 1].map(|which| MomentLaunch::new(betas[which], step.biases()[which]));
    let step = StepLaunch::new(range.start, range.end, rate, epsilon, decay, factor, first, second);
    let [values, first, second] = lists.map(Tensor::arg);
    adamw::launch(card.launch(), count, dim, values, first, second, gradient.arg(), step);
}

pub fn add_squares(card: &Card, x: &Tensor, factor: f32, sums: &Tensor) {
    let (count, dim) = (grid(x.count().div_ceil(UNITS).min(PARTS)), CubeDim::new_1d(UNITS as u32));
    sum_squares::launch(card.launch(), count, dim, x.arg(), sums.arg(), factor);
}
