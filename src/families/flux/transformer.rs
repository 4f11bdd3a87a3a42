//! The denoiser of FLUX.1 (Black Forest Labs, 2024), with diffusers' names.
//!
//! Its residual streams pass f16's range, so every layer that adds to them is [`Linear::wide`].

use lorakiln_shaders::pointwise::Activation::{Silu, TanhGelu};

use crate::autograd::{Part, Pass, Scope, Var};
use crate::models::{Embedder, Model, Role, Size, Value};
use crate::nn::{Linear, Norm};

const EPSILON: f32 = 1e-6;

#[derive(Clone, Debug)]
pub struct FluxConfig {
    /// Channels of a patch of 2 × 2 latent cells.
    pub channels: usize,
    pub heads: usize,
    /// The channels of a head that RoPE rotates by each of the three coordinates.
    pub axes: [usize; 3],
    pub inner_width: usize,
    pub double_blocks: usize,
    pub single_blocks: usize,
    /// Channels of the text, and of the pooled text.
    pub context: usize,
    pub pooled: usize,
    /// Whether it is told the guidance, as dev is and schnell is not.
    pub guided: bool,
}

impl FluxConfig {
    /// Sinusoids of the timestep, and of the guidance.
    pub const FEATURES: usize = 256;
    /// The sinusoids of the guidance, [B, n].
    pub const GUIDANCE: Role = Role::Named(Part::Denoiser, "guidance");
    /// The rotary position embedding: see [`Self::rope`].
    pub const ROPE: Role = Role::Named(Part::Denoiser, "rope");
    /// What is added to the attention scores of each key, [B, 1, 1, keys].
    pub const MASK: Role = Role::Named(Part::Denoiser, "mask");

    pub fn dev() -> Self {
        Self {
            channels: 64,
            heads: 24,
            axes: [16, 56, 56],
            inner_width: 12_288,
            double_blocks: 19,
            single_blocks: 38,
            context: 4096,
            pooled: 768,
            guided: true,
        }
    }

    pub fn head_size(&self) -> usize {
        self.axes.iter().sum()
    }

    pub fn width(&self) -> usize {
        self.heads * self.head_size()
    }

    /// From noisy patches to their velocity, given `tokens` of text, whose padding may be `masked`.
    pub fn model(&self, tokens: usize, masked: bool) -> Model {
        use Role::{Context, Latents, Pooled, Time};
        let (mut model, [latents, time, guidance, pooled, text, rope, mask]) = Model::new(
            Part::Denoiser,
            [Latents, Time, Self::GUIDANCE, Pooled, Context, Self::ROPE, Self::MASK],
        );
        let width = self.width();
        let attention = JointAttention { heads: self.heads, masked };
        let conditioning = self.conditioning(&mut model, [time, guidance, pooled]);
        let mut linear = |path: &str, x: Value, inputs: usize| {
            let build = |w: &Scope| Linear::new(w.at(path), inputs, width).wide();
            model.stage("", [x], build, |linear, pass, [x]| linear.forward(pass, x))
        };
        let mut txt = linear("context_embedder", text, self.context);
        let mut img = linear("x_embedder", latents, self.channels);

        // [B, parts × C], from which a block takes its shifts, scales and gates.
        let modulation_stage = |model: &mut Model, path: String, parts: usize| {
            let build = |w: &Scope| Linear::new(w.at("linear"), width, parts * width);
            model.stage(&path, [conditioning], build, |linear, pass, [x]| linear.forward(pass, x))
        };

        for i in 0..self.double_blocks {
            let path = format!("transformer_blocks.{i}");
            let txt_mod = modulation_stage(&mut model, format!("{path}.norm1_context"), 6);
            let img_mod = modulation_stage(&mut model, format!("{path}.norm1"), 6);
            let attended = model.stage(
                &path,
                [txt, img, txt_mod, img_mod, rope, mask],
                |w| DoubleAttention::new(w, self, attention),
                DoubleAttention::forward,
            );
            txt = model.stage(
                &path,
                [txt, attended, txt_mod],
                |w| Stream::new(w, self, true),
                Stream::forward,
            );
            img = model.stage(
                &path,
                [img, attended, img_mod],
                |w| Stream::new(w, self, false),
                Stream::forward,
            );
        }

        let mut x = model.stage("", [txt, img], |_| (), |(), pass, streams| pass.chain(streams, 1));
        for i in 0..self.single_blocks {
            let path = format!("single_transformer_blocks.{i}");
            let modulation = modulation_stage(&mut model, format!("{path}.norm"), 3);
            x = model.stage(
                &path,
                [x, modulation, rope, mask],
                |w| SingleBlock::new(w, self, attention),
                SingleBlock::forward,
            );
        }

        let modulation = modulation_stage(&mut model, "norm_out".into(), 2);
        model.stage(
            "",
            [x, modulation],
            |w| Linear::new(w.at("proj_out"), width, self.channels),
            move |proj_out, pass, [x, modulation]| {
                let [scale, shift] = pass.split(modulation);
                let patches = tokens..x.shape()[1];
                let img = pass.narrow(x, 1, patches);
                let h = pass.modulate(img, EPSILON, scale, shift);
                proj_out.forward(pass, h)
            },
        );
        model.giving(Latents)
    }

