//! The CPU twin.

use super::TokenNorm;
use crate::Tensor;
use crate::cpu::each_row;
use crate::cpu::math::fold;

pub fn apply(norm: &TokenNorm, x: &Tensor, out: &mut [f32]) {
    let width = x.width();
    let run = norm.sharing(x).0;
    let x = x.values();
    let [weight, bias] =
        [&norm.weight, &norm.bias].map(|tensor| tensor.as_ref().map(Tensor::values));
    each_row(
        out,
        width,
        #[inline(always)]
        |row, out| {
            let (mean, scale) = statistics(norm, &x[row * width..][..width], out);
            out.iter_mut().zip(&x[row * width..]).for_each(|(out, x)| *out = (x - mean) * scale);
            if let Some(weight) = &weight {
                let gains = out.iter_mut().zip(&weight[row / run * width..]);
                gains.for_each(|(out, weight)| *out *= norm.offset + weight);
            }
            if let Some(bias) = &bias {
                out.iter_mut().zip(&bias[row / run * width..]).for_each(|(out, bias)| *out += bias);
            }
        },
    );
}

pub fn backward(
    norm: &TokenNorm,
    x: &Tensor,
    grad: &Tensor,
    addend: Option<&Tensor>,
    out: &mut [f32],
) {
    let width = x.width();
    let run = norm.sharing(x).0;
    let x = x.values();
    let grad = grad.values();
    let [weight, addend] = [norm.weight.as_ref(), addend].map(|tensor| tensor.map(Tensor::values));
    each_row(
        out,
        width,
        #[inline(always)]
        |row, out| {
            let x = &x[row * width..][..width];
            let grad = &grad[row * width..][..width];
            let (mean, scale) = statistics(norm, x, out);
            let weight = weight.as_ref().map(|weight| &weight[row / run * width..][..width]);
            normal_grad(norm, grad, weight, out);
            out.iter_mut().zip(x).for_each(|(out, x)| *out *= (x - mean) * scale);
            let grad_dot = average(out);
            normal_grad(norm, grad, weight, out);
            let grad_mean = if norm.centred { average(out) } else { 0.0 };
            for (out, x) in out.iter_mut().zip(x) {
                *out = scale * (*out - grad_mean - grad_dot * (x - mean) * scale);
            }
            if let Some(addend) = &addend {
                out.iter_mut().zip(&addend[row * width..]).for_each(|(out, value)| *out += value);
            }
        },
    );
}

/// The gradient of the normalized values.
#[inline(always)]
fn normal_grad(norm: &TokenNorm, grad: &[f32], weight: Option<&[f32]>, out: &mut [f32]) {
    let Some(weight) = weight else { return out.copy_from_slice(grad) };
    for ((out, grad), weight) in out.iter_mut().zip(grad).zip(weight) {
        *out = grad * (norm.offset + weight);
    }
}

/// A token's centre, and the reciprocal of its deviation.
#[inline(always)]
fn statistics(norm: &TokenNorm, x: &[f32], scratch: &mut [f32]) -> (f32, f32) {
    let mean = if norm.centred { average(x) } else { 0.0 };
    scratch.iter_mut().zip(x).for_each(|(square, x)| *square = (x - mean) * (x - mean));
    (mean, (average(scratch) + norm.epsilon).sqrt().recip())
}

#[inline(always)]
fn average(values: &[f32]) -> f32 {
    fold(values, 0.0, |a, b| a + b) / values.len() as f32
}
