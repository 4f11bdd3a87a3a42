//! The single-stream denoiser of Z-Image (Z-Image Team, 2025), with diffusers' names.
//!
//! Its residual stream passes f16's range, so every layer that adds to it is [`Linear::wide`].

use lorakiln_shaders::pointwise::Activation::Silu;
use lorakiln_shaders::scaling::Pairing;

use crate::autograd::{Part, Pass, Scope, Var};
use crate::models::{Embedder, Heads, Model, Projections, Role, Rope, SwiGlu, Value};
use crate::nn::{Linear, Norm, Table};

const EPSILON: f32 = 1e-5;
/// The gated product of real weights passes f16's range, so it is divided by this. The norm that
/// follows undoes that exactly, if its ε is divided by the square.
const HEADROOM: f32 = 64.0;

#[derive(Clone, Debug)]
pub struct ZImageConfig {
    /// Channels of a patch of 2 × 2 latent cells.
    pub channels: usize,
    pub heads: Heads,
    pub rope: Rope,
    pub inner_width: usize,
    pub blocks: usize,
    /// The blocks that the picture, and the text, first pass alone.
    pub refiners: usize,
    /// Channels of the text.
    pub context: usize,
    /// Channels inside the timestep's embedding.
    pub time_inner_width: usize,
}

impl ZImageConfig {
    /// Sinusoids of the timestep.
    pub const FEATURES: usize = 256;
    /// The text and the picture are each padded to a multiple of this many tokens.
    pub const PADDED_TO: usize = 32;
    /// Ones where the text is padding, [B, tokens, C].
    pub const PADDING: Role = Role::Named(Part::Denoiser, "padding");
    /// The rotary position embedding of the picture and then the text.
    pub const ROPE: Role = Role::Named(Part::Denoiser, "rope");

    pub fn published() -> Self {
        Self {
            channels: 64,
            heads: Heads::new(30, 128),
            rope: Rope::new(&[32, 48, 48], 256.0),
            inner_width: 10_240,
            blocks: 30,
            refiners: 2,
            context: 2560,
            time_inner_width: 1024,
        }
    }

    /// From noisy patches to their velocity.
    pub fn model(&self) -> Model {
        let roles = [Role::Latents, Role::Time, Role::Context, Self::PADDING, Self::ROPE];
        let (mut model, [latents, time, text, padding, rope]) = Model::new(Part::Denoiser, roles);
        let time = self.time_embedding(&mut model, time);

        let mut img = self.picture_embedding(&mut model, latents);
        let img_rope = model.stage(
            "",
            [rope, text],
            |_| (),
            |(), pass, [rope, text]| {
                let of_picture = 0..rope.shape()[0] - text.shape()[1];
                pass.narrow(rope, 0, of_picture)
            },
        );
        for i in 0..self.refiners {
            img =
                self.block(&mut model, &format!("noise_refiner.{i}"), [img, img_rope], Some(time));
        }

        let mut txt = self.text_embedding(&mut model, [text, padding]);
        let txt_rope = model.stage(
            "",
            [rope, text],
            |_| (),
            |(), pass, [rope, text]| {
                let of_text = rope.shape()[0] - text.shape()[1]..rope.shape()[0];
                pass.narrow(rope, 0, of_text)
            },
        );
        for i in 0..self.refiners {
            txt = self.block(&mut model, &format!("context_refiner.{i}"), [txt, txt_rope], None);
        }

        let mut x = model.chain([img, txt]);
        for i in 0..self.blocks {
            x = self.block(&mut model, &format!("layers.{i}"), [x, rope], Some(time));
        }
        self.final_layer(&mut model, [x, time, latents]);
        model.giving(Role::Latents)
    }

    fn width(&self) -> usize {
        self.heads.width()
    }

    fn time_width(&self) -> usize {
        self.width().min(256)
    }

    fn time_embedding(&self, model: &mut Model, time: Value) -> Value {
        let build = |w: &Scope| {
            let first = Linear::new(w.at(0), Self::FEATURES, self.time_inner_width);
            let second = Linear::new(w.at(2), self.time_inner_width, self.time_width());
            Embedder { layers: [first, second], activation: Silu }
        };
        model
            .stage("t_embedder.mlp", [time], build, |embedder, pass, [x]| embedder.forward(pass, x))
    }

    fn picture_embedding(&self, model: &mut Model, latents: Value) -> Value {
        let build = |w: &Scope| {
            let linear = Linear::new(w.at("all_x_embedder.2-1"), self.channels, self.width());
            (linear.wide(), Table::new(w, "x_pad_token", 1, self.width()))
        };
        model.stage("", [latents], build, |(linear, pad_token), pass, [latents]| {
            let patches = latents.shape()[1];
            let x = linear.forward(pass, latents);
            match patches.next_multiple_of(Self::PADDED_TO) - patches {
                0 => x,
                missing => {
                    let pads = pad_token.repeated(pass, &x, missing);
                    pass.chain([x, pads], 1)
                }
            }
        })
    }

    fn text_embedding(&self, model: &mut Model, inputs: [Value; 2]) -> Value {
        let build = |w: &Scope| {
            let norm = Norm::rms(w.at("cap_embedder.0"), self.context, EPSILON);
            let linear = Linear::new(w.at("cap_embedder.1"), self.context, self.width());
            (norm, linear.wide(), Table::new(w, "cap_pad_token", 1, self.width()))
        };
        model.stage("", inputs, build, |(norm, linear, pad_token), pass, [text, is_padding]| {
            let x = norm.forward(pass, text);
            let x = linear.forward(pass, x);
            let pads = pad_token.repeated(pass, &x, x.shape()[1]);
            let is_text = pass.one_plus(pass.scale(-1.0, is_padding.clone()));
            pass.add(pass.multiply(x, is_text), pass.multiply(pads, is_padding))
        })
    }

