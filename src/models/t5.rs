//! The encoder of T5 v1.1 (Raffel et al., 2020), with the names that transformers gives it.

use lorakiln_shaders::pointwise::Activation;

use super::stage::{Model, Value};
use crate::autograd::{Form, Part, Pass, Scope, Var, Weight};
use crate::nn::{Linear, Norm};

const EPSILON: f32 = 1e-6;
/// Tokens further apart than this share a bucket.
const MAX_DISTANCE: f32 = 128.0;

#[derive(Clone, Debug)]
pub struct T5Config {
    pub vocabulary: usize,
    pub width: usize,
    pub inner_width: usize,
    pub heads: usize,
    pub head_size: usize,
    pub layers: usize,
    /// Of relative positions.
    pub buckets: usize,
    /// What every text is padded to.
    pub tokens: usize,
    /// Whether the padding is hidden, here and in the denoiser.
    pub masked: bool,
}

impl T5Config {
    pub const END: usize = 1;

    pub fn xxl() -> Self {
        Self {
            vocabulary: 32_128,
            width: 4096,
            inner_width: 10_240,
            heads: 64,
            head_size: 64,
            layers: 24,
            buckets: 32,
            tokens: 512,
            masked: false,
        }
    }

    /// The tables of tokens, and of each head's bias for each bucket.
    pub fn tables(&self, index: usize) -> [Weight; 2] {
        [
            ("shared.weight", Form::matrix(self.vocabulary, self.width)),
            (
                "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight",
                Form::matrix(self.buckets, self.heads),
            ),
        ]
        .map(|(name, form)| Weight { part: Part::Text(index), name: name.into(), form })
    }

    /// Half of the buckets are for each direction. In each, the first half count single tokens
    /// and the rest grow geometrically.
    pub fn bucket(&self, query: usize, key: usize) -> usize {
        let side = self.buckets / 2;
        let exact = self.buckets / 4;
        let distance = query.abs_diff(key);
        let far = (distance as f32 / exact as f32).ln() / (MAX_DISTANCE / exact as f32).ln();
        let bucket = if distance < exact {
            distance
        } else {
            exact + (far * (side - exact) as f32) as usize
        };
        bucket.min(side - 1) + if key > query { side } else { 0 }
    }

    /// Appends the encoder, from embeddings to its last states.
    pub fn layers(&self, model: &mut Model, mut x: Value, position_bias: Value) -> Value {
        for i in 0..self.layers {
            let path = |layer: usize| format!("encoder.block.{i}.layer.{layer}");
            x = model.stage(
                &path(0),
                [x, position_bias],
                |w| Attention::new(w, self),
                Attention::forward,
            );
            x = model.stage(&path(1), [x], |w| FeedForward::new(w, self), FeedForward::forward);
        }
        model.stage(
            "encoder",
            [x],
            |w| Norm::rms(w.at("final_layer_norm"), self.width, EPSILON),
            |norm, pass, [x]| norm.forward(pass, x),
        )
    }
}

struct Attention {
    norm: Norm,
    qkv: [Linear; 3],
    out: Linear,
    heads: usize,
    head_size: usize,
}

impl Attention {
    fn new(w: &Scope, &T5Config { width, heads, head_size, .. }: &T5Config) -> Self {
        let inner = w.at("SelfAttention");
        Self {
            norm: Norm::rms(w.at("layer_norm"), width, EPSILON),
            qkv: ["q", "k", "v"]
                .map(|name| Linear::unbiased(inner.at(name), width, heads * head_size)),
            out: Linear::unbiased(inner.at("o"), heads * head_size, width),
            heads,
            head_size,
        }
    }

    fn forward(&self, pass: &Pass, [x, position_bias]: [Var; 2]) -> Var {
        let h = self.norm.forward(pass, x.clone());
        let [q, k, v] = Linear::each(self.qkv, pass, h);
        // T5 does not divide its scores by √D.
        let q = pass.scale((self.head_size as f32).sqrt(), q);
        let h = pass.attend([q, k, v], self.heads, false, Some(position_bias));
        let h = self.out.forward(pass, h);
        pass.add(h, x)
    }
}

struct FeedForward {
    norm: Norm,
    wi: [Linear; 2],
    wo: Linear,
}

impl FeedForward {
    fn new(w: &Scope, &T5Config { width, inner_width, .. }: &T5Config) -> Self {
        let inner = w.at("DenseReluDense");
        Self {
            norm: Norm::rms(w.at("layer_norm"), width, EPSILON),
            wi: ["wi_0", "wi_1"].map(|name| Linear::unbiased(inner.at(name), width, inner_width)),
            wo: Linear::unbiased(inner.at("wo"), inner_width, width),
        }
    }

    fn forward(&self, pass: &Pass, [x]: [Var; 1]) -> Var {
        let h = self.norm.forward(pass, x.clone());
        let [gate, value] = self.wi.map(|linear| linear.forward(pass, h.clone()));
        let gate = pass.activate(Activation::TanhGelu, gate);
        let h = pass.multiply(gate, value);
        let h = self.wo.forward(pass, h);
        pass.add(h, x)
    }
}
