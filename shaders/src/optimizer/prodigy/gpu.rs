//! The GPU kernels of the two passes.

use cubecl::prelude::*;

use super::{Descent, MomentUpdate};
use crate::Tensor;
use crate::gpu::reduce::{UNITS, cube_sum};
use crate::gpu::{Card, elementwise_grid};
use crate::optimizer::norm::{PARTIAL_SUMS, in_parts};

#[derive(CubeType, CubeLaunch)]
struct Moment {
    beta: f32,
    weight: f32,
}

#[derive(CubeType, CubeLaunch)]
struct Options {
    grad_scale: f32,
    weight_decay: f32,
    first: Moment,
    second: Moment,
    sum: Moment,
}

#[cube(launch)]
fn prodigy_moments(
    first: &mut [f32],
    second: &mut [f32],
    sums: &mut [f32],
    values: &[f32],
    origins: &[f32],
    gradient: &[f32],
    parts: &mut [f32],
    options: &Options,
) {
    let mut progress = 0.0f32;
    let mut length = 0.0f32;
    for i in range_stepped(ABSOLUTE_POS, values.len(), PARTIAL_SUMS * UNITS) {
        let grad = gradient[i] * options.grad_scale + options.weight_decay * values[i];
        let sum = options.sum.beta * sums[i] + options.sum.weight * grad;
        first[i] = options.first.beta * first[i] + options.first.weight * grad;
        second[i] = options.second.beta * second[i] + options.second.weight * grad * grad;
        sums[i] = sum;
        progress += grad * (origins[i] - values[i]);
        length += sum.abs();
    }
    let progress = cube_sum(progress);
    let length = cube_sum(length);
    if UNIT_POS == 0 {
        parts[CUBE_POS] += progress;
        parts[PARTIAL_SUMS + CUBE_POS] += length;
    }
}

#[cube(launch)]
fn prodigy_descend(
    values: &mut [f32],
    first: &[f32],
    second: &[f32],
    size: f32,
    epsilon: f32,
    weight_decay: f32,
) {
    let i = ABSOLUTE_POS;
    if i < values.len() {
        let value = values[i];
        values[i] = value - size * (weight_decay * value + first[i] / (second[i].sqrt() + epsilon));
    }
}

pub fn update_moments(
    card: &Card,
    MomentUpdate { grad_scale, weight_decay, betas, weights }: MomentUpdate,
    [first, second, sums]: [&Tensor; 3],
    [values, origins, gradient]: [&Tensor; 3],
    parts: &Tensor,
) {
    let (count, dim) = in_parts(values.count());
    let moment = |which: usize| MomentLaunch::new(betas[which], weights[which]);
    prodigy_moments::launch(
        card.launch(),
        count,
        dim,
        first.arg(),
        second.arg(),
        sums.arg(),
        values.arg(),
        origins.arg(),
        gradient.arg(),
        parts.arg(),
        OptionsLaunch::new(grad_scale, weight_decay, moment(0), moment(1), moment(2)),
    );
}

pub fn descend(card: &Card, descent: Descent, values: &Tensor, moments: [&Tensor; 2]) {
    let Descent { size, epsilon, weight_decay } = descent;
    let (count, dim) = elementwise_grid(values.count());
    let [first, second] = moments.map(Tensor::arg);
    let values = values.arg();
    prodigy_descend::launch(
        card.launch(),
        count,
        dim,
        values,
        first,
        second,
        size,
        epsilon,
        weight_decay,
    );
}
