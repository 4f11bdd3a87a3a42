//! The activations, by Burn's own.

use burn::tensor::Tensor;
use burn::tensor::activation::{leaky_relu, sigmoid, silu};

use super::{Activation, LEAK};

pub fn activate(activation: Activation, x: Tensor<3>) -> Tensor<3> {
    match activation {
        Activation::Silu => silu(x),
        Activation::Gelu => gelu(x),
        Activation::QuickGelu => x.clone() * sigmoid(x * 1.702),
        Activation::TanhGelu => {
            let inner = x.clone() + x.clone() * x.clone() * x.clone() * 0.044_715;
            // This is (tanh + 1) ÷ 2. Some drivers' tanh overflows far from zero.
            x * sigmoid(inner * (2.0 * std::f32::consts::FRAC_2_PI.sqrt()))
        }
        Activation::LeakyRelu => leaky_relu(x, LEAK.into()),
        Activation::Sigmoid => sigmoid(x),
    }
}

/// On a GPU, Burn differentiates its own `gelu` as if it were the approximation by tanh.
fn gelu(x: Tensor<3>) -> Tensor<3> {
    x.clone() * ((x * std::f32::consts::FRAC_1_SQRT_2).erf() * 0.5 + 0.5)
}

pub fn geglu(x: Tensor<3>) -> Tensor<3> {
    let half = x.dims()[2] / 2;
    x.clone().narrow(2, 0, half) * gelu(x.narrow(2, half, half))
}

pub fn swiglu(x: Tensor<3>) -> Tensor<3> {
    let half = x.dims()[2] / 2;
    silu(x.clone().narrow(2, 0, half)) * x.narrow(2, half, half)
}

pub fn gate(activation: Activation, [gates, values]: [Tensor<3>; 2], factor: f32) -> Tensor<3> {
    activate(activation, gates) * values * factor
}

/// Each element's loss, whose gradient [`super::loss_gradient`] is.
pub fn loss(x: Tensor<3>, [target, weight, stiffness]: [Tensor<3>; 3]) -> Tensor<3> {
    let squares = (x.clone() - target.clone()) * (x - target);
    weight * squares.clone() / ((stiffness * squares + 1.0).sqrt() + 1.0)
}
