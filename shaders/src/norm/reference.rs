//! The norms, from means.

use burn::tensor::Tensor;
use burn::tensor::activation::silu;

use super::GroupNorm;
use super::token::TokenNorm;

/// `x` is [B, pixels, C], in groups of so many `channels`. The weight and the bias, [1, 1, C], stand
/// in for those in `settings`.
pub fn groups(
    x: Tensor<3>,
    weight: Tensor<3>,
    bias: Tensor<3>,
    channels: usize,
    settings: &GroupNorm,
) -> Tensor<3> {
    let centred = x.clone() - group_means(x, channels);
    let deviation = (group_means(centred.clone().square(), channels) + settings.epsilon).sqrt();
    let out = centred * (weight / deviation) + bias;
    if settings.silu { silu(out) } else { out }
}

/// [B, 1, C]: for each channel of `x`, the mean of its group.
pub fn group_means(x: Tensor<3>, channels: usize) -> Tensor<3> {
    let [batch, _, width] = x.dims();
    let by_group = [batch, width / channels, channels];
    x.mean_dim(1).reshape(by_group).mean_dim(2).expand(by_group).reshape([batch, 1, width])
}

/// The same for tokens, with any weight and bias of [1, 1, C] or [B, 1, C].
pub fn tokens(
    x: Tensor<3>,
    weight: Option<Tensor<3>>,
    bias: Option<Tensor<3>>,
    settings: &TokenNorm,
) -> Tensor<3> {
    let x = if settings.centred { x.clone() - x.mean_dim(2) } else { x };
    let scale = (x.clone().square().mean_dim(2) + settings.epsilon).sqrt().recip();
    let out = weight.into_iter().fold(x * scale, |out, weight| out * (weight + settings.offset));
    bias.into_iter().fold(out, |out, bias| out + bias)
}
