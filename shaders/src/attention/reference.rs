//! Attention with the whole matrix of scores.

use burn::tensor::activation::softmax;
use burn::tensor::{Tensor, TensorData};

use super::MASKED;

/// `q`, `k` and `v` are [B, tokens, H × D]. The last two may have fewer heads, which are repeated.
/// With `causal`, the first query has that position among the keys.
pub fn attention(
    [q, k, v]: [Tensor<3>; 3],
    heads: usize,
    causal: Option<usize>,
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
    let mut is_seen = None;
    if let Some(bias) = bias {
        is_seen = Some(bias.clone().max_dim(3).greater_elem(MASKED).float());
        scores = scores + bias.clamp_min(MASKED);
    }
    if let Some(first) = causal {
        let hidden = |i: usize| if i % keys > first + i / keys { MASKED } else { 0.0 };
        let mask =
            TensorData::new(Vec::from_iter((0..queries * keys).map(hidden)), [1, 1, queries, keys]);
        scores = Tensor::from_data(mask, &scores.device()) + scores;
    }
    let mixed = softmax(scores, 3).matmul(split(v, keys));
    let mixed = is_seen.into_iter().fold(mixed, |mixed, is_seen| mixed * is_seen);
    mixed.swap_dims(1, 2).reshape([batch, queries, width])
}
