//! The norms, from means.

use burn::tensor::Tensor;
use burn::tensor::activation::silu;

use super::GroupNorm;
use super::token::TokenNorm;

/// `x` is [B, pixels, C]. The weight and the bias stand in for those in `settings`.
pub fn groups(x: Tensor<3>, weight: Tensor<1>, bias: Tensor<1>, settings: &GroupNorm) -> Tensor<3> {
    let [batch, pixels, width] = x.dims();
    let sets = x.reshape([batch, pixels, settings.groups, width / settings.groups]);
    let normal = normalize(sets, true, settings.epsilon).reshape([batch, pixels, width]);
    let out = normal * weight.unsqueeze() + bias.unsqueeze();
    if settings.silu { silu(out) } else { out }
}

/// The same for tokens, with a weight and a bias of [1, 1, C] or [B, 1, C].
pub fn tokens(x: Tensor<3>, weight: Tensor<3>, bias: Tensor<3>, settings: &TokenNorm) -> Tensor<3> {
    let shape @ [batch, tokens, width] = x.dims();
    let sets = x.reshape([batch * tokens, 1, 1, width]);
    let out = normalize(sets, settings.centred, settings.epsilon).reshape(shape);
    let out = if settings.weight.is_some() { out * (weight + settings.offset) } else { out };
    if settings.bias.is_some() { out + bias } else { out }
}

fn normalize(sets: Tensor<4>, centred: bool, epsilon: f32) -> Tensor<4> {
    let mean = |x: Tensor<4>| x.mean_dim(3).mean_dim(1);
    let sets = if centred { sets.clone() - mean(sets) } else { sets };
    sets.clone() / (mean(sets.clone() * sets) + epsilon).sqrt()
}
