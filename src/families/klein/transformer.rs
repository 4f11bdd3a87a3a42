//! The denoiser of FLUX.2 klein (Black Forest Labs, 2026), with diffusers' names. It has no biases,
//! and all its blocks share three modulations.

use lorakiln_shaders::pointwise::Activation::Silu;

use crate::autograd::{Part, Pass, Scope, Var};
use crate::families::flux::FluxConfig;
use crate::models::{Embedder, Heads, Mmdit, Model, Role, Rope};
use crate::nn::{Linear, Norm};

#[derive(Clone, Debug)]
pub struct KleinConfig {
    /// Channels of a patch of 2 × 2 latent cells.
    pub channels: usize,
    pub heads: Heads,
    pub rope: Rope,
    pub inner_width: usize,
    pub double_blocks: usize,
    pub single_blocks: usize,
    /// Channels of the text.
    pub context: usize,
}

impl KleinConfig {
    /// 4B
    pub fn small() -> Self {
        Self {
            channels: 128,
            heads: Heads::new(24, 128),
            rope: Rope::new(&[32; 4], 2000.0),
            inner_width: 9216,
            double_blocks: 5,
            single_blocks: 20,
            context: 7680,
        }
    }

    /// 9B
    pub fn large() -> Self {
        Self {
            heads: Heads::new(32, 128),
            inner_width: 12_288,
            double_blocks: 8,
            single_blocks: 24,
            context: 12_288,
            ..Self::small()
        }
    }

    /// From noisy patches to their velocity, given so many `tokens` of text.
    pub fn model(&self, tokens: usize) -> Model {
        use Role::{Context, Latents, Time};
        let roles =
            [Latents, Time, Context, FluxConfig::ROPE, FluxConfig::MASK, FluxConfig::TARGET];
        let (mut model, [latents, time, text, rope, mask, target]) =
            Model::new(Part::Denoiser, roles);
        let &Self { heads, inner_width, .. } = self;
        let width = heads.width();
        let mmdit = Mmdit {
            heads,
            inner_width,
            linear: Linear::unbiased,
            is_gated: true,
            is_masked: false,
        };

        let build = |w: &Scope| {
            Embedder::of(
                w.at("timestep_embedder"),
                [FluxConfig::FEATURES, width, width],
                Linear::unbiased,
            )
        };
        let time = model.stage("time_guidance_embed", [time], build, |embedder, pass, [time]| {
            pass.activate(Silu, embedder.forward(pass, time))
        });
        // [B, parts × C], from which blocks take their shifts, scales and gates.
        let modulation = |model: &mut Model, name: &str, parts: usize| {
            model.linear(&format!("{name}.linear"), time, |w| {
                Linear::unbiased(w, width, parts * width)
            })
        };

        let txt = model
            .linear("context_embedder", text, |w| Linear::unbiased(w, self.context, width).wide());
        let img = model
            .linear("x_embedder", latents, |w| Linear::unbiased(w, self.channels, width).wide());
        let mut streams = [txt, img];
        let modulations = ["txt", "img"]
            .map(|stream| modulation(&mut model, &format!("double_stream_modulation_{stream}"), 6));
        for i in 0..self.double_blocks {
            let path = format!("transformer_blocks.{i}");
            streams = mmdit.double_block(&mut model, &path, streams, modulations, [rope, mask]);
        }

        let mut x = model.chain(streams);
        let shared = modulation(&mut model, "single_stream_modulation", 3);
        for i in 0..self.single_blocks {
            let path = format!("single_transformer_blocks.{i}.attn");
            x = model.stage(
                &path,
                [x, shared, rope, mask],
                |w| SingleBlock::new(w, mmdit),
                SingleBlock::forward,
            );
        }

        let last = modulation(&mut model, "norm_out", 2);
        mmdit.output(&mut model, [x, last, target], tokens, self.channels);
        model.giving(Latents)
    }
}

/// A block whose attention and feed-forward layer share their two linear layers.
struct SingleBlock {
    to_qkv_mlp: Linear,
    norms: [Norm; 2],
    to_out: Linear,
    config: Mmdit,
}

impl SingleBlock {
    fn new(w: &Scope, config: Mmdit) -> Self {
        let Mmdit { heads, inner_width, .. } = config;
        let width = heads.width();
        Self {
            to_qkv_mlp: Linear::unbiased(
                w.at("to_qkv_mlp_proj"),
                width,
                3 * width + 2 * inner_width,
            ),
            norms: ["norm_q", "norm_k"].map(|name| Mmdit::head_norm(w.at(name), heads.size)),
            to_out: Linear::unbiased(w.at("to_out"), width + inner_width, width).wide(),
            config,
        }
    }

    fn forward(&self, pass: &Pass, [x, modulation, rope, mask]: [Var; 4]) -> Var {
        let [shift, scale, gate] = pass.split(modulation);
        let Mmdit { heads, inner_width, .. } = self.config;
        let width = heads.width();
        let &Self { to_qkv_mlp, to_out, .. } = self;

        let h = pass.modulate(x.clone(), Mmdit::EPSILON, scale, shift);
        let widths = [width, width, width, inner_width, inner_width];
        let [q, k, v, mlp_gate, mlp_value] =
            pass.rowwise_cut([h], widths, move |pass, [h]| to_qkv_mlp.forward(pass, h));
        let qkv = pass.normalize_heads([q, k, v], self.norms, heads.size);
        let attended = self.config.attend(pass, qkv, rope, mask);

        let parts = [attended, mlp_gate, mlp_value];
        let out = pass.rowwise(parts, width + inner_width, move |pass, [attended, gate, value]| {
            let mlp = pass.gate(Silu, gate, value, 1.0);
            let both = pass.join(attended, mlp);
            to_out.forward(pass, both)
        });
        let out = pass.multiply(out, gate);
        pass.add(out, x)
    }
}
