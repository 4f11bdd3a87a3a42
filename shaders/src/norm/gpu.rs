//! The GPU kernels. A cube takes one part of one set. One launch sums and the next applies.
//! Elements and channels are counted in vectors.

use cubecl::prelude::*;

use super::{GroupNorm, Moments, Sets};
use crate::Tensor;
use crate::gpu::reduce::{UNITS, cube_sum};
use crate::gpu::{Card, grid};
use crate::pointwise::Activation;
use crate::pointwise::gpu::{gates, to_f32};

#[derive(CubeType, CubeLaunch)]
struct Layout {
    sets: usize,
    pixels: usize,
    groups: usize,
    channels: usize,
    parts: usize,
}

#[derive(CubeType, CubeLaunch)]
struct Options {
    epsilon: f32,
    silu: u32,
    /// The moments may have been measured in other parts than these.
    moment_parts: usize,
}

/// A cube's share: elements `start..end` of a set.
#[derive(CubeType)]
struct Share {
    set: usize,
    start: usize,
    end: usize,
}

#[cube(launch)]
fn group_norm_moments<T: Float, N: Size>(
    x: &[Vector<T, N>],
    moments: &mut [f32],
    layout: &Layout,
    #[define(T)] _type: ElemType,
) {
    let share = share(layout);
    let count = f32::cast_from((share.end - share.start) * x.vector_size());
    let mut sum = 0.0f32;
    for element in range_stepped(share.start + UNIT_POS as usize, share.end, UNITS) {
        sum += lane_sum::<N>(to_f32::<T, N>(x[locate(layout, &share, element).0]));
    }
    let mean = cube_sum(sum) / count;
    let mut squares = 0.0f32;
    for element in range_stepped(share.start + UNIT_POS as usize, share.end, UNITS) {
        let deviation = to_f32::<T, N>(x[locate(layout, &share, element).0]) - splat::<N>(mean);
        squares += lane_sum::<N>(deviation * deviation);
    }
    let squares = cube_sum(squares);
    if UNIT_POS == 0 && share.start < share.end {
        moments[3 * CUBE_POS] = count;
        moments[3 * CUBE_POS + 1] = mean;
        moments[3 * CUBE_POS + 2] = squares;
    }
}

#[cube(launch)]
fn group_norm_forward<T: Float, N: Size>(
    x: &[Vector<T, N>],
    weight: &[Vector<f32, N>],
    bias: &[Vector<f32, N>],
    moments: &[f32],
    out: &mut [Vector<T, N>],
    layout: &Layout,
    options: &Options,
    #[define(T)] _type: ElemType,
) {
    let share = share(layout);
    let (mean, scale) = statistics(moments, share.set, options);
    for element in range_stepped(share.start + UNIT_POS as usize, share.end, UNITS) {
        let (at, channel) = locate(layout, &share, element);
        let gain = weight[channel];
        let shift = bias[channel];
        let mut value =
            (to_f32::<T, N>(x[at]) - splat::<N>(mean)) * splat::<N>(scale) * gain + shift;
        if options.silu != 0 {
            value *= gates::<N>(value, Activation::Silu, false);
        }
        out[at] = Vector::cast_from(value);
    }
}

/// Writes each part's two sums, or with `finish` uses all of them to write the gradient.
#[cube(launch)]
fn group_norm_backward<T: Float, N: Size>(
    x: &[Vector<T, N>],
    grad: &[Vector<T, N>],
    weight: &[Vector<f32, N>],
    bias: &[Vector<f32, N>],
    moments: &[f32],
    sums: &mut [f32],
    out: &mut [Vector<T, N>],
    layout: &Layout,
    options: &Options,
    #[comptime] finish: bool,
    #[define(T)] _type: ElemType,
) {
    let share = share(layout);
    let (mean, scale) = statistics(moments, share.set, options);
    let count = f32::cast_from(layout.pixels * layout.channels * x.vector_size());
    let mut grad_mean = 0.0f32;
    let mut grad_dot = 0.0f32;
    if finish {
        for part in share.set * layout.parts..(share.set + 1) * layout.parts {
            grad_mean += sums[2 * part] / count;
            grad_dot += sums[2 * part + 1] / count;
        }
    }
    for element in range_stepped(share.start + UNIT_POS as usize, share.end, UNITS) {
        let (at, channel) = locate(layout, &share, element);
        let normal = (to_f32::<T, N>(x[at]) - splat::<N>(mean)) * splat::<N>(scale);
        let gain = weight[channel];
        let shift = bias[channel];
        let mut normal_grad = to_f32::<T, N>(grad[at]) * gain;
        if options.silu != 0 {
            normal_grad *= gates::<N>(normal * gain + shift, Activation::Silu, true);
        }
        if finish {
            let centred = normal_grad - splat::<N>(grad_mean) - splat::<N>(grad_dot) * normal;
            out[at] = Vector::cast_from(splat::<N>(scale) * centred);
        } else {
            grad_mean += lane_sum::<N>(normal_grad);
            grad_dot += lane_sum::<N>(normal_grad * normal);
        }
    }
    if !finish {
        let grad_mean = cube_sum(grad_mean);
        let grad_dot = cube_sum(grad_dot);
        if UNIT_POS == 0 && share.start < share.end {
            sums[2 * CUBE_POS] = grad_mean;
            sums[2 * CUBE_POS + 1] = grad_dot;
        }
    }
}

