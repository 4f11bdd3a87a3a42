//! The kernels that a Burn program can call. Pictures are [B, H, W, C], and kernels [1, 9, O, I].

use std::sync::Arc;

use rayon::prelude::*;

use super::extension::{Operation, Pullback};
use crate::attention::Attention;
use crate::matmul::{self, Convolution, Matmul, Matrix};
use crate::norm::{GroupNorm, Moments};
use crate::pointwise::{self, Activation};
use crate::{DType, Tensor, layout, scaling};

impl Operation {
    /// Of queries, keys and values: see [`Attention`]. No N × N matrix is ever held.
    pub fn attention(heads: usize, causal: bool, bias: Option<Tensor>) -> Self {
        Self::new(move |inputs| {
            let [q, k, v] = each(inputs);
            let attention = Attention { q, k, v, heads, causal, bias: bias.clone() };
            let attended = attention.forward();
            let out = attended.out.clone();
            (out, pullback(move |grad, _| attention.backward(&attended, &grad).map(Some).into()))
        })
    }

    /// Of a picture and a 3 × 3 kernel, with no padding.
    pub fn convolution() -> Self {
        Self::new(|inputs| {
            let [x, kernel] = each(inputs);
            let kernel = by_tap(kernel);
            let out = convolve(&x, &kernel);
            let backward = move |grad: Tensor, wanted: &[bool]| {
                let of_kernel = wanted[1].then(|| kernel_gradient(&x, &grad));
                vec![wanted[0].then(|| spread(&grad, &kernel)), of_kernel]
            };
            (out, pullback(backward))
        })
    }

    /// The transpose of [`Self::convolution`], which takes its result's gradient to its input's.
    pub fn transposed_convolution() -> Self {
        Self::new(|inputs| {
            let [x, kernel] = each(inputs);
            let kernel = by_tap(kernel);
            let out = spread(&x, &kernel);
            let backward = move |grad: Tensor, wanted: &[bool]| {
                let of_kernel = wanted[1].then(|| kernel_gradient(&grad, &x));
                vec![wanted[0].then(|| convolve(&grad, &kernel)), of_kernel]
            };
            (out, pullback(backward))
        })
    }

    /// Of a picture, a weight and a bias. Each channel is normalized over the picture's own pixels,
    /// which is batch norm for a batch of one.
    pub fn instance_norm(epsilon: f32) -> Self {
        Self::new(move |inputs| {
            let [x, weight, bias] = each(inputs);
            let groups = x.width();
            let norm = GroupNorm { groups, epsilon, weight, bias, silu: false };
            let moments = Moments::of(&x, groups);
            let out = norm.apply(&x, &moments);
            let backward = move |grad: Tensor, wanted: &[bool]| {
                let of_weight = wanted[1].then(|| {
                    let bias = pointwise::zeros(x.device(), &[groups], DType::F32);
                    let weight = pointwise::offset(&bias, 1.0);
                    let normalized = GroupNorm { weight, bias, ..norm.clone() }.apply(&x, &moments);
                    scaling::sum_rows(&grad, Some(&normalized), 1)
                });
                let of_bias = wanted[2].then(|| scaling::sum_rows(&grad, None, 1));
                vec![
                    wanted[0].then(|| norm.input_gradient(&x, &moments, &grad)),
                    of_weight,
                    of_bias,
                ]
            };
            (out, pullback(backward))
        })
    }

    /// See [`Activation::LeakyRelu`]. It keeps only its result, which has the signs of its input.
    pub fn leaky_relu() -> Self {
        Self::new(|inputs| {
            let out = pointwise::activate(Activation::LeakyRelu, &inputs[0], None);
            let kept = out.clone();
            let slope =
                move |grad: &Tensor| pointwise::activate(Activation::LeakyRelu, &kept, Some(grad));
            (out, pullback(move |grad, _| vec![Some(slope(&grad))]))
        })
    }
}

fn each<const N: usize>(inputs: Vec<Tensor>) -> [Tensor; N] {
    inputs.try_into().unwrap_or_else(|_| panic!("the operation takes {N} inputs"))
}

fn pullback(
    backward: impl Fn(Tensor, &[bool]) -> Vec<Option<Tensor>> + Send + Sync + 'static,
) -> Pullback {
    Arc::new(backward)
}

fn by_tap(kernel: Tensor) -> Tensor {
    let shape = [9, kernel.rows() / 9, kernel.width()];
    kernel.reshape(&shape)
}

/// The convolution whose result has the sides of `output`.
fn unpadded(output: [usize; 2]) -> Convolution {
    Convolution { size: 3, stride: 1, padding: [0; 2], input: output.map(|side| side + 2), output }
}

fn convolve(x: &Tensor, kernel: &Tensor) -> Tensor {
    let [batch, height, width, _] = x.dims();
    let shape = [batch, height - 2, width - 2, kernel.shape()[1]];
    Matmul::convolution(x, kernel, unpadded([height - 2, width - 2])).compute(&shape, x.dtype())
}

fn spread(grad: &Tensor, kernel: &Tensor) -> Tensor {
    let [batch, height, width, _] = grad.dims();
    let shape = [batch, height + 2, width + 2, kernel.width()];
    Matmul::input_gradient(grad, kernel, unpadded([height, width])).compute(&shape, grad.dtype())
}

/// Once `grad` is padded to the sides of `x`, each tap pairs it with `x` at a fixed offset.
fn kernel_gradient(x: &Tensor, grad: &Tensor) -> Tensor {
    let [_, height, width, inputs] = x.dims();
    let outputs = grad.width();
    let padded = matmul::unfold_tap(grad, unpadded([height - 2, width - 2]), 0);
    let pixels = x.rows() - 2 * width - 2;
    let of_tap = |tap: usize| {
        let shifted = Matrix::within(x, (tap / 3 * width + tap % 3) * inputs, pixels, inputs);
        Matmul::new(Matrix::within(&padded, 0, pixels, outputs).t(), shifted)
    };
    let compute = |tap| of_tap(tap).compute(&[1, outputs, inputs], DType::F32);
    // One tap's result is too small to share between the CPU's threads. Burn's pieces are shared.
    let taps: Vec<_> = match x.device().is_cpu() && !x.device().is_on_burn() {
        true => (0..9).into_par_iter().map(compute).collect(),
        false => (0..9).map(compute).collect(),
    };
    layout::concatenate(&taps, 0)
}
