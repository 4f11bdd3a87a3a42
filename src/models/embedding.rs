//! The sinusoidal embedding of a number, such as the timestep, and the MLP that follows it.

use lorakiln_shaders::pointwise::Activation::Silu;

use crate::autograd::{Pass, Scope, Var};
use crate::nn::Linear;

/// `count` sinusoids of `value`, cosines first.
pub fn sinusoids(value: f32, count: usize) -> Vec<f32> {
    let half = count / 2;
    let angles = (0..half).map(|i| f64::from(value) * 10_000f64.powf(-(i as f64) / half as f64));
    angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|value| value as f32).collect()
}

/// Two linear layers with a SiLU between.
pub struct Embedder {
    linear_1: Linear,
    linear_2: Linear,
}

impl Embedder {
    pub fn new(w: Scope, inputs: usize, width: usize) -> Self {
        Self {
            linear_1: Linear::new(w.at("linear_1"), inputs, width),
            linear_2: Linear::new(w.at("linear_2"), width, width),
        }
    }

    pub fn forward(&self, pass: &Pass, x: Var) -> Var {
        let h = self.linear_1.forward(pass, x);
        let h = pass.activate(Silu, h);
        self.linear_2.forward(pass, h)
    }
}