#[cube]
fn splat<N: Size>(value: f32) -> Vector<f32, N> {
    Vector::cast_from(value)
}

/// The sum of a vector's lanes.
#[cube]
fn lane_sum<N: Size>(values: Vector<f32, N>) -> f32 {
    let mut sum = 0.0f32;
    #[unroll]
    for lane in 0..values.vector_size() {
        sum += values.extract(lane);
    }
    sum
}

/// Spare cubes at the end of the grid get an empty share of the last set.
#[cube]
fn share(layout: &Layout) -> Share {
    let size = layout.pixels * layout.channels;
    let set = CUBE_POS / layout.parts;
    let each = size.div_ceil(layout.parts);
    let start = CUBE_POS % layout.parts * each;
    Share {
        set: min(set, layout.sets - 1),
        start,
        end: select(set < layout.sets, min(start + each, size), start),
    }
}

/// An element's place in the tensor, and its channel.
#[cube]
fn locate(layout: &Layout, share: &Share, element: usize) -> (usize, usize) {
    let channel = share.set % layout.groups * layout.channels + element % layout.channels;
    let pixel = share.set / layout.groups * layout.pixels + element / layout.channels;
    (pixel * layout.groups * layout.channels + channel, channel)
}

/// A set's mean, and the reciprocal of its deviation.
#[cube]
fn statistics(moments: &[f32], set: usize, options: &Options) -> (f32, f32) {
    let mut count = 0.0f32;
    let mut mean = 0.0f32;
    let mut squares = 0.0f32;
    for part in set * options.moment_parts..(set + 1) * options.moment_parts {
        let added = moments[3 * part];
        let step = moments[3 * part + 1] - mean;
        let fraction = added / (count + added);
        mean += step * fraction;
        squares += moments[3 * part + 2] + step * step * count * fraction;
        count += added;
    }
    (mean, 1.0 / (squares / count + options.epsilon).sqrt())
}

fn launch(sets: Sets, parts: usize) -> (CubeCount, CubeDim, LayoutLaunch) {
    let layout = LayoutLaunch::new(
        sets.count(),
        sets.pixels,
        sets.groups,
        sets.channels / sets.lanes(),
        parts,
    );
    (grid(sets.count() * parts), CubeDim::new_1d(UNITS as u32), layout)
}

fn options(norm: &GroupNorm, moments: &Moments) -> OptionsLaunch {
    OptionsLaunch::new(norm.epsilon, norm.silu.into(), moments.0.shape()[1])
}

pub fn measure(card: &Card, x: &Tensor, sets: Sets, moments: &Tensor) {
    let (count, dim, layout) = launch(sets, sets.cubes());
    group_norm_moments::launch(
        card.launch(),
        count,
        dim,
        sets.lanes(),
        x.arg(),
        moments.arg(),
        layout,
        x.dtype().elem(),
    );
}

pub fn apply(
    card: &Card,
    norm: &GroupNorm,
    x: &Tensor,
    sets: Sets,
    moments: &Moments,
    out: &Tensor,
) {
    let (count, dim, layout) = launch(sets, sets.cubes());
    group_norm_forward::launch(
        card.launch(),
        count,
        dim,
        sets.lanes(),
        x.arg(),
        norm.weight.arg(),
        norm.bias.arg(),
        moments.0.arg(),
        out.arg(),
        layout,
        options(norm, moments),
        x.dtype().elem(),
    );
}

pub fn backward(
    card: &Card,
    norm: &GroupNorm,
    [x, grad]: [&Tensor; 2],
    sets: Sets,
    moments: &Moments,
    sums: &Tensor,
    out: &Tensor,
) {
    for finish in [false, true] {
        let (count, dim, layout) = launch(sets, sets.cubes());
        group_norm_backward::launch(
            card.launch(),
            count,
            dim,
            sets.lanes(),
            x.arg(),
            grad.arg(),
            norm.weight.arg(),
            norm.bias.arg(),
            moments.0.arg(),
            sums.arg(),
            out.arg(),
            layout,
            options(norm, moments),
            finish,
            x.dtype().elem(),
        );
    }
}
