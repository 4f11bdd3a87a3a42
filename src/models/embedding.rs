//! The sinusoidal embedding of a number, such as the timestep, and the MLP that follows it.

use lorakiln_shaders::pointwise::Activation;

use super::heads::NewLinear;
use crate::autograd::{Pass, Scope, Var};
use crate::nn::Linear;

/// `count` sinusoids of `value`, cosines first.
pub fn sinusoids(value: f32, count: usize) -> Vec<f32> {
    let half = count / 2;
    let angles = (0..half).map(|i| f64::from(value) * 10_000f64.powf(-(i as f64) / half as f64));
    angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|value| value as f32).collect()
}

/// Two linear layers with an activation between.
#[derive(Clone, Copy)]
pub struct Embedder {
    pub layers: [Linear; 2],
    pub activation: Activation,
}

impl Embedder {
    /// With biases and a SiLU.
    pub fn new(w: Scope, inputs: usize, width: usize) -> Self {
        Self::of(w, [inputs, width, width], Linear::new)
    }

    /// With a SiLU, and the `widths` of its input, its middle and its result.
    pub fn of(w: Scope, [inputs, inner, outputs]: [usize; 3], linear: NewLinear) -> Self {
        let layers =
            [linear(w.at("linear_1"), inputs, inner), linear(w.at("linear_2"), inner, outputs)];
        Self { layers, activation: Activation::Silu }
    }

    pub fn forward(&self, pass: &Pass, x: Var) -> Var {
        let h = self.layers[0].forward(pass, x);
        let h = pass.activate(self.activation, h);
        self.layers[1].forward(pass, h)
    }
}
