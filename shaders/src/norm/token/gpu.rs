//! The GPU kernels. A cube takes one token, which stays in its cache from pass to pass.

use cubecl::prelude::*;

use super::TokenNorm;
use crate::gpu::reduce::{UNITS, total};
use crate::gpu::stage::{lanes, read_quad, write_quad};
use crate::gpu::tile::Quad;
use crate::gpu::{Card, grid};
use crate::{DType, Tensor};

#[derive(CubeType, CubeLaunch)]
struct Options {
    rows: usize,
    width: usize,
    /// The tokens that share a row of the weights.
    run: usize,
    epsilon: f32,
    /// 1 or 0.
    centred: f32,
    offset: f32,
    /// The width, or 0 for a tensor that is not there and so reads as zeros.
    weight_width: usize,
    added_width: usize,
}

#[cube(launch)]
fn apply_token<X: Float, W: Float, O: Float, N: Size>(
    x: &[Vector<X, N>],
    weight: &[Vector<W, N>],
    bias: &[Vector<W, N>],
    out: &mut [Vector<O, N>],
    options: &Options,
    #[define(X, W, O)] _types: [ElemType; 3],
) {
    let (start, own, end) = line(options);
    let (mean, scale) = statistics::<X, N>(x, start, end, options);
    for place in range_stepped(4 * UNIT_POS as usize, end, 4 * UNITS) {
        let normal = (wide::<X, N>(x, start, place, end) - splat(mean)) * splat(scale);
        let gain = wide::<W, N>(weight, own, place, options.weight_width) + splat(options.offset);
        let value = normal * gain + wide::<W, N>(bias, own, place, options.added_width);
        write_quad::<O, N>(out, start, place, end, value);
    }
}

#[cube(launch)]
fn differentiate_token<X: Float, W: Float, G: Float, N: Size>(
    x: &[Vector<X, N>],
    weight: &[Vector<W, N>],
    grad: &[Vector<G, N>],
    earlier: &[Vector<X, N>],
    out: &mut [Vector<X, N>],
    options: &Options,
    #[define(X, W, G)] _types: [ElemType; 3],
) {
    let (start, own, end) = line(options);
    let (mean, scale) = statistics::<X, N>(x, start, end, options);
    let mut level = 0.0f32;
    let mut tilt = 0.0f32;
    for place in range_stepped(4 * UNIT_POS as usize, end, 4 * UNITS) {
        let normal = (wide::<X, N>(x, start, place, end) - splat(mean)) * splat(scale);
        let gain = wide::<W, N>(weight, own, place, options.weight_width) + splat(options.offset);
        let pulled = wide::<G, N>(grad, start, place, end) * gain;
        level += sum(pulled, place, end);
        tilt += sum(pulled * normal, place, end);
    }
    let count = f32::cast_from(options.width);
    let (level, tilt) = (options.centred * total(level) / count, total(tilt) / count);
    for place in range_stepped(4 * UNIT_POS as usize, end, 4 * UNITS) {
        let normal = (wide::<X, N>(x, start, place, end) - splat(mean)) * splat(scale);
        let gain = wide::<W, N>(weight, own, place, options.weight_width) + splat(options.offset);
        let pulled = wide::<G, N>(grad, start, place, end) * gain;
        let value = splat(scale) * (pulled - splat(level) - splat(tilt) * normal)
            + wide::<X, N>(earlier, start, place, options.added_width);
        write_quad::<X, N>(out, start, place, end, value);
    }
}

/// Where the cube's token and its weights start, and its width. Spare cubes get no channels.
#[cube]
fn line(options: &Options) -> (usize, usize, usize) {
    let end = select(CUBE_POS < options.rows, options.width, 0);
    (CUBE_POS * options.width, CUBE_POS / options.run * options.width, end)
}

/// The token's centre, and the reciprocal of its deviation.
#[cube]
fn statistics<X: Float, N: Size>(
    x: &[Vector<X, N>],
    start: usize,
    end: usize,
    options: &Options,
) -> (f32, f32) {
    let count = f32::cast_from(options.width);
    let mut all = 0.0f32;
    for place in range_stepped(4 * UNIT_POS as usize, end, 4 * UNITS) {
        all += sum(wide::<X, N>(x, start, place, end), place, end);
    }
    let mean = options.centred * total(all) / count;
    let mut squares = 0.0f32;
    for place in range_stepped(4 * UNIT_POS as usize, end, 4 * UNITS) {
        let deviation = wide::<X, N>(x, start, place, end) - splat(mean);
        squares += sum(deviation * deviation, place, end);
    }
    (mean, 1.0 / (total(squares) / count + options.epsilon).sqrt())
}

#[cube]
fn wide<T: Float, N: Size>(
    all: &[Vector<T, N>],
    start: usize,
    place: usize,
    end: usize,
) -> Quad<f32> {
    Vector::cast_from(read_quad::<T, N>(all, start, place, end))
}

#[cube]
fn splat(value: f32) -> Quad<f32> {
    Vector::cast_from(value)
}

/// The sum of those lanes of the quad at `place` that lie before `end`.
#[cube]
fn sum(quad: Quad<f32>, place: usize, end: usize) -> f32 {
    let mut all = 0.0f32;
    #[unroll]
    for lane in 0..4usize {
        all += select(place + lane < end, quad.extract(lane), 0.0f32);
    }
    all
}

fn options(norm: &TokenNorm, x: &Tensor, added: Option<&Tensor>) -> OptionsLaunch {
    let width = |own: Option<&Tensor>| own.map_or(0, |_| x.width());
    OptionsLaunch::new(
        x.rows(),
        x.width(),
        norm.sharing(x).0,
        norm.epsilon,
        norm.centred.into(),
        if norm.weight.is_some() { norm.offset } else { 1.0 },
        width(norm.weight.as_ref()),
        width(added),
    )
}

pub fn apply(card: &Card, norm: &TokenNorm, x: &Tensor, out: &Tensor) {
    apply_token::launch(
        card.launch(),
        grid(x.rows()),
        CubeDim::new_1d(UNITS as u32),
        lanes([x.width()]),
        x.arg(),
        x.arg_of(norm.weight.as_ref()),
        x.arg_of(norm.bias.as_ref()),
        out.arg(),
        options(norm, x, norm.bias.as_ref()),
        [x.dtype(), norm.sharing(x).1, out.dtype()].map(DType::elem),
    );
}

pub fn differentiate(
    card: &Card,
    norm: &TokenNorm,
    [x, grad]: [&Tensor; 2],
    earlier: Option<&Tensor>,
    out: &Tensor,
) {
    differentiate_token::launch(
        card.launch(),
        grid(x.rows()),
        CubeDim::new_1d(UNITS as u32),
        lanes([x.width()]),
        x.arg(),
        x.arg_of(norm.weight.as_ref()),
        grad.arg(),
        x.arg_of(earlier),
        out.arg(),
        options(norm, x, earlier),
        [x.dtype(), norm.sharing(x).1, grad.dtype()].map(DType::elem),
    );
}
