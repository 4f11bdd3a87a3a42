//! The kernels that a Burn program can call. Pictures are [B, H, W, C], and kernels [1, 9, O, I].

use std::sync::Arc;

use super::extension::{Operation, Pullback};
use crate::attention::Attention;
use crate::matmul::{Convolution, Matmul, kernel_gradient};
use crate::norm::{GroupNorm, Moments};
use crate::pointwise::{self, Activation};
use crate::{DType, Tensor, scaling};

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

fn convolve(x: &Tensor, kernel: &Tensor) -> Tensor {
    let [batch, height, width, _] = x.dims();
    let shape = [batch, height - 2, width - 2, kernel.shape()[1]];
    Matmul::convolution(x, kernel, Convolution::unpadded([height - 2, width - 2]))
        .compute(&shape, x.dtype())
}

fn spread(grad: &Tensor, kernel: &Tensor) -> Tensor {
    let [batch, height, width, _] = grad.dims();
    let shape = [batch, height + 2, width + 2, kernel.width()];
    Matmul::input_gradient(grad, kernel, Convolution::unpadded([height, width]))
        .compute(&shape, grad.dtype())
}
