//! The double-stream block of a multimodal diffusion transformer (Esser et al., 2024), with
//! diffusers' names. Text and picture have their own weights, and attend together.
//!
//! The residual streams pass f16's range, so every layer that adds to them is [`Linear::wide`].

use lorakiln_shaders::pointwise::Activation::TanhGelu;
use lorakiln_shaders::scaling::Pairing;

use super::heads::{Heads, NewLinear, Projections};
use super::stage::{Model, Value};
use crate::autograd::{Pass, Scope, Var};
use crate::nn::{Linear, Norm};

#[derive(Clone, Copy)]
pub struct Mmdit {
    pub heads: Heads,
    pub inner_width: usize,
    pub linear: NewLinear,
    /// Whether the feed-forward layers are SwiGLU, and not GELU.
    pub is_gated: bool,
    /// Whether the mask is added to the attention's scores.
    pub is_masked: bool,
}

impl Mmdit {
    pub const EPSILON: f32 = 1e-6;

    /// Appends a block. `streams` and their `modulations` are the text's and then the picture's.
    pub fn double_block(
        self,
        model: &mut Model,
        path: &str,
        [txt, img]: [Value; 2],
        [txt_mod, img_mod]: [Value; 2],
        [rope, mask]: [Value; 2],
    ) -> [Value; 2] {
        let inputs = [txt, img, txt_mod, img_mod, rope, mask];
        let attended =
            model.stage(path, inputs, |w| DoubleAttention::new(w, self), DoubleAttention::forward);
        [(txt, txt_mod, true), (img, img_mod, false)].map(|(x, modulation, is_text)| {
            let build = |w: &Scope| Stream::new(w, self, is_text);
            model.stage(path, [x, attended, modulation], build, Stream::forward)
        })
    }

    /// Appends the last layer, which keeps only the patches that `target` has a row for.
    /// `modulation` has the scale and then the shift.
    pub fn output(
        self,
        model: &mut Model,
        [x, modulation, target]: [Value; 3],
        tokens: usize,
        channels: usize,
    ) {
        let build = |w: &Scope| (self.linear)(w.at("proj_out"), self.heads.width(), channels);
        model.stage(
            "",
            [x, modulation, target],
            build,
            move |proj_out, pass, [x, modulation, target]| {
                let [scale, shift] = pass.split(modulation);
                let img = pass.narrow(x, 1, tokens..tokens + target.shape()[0]);
                let h = pass.modulate(img, Self::EPSILON, scale, shift);
                proj_out.forward(pass, h)
            },
        );
    }

    /// The picture's queries, keys and values.
    pub fn projections(self, w: &Scope) -> Projections {
        self.named_projections(w, ["to_q", "to_k", "to_v"], ["norm_q", "norm_k"])
    }

    pub fn head_norm(w: Scope, size: usize) -> Norm {
        Norm::rms(w, size, Self::EPSILON)
    }

    /// Attention over the text and the picture together.
    pub fn attend(self, pass: &Pass, qkv: [Var; 3], rope: Var, mask: Var) -> Var {
        let qkv = pass.rotate_heads(qkv, rope, Pairing::Adjacent);
        pass.attend(qkv, self.heads.queries, false, self.is_masked.then_some(mask))
    }

    fn named_projections(self, w: &Scope, qkv: [&str; 3], norms: [&str; 2]) -> Projections {
        let w = w.at("attn");
        Projections::new(&w, qkv, [self.heads.width(); 2], self.heads, self.linear).normed(
            &w,
            norms,
            Self::head_norm,
        )
    }
}

/// The first half of a block: each stream's projections, then their joint attention.
struct DoubleAttention {
    txt: Projections,
    img: Projections,
    config: Mmdit,
}

impl DoubleAttention {
    fn new(w: &Scope, config: Mmdit) -> Self {
        let qkv = ["add_q_proj", "add_k_proj", "add_v_proj"];
        let txt = config.named_projections(w, qkv, ["norm_added_q", "norm_added_k"]);
        Self { txt, img: config.projections(w), config }
    }

    /// `txt` is [B, T, C], `img` is [B, L, C], and the result is [B, T + L, C].
    fn forward(&self, pass: &Pass, [txt, img, txt_mod, img_mod, rope, mask]: [Var; 6]) -> Var {
        let qkv = |projections: Projections, x: Var, modulation: Var| {
            let [shift, scale, _, _, _, _] = pass.split(modulation);
            let h = pass.modulate(x, Mmdit::EPSILON, scale, shift);
            projections.forward(pass, h)
        };
        let [txt_q, txt_k, txt_v] = qkv(self.txt, txt, txt_mod);
        let [img_q, img_k, img_v] = qkv(self.img, img, img_mod);

        let q = pass.chain([txt_q, img_q], 1);
        let k = pass.chain([txt_k, img_k], 1);
        let v = pass.chain([txt_v, img_v], 1);
        self.config.attend(pass, [q, k, v], rope, mask)
    }
}

/// What follows the attention in one stream.
struct Stream {
    out: Linear,
    ff: [Linear; 2],
    /// The outputs of the first of those.
    widest: usize,
    is_gated: bool,
    is_text: bool,
}

impl Stream {
    fn new(w: &Scope, config: Mmdit, is_text: bool) -> Self {
        let Mmdit { inner_width, linear, is_gated, .. } = config;
        let width = config.heads.width();
        let (out, ff) =
            if is_text { ("attn.to_add_out", "ff_context") } else { ("attn.to_out.0", "ff") };
        let (first, second, widest) = match is_gated {
            true => ("linear_in", "linear_out", 2 * inner_width),
            false => ("net.0.proj", "net.2", inner_width),
        };
        let ff = w.at(ff);
        Self {
            out: linear(w.at(out), width, width).wide(),
            ff: [
                linear(ff.at(first), width, widest),
                linear(ff.at(second), inner_width, width).wide(),
            ],
            widest,
            is_gated,
            is_text,
        }
    }

    /// `x` is [B, this stream's tokens, C], and `attended` [B, all tokens, C].
    fn forward(&self, pass: &Pass, [x, attended, modulation]: [Var; 3]) -> Var {
        let [_, _, gate, shift, scale, ff_gate] = pass.split(modulation);
        let &Self { ff: [ff_in, ff_out], is_gated, .. } = self;
        let tokens = x.shape()[1];
        let start = if self.is_text { 0 } else { attended.shape()[1] - tokens };

        let h = pass.narrow(attended, 1, start..start + tokens);
        let h = self.out.forward(pass, h);
        let h = pass.multiply(h, gate);
        let x = pass.add(h, x);

        let h = pass.modulate(x.clone(), Mmdit::EPSILON, scale, shift);
        let h = pass.rowwise([h], self.widest, move |pass, [h]| {
            let h = ff_in.forward(pass, h);
            let h = if is_gated { pass.swiglu(h) } else { pass.activate(TanhGelu, h) };
            ff_out.forward(pass, h)
        });
        let h = pass.multiply(h, ff_gate);
        pass.add(h, x)
    }
}
