//! The single-stream denoiser of Krea 2 (Krea, 2026), with diffusers' names.
//!
//! Its residual streams pass f16's range, so every layer that adds to them is [`Linear::wide`].

use lorakiln_shaders::pointwise::Activation::{Sigmoid, TanhGelu};
use lorakiln_shaders::scaling::Pairing;

use crate::autograd::{Part, Pass, Scope, Var};
use crate::models::{Embedder, Heads, Model, Projections, Role, Rope, SwiGlu, Value};
use crate::nn::{Linear, Norm, Table};

const EPSILON: f32 = 1e-5;
/// The text's states are divided by this while a layer sums them in f16.
const HEADROOM: f32 = 64.0;

/// The sizes of a block.
#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub heads: Heads,
    pub inner_width: usize,
}

#[derive(Clone, Debug)]
pub struct Krea2Config {
    /// Channels of a patch of 2 × 2 latent cells.
    pub channels: usize,
    pub main: Sizes,
    pub rope: Rope,
    pub blocks: usize,
    /// The blocks that fuse the text are as wide as the text encoder.
    pub text: Sizes,
    /// How many of the text encoder's states each token has.
    pub states: usize,
    /// The text's blocks that attend across those states, and those that then attend across tokens.
    pub text_blocks: [usize; 2],
}

impl Krea2Config {
    /// Sinusoids of the timestep.
    pub const FEATURES: usize = 256;
    /// The rotary position embedding of the text and then the picture.
    pub const ROPE: Role = Role::Named(Part::Denoiser, "rope");
    /// What hides the text's padding, [B, 1, 1, tokens + patches].
    pub const MASK: Role = Role::Named(Part::Denoiser, "mask");

    pub fn published() -> Self {
        Self {
            channels: 64,
            main: Sizes { heads: Heads { queries: 48, keys: 12, size: 128 }, inner_width: 16_384 },
            rope: Rope::new(&[32, 48, 48], 1000.0),
            blocks: 28,
            text: Sizes { heads: Heads::new(20, 128), inner_width: 6912 },
            states: 12,
            text_blocks: [2, 2],
        }
    }

    /// Channels of the text.
    pub fn context(&self) -> usize {
        self.states * self.text.heads.width()
    }

    /// From noisy patches to their velocity.
    pub fn model(&self) -> Model {
        let roles = [Role::Latents, Role::Time, Role::Context, Self::ROPE, Self::MASK];
        let (mut model, [latents, time, text, rope, mask]) = Model::new(Part::Denoiser, roles);
        let width = self.main.heads.width();

        let build = |w: &Scope| Embedder {
            activation: TanhGelu,
            ..Embedder::new(w.at("time_embed"), Self::FEATURES, width)
        };
        let time = model.stage("", [time], build, |embedder, pass, [x]| embedder.forward(pass, x));
        let build = |w: &Scope| Linear::new(w.at("time_mod_proj"), width, 6 * width);
        let shared = model.stage("", [time], build, |linear, pass, [time]| {
            linear.forward(pass, pass.activate(TanhGelu, time))
        });

        let txt = self.text_fusion(&mut model, text, mask);
        let txt = self.text_projection(&mut model, txt);
        let img = model.linear("img_in", latents, |w| Linear::new(w, self.channels, width).wide());
        let mut x = model.chain([txt, img]);
        for i in 0..self.blocks {
            x = self.block(&mut model, &format!("transformer_blocks.{i}"), [x, shared, rope, mask]);
        }
        self.final_layer(&mut model, [x, time, latents]);
        model.giving(Role::Latents)
    }

    /// From each token's states, [B, T, states × C], to one, [B, T, C].
    fn text_fusion(&self, model: &mut Model, text: Value, mask: Value) -> Value {
        let states = self.states;
        let width = self.text.heads.width();
        let attention = |w: &Scope| Attention::new(w, self.text);
        let feed_forward = |model: &mut Model, path: &str, x: Value| {
            model.stage(
                path,
                [x],
                |w| FeedForward::new(w, self.text),
                |layers, pass, [x]| {
                    let h = layers.mlp.forward(pass, layers.norm.forward(pass, x.clone()));
                    pass.add(h, x)
                },
            )
        };

        let mut x = model.stage(
            "",
            [text],
            |_| (),
            move |(), pass, [text]| {
                let tokens = text.shape()[0] * text.shape()[1];
                pass.reshape(text, &[tokens, states, width])
            },
        );
        for i in 0..self.text_blocks[0] {
            let path = format!("text_fusion.layerwise_blocks.{i}");
            x = model.stage(&path, [x], attention, |layers, pass, [x]| layers.onto(pass, x, None));
            x = feed_forward(model, &path, x);
        }

        let build = |w: &Scope| Linear::unbiased(w.at("projector"), states, 1).wide();
        x = model.stage("text_fusion", [x, mask], build, move |projector, pass, [x, mask]| {
            let pictures = mask.shape()[0];
            let tokens = x.shape()[0] / pictures;
            let h = pass.narrowed(HEADROOM.recip(), x);
            let h = pass.permute(
                h,
                [pictures, tokens, states, width],
                [0, 1, 3, 2],
                &[pictures, tokens * width, states],
            );
            let h = projector.forward(pass, h);
            let h = pass.reshape(h, &[pictures, tokens, width]);
            pass.scale(HEADROOM, h)
        });

        for i in 0..self.text_blocks[1] {
            let path = format!("text_fusion.refiner_blocks.{i}");
            x = model.stage(&path, [x, mask], attention, |layers, pass, [x, mask]| {
                let mask = pass.narrow(mask, 3, 0..x.shape()[1]);
                layers.onto(pass, x, Some(mask))
            });
            x = feed_forward(model, &path, x);
        }
        x
    }