    /// The timestep, the guidance and the pooled text as one vector, through its SiLU.
    fn conditioning(&self, model: &mut Model, inputs: [Value; 3]) -> Value {
        let build = |w: &Scope| {
            let embedder = |name: &str, inputs| Embedder::new(w.at(name), inputs, self.width());
            let time = embedder("timestep_embedder", Self::FEATURES);
            let guidance = self.guided.then(|| embedder("guidance_embedder", Self::FEATURES));
            (time, guidance, embedder("text_embedder", self.pooled))
        };
        model.stage(
            "time_text_embed",
            inputs,
            build,
            |(of_time, of_guidance, of_text), pass, [time, guidance, pooled]| {
                let mut sum = of_time.forward(pass, time);
                if let Some(of_guidance) = of_guidance {
                    let guidance = of_guidance.forward(pass, guidance);
                    sum = pass.add(sum, guidance);
                }
                let pooled = of_text.forward(pass, pooled);
                let sum = pass.add(sum, pooled);
                pass.activate(Silu, sum)
            },
        )
    }

    /// [tokens + patches, D]: each pair of channels' cosine and sine. Text lies at the origin.
    pub fn rope(&self, tokens: usize, [rows, columns]: Size) -> Vec<f32> {
        let along = |axis: usize, places: usize| -> Vec<Vec<f32>> {
            let size = self.axes[axis];
            let pair = |place: usize, i: usize| {
                let (sin, cos) =
                    (place as f64 * 10_000f64.powf(-2.0 * i as f64 / size as f64)).sin_cos();
                [cos as f32, sin as f32]
            };
            (0..places).map(|place| (0..size / 2).flat_map(|i| pair(place, i)).collect()).collect()
        };
        let still = along(0, 1);
        let down = along(1, rows);
        let across = along(2, columns);
        let patches = (0..rows * columns).map(|patch| (patch / columns, patch % columns));
        let places = std::iter::repeat_n((0, 0), tokens).chain(patches);
        places
            .flat_map(|(row, column)| [&still[0], &down[row], &across[column]])
            .flatten()
            .copied()
            .collect()
    }

    /// For each value of the patches, where it lies in latents of `size` cells, [h, w, C].
    pub fn patch_order(&self, [height, width]: Size) -> impl Iterator<Item = usize> + use<> {
        let channels = self.channels / 4;
        (0..height * width * channels).map(move |i| {
            let patch = i / 4 / channels;
            let channel = i / 4 % channels;
            let corner = i % 4;
            let row = patch / (width / 2) * 2 + corner / 2;
            let column = patch % (width / 2) * 2 + corner % 2;
            (row * width + column) * channels + channel
        })
    }
}

/// A stream's queries, keys and values, the first two normalized in each head.
struct Projections {
    qkv: [Linear; 3],
    norms: [Norm; 2],
    head_size: usize,
}

impl Projections {
    fn new(w: &Scope, config: &FluxConfig) -> Self {
        Self::named(w, config, ["to_q", "to_k", "to_v"], ["norm_q", "norm_k"])
    }

    fn for_text(w: &Scope, config: &FluxConfig) -> Self {
        Self::named(
            w,
            config,
            ["add_q_proj", "add_k_proj", "add_v_proj"],
            ["norm_added_q", "norm_added_k"],
        )
    }

    fn named(w: &Scope, config: &FluxConfig, qkv: [&str; 3], norms: [&str; 2]) -> Self {
        let w = w.at("attn");
        let width = config.width();
        let head_size = config.head_size();
        Self {
            qkv: qkv.map(|name| Linear::new(w.at(name), width, width)),
            norms: norms.map(|name| Norm::rms(w.at(name), head_size, EPSILON)),
            head_size,
        }
    }

    fn forward(&self, pass: &Pass, x: Var) -> [Var; 3] {
        let heads = [x.shape().iter().product::<usize>() / self.head_size, self.head_size];
        let shape = x.shape().to_vec();
        let norm_heads = |norm: Norm, x: Var| {
            let x = pass.reshape(x, &heads); // [B × L × H, D]
            let x = norm.forward(pass, x);
            pass.reshape(x, &shape) // [B, L, C]
        };

        let [q, k, v] = Linear::each(self.qkv, pass, x);
        let q = norm_heads(self.norms[0], q);
        let k = norm_heads(self.norms[1], k);
        [q, k, v]
    }
}

/// Attention over the text and the picture together.
#[derive(Clone, Copy)]
struct JointAttention {
    heads: usize,
    masked: bool,
}

