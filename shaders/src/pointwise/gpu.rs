//! The GPU kernels, with one unit for each element.

use cubecl::prelude::*;

use super::{Activation, TANH_CUBIC, TANH_LINEAR};
use crate::gpu::{Card, spread};
use crate::{DType, Tensor};

#[cube(launch)]
fn clear_element<T: Float>(out: &mut [T], #[define(T)] _type: ElemType) {
    if ABSOLUTE_POS < out.len() {
        out[ABSOLUTE_POS] = T::cast_from(0.0f32);
    }
}

#[cube(launch)]
fn combine_element<X: Float, Y: Float, O: Float>(
    x: &[X],
    y: &[Y],
    out: &mut [O],
    a: f32,
    b: f32,
    width: usize,
    #[define(X, Y, O)] _types: [ElemType; 3],
) {
    let i = ABSOLUTE_POS;
    if i < out.len() {
        let paired = i / width / (x.len() / y.len()) * width + i % width;
        out[i] = O::cast_from(a * f32::cast_from(x[i]) + b * f32::cast_from(y[paired]));
    }
}

#[cube(launch)]
fn activate_element<T: Float>(
    x: &[T],
    grad: &[T],
    out: &mut [T],
    #[comptime] activation: Activation,
    #[comptime] backward: bool,
    #[define(T)] _type: ElemType,
) {
    let i = ABSOLUTE_POS;
    if i < out.len() {
        let x = f32::cast_from(x[i]);
        let sharpness =
            comptime!(if activation == Activation::QuickGelu { 1.702f32 } else { 1.0f32 });
        let (gate, slope) = if comptime!(activation == Activation::Gelu) {
            (normal_cdf(x), gelu_slope(x))
        } else if comptime!(activation == Activation::TanhGelu) {
            let gate = sigmoid(x * (x * x * TANH_CUBIC + TANH_LINEAR));
            (gate, gate * (1.0 + (1.0 - gate) * x * (x * x * 3.0 * TANH_CUBIC + TANH_LINEAR)))
        } else {
            (sigmoid(x * sharpness), silu_slope(x * sharpness))
        };
        out[i] = T::cast_from(if backward { f32::cast_from(grad[i]) * slope } else { x * gate });
    }
}

#[cube(launch)]
fn geglu_element<T: Float>(
    x: &[T],
    grad: &[T],
    out: &mut [T],
    half: usize,
    #[comptime] backward: bool,
    #[define(T)] _type: ElemType,
) {
    let i = ABSOLUTE_POS;
    if i < x.len() / 2 {
        let at = i + i / half * half;
        let (value, gate) = (f32::cast_from(x[at]), f32::cast_from(x[at + half]));
        if backward {
            let grad = f32::cast_from(grad[i]);
            out[at] = T::cast_from(grad * gate * normal_cdf(gate));
            out[at + half] = T::cast_from(grad * value * gelu_slope(gate));
        } else {
            out[i] = T::cast_from(value * gate * normal_cdf(gate));
        }
    }
}

#[cube(launch)]
fn loss_element<T: Float>(x: &[T], aims: &[f32], out: &mut [T], #[define(T)] _type: ElemType) {
    let i = ABSOLUTE_POS;
    if i < out.len() {
        let error = f32::cast_from(x[i]) - aims[3 * i];
        let slope = aims[3 * i + 1] * error / (1.0 + aims[3 * i + 2] * error * error).sqrt();
        out[i] = T::cast_from(slope);
    }
}

/// WGSL leaves overflow undefined, so the exponent is bounded.
#[cube]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + min(-x, 80.0f32).exp())
}

#[cube]
pub fn silu_slope(x: f32) -> f32 {
    let s = sigmoid(x);
    s * (1.0 + x * (1.0 - s))
}

#[cube]
fn normal_cdf(x: f32) -> f32 {
    0.5 + 0.5 * Erf::erf(x * comptime!(std::f32::consts::FRAC_1_SQRT_2))
}

#[cube]
fn gelu_slope(x: f32) -> f32 {
    normal_cdf(x) + x * 0.398_942_3 * (x * x * -0.5f32).exp()
}

pub fn clear(card: &Card, out: &Tensor) {
    let (count, dim) = spread(out.count());
    clear_element::launch(card.launch(), count, dim, out.arg(), out.dtype().elem());
}

pub fn combine(card: &Card, a: f32, x: &Tensor, b: f32, y: &Tensor, out: &Tensor) {
    let (count, dim) = spread(out.count());
    let types = [x, y, out].map(Tensor::dtype).map(DType::elem);
    combine_element::launch(
        card.launch(),
        count,
        dim,
        x.arg(),
        y.arg(),
        out.arg(),
        a,
        b,
        x.width(),
        types,
    );
}

pub fn activate(
    card: &Card,
    activation: Activation,
    x: &Tensor,
    grad: Option<&Tensor>,
    out: &Tensor,
) {
    let ((count, dim), dtype) = (spread(x.count()), x.dtype().elem());
    let (backward, grad) = (grad.is_some(), grad.unwrap_or(x).arg());
    activate_element::launch(
        card.launch(),
        count,
        dim,
        x.arg(),
        grad,
        out.arg(),
        activation,
        backward,
        dtype,
    );
}

pub fn geglu(card: &Card, x: &Tensor, grad: Option<&Tensor>, out: &Tensor) {
    let ((count, dim), dtype) = (spread(x.count() / 2), x.dtype().elem());
    let (backward, grad) = (grad.is_some(), grad.unwrap_or(x).arg());
    geglu_element::launch(
        card.launch(),
        count,
        dim,
        x.arg(),
        grad,
        out.arg(),
        x.width() / 2,
        backward,
        dtype,
    );
}

pub fn loss_gradient(card: &Card, x: &Tensor, aims: &Tensor, out: &Tensor) {
    let ((count, dim), dtype) = (spread(x.count()), x.dtype().elem());
    loss_element::launch(card.launch(), count, dim, x.arg(), aims.arg(), out.arg(), dtype);
}