    fn text_projection(&self, model: &mut Model, text: Value) -> Value {
        let [inputs, width] = [self.text, self.main].map(|sizes| sizes.heads.width());
        let build = |w: &Scope| {
            let norm = norm(w.at("norm"), inputs);
            let first = Linear::new(w.at("linear_1"), inputs, width);
            let second = Linear::new(w.at("linear_2"), width, width).wide();
            (norm, Embedder { layers: [first, second], activation: TanhGelu })
        };
        model.stage("txt_in", [text], build, |(norm, embedder), pass, [x]| {
            embedder.forward(pass, norm.forward(pass, x))
        })
    }

    /// `shared` is the modulation to which each block adds its own table.
    fn block(&self, model: &mut Model, path: &str, [x, shared, rope, mask]: [Value; 4]) -> Value {
        let table = |w: &Scope| Table::new(w, "scale_shift_table", 6, self.main.heads.width());
        let modulation =
            model.stage(path, [shared], table, |table, pass, [x]| table.added_to(pass, x));

        let attention = |w: &Scope| Attention::new(w, self.main);
        let x = model.stage(
            path,
            [x, modulation, rope, mask],
            attention,
            |layers, pass, [x, modulation, rope, mask]| {
                let [scale, shift, gate, _, _, _] = pass.split(modulation);
                let h = layers.norm.modulated(pass, x.clone(), scale, Some(shift));
                let h = layers.forward(pass, h, Some(rope), Some(mask));
                pass.add(pass.multiply(h, gate), x)
            },
        );

        let feed_forward = |w: &Scope| FeedForward::new(w, self.main);
        model.stage(path, [x, modulation], feed_forward, |layers, pass, [x, modulation]| {
            let [_, _, _, scale, shift, gate] = pass.split(modulation);
            let h = layers.norm.modulated(pass, x.clone(), scale, Some(shift));
            let h = layers.mlp.forward(pass, h);
            pass.add(pass.multiply(h, gate), x)
        })
    }

    fn final_layer(&self, model: &mut Model, inputs: [Value; 3]) {
        let width = self.main.heads.width();
        let build = |w: &Scope| {
            let table = Table::new(w, "scale_shift_table", 2, width);
            (table, norm(w.at("norm"), width), Linear::new(w.at("linear"), width, self.channels))
        };
        model.stage(
            "final_layer",
            inputs,
            build,
            |(table, norm, linear), pass, [x, time, latents]| {
                let [scale, shift] =
                    pass.split(table.added_to(pass, pass.join(time.clone(), time)));
                let patches = x.shape()[1] - latents.shape()[1]..x.shape()[1];
                let img = pass.narrow(x, 1, patches);
                let h = norm.modulated(pass, img, scale, Some(shift));
                linear.forward(pass, h)
            },
        );
    }
}

fn norm(w: Scope, channels: usize) -> Norm {
    Norm::zero_centred(w, channels, EPSILON)
}

/// Attention whose result is gated, and the norm before it.
struct Attention {
    norm: Norm,
    projections: Projections,
    gate: Linear,
    out: Linear,
}

impl Attention {
    fn new(w: &Scope, Sizes { heads, .. }: Sizes) -> Self {
        let width = heads.width();
        let attn = w.at("attn");
        Self {
            norm: norm(w.at("norm1"), width),
            projections: Projections::new(
                &attn,
                ["to_q", "to_k", "to_v"],
                [width; 2],
                heads,
                Linear::unbiased,
            )
            .normed(&attn, ["norm_q", "norm_k"], norm),
            gate: Linear::unbiased(attn.at("to_gate"), width, width),
            out: Linear::unbiased(attn.at("to_out.0"), width, width).wide(),
        }
    }

    /// `h` has been through the norm.
    fn forward(&self, pass: &Pass, h: Var, rope: Option<Var>, mask: Option<Var>) -> Var {
        let mut qkv = self.projections.forward(pass, h.clone());
        if let Some(rope) = rope {
            qkv = pass.rotate_heads(qkv, rope, Pairing::Adjacent);
        }
        let attended = pass.attend(qkv, self.projections.heads(), false, mask);
        let gate = self.gate.forward(pass, h);
        self.out.forward(pass, pass.gate(Sigmoid, gate, attended, 1.0))
    }

    /// `x` plus its attention, with no rotation or modulation.
    fn onto(&self, pass: &Pass, x: Var, mask: Option<Var>) -> Var {
        let h = self.norm.forward(pass, x.clone());
        let h = self.forward(pass, h, None, mask);
        pass.add(h, x)
    }
}

struct FeedForward {
    norm: Norm,
    mlp: SwiGlu,
}

impl FeedForward {
    fn new(w: &Scope, Sizes { heads, inner_width }: Sizes) -> Self {
        let norm = norm(w.at("norm2"), heads.width());
        Self {
            norm,
            mlp: SwiGlu::new(w.at("ff"), ["gate", "up", "down"], heads.width(), inner_width),
        }
    }
}
