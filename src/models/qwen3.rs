//! The Qwen3 decoder (Yang et al., 2025), with the names that transformers gives it.

use lorakiln_shaders::scaling::Pairing;

use super::heads::{Heads, Projections};
use super::rope::Rope;
use super::stage::{Model, Value};
use super::swiglu::SwiGlu;
use crate::autograd::{Pass, Scope, Var};
use crate::nn::{Linear, Norm};

#[derive(Clone, Debug)]
pub struct Qwen3Config {
    pub vocabulary: usize,
    pub width: usize,
    pub inner_width: usize,
    pub heads: Heads,
    /// All that its files hold. Only those that a model reads are loaded.
    pub layers: usize,
    /// The base of RoPE's wavelengths.
    pub theta: f64,
    pub epsilon: f32,
    /// Without the norms on queries and keys, it is Llama's design.
    pub has_head_norms: bool,
}

impl Qwen3Config {
    /// Qwen3-0.6B
    pub fn small() -> Self {
        let heads = Heads { queries: 16, keys: 8, size: 128 };
        Self { width: 1024, inner_width: 3072, heads, layers: 28, ..Self::medium() }
    }

    /// Qwen3-4B
    pub fn medium() -> Self {
        Self {
            vocabulary: 151_936,
            width: 2560,
            inner_width: 9728,
            heads: Heads { queries: 32, keys: 8, size: 128 },
            layers: 36,
            theta: 1e6,
            epsilon: 1e-6,
            has_head_norms: true,
        }
    }

    /// Qwen3-8B
    pub fn large() -> Self {
        Self { width: 4096, inner_width: 12_288, ..Self::medium() }
    }

    /// As deep, and as narrow as can be.
    pub fn tiny(self) -> Self {
        let heads = Heads { queries: 2, keys: 1, size: 8 };
        Self { vocabulary: 320, width: 8, inner_width: 12, heads, ..self }
    }

    /// Appends the layer of this `index`. The `mask` is added to the scores only if `is_masked`.
    pub fn layer(
        &self,
        model: &mut Model,
        index: usize,
        [x, rope, mask]: [Value; 3],
        is_masked: bool,
    ) -> Value {
        let path = format!("layers.{index}");
        let x = model.stage(
            &path,
            [x, rope, mask],
            |w| Attention::new(w, self, is_masked),
            Attention::forward,
        );
        self.feed_forward(model, &path, x)
    }

    /// Appends the second half of the layer at `path`.
    pub(super) fn feed_forward(&self, model: &mut Model, path: &str, x: Value) -> Value {
        let build = |w: &Scope| {
            let norm = self.norm(w.at("post_attention_layernorm"));
            let names = ["gate_proj", "up_proj", "down_proj"];
            (norm, SwiGlu::new(w.at("mlp"), names, self.width, self.inner_width))
        };
        model.stage(path, [x], build, |(norm, mlp), pass, [x]| {
            let h = norm.forward(pass, x.clone());
            let h = mlp.forward(pass, h);
            pass.add(h, x)
        })
    }

    /// Appends the norm that follows the last layer.
    pub fn last_norm(&self, model: &mut Model, x: Value) -> Value {
        model.stage("", [x], |w| self.norm(w.at("norm")), |norm, pass, [x]| norm.forward(pass, x))
    }

    pub fn rope(&self) -> Rope {
        Rope::new(&[self.heads.size], self.theta)
    }

    pub(super) fn norm(&self, w: Scope) -> Norm {
        Norm::rms(w, self.width, self.epsilon)
    }
}

struct Attention {
    norm: Norm,
    projections: Projections,
    out: Linear,
    is_masked: bool,
}

impl Attention {
    fn new(w: &Scope, config: &Qwen3Config, is_masked: bool) -> Self {
        let &Qwen3Config { width, heads, epsilon, .. } = config;
        let norm = config.norm(w.at("input_layernorm"));
        let w = w.at("self_attn");
        let names = ["q_proj", "k_proj", "v_proj"];
        let mut projections = Projections::new(&w, names, [width; 2], heads, Linear::unbiased);
        if config.has_head_norms {
            projections =
                projections.normed(&w, ["q_norm", "k_norm"], |w, size| Norm::rms(w, size, epsilon));
        }
        let out = Linear::unbiased(w.at("o_proj"), heads.width(), width);
        Self { norm, projections, out, is_masked }
    }

    fn forward(&self, pass: &Pass, [x, rope, mask]: [Var; 3]) -> Var {
        let h = self.norm.forward(pass, x.clone());
        let qkv = self.projections.forward(pass, h);
        let qkv = pass.rotate_heads(qkv, rope, Pairing::Halves);
        let h = pass.attend(qkv, self.projections.heads(), true, self.is_masked.then_some(mask));
        self.out.onto(pass, h, x)
    }
}
