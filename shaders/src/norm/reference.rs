//! The norms, from means.

use burn::tensor::Tensor;
use burn::tensor::activation::silu;

use super::{Norm, Over};

/// `x` is [B, pixels, C]. The weight and the bias stand in for those in `settings`.
pub fn norm(x: Tensor<3>, weight: Tensor<1>, bias: Tensor<1>, settings: &Norm) -> Tensor<3> {
    let [batch, pixels, width] = x.dims();
    let sets = match settings.over {
        Over::Groups(groups) => x.reshape([batch, pixels, groups, width / groups]),
        Over::Token => x.reshape([batch * pixels, 1, 1, width]),
    };
    let mean = |x: Tensor<4>| x.mean_dim(3).mean_dim(1);
    let centred = if settings.centred { sets.clone() - mean(sets) } else { sets };
    let variance = mean(centred.clone() * centred.clone());
    let normal = (centred / (variance + settings.epsilon).sqrt()).reshape([batch, pixels, width]);
    let out = if settings.weight.is_some() { normal * weight.unsqueeze() } else { normal };
    let out = if settings.bias.is_some() { out + bias.unsqueeze() } else { out };
    if settings.silu { silu(out) } else { out }
}
