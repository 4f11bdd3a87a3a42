//! The CPU twins.

use super::{Activation, TANH_CUBIC, TANH_LINEAR};
use crate::Tensor;
use crate::cpu::math::{gelu_derivative, normal_cdf, sigmoid, silu_derivative};
use crate::cpu::{broadcast_map, each_row, zip_map};

pub fn combine(a: f32, x: &Tensor, b: f32, y: &Tensor, out: &mut [f32]) {
    broadcast_map(out, x, y, |x, y| a * x + b * y);
}

pub fn activate(activation: Activation, x: &Tensor, grad: Option<&Tensor>, out: &mut [f32]) {
    let x = x.values();
    match (activation, grad.map(Tensor::values)) {
        (Activation::Silu, None) => zip_map(out, &x, &x, |x, _| x * sigmoid(x)),
        (Activation::Gelu, None) => zip_map(out, &x, &x, |x, _| x * normal_cdf(x)),
        (Activation::QuickGelu, None) => zip_map(out, &x, &x, |x, _| x * sigmoid(1.702 * x)),
        (Activation::TanhGelu, None) => {
            zip_map(out, &x, &x, |x, _| x * sigmoid(x * (TANH_LINEAR + TANH_CUBIC * x * x)))
        }
        (Activation::TanhGelu, Some(grad)) => zip_map(out, &x, &grad, |x, grad| {
            let gate = sigmoid(x * (TANH_LINEAR + TANH_CUBIC * x * x));
            grad * gate * (1.0 + (1.0 - gate) * x * (TANH_LINEAR + 3.0 * TANH_CUBIC * x * x))
        }),
        (Activation::Silu, Some(grad)) => {
            zip_map(out, &x, &grad, |x, grad| grad * silu_derivative(x))
        }
        (Activation::Gelu, Some(grad)) => {
            zip_map(out, &x, &grad, |x, grad| grad * gelu_derivative(x))
        }
        (Activation::QuickGelu, Some(grad)) => {
            zip_map(out, &x, &grad, |x, grad| grad * silu_derivative(1.702 * x))
        }
    }
}

pub fn geglu(x: &Tensor, grad: Option<&Tensor>, out: &mut [f32]) {
    let half = x.width() / 2;
    let x = x.values();
    let halves = |row: usize| x[2 * row * half..][..2 * half].split_at(half);
    match grad.map(Tensor::values) {
        None => each_row(
            out,
            half,
            #[inline(always)]
            |row, out| {
                let (values, gates) = halves(row);
                for ((out, value), gate) in out.iter_mut().zip(values).zip(gates) {
                    *out = value * gate * normal_cdf(*gate);
                }
            },
        ),
        Some(grad) => each_row(
            out,
            2 * half,
            #[inline(always)]
            |row, out| {
                let (values, gates) = halves(row);
                let (of_values, of_gates) = out.split_at_mut(half);
                let inputs = values.iter().zip(gates).zip(&grad[row * half..]);
                for ((of_value, of_gate), ((value, gate), grad)) in
                    of_values.iter_mut().zip(of_gates).zip(inputs)
                {
                    *of_value = grad * gate * normal_cdf(*gate);
                    *of_gate = grad * value * gelu_derivative(*gate);
                }
            },
        ),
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
