//! The attention layer of every model, and the UNet's transformer block (Rombach et al., 2022).

use crate::autograd::{Pass, Scope, Var};
use crate::nn::{Linear, Norm};

pub struct Attention {
    pub qkv: [Linear; 3],
    pub out: Linear,
    pub heads: usize,
    pub causal: bool,
}

impl Attention {
    /// The UNet's kind, whose keys and values come from `context` channels.
    fn new(w: Scope, width: usize, context: usize, heads: usize) -> Self {
        let qkv = [("to_q", width), ("to_k", context), ("to_v", context)];
        let qkv = qkv.map(|(name, inputs)| Linear::unbiased(w.at(name), inputs, width));
        Self { qkv, out: Linear::new(w.at("to_out.0"), width, width), heads, causal: false }
    }

    /// `x`, [B, …, C], attends to `context`, or else to itself. The result is added to `residual`.
    pub fn onto(&self, pass: &Pass, x: Var, context: Option<Var>, residual: Var) -> Var {
        let attended = self.attend(pass, x, context);
        self.out.onto(pass, attended, residual)
    }

    /// The same before its last layer.
    pub fn attend(&self, pass: &Pass, x: Var, context: Option<Var>) -> Var {
        let [to_q, to_k, to_v] = self.qkv;
        let qkv = match context {
            None => Linear::each(self.qkv, pass, x),
            Some(context) => {
                let q = to_q.forward(pass, x);
                let [k, v] = Linear::each([to_k, to_v], pass, context);
                [q, k, v]
            }
        };
        pass.attend(qkv, self.heads, self.causal, None)
    }
}

pub struct Block {
    norms: [Norm; 3],
    attn1: Attention,
    attn2: Attention,
    ff: [Linear; 2],
    width: usize,
}

impl Block {
    pub fn new(w: &Scope, width: usize, context: usize, heads: usize) -> Self {
        Self {
            norms: ["norm1", "norm2", "norm3"].map(|name| Norm::layer(w.at(name), width, 1e-5)),
            attn1: Attention::new(w.at("attn1"), width, width, heads),
            attn2: Attention::new(w.at("attn2"), width, context, heads),
            ff: [
                Linear::new(w.at("ff.net.0.proj"), width, 8 * width),
                Linear::new(w.at("ff.net.2"), 4 * width, width),
            ],
            width,
        }
    }

    /// `x` is [B, H, W, C] and `text` [B, T, context].
    pub fn forward(&self, pass: &Pass, [x, text]: [Var; 2]) -> Var {
        let [norm1, norm2, norm3] = self.norms;
        let [ff_in, ff_out] = self.ff;

        let h = norm1.forward(pass, x.clone());
        let x = self.attn1.onto(pass, h, None, x);

        let h = norm2.forward(pass, x.clone());
        let x = self.attn2.onto(pass, h, Some(text), x);

        pass.rowwise([x], 8 * self.width, move |pass, [x]| {
            let h = norm3.forward(pass, x.clone());
            let h = ff_in.forward(pass, h); // [B, H, W, 8 C]
            let h = pass.geglu(h); // [B, H, W, 4 C]
            ff_out.onto(pass, h, x)
        })
    }
}
