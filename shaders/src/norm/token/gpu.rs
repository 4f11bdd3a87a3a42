//! The GPU kernels. A cube takes one token, which stays in its cache from pass to pass.

use cubecl::prelude::*;

use super::TokenNorm;
use crate::gpu::reduce::{UNITS, cube_sum};
use crate::gpu::stage::{lanes, read_quad, write_quad};
use crate::gpu::tile::{Quad, splat};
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
fn token_norm_forward<X: Float, W: Float, O: Float, N: Size>(
    x: &[Vector<X, N>],
    weight: &[Vector<W, N>],
    bias: &[Vector<W, N>],
    out: &mut [Vector<O, N>],
    options: &Options,
    #[define(X, W, O)] _types: [ElemType; 3],
) {
    let (start, weight_start, end) = line(options);
    let (mean, scale) = statistics::<X, N>(x, start, end, options);
    for place in range_stepped(4 * UNIT_POS as usize, end, 4 * UNITS) {
        let normal = (to_f32::<X, N>(x, start, place, end) - splat(mean)) * splat(scale);
        let gain = gain::<W, N>(weight, weight_start, place, options);
        let value = normal * gain + to_f32::<W, N>(bias, weight_start, place, options.added_width);
        write_quad::<O, N>(out, start, place, end, value);
    }
}

#[cube(launch)]
fn token_norm_backward<X: Float, W: Float, G: Float, N: Size>(
    x: &[Vector<X, N>],
    weight: &[Vector<W, N>],
    grad: &[Vector<G, N>],
    addend: &[Vector<X, N>],
    out: &mut [Vector<X, N>],
    options: &Options,
    #[define(X, W, G)] _types: [ElemType; 3],
) {
    let (start, weight_start, end) = line(options);
    let (mean, scale) = statistics::<X, N>(x, start, end, options);
    let mut grad_mean = 0.0f32;
    let mut grad_dot = 0.0f32;
    for place in range_stepped(4 * UNIT_POS as usize, end, 4 * UNITS) {
        let normal = (to_f32::<X, N>(x, start, place, end) - splat(mean)) * splat(scale);
        let gain = gain::<W, N>(weight, weight_start, place, options);
        let normal_grad = to_f32::<G, N>(grad, start, place, end) * gain;
        grad_mean += sum(normal_grad, place, end);
        grad_dot += sum(normal_grad * normal, place, end);
    }
    let count = f32::cast_from(options.width);
    let grad_mean = options.centred * cube_sum(grad_mean) / count;
    let grad_dot = cube_sum(grad_dot) / count;
    for place in range_stepped(4 * UNIT_POS as usize, end, 4 * UNITS) {
        let normal = (to_f32::<X, N>(x, start, place, end) - splat(mean)) * splat(scale);
        let gain = gain::<W, N>(weight, weight_start, place, options);
        let normal_grad = to_f32::<G, N>(grad, start, place, end) * gain;
        let value = splat(scale) * (normal_grad - splat(grad_mean) - splat(grad_dot) * normal)
            + to_f32::<X, N>(addend, start, place, options.added_width);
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
        all += sum(to_f32::<X, N>(x, start, place, end), place, end);
    }
    let mean = options.centred * cube_sum(all) / count;
    let mut squares = 0.0f32;
    for place in range_stepped(4 * UNIT_POS as usize, end, 4 * UNITS) {
        let deviation = to_f32::<X, N>(x, start, place, end) - splat(mean);
        squares += sum(deviation * deviation, place, end);
    }
    (mean, 1.0 / (cube_sum(squares) / count + options.epsilon).sqrt())
}

/// What the normalized quad at `place` is multiplied by.
#[cube]
fn gain<W: Float, N: Size>(
    weight: &[Vector<W, N>],
    start: usize,
    place: usize,
    options: &Options,
) -> Quad<f32> {
    to_f32::<W, N>(weight, start, place, options.weight_width) + splat(options.offset)
}

#[cube]
fn to_f32<T: Float, N: Size>(
    all: &[Vector<T, N>],
    start: usize,
    place: usize,
    end: usize,
) -> Quad<f32> {
    Vector::cast_from(read_quad::<T, N>(all, start, place, end))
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
    let width = |tensor: Option<&Tensor>| tensor.map_or(0, |_| x.width());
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
    token_norm_forward::launch(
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

pub fn backward(
    card: &Card,
    norm: &TokenNorm,
    [x, grad]: [&Tensor; 2],
    addend: Option<&Tensor>,
    out: &Tensor,
) {
    token_norm_backward::launch(
        card.launch(),
        grid(x.rows()),
        CubeDim::new_1d(UNITS as u32),
        lanes([x.width()]),
        x.arg(),
        x.arg_of(norm.weight.as_ref()),
        grad.arg(),
        x.arg_of(addend),
        out.arg(),
        options(norm, x, addend),
        [x.dtype(), norm.sharing(x).1, grad.dtype()].map(DType::elem),
    );
}