    /// Without the `time` it is not modulated.
    fn block(
        &self,
        model: &mut Model,
        path: &str,
        [x, rope]: [Value; 2],
        time: Option<Value>,
    ) -> Value {
        let attention = |w: &Scope| Attention::new(w, self);
        let feed_forward = |w: &Scope| FeedForward::new(w, self);
        let Some(time) = time else {
            let x = model.stage(path, [x, rope], attention, |layers, pass, [x, rope]| {
                layers.forward(pass, x, rope, None)
            });
            return model
                .stage(path, [x], feed_forward, |layers, pass, [x]| layers.forward(pass, x, None));
        };

        let linear = |w: Scope| Linear::new(w, self.time_width(), 4 * self.width());
        let modulation = model.linear(&format!("{path}.adaLN_modulation.0"), time, linear);
        let x = model.stage(
            path,
            [x, rope, modulation],
            attention,
            |layers, pass, [x, rope, modulation]| {
                let [scale, gate, _, _] = pass.split(modulation);
                layers.forward(pass, x, rope, Some([scale, gate]))
            },
        );
        model.stage(path, [x, modulation], feed_forward, |layers, pass, [x, modulation]| {
            let [_, _, scale, gate] = pass.split(modulation);
            layers.forward(pass, x, Some([scale, gate]))
        })
    }

    /// The network predicts the picture less the noise, so its result is negated.
    fn final_layer(&self, model: &mut Model, inputs: [Value; 3]) {
        let build = |w: &Scope| {
            let modulation =
                Linear::new(w.at("adaLN_modulation.1"), self.time_width(), self.width());
            (modulation, Linear::new(w.at("linear"), self.width(), self.channels))
        };
        model.stage(
            "all_final_layer.2-1",
            inputs,
            build,
            |(modulation, linear), pass, [x, time, latents]| {
                let scale = modulation.forward(pass, pass.activate(Silu, time));
                let img = pass.narrow(x, 1, 0..latents.shape()[1]);
                let h = pass.modulate(img, 1e-6, scale, None);
                let h = linear.forward(pass, h);
                pass.scale(-1.0, h)
            },
        );
    }
}

/// The norms before and after one half of a block.
struct Sandwich {
    before: Norm,
    after: Norm,
}

impl Sandwich {
    /// For layers whose result is divided by `headroom`.
    fn new(w: &Scope, name: &str, width: usize, headroom: f32) -> Self {
        let before = Norm::rms(w.at(format!("{name}1")), width, EPSILON);
        let after = Norm::rms(w.at(format!("{name}2")), width, EPSILON / headroom.powi(2));
        Self { before, after }
    }

    /// `x` plus what `layers` make of it, under any scale and gate.
    fn around(
        &self,
        pass: &Pass,
        x: Var,
        modulation: Option<[Var; 2]>,
        layers: impl FnOnce(Var) -> Var,
    ) -> Var {
        let Some([scale, gate]) = modulation else {
            let h = layers(self.before.forward(pass, x.clone()));
            let h = self.after.wide(pass, h);
            return pass.add(h, x);
        };
        let h = layers(self.before.modulated(pass, x.clone(), scale, None));
        let h = self.after.gated(pass, h, pass.tanh(gate));
        pass.add(h, x)
    }
}

struct Attention {
    norms: Sandwich,
    projections: Projections,
    out: Linear,
}

impl Attention {
    fn new(w: &Scope, config: &ZImageConfig) -> Self {
        let width = config.width();
        let norms = Sandwich::new(w, "attention_norm", width, 1.0);
        let w = w.at("attention");
        let projections = Projections::new(
            &w,
            ["to_q", "to_k", "to_v"],
            [width; 2],
            config.heads,
            Linear::unbiased,
        )
        .normed(&w, ["norm_q", "norm_k"], |w, size| Norm::rms(w, size, EPSILON));
        Self { norms, projections, out: Linear::unbiased(w.at("to_out.0"), width, width).wide() }
    }

    fn forward(&self, pass: &Pass, x: Var, rope: Var, modulation: Option<[Var; 2]>) -> Var {
        self.norms.around(pass, x, modulation, |h| {
            let qkv = self.projections.forward(pass, h);
            let qkv = pass.rotate_heads(qkv, rope, Pairing::Adjacent);
            let h = pass.attend(qkv, self.projections.heads(), false, None);
            self.out.forward(pass, h)
        })
    }
}

struct FeedForward {
    norms: Sandwich,
    mlp: SwiGlu,
}

impl FeedForward {
    fn new(w: &Scope, config: &ZImageConfig) -> Self {
        let norms = Sandwich::new(w, "ffn_norm", config.width(), HEADROOM);
        let mlp = SwiGlu::new(
            w.at("feed_forward"),
            ["w1", "w3", "w2"],
            config.width(),
            config.inner_width,
        );
        Self { norms, mlp: mlp.divided_by(HEADROOM) }
    }

    fn forward(&self, pass: &Pass, x: Var, modulation: Option<[Var; 2]>) -> Var {
        self.norms.around(pass, x, modulation, |h| self.mlp.forward(pass, h))
    }
}
