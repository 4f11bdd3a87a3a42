//! The pre-norm transformer layer of CLIP's text encoder and of the vision transformers.

use lorakiln_shaders::pointwise::Activation;

use super::transformer::Attention;
use crate::autograd::{Form, Pass, Scope, Var};
use crate::nn::{Linear, Norm};

#[derive(Clone, Copy, Debug)]
pub struct LayerConfig {
    pub width: usize,
    pub inner_width: usize,
    pub heads: usize,
    pub activation: Activation,
    pub epsilon: f32,
    pub is_causal: bool,
    /// Whether each branch's channels have a learned factor: LayerScale (Touvron et al., 2021).
    pub has_layer_scale: bool,
}

pub struct Layer {
    norms: [Norm; 2],
    self_attn: Attention,
    mlp: [Linear; 2],
    activation: Activation,
    layer_scales: [Option<usize>; 2],
}

impl Layer {
    pub fn new(w: &Scope, config: LayerConfig) -> Self {
        let LayerConfig { width, inner_width, heads, activation, epsilon, .. } = config;
        let [q, k, v, out] = ["q", "k", "v", "out"]
            .map(|name| Linear::new(w.at(format!("self_attn.{name}_proj")), width, width));
        Self {
            norms: ["layer_norm1", "layer_norm2"]
                .map(|name| Norm::layer(w.at(name), width, epsilon)),
            self_attn: Attention { qkv: [q, k, v], out, heads, causal: config.is_causal },
            mlp: [
                Linear::new(w.at("mlp.fc1"), width, inner_width),
                Linear::new(w.at("mlp.fc2"), inner_width, width),
            ],
            activation,
            layer_scales: ["layer_scale1", "layer_scale2"].map(|name| {
                config.has_layer_scale.then(|| w.at(name).declare("lambda1", Form::Vector(width)))
            }),
        }
    }

    pub fn forward(&self, pass: &Pass, [x]: [Var; 1]) -> Var {
        let [norm1, norm2] = self.norms;
        let [fc1, fc2] = self.mlp;
        let onto = |last: Linear, layer_scale: Option<usize>, h: Var, x: Var| match layer_scale {
            Some(scale) => pass.add(pass.multiply(last.forward(pass, h), pass.weight(scale)), x),
            None => last.onto(pass, h, x),
        };

        let h = norm1.forward(pass, x.clone());
        let h = self.self_attn.attend(pass, h, None);
        let x = onto(self.self_attn.out, self.layer_scales[0], h, x);

        let h = norm2.forward(pass, x.clone());
        let h = fc1.forward(pass, h);
        let h = pass.activate(self.activation, h);
        onto(fc2, self.layer_scales[1], h, x)
    }
}
