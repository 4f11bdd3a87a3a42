//! The denoiser of FLUX.1 (Black Forest Labs, 2024), with diffusers' names.
//!
//! Its residual streams pass f16's range, so every layer that adds to them is [`Linear::wide`].

use lorakiln_shaders::pointwise::Activation::{Silu, TanhGelu};

use crate::autograd::{Part, Pass, Scope, Var};
use crate::families::architecture::first_broken;
use crate::families::flow;
use crate::models::{
    Embedder, Extent, Heads, InputTensor, Mmdit, Model, PatchOrder, Projections, Role, Rope, Size,
    T5Config, VaeConfig, Value,
};
use crate::nn::Linear;

const ORDER: PatchOrder = PatchOrder::ChannelsFirst;

/// What takes a modulation: a stream of a double block, a single block, or the last layer.
#[derive(Clone, Copy)]
pub enum Modulated {
    Text(usize),
    Picture(usize),
    Single(usize),
    Output,
}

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
    /// The rotary position embedding of the text and then the pictures.
    pub const ROPE: Role = Role::Named(Part::Denoiser, "rope");
    /// What is added to the attention scores of each key, [B, 1, 1, keys].
    pub const MASK: Role = Role::Named(Part::Denoiser, "mask");
    /// A row for each patch that is predicted. Those of any references follow them.
    pub const TARGET: Role = Role::Named(Part::Denoiser, "target");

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

    /// About the least that a single file can describe, for a text of `context` channels.
    pub fn tiny(self, context: usize) -> Self {
        Self {
            heads: 2,
            axes: [4, 14, 14],
            inner_width: 96,
            double_blocks: 1,
            single_blocks: 2,
            context,
            ..self
        }
    }

    pub fn keep_blocks(&mut self, count: usize) {
        self.double_blocks = self.double_blocks.min(count);
        self.single_blocks = self.single_blocks.min(count);
    }

    /// Why it cannot be built between this VAE and this T5, if it cannot.
    pub fn flaw(&self, vae: &VaeConfig, t5: &T5Config) -> Option<&'static str> {
        let fits_t5 = self.context == t5.width && t5.buckets >= 4 && t5.heads * t5.head_size > 0;
        flow::flaw(vae, self.channels, Heads::new(self.heads, self.head_size()), &self.rope())
            .or_else(|| first_broken([(fits_t5, "its transformer does not fit its T5")]))
    }

    /// From noisy patches to their velocity, given `tokens` of text, whose padding may be `masked`.
    pub fn model(&self, tokens: usize, masked: bool) -> Model {
        use Role::{Context, Latents, Pooled, Time};
        let roles =
            [Latents, Time, Self::GUIDANCE, Pooled, Context, Self::ROPE, Self::MASK, Self::TARGET];
        let (mut model, [latents, time, guidance, pooled, text, rope, mask, target]) =
            Model::new(Part::Denoiser, roles);
        let width = self.width();
        let conditioning = self.conditioning(&mut model, [time, guidance, pooled]);
        let modulation = |model: &mut Model, part: Modulated| {
            let (path, parts) = match part {
                Modulated::Text(block) => (format!("transformer_blocks.{block}.norm1_context"), 6),
                Modulated::Picture(block) => (format!("transformer_blocks.{block}.norm1"), 6),
                Modulated::Single(block) => (format!("single_transformer_blocks.{block}.norm"), 3),
                Modulated::Output => ("norm_out".into(), 2),
            };
            model.linear(&format!("{path}.linear"), conditioning, |w| {
                Linear::new(w, width, parts * width)
            })
        };
        self.blocks(&mut model, [latents, text, rope, mask, target], tokens, masked, modulation);
        model.giving(Latents)
    }

    /// Appends all but the conditioning. `modulation` appends a value of [B, parts × C], from which
    /// a block takes its shifts, scales and gates.
    pub fn blocks(
        &self,
        model: &mut Model,
        [latents, text, rope, mask, target]: [Value; 5],
        tokens: usize,
        is_masked: bool,
        modulation: impl Fn(&mut Model, Modulated) -> Value,
    ) {
        let width = self.width();
        let heads = Heads::new(self.heads, self.head_size());
        let mmdit = Mmdit {
            heads,
            inner_width: self.inner_width,
            linear: Linear::new,
            is_gated: false,
            is_masked,
        };
        let txt =
            model.linear("context_embedder", text, |w| Linear::new(w, self.context, width).wide());
        let img =
            model.linear("x_embedder", latents, |w| Linear::new(w, self.channels, width).wide());

        let mut streams = [txt, img];
        for i in 0..self.double_blocks {
            let modulations =
                [Modulated::Text(i), Modulated::Picture(i)].map(|part| modulation(model, part));
            streams = mmdit.double_block(
                model,
                &format!("transformer_blocks.{i}"),
                streams,
                modulations,
                [rope, mask],
            );
        }

        let mut x = model.chain(streams);
        for i in 0..self.single_blocks {
            let path = format!("single_transformer_blocks.{i}");
            let inputs = [x, modulation(model, Modulated::Single(i)), rope, mask];
            x = model.stage(&path, inputs, |w| SingleBlock::new(w, mmdit), SingleBlock::forward);
        }

        let last = modulation(model, Modulated::Output);
        mmdit.output(model, [x, last, target], tokens, self.channels);
    }

    /// The inputs that depend only on the pictures. The text lies at the origin, and each of
    /// Kontext's references a step further along the first axis.
    pub fn input(&self, role: Role, count: usize, extent: &Extent) -> InputTensor<'static> {
        match role {
            Role::Latents => ORDER.input(count, extent, self.channels / 4),
            Self::ROPE => {
                let pictures =
                    extent.grid().map(|[picture, row, column]| [picture, row, column, 0]);
                self.rope().input(std::iter::repeat_n([0; 4], extent.tokens).chain(pictures))
            }
            Self::TARGET => InputTensor::counting(extent.patches()),
            _ => unreachable!("FLUX has no input {role:?}"),
        }
    }

    /// For each value of the patches, where it lies in latents of so many `cells`.
    pub fn patch_order(&self, cells: Size) -> Vec<usize> {
        ORDER.places(cells, self.channels / 4).collect()
    }

    fn rope(&self) -> Rope {
        Rope::new(&self.axes, 10_000.0)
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
}

/// A block whose attention and feed-forward layer run side by side.
struct SingleBlock {
    projections: Projections,
    proj_mlp: Linear,
    proj_out: Linear,
    config: Mmdit,
    widest: usize,
}

impl SingleBlock {
    fn new(w: &Scope, config: Mmdit) -> Self {
        let width = config.heads.width();
        let widest = width + config.inner_width;
        Self {
            projections: config.projections(w),
            proj_mlp: Linear::new(w.at("proj_mlp"), width, config.inner_width),
            proj_out: Linear::new(w.at("proj_out"), widest, width).wide(),
            config,
            widest,
        }
    }

    fn forward(&self, pass: &Pass, [x, modulation, rope, mask]: [Var; 4]) -> Var {
        let [shift, scale, gate] = pass.split(modulation);
        let &Self { proj_mlp, proj_out, .. } = self;

        let h = pass.modulate(x.clone(), Mmdit::EPSILON, scale, shift);
        let qkv = self.projections.forward(pass, h.clone());
        let attended = self.config.attend(pass, qkv, rope, mask);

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
