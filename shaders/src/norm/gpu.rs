//! The GPU kernels. A cube takes one part of one set. One launch sums and the next applies.

use cubecl::prelude::*;

use super::{Moments, Norm, Sets};
use crate::Tensor;
use crate::gpu::{Card, grid};
use crate::pointwise::gpu::{sigmoid, silu_slope};

const UNITS: usize = 64;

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
    centred: u32,
    weighted: u32,
    biased: u32,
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
fn measure_part<T: Float>(
    x: &[T],
    moments: &mut [f32],
    layout: &Layout,
    #[define(T)] _type: ElemType,
) {
    let share = share(layout);
    let count = f32::cast_from(share.end - share.start);
    let mut sum = 0.0f32;
    for element in range_stepped(share.start + UNIT_POS as usize, share.end, UNITS) {
        sum += f32::cast_from(x[locate(layout, &share, element).0]);
    }
    let mean = total(sum) / count;
    let mut squares = 0.0f32;
    for element in range_stepped(share.start + UNIT_POS as usize, share.end, UNITS) {
        let deviation = f32::cast_from(x[locate(layout, &share, element).0]) - mean;
        squares += deviation * deviation;
    }
    let squares = total(squares);
    if UNIT_POS == 0 && share.start < share.end {
        moments[3 * CUBE_POS] = count;
        moments[3 * CUBE_POS + 1] = mean;
        moments[3 * CUBE_POS + 2] = squares;
    }
}

#[cube(launch)]
fn apply_part<T: Float>(
    x: &[T],
    weight: &[f32],
    bias: &[f32],
    moments: &[f32],
    out: &mut [T],
    layout: &Layout,
    options: &Options,
    #[define(T)] _type: ElemType,
) {
    let share = share(layout);
    let (mean, scale) = statistics(moments, share.set, options);
    for element in range_stepped(share.start + UNIT_POS as usize, share.end, UNITS) {
        let (at, channel) = locate(layout, &share, element);
        let (gain, shift) = affine(weight, bias, channel, options);
        let value = (f32::cast_from(x[at]) - mean) * scale * gain + shift;
        out[at] = T::cast_from(select(options.silu != 0, value * sigmoid(value), value));
    }
}

/// Writes each part's two sums, or with `finish` uses all of them to write the gradient.
#[cube(launch)]
fn differentiate_part<T: Float>(
    x: &[T],
    grad: &[T],
    weight: &[f32],
    bias: &[f32],
    moments: &[f32],
    sums: &mut [f32],
    out: &mut [T],
    layout: &Layout,
    options: &Options,
    #[comptime] finish: bool,
    #[define(T)] _type: ElemType,
) {
    let share = share(layout);
    let (mean, scale) = statistics(moments, share.set, options);
    let count = f32::cast_from(layout.pixels * layout.channels);
    let mut level = 0.0f32;
    let mut tilt = 0.0f32;
    if finish {
        for part in share.set * layout.parts..(share.set + 1) * layout.parts {
            level += select(options.centred != 0, sums[2 * part] / count, 0.0f32);
            tilt += sums[2 * part + 1] / count;
        }
    }
    for element in range_stepped(share.start + UNIT_POS as usize, share.end, UNITS) {
        let (at, channel) = locate(layout, &share, element);
        let normal = (f32::cast_from(x[at]) - mean) * scale;
        let (gain, shift) = affine(weight, bias, channel, options);
        let slope = select(options.silu != 0, silu_slope(normal * gain + shift), 1.0f32);
        let pulled = f32::cast_from(grad[at]) * gain * slope;
        if finish {
            out[at] = T::cast_from(scale * (pulled - level - tilt * normal));
        } else {
            level += pulled;
            tilt += pulled * normal;
        }
    }
    if !finish {
        let (level, tilt) = (total(level), total(tilt));
        if UNIT_POS == 0 && share.start < share.end {
            sums[2 * CUBE_POS] = level;
            sums[2 * CUBE_POS + 1] = tilt;
        }
    }
}

