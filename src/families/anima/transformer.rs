//! Anima's denoiser, which is that of Cosmos-Predict2 (NVIDIA, 2025), with diffusers' names. It has
//! no biases.
//!
//! Its residual stream passes f16's range, so every layer that adds to it is [`Linear::wide`].

use lorakiln_shaders::pointwise::Activation::{Gelu, Silu};
use lorakiln_shaders::scaling::Pairing;

use crate::autograd::{Part, Pass, Scope, Var};
use crate::models::{Embedder, Heads, Model, Projections, Role, Rope, Value};
use crate::nn::{Linear, Norm};

const EPSILON: f32 = 1e-6;
const HEAD_EPSILON: f32 = 1e-5;

#[derive(Clone, Debug)]
pub struct CosmosConfig {
    /// Channels of a predicted patch of 2 × 2 latent cells. A given one has four more, of zeros.
    pub channels: usize,
    pub heads: Heads,
    /// How far RoPE's wavelengths are stretched in time, down and across.
    pub rope_scale: [f64; 3],
    pub inner_width: usize,
    pub blocks: usize,
    /// The channels through which each modulation passes.
    pub modulation_rank: usize,
    /// Channels of the text.
    pub context: usize,
}

impl CosmosConfig {
    pub const ROPE: Role = Role::Named(Part::Denoiser, "rope");

    pub fn published() -> Self {
        Self {
            channels: 64,
            heads: Heads::new(16, 128),
            rope_scale: [1.0, 4.0, 4.0],
            inner_width: 8192,
            blocks: 28,
            modulation_rank: 256,
            context: 1024,
        }
    }

    /// Each side of the picture rotates a third of a head, and time the rest.
    pub fn rope(&self) -> Rope {
        let side = self.heads.size / 6 * 2;
        let channels = [self.heads.size - 2 * side, side, side];
        let axis = |(channels, scale): (usize, f64)| {
            (channels, 10_000.0 * scale.powf(channels as f64 / (channels as f64 - 2.0)))
        };
        Rope { axes: channels.into_iter().zip(self.rope_scale).map(axis).collect() }
    }

    /// From noisy patches to their velocity.
    pub fn model(&self) -> Model {
        let roles = [Role::Latents, Role::Time, Role::Context, Self::ROPE];
        let (mut model, [latents, sinusoids, text, rope]) = Model::new(Part::Denoiser, roles);
        let width = self.heads.width();

        let build = |w: &Scope| {
            Embedder::of(w.at("t_embedder"), [width, width, 3 * width], Linear::unbiased)
        };
        let shared = model.stage("time_embed", [sinusoids], build, |embedder, pass, [x]| {
            embedder.forward(pass, x)
        });
        let build = |w: &Scope| Norm::rms(w.at("norm"), width, EPSILON);
        let time = model.stage("time_embed", [sinusoids], build, |norm, pass, [x]| {
            pass.activate(Silu, norm.forward(pass, x))
        });

        let embedding = |w: Scope| Linear::unbiased(w, self.channels + 4, width).wide();
        let mut x = model.linear("patch_embed.proj", latents, embedding);
        for i in 0..self.blocks {
            x = self.block(
                &mut model,
                &format!("transformer_blocks.{i}"),
                [x, text, rope],
                [time, shared],
            );
        }

        let modulation = self.modulation(&mut model, "norm_out", [time, shared], 2);
        let build = |w: &Scope| Linear::unbiased(w.at("proj_out"), width, self.channels);
        model.stage("", [x, modulation], build, |proj_out, pass, [x, modulation]| {
            let [shift, scale] = pass.split(modulation);
            proj_out.forward(pass, pass.modulate(x, EPSILON, scale, shift))
        });
        model.giving(Role::Latents)
    }

    fn block(
        &self,
        model: &mut Model,
        path: &str,
        [x, text, rope]: [Value; 3],
        time: [Value; 2],
    ) -> Value {
        let &Self { heads, inner_width, context, .. } = self;
        let width = heads.width();

        let modulation = self.modulation(model, &format!("{path}.norm1"), time, 3);
        let build = |w: &Scope| Attention::new(w.at("attn1"), heads, width);
        let x = model.stage(
            path,
            [x, modulation, rope],
            build,
            |attention, pass, [x, modulation, rope]| {
                modulated(pass, x, modulation, |h| {
                    let qkv = attention.projections.forward(pass, h);
                    attention.attend(pass, pass.rotate_heads(qkv, rope, Pairing::Halves))
                })
            },
        );

        let modulation = self.modulation(model, &format!("{path}.norm2"), time, 3);
        let build = |w: &Scope| Attention::new(w.at("attn2"), heads, context);
        let x = model.stage(
            path,
            [x, modulation, text],
            build,
            |attention, pass, [x, modulation, text]| {
                modulated(pass, x, modulation, |h| {
                    attention.attend(pass, attention.projections.across(pass, h, text))
                })
            },
        );

        let modulation = self.modulation(model, &format!("{path}.norm3"), time, 3);
        let build = |w: &Scope| {
            let first = Linear::unbiased(w.at("ff.net.0.proj"), width, inner_width);
            let second = Linear::unbiased(w.at("ff.net.2"), inner_width, width).wide();
            Embedder { layers: [first, second], activation: Gelu }
        };
        model.stage(path, [x, modulation], build, move |&mlp, pass, [x, modulation]| {
            modulated(pass, x, modulation, |h| {
                pass.rowwise([h], inner_width, move |pass, [h]| mlp.forward(pass, h))
            })
        })
    }

    /// [B, parts × C]: a low-rank map of the time, plus as much of what all layers share.
    fn modulation(&self, model: &mut Model, path: &str, inputs: [Value; 2], parts: usize) -> Value {
        let width = self.heads.width();
        let build = |w: &Scope| {
            let first = Linear::unbiased(w.at("linear_1"), width, self.modulation_rank);
            [first, Linear::unbiased(w.at("linear_2"), self.modulation_rank, parts * width)]
        };
        model.stage(path, inputs, build, move |[first, second], pass, [time, shared]| {
            let h = first.forward(pass, time);
            second.onto(pass, h, pass.narrow(shared, 1, 0..parts * width))
        })
    }
}

/// `x` plus what `layers` make of it, under a shift, a scale and a gate.
fn modulated(pass: &Pass, x: Var, modulation: Var, layers: impl FnOnce(Var) -> Var) -> Var {
    let [shift, scale, gate] = pass.split(modulation);
    let h = layers(pass.modulate(x.clone(), EPSILON, scale, shift));
    let h = pass.multiply(h, gate);
    pass.add(h, x)
}

struct Attention {
    projections: Projections,
    out: Linear,
}

impl Attention {
    /// Its keys and values come from `context` channels.
    fn new(w: Scope, heads: Heads, context: usize) -> Self {
        let width = heads.width();
        let projections = Projections::new(
            &w,
            ["to_q", "to_k", "to_v"],
            [width, context],
            heads,
            Linear::unbiased,
        )
        .normed(&w, ["norm_q", "norm_k"], |w, size| Norm::rms(w, size, HEAD_EPSILON));
        Self { projections, out: Linear::unbiased(w.at("to_out.0"), width, width).wide() }
    }

    fn attend(&self, pass: &Pass, qkv: [Var; 3]) -> Var {
        let h = pass.attend(qkv, self.projections.heads(), false, None);
        self.out.forward(pass, h)
    }
}
