//! CLIP's text encoder (Radford et al., 2021), with the names that transformers gives it.

use lorakiln_shaders::pointwise::Activation;

use super::stage::{Model, Part};
use super::transformer::Attention;
use crate::layers::{Form, Linear, Norm, Pass, Scope, Var, Weight};

#[derive(Clone, Debug)]
pub struct ClipConfig {
    pub vocabulary: usize,
    pub positions: usize,
    pub width: usize,
    pub inner_width: usize,
    pub heads: usize,
    pub layers: usize,
    pub activation: Activation,
    pub epsilon: f32,
}

impl ClipConfig {
    /// CLIP ViT-L/14.
    pub fn large() -> Self {
        Self {
            vocabulary: 49_408,
            positions: 77,
            width: 768,
            inner_width: 3072,
            heads: 12,
            layers: 12,
            activation: Activation::QuickGelu,
            epsilon: 1e-5,
        }
    }

    /// The tables of tokens and of positions. The host looks rows up, so no stage holds them.
    pub fn embeddings(&self) -> [Weight; 2] {
        [("token", self.vocabulary), ("position", self.positions)].map(|(kind, rows)| Weight {
            name: format!("text_model.embeddings.{kind}_embedding.weight"),
            form: Form::Matrix { outputs: rows, inputs: self.width, as_convolution: false },
        })
    }

    /// From summed embeddings [B, positions, width] to the last hidden states.
    pub fn model(&self) -> Model {
        let (mut model, [mut x]) = Model::new(Part::Text, [self.width / self.heads]);
        for i in 0..self.layers {
            x = model.stage(
                &format!("text_model.encoder.layers.{i}"),
                [x],
                |w| Layer::new(w, self),
                Layer::forward,
            );
        }
        model.stage(
            "text_model",
            [x],
            |w| Norm::layer(w.at("final_layer_norm"), self.width, self.epsilon),
            |norm, pass, [x]| norm.forward(pass, x),
        );
        model
    }
}

struct Layer {
    norms: [Norm; 2],
    self_attn: Attention,
    mlp: [Linear; 2],
    activation: Activation,
}

impl Layer {
    fn new(w: &Scope, config: &ClipConfig) -> Self {
        let &ClipConfig { width, inner_width, heads, activation, epsilon, .. } = config;
        let [q, k, v, out] = ["q", "k", "v", "out"]
            .map(|name| Linear::new(w.at(format!("self_attn.{name}_proj")), width, width));
        Self {
            norms: ["layer_norm1", "layer_norm2"]
                .map(|name| Norm::layer(w.at(name), width, epsilon)),
            self_attn: Attention { qkv: [q, k, v], out, heads, causal: true },
            mlp: [
                Linear::new(w.at("mlp.fc1"), width, inner_width),
                Linear::new(w.at("mlp.fc2"), inner_width, width),
            ],
            activation,
        }
    }

    fn forward(&self, pass: &Pass, [x]: [Var; 1]) -> Var {
        let ([norm1, norm2], [fc1, fc2]) = (self.norms, self.mlp);
        let x = pass.add(self.self_attn.forward(pass, norm1.forward(pass, x.clone()), None), x);
        let inner =
            pass.activate(self.activation, fc1.forward(pass, norm2.forward(pass, x.clone())));
        pass.add(fc2.forward(pass, inner), x)
    }
}