impl JointAttention {
    fn forward(self, pass: &Pass, [q, k, v]: [Var; 3], rope: Var, mask: Var) -> Var {
        let q = pass.apply_rope(q, rope.clone());
        let k = pass.apply_rope(k, rope.clone());
        pass.attend([q, k, v], self.heads, false, self.masked.then_some(mask))
    }
}

/// The first half of a double block: each stream's projections, then their joint attention.
struct DoubleAttention {
    txt: Projections,
    img: Projections,
    attention: JointAttention,
}

impl DoubleAttention {
    fn new(w: &Scope, config: &FluxConfig, attention: JointAttention) -> Self {
        Self { txt: Projections::for_text(w, config), img: Projections::new(w, config), attention }
    }

    /// `txt` is [B, T, C], `img` is [B, L, C], and the result is [B, T + L, C].
    fn forward(&self, pass: &Pass, [txt, img, txt_mod, img_mod, rope, mask]: [Var; 6]) -> Var {
        let qkv = |projections: &Projections, x: Var, modulation: Var| {
            let [shift, scale, _, _, _, _] = pass.split(modulation);
            let h = pass.modulate(x, EPSILON, scale, shift);
            projections.forward(pass, h)
        };
        let [txt_q, txt_k, txt_v] = qkv(&self.txt, txt, txt_mod);
        let [img_q, img_k, img_v] = qkv(&self.img, img, img_mod);

        let q = pass.chain([txt_q, img_q], 1);
        let k = pass.chain([txt_k, img_k], 1);
        let v = pass.chain([txt_v, img_v], 1);
        self.attention.forward(pass, [q, k, v], rope, mask)
    }
}

/// What follows the attention in one stream of a double block.
struct Stream {
    out: Linear,
    ff: [Linear; 2],
    inner_width: usize,
    is_text: bool,
}

impl Stream {
    fn new(w: &Scope, config: &FluxConfig, is_text: bool) -> Self {
        let (out, ff) =
            if is_text { ("attn.to_add_out", "ff_context") } else { ("attn.to_out.0", "ff") };
        let ff = w.at(ff);
        let width = config.width();
        let inner_width = config.inner_width;
        Self {
            out: Linear::new(w.at(out), width, width).wide(),
            ff: [
                Linear::new(ff.at("net.0.proj"), width, inner_width),
                Linear::new(ff.at("net.2"), inner_width, width).wide(),
            ],
            inner_width,
            is_text,
        }
    }

    /// `x` is [B, this stream's tokens, C], and `attended` [B, all tokens, C].
    fn forward(&self, pass: &Pass, [x, attended, modulation]: [Var; 3]) -> Var {
        let [_, _, gate, shift, scale, ff_gate] = pass.split(modulation);
        let [ff_in, ff_out] = self.ff;
        let tokens = x.shape()[1];
        let start = if self.is_text { 0 } else { attended.shape()[1] - tokens };

        let h = pass.narrow(attended, 1, start..start + tokens);
        let h = self.out.forward(pass, h);
        let h = pass.multiply(h, gate);
        let x = pass.add(h, x);

        let h = pass.modulate(x.clone(), EPSILON, scale, shift);
        let h = pass.rowwise([h], self.inner_width, move |pass, [h]| {
            let h = ff_in.forward(pass, h);
            let h = pass.activate(TanhGelu, h);
            ff_out.forward(pass, h)
        });
        let h = pass.multiply(h, ff_gate);
        pass.add(h, x)
    }
}

/// A block whose attention and feed-forward layer run side by side.
struct SingleBlock {
    projections: Projections,
    proj_mlp: Linear,
    proj_out: Linear,
    attention: JointAttention,
    widest: usize,
}

impl SingleBlock {
    fn new(w: &Scope, config: &FluxConfig, attention: JointAttention) -> Self {
        let width = config.width();
        let widest = config.width() + config.inner_width;
        Self {
            projections: Projections::new(w, config),
            proj_mlp: Linear::new(w.at("proj_mlp"), width, config.inner_width),
            proj_out: Linear::new(w.at("proj_out"), widest, width).wide(),
            attention,
            widest,
        }
    }

    fn forward(&self, pass: &Pass, [x, modulation, rope, mask]: [Var; 4]) -> Var {
        let [shift, scale, gate] = pass.split(modulation);
        let &Self { proj_mlp, proj_out, .. } = self;

        let h = pass.modulate(x.clone(), EPSILON, scale, shift);
        let qkv = self.projections.forward(pass, h.clone());
        let attended = self.attention.forward(pass, qkv, rope, mask);

        let out = pass.rowwise([attended, h], self.widest, move |pass, [attended, h]| {
            let mlp = proj_mlp.forward(pass, h);
            let mlp = pass.activate(TanhGelu, mlp);
            let both = pass.join(attended, mlp);
            proj_out.forward(pass, both)
        });
        let out = pass.multiply(out, gate);
        pass.add(out, x)
    }
}
