//! The CPU twins.

use rayon::prelude::*;

use super::{Activation, Gate, Glu, LEAK, TANH_CUBIC, TANH_LINEAR};
use crate::Tensor;
use crate::cpu::math::{gelu_derivative, normal_cdf, sigmoid, silu_derivative};
use crate::cpu::{broadcast_map, each_row, vectorized};

/// Work that passes over its elements twice takes this many at a time, which stay in the cache.
const RUN: usize = 2048;

pub fn combine([a, b, c]: [f32; 3], [x, y]: [&Tensor; 2], out: &mut [f32]) {
    broadcast_map(out, x, y, |x, y| a * x + b * y + c);
}

pub fn activate(activation: Activation, x: &Tensor, grad: Option<&Tensor>, out: &mut [f32]) {
    let x = x.values();
    let grad = grad.map(Tensor::values);
    each_row(
        out,
        RUN,
        #[inline(always)]
        |run, out| match &grad {
            None => activations(activation, &x[run * RUN..], out),
            Some(grad) => {
                derivatives(activation, &x[run * RUN..], out);
                scale(out, &grad[run * RUN..], 1.0);
            }
        },
    );
}

pub fn glu(
    Glu { activation, gates_first }: Glu,
    x: &Tensor,
    grad: Option<&Tensor>,
    out: &mut [f32],
) {
    let half = x.width() / 2;
    let x = x.values();
    let halves = |row: usize| {
        let (first, second) = x[2 * row * half..][..2 * half].split_at(half);
        if gates_first { [first, second] } else { [second, first] }
    };
    match grad.map(Tensor::values) {
        None => each_row(
            out,
            half,
            #[inline(always)]
            |row, out| gated(activation, 1.0, halves(row), out),
        ),
        Some(grad) => each_row(
            out,
            2 * half,
            #[inline(always)]
            |row, out| {
                let (first, second) = out.split_at_mut(half);
                let results = if gates_first { [first, second] } else { [second, first] };
                gated_gradients(activation, 1.0, halves(row), &grad[row * half..], results);
            },
        ),
    }
}

pub fn gate(gate: &Gate, out: &mut [f32]) {
    let inputs = [&gate.gates, &gate.values].map(Tensor::values);
    let Gate { activation, factor, .. } = *gate;
    each_row(
        out,
        RUN,
        #[inline(always)]
        |run, out| gated(activation, factor, inputs.each_ref().map(|all| &all[run * RUN..]), out),
    );
}

pub fn gate_gradients(gate: &Gate, grad: &Tensor, [of_gates, of_values]: [&mut [f32]; 2]) {
    let inputs = [&gate.gates, &gate.values, grad].map(Tensor::values);
    let Gate { activation, factor, .. } = *gate;
    let runs = of_gates.par_chunks_mut(RUN).zip(of_values.par_chunks_mut(RUN));
    runs.enumerate().for_each(|(run, (of_gates, of_values))| {
        let [gates, values, grad] = inputs.each_ref().map(|all| &all[run * RUN..]);
        vectorized(
            #[inline(always)]
            || gated_gradients(activation, factor, [gates, values], grad, [of_gates, of_values]),
        );
    });
}

#[inline(always)]
fn gated(activation: Activation, factor: f32, [gates, values]: [&[f32]; 2], out: &mut [f32]) {
    activations(activation, gates, out);
    scale(out, values, factor);
}

#[inline(always)]
fn gated_gradients(
    activation: Activation,
    factor: f32,
    [gates, values]: [&[f32]; 2],
    grad: &[f32],
    [of_gates, of_values]: [&mut [f32]; 2],
) {
    gated(activation, factor, [gates, grad], of_values);
    derivatives(activation, gates, of_gates);
    scale(of_gates, values, factor);
    scale(of_gates, grad, 1.0);
}

#[inline(always)]
fn activations(activation: Activation, x: &[f32], out: &mut [f32]) {
    match activation {
        Activation::Silu => map(out, x, |x| x * sigmoid(x)),
        Activation::Gelu => map(out, x, |x| x * normal_cdf(x)),
        Activation::QuickGelu => map(out, x, |x| x * sigmoid(1.702 * x)),
        Activation::TanhGelu => {
            map(out, x, |x| x * sigmoid(x * (TANH_LINEAR + TANH_CUBIC * x * x)))
        }
        Activation::LeakyRelu => map(out, x, |x| if x > 0.0 { x } else { LEAK * x }),
        Activation::Sigmoid => map(out, x, sigmoid),
    }
}

#[inline(always)]
fn derivatives(activation: Activation, x: &[f32], out: &mut [f32]) {
    match activation {
        Activation::Silu => map(out, x, silu_derivative),
        Activation::Gelu => map(out, x, gelu_derivative),
        Activation::QuickGelu => map(out, x, |x| silu_derivative(1.702 * x)),
        Activation::TanhGelu => map(out, x, |x| {
            let gate = sigmoid(x * (TANH_LINEAR + TANH_CUBIC * x * x));
            gate * (1.0 + (1.0 - gate) * x * (TANH_LINEAR + 3.0 * TANH_CUBIC * x * x))
        }),
        Activation::LeakyRelu => map(out, x, |x| if x > 0.0 { 1.0 } else { LEAK }),
        Activation::Sigmoid => map(out, x, |x| sigmoid(x) * (1.0 - sigmoid(x))),
    }
}

#[inline(always)]
fn map(out: &mut [f32], x: &[f32], f: impl Fn(f32) -> f32) {
    for (out, x) in out.iter_mut().zip(x) {
        *out = f(*x);
    }
}

/// Multiplies `out` by `factor` and by `by`.
#[inline(always)]
fn scale(out: &mut [f32], by: &[f32], factor: f32) {
    for (out, by) in out.iter_mut().zip(by) {
        *out *= factor * by;
    }
}

pub fn loss_gradient(x: &Tensor, targets: &Tensor, out: &mut [f32]) {
    let x = x.values();
    let targets = targets.values();
    for ((out, x), [target, weight, stiffness]) in
        out.iter_mut().zip(&*x).zip(targets.as_chunks().0)
    {
        let error = x - target;
        *out = weight * error / (1.0 + stiffness * error * error).sqrt();
    }
}
