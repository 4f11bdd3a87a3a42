//! CLIP's text encoder (Radford et al., 2021) and OpenCLIP's, with the names that transformers gives them.

use lorakiln_shaders::pointwise::Activation;

use super::encoder::{Layer, LayerConfig};
use super::stage::{Model, Value};
use crate::autograd::{Form, Part, Scope, Weight};
use crate::nn::{Linear, Norm};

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
    /// The channels that the pooled state is projected to, or 0 if it is not.
    pub projection: usize,
    /// Whether texts are padded with token 0, and not with the end token.
    pub pads_with_zero: bool,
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
            projection: 0,
            pads_with_zero: false,
        }
    }

    /// OpenCLIP ViT-H/14 without its last layer.
    pub fn huge() -> Self {
        Self {
            width: 1024,
            inner_width: 4096,
            heads: 16,
            layers: 23,
            projection: 0,
            ..Self::big_g()
        }
    }

    /// OpenCLIP ViT-bigG/14.
    pub fn big_g() -> Self {
        Self {
            width: 1280,
            inner_width: 5120,
            heads: 20,
            layers: 32,
            activation: Activation::Gelu,
            projection: 1280,
            pads_with_zero: true,
            ..Self::large()
        }
    }

    /// About the smallest that a file can describe, for tests and the self-check.
    pub fn tiny(&self, layers: usize) -> Self {
        Self {
            width: 8,
            inner_width: 12,
            heads: 1,
            layers,
            projection: self.projection.min(8),
            ..*self
        }
    }

    /// The tables of tokens and of positions, of the text encoder number `index`.
    pub fn tables(&self, index: usize) -> [Weight; 2] {
        [("token", self.vocabulary), ("position", self.positions)].map(|(kind, rows)| Weight {
            part: Part::Text(index),
            name: format!("text_model.embeddings.{kind}_embedding.weight"),
            form: Form::matrix(rows, self.width),
        })
    }

    /// Appends the layers, and returns `embeddings` and then each layer's states.
    pub fn layers(&self, model: &mut Model, embeddings: Value) -> Vec<Value> {
        let Self { width, inner_width, heads, activation, epsilon, .. } = *self;
        let layer = LayerConfig {
            width,
            inner_width,
            heads,
            activation,
            epsilon,
            is_causal: true,
            has_layer_scale: false,
        };
        let mut states = vec![embeddings];
        for i in 0..self.layers {
            let path = format!("text_model.encoder.layers.{i}");
            states.push(model.stage(&path, [states[i]], |w| Layer::new(w, layer), Layer::forward));
        }
        states
    }

    pub fn final_norm(&self, w: &Scope) -> Norm {
        Norm::layer(w.at("text_model.final_layer_norm"), self.width, self.epsilon)
    }

    /// Appends the pooled output of each text: its state at the token that `ends` marks.
    pub fn pool(&self, model: &mut Model, states: Value, ends: Value) -> Value {
        let build = |w: &Scope| {
            let project = || Linear::unbiased(w.at("text_projection"), self.width, self.projection);
            (self.final_norm(w), (self.projection > 0).then(project))
        };
        model.stage("", [states, ends], build, |(norm, projection), pass, [x, ends]| {
            let x = pass.pick(x, ends);
            let x = norm.forward(pass, x);
            match projection {
                Some(projection) => projection.forward(pass, x),
                None => x,
            }
        })
    }
}