/// Spare cubes at the end of the grid get an empty share of the last set.
#[cube]
fn share(layout: &Layout) -> Share {
    let size = layout.pixels * layout.channels;
    let (set, each) = (CUBE_POS / layout.parts, size.div_ceil(layout.parts));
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

/// A channel's weight and bias.
#[cube]
fn affine(weight: &[f32], bias: &[f32], channel: usize, options: &Options) -> (f32, f32) {
    let mut gain = 1.0f32;
    let mut shift = 0.0f32;
    if options.weighted != 0 {
        gain = weight[channel];
    }
    if options.biased != 0 {
        shift = bias[channel];
    }
    (gain, shift)
}

/// A set's mean, and the reciprocal of its deviation.
#[cube]
fn statistics(moments: &[f32], set: usize, options: &Options) -> (f32, f32) {
    let mut count = 0.0f32;
    let mut mean = 0.0f32;
    let mut squares = 0.0f32;
    for part in set * options.moment_parts..(set + 1) * options.moment_parts {
        let (added, step) = (moments[3 * part], moments[3 * part + 1] - mean);
        let fraction = added / (count + added);
        mean += step * fraction;
        squares += moments[3 * part + 2] + step * step * count * fraction;
        count += added;
    }
    if options.centred == 0 {
        squares += count * mean * mean;
        mean = 0.0;
    }
    (mean, 1.0 / (squares / count + options.epsilon).sqrt())
}

/// The sum of `value` over the cube's units, for each of them.
#[cube]
fn total(value: f32) -> f32 {
    let mut values = Shared::<[f32]>::new_slice(UNITS + 8);
    let unit = UNIT_POS as usize;
    values[unit] = value;
    sync_cube();
    if unit < 8 {
        let mut eighth = 0.0f32;
        #[unroll]
        for i in 0..UNITS / 8 {
            eighth += values[unit + 8 * i];
        }
        values[UNITS + unit] = eighth;
    }
    sync_cube();
    let mut sum = 0.0f32;
    #[unroll]
    for i in 0..8usize {
        sum += values[UNITS + i];
    }
    sync_cube();
    sum
}

fn launch(sets: Sets, parts: usize) -> (CubeCount, CubeDim, LayoutLaunch) {
    let layout = LayoutLaunch::new(sets.count(), sets.pixels, sets.groups, sets.channels, parts);
    (grid(sets.count() * parts), CubeDim::new_1d(UNITS as u32), layout)
}

fn options(norm: &Norm, moments: &Moments) -> OptionsLaunch {
    let [silu, centred, weighted, biased] =
        [norm.silu, norm.centred, norm.weight.is_some(), norm.bias.is_some()].map(u32::from);
    OptionsLaunch::new(norm.epsilon, silu, centred, weighted, biased, moments.0.shape()[1])
}

fn optional(tensor: &Option<Tensor>, moments: &Moments) -> BufferArg {
    tensor.as_ref().map_or_else(|| moments.0.unread_arg(), Tensor::arg)
}

pub fn measure(card: &Card, x: &Tensor, sets: Sets, moments: &Tensor) {
    let (count, dim, layout) = launch(sets, sets.cubes());
    measure_part::launch(
        &card.client,
        count,
        dim,
        x.arg(),
        moments.arg(),
        layout,
        x.dtype().elem(),
    );
}

pub fn apply(card: &Card, norm: &Norm, x: &Tensor, sets: Sets, moments: &Moments, out: &Tensor) {
    let (count, dim, layout) = launch(sets, sets.cubes());
    apply_part::launch(
        &card.client,
        count,
        dim,
        x.arg(),
        optional(&norm.weight, moments),
        optional(&norm.bias, moments),
        moments.0.arg(),
        out.arg(),
        layout,
        options(norm, moments),
        x.dtype().elem(),
    );
}

pub fn differentiate(
    card: &Card,
    norm: &Norm,
    [x, grad]: [&Tensor; 2],
    sets: Sets,
    moments: &Moments,
    sums: &Tensor,
    out: &Tensor,
) {
    for finish in [false, true] {
        let (count, dim, layout) = launch(sets, sets.cubes());
        differentiate_part::launch(
            &card.client,
            count,
            dim,
            x.arg(),
            grad.arg(),
            optional(&norm.weight, moments),
            optional(&norm.bias, moments),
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
