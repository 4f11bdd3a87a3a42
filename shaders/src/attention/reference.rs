//! Attention with the whole matrix of scores.

use burn::tensor::activation::softmax;
use burn::tensor::{Tensor, TensorData};

/// `q`, `k` and `v` are [B, tokens, H × D]. The last two may have fewer heads, which are repeated.
pub fn attention(
    [q, k, v]: [Tensor<3>; 3],
    heads: usize,
    causal: bool,
    bias: Option<Tensor<4>>,
) -> Tensor<3> {
    let [batch, queries, width] = q.dims();
    let keys = k.dims()[1];
    let size = width / heads;
    let split = |x: Tensor<3>, tokens| {
        let present = x.dims()[2] / size;
        let repeated = x.reshape([batch, tokens, present, 1, size]).repeat_dim(3, heads / present);
        repeated.reshape([batch, tokens, heads, size]).swap_dims(1, 2)
    };
    let dots = split(q, queries).matmul(split(k, keys).swap_dims(2, 3));
    let mut scores = dots / (size as f32).sqrt();
    if let Some(bias) = bias {
        scores = scores + bias;
    }
    if causal {
        let mask: Vec<f32> =
            (0..queries * keys).map(|i| if i % keys > i / keys { -1e9 } else { 0.0 }).collect();
        let mask =
            Tensor::from_data(TensorData::new(mask, [1, 1, queries, keys]), &scores.device());
        scores = scores + mask;
    }
    softmax(scores, 3).matmul(split(v, keys)).swap_dims(1, 2).reshape([batch, queries, width])
}
