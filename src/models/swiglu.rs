//! A feed-forward layer that is gated by a SiLU (Shazeer, 2020), with no biases.

use lorakiln_shaders::pointwise::Activation::Silu;

use crate::autograd::{Pass, Scope, Var};
use crate::nn::Linear;

#[derive(Clone, Copy)]
pub struct SwiGlu {
    gate_and_up: [Linear; 2],
    down: Linear,
    inner_width: usize,
    factor: f32,
}

impl SwiGlu {
    /// `names` are those of the gate, of the layer beside it, and of the last layer.
    pub fn new(w: Scope, [gate, up, down]: [&str; 3], width: usize, inner_width: usize) -> Self {
        Self {
            gate_and_up: [gate, up].map(|name| Linear::unbiased(w.at(name), width, inner_width)),
            down: Linear::unbiased(w.at(down), inner_width, width).wide(),
            inner_width,
            factor: 1.0,
        }
    }

    /// One whose gated product, and so its result, is divided by `headroom`, to stay within f16.
    pub fn divided_by(self, headroom: f32) -> Self {
        Self { factor: headroom.recip(), ..self }
    }

    /// The result is wide.
    pub fn forward(self, pass: &Pass, x: Var) -> Var {
        pass.rowwise([x], self.inner_width, move |pass, [x]| {
            let [gate, up] = Linear::each(self.gate_and_up, pass, x);
            let h = pass.gate(Silu, gate, up, self.factor);
            self.down.forward(pass, h)
        })
    }
}
