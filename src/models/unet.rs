//! The UNet of latent diffusion (Rombach et al., 2022; Podell et al., 2023), with diffusers' names.

use lorakiln_shaders::pointwise::Activation::Silu;

use super::embedding::Embedder;
use super::resnet::{Groups, Head, Resnet};
use super::stage::{Model, Role, Value};
use super::transformer::Block;
use crate::autograd::{Part, Scope};
use crate::nn::{Conv, Linear};

#[derive(Clone, Debug)]
pub struct UnetConfig {
    /// Channels of the latents.
    pub channels: usize,
    /// Whether it predicts depth, and is given a picture's latents before the noisy ones.
    pub is_depth: bool,
    /// From the finest level to the coarsest.
    pub widths: Vec<usize>,
    pub heads: Vec<usize>,
    /// For each resnet of each level, the blocks of the transformer after it. With 0 there is none.
    pub down: Vec<Vec<usize>>,
    /// With 0, the middle is a single resnet.
    pub middle: usize,
    /// From the coarsest level to the finest, each with one more resnet.
    pub up: Vec<Vec<usize>>,
    /// Whether files hold the transformers' projections as linear layers, and not as convolutions.
    pub linear_projections: bool,
    /// Channels of the text.
    pub context: usize,
    /// It may also be given this many channels of pooled text, and sinusoids for each of six sizes.
    pub pooled: usize,
    pub size_features: usize,
    pub groups: usize,
    pub epsilon: f32,
}

impl UnetConfig {
    /// The sinusoids of six sizes: the height and width of the file, of the crop, and of the picture.
    pub const SIZES: Role = Role::Named(Part::Denoiser, "sizes");

    /// With transformers of one depth in each level.
    pub fn with_depths(self, depths: &[usize], resnets: usize) -> Self {
        let down = depths.iter().map(|depth| vec![*depth; resnets]).collect();
        Self {
            down,
            up: depths.iter().rev().map(|depth| vec![*depth; resnets + 1]).collect(),
            ..self
        }
    }

    /// The channels that it is given.
    pub fn inputs(&self) -> usize {
        self.channels * (1 + usize::from(self.is_depth))
    }

    /// In each level on the way down.
    pub fn resnets(&self) -> usize {
        self.down.first().map_or(0, Vec::len)
    }

    pub fn depths(&self) -> impl Iterator<Item = usize> {
        self.down.iter().chain(&self.up).flatten().copied().chain([self.middle])
    }

    /// From noisy latents, [B, H, W, C], to the prediction.
    pub fn model(&self) -> Model {
        use Role::{Context, Latents, Pooled, Time};
        let (mut model, [latents, time, text, pooled, sizes]) =
            Model::new(Part::Denoiser, [Latents, Time, Context, Pooled, Self::SIZES]);
        let base = self.widths[0];
        let last = self.widths.len() - 1;
        let time = self.time_embedding(&mut model, [time, pooled, sizes]);
        let x = model.stage(
            "",
            [latents],
            |w| Conv::new(w.at("conv_in"), self.inputs(), base),
            |conv, pass, [x]| conv.forward(pass, x),
        );
        let mut unet = Builder { config: self, model, time, text, x, width: base };

        let mut skips = vec![(unet.x, base)];
        for level in 0..=last {
            for (i, depth) in self.down[level].iter().enumerate() {
                unet.resnet(&format!("down_blocks.{level}.resnets.{i}"), level);
                unet.transformer(&format!("down_blocks.{level}.attentions.{i}"), level, *depth);
                skips.push((unet.x, unet.width));
            }
            if level < last {
                unet.downsample(&format!("down_blocks.{level}.downsamplers.0"));
                skips.push((unet.x, unet.width));
            }
        }

        unet.resnet("mid_block.resnets.0", last);
        if self.middle > 0 {
            unet.transformer("mid_block.attentions.0", last, self.middle);
            unet.resnet("mid_block.resnets.1", last);
        }

        for (block, level) in (0..=last).rev().enumerate() {
            let level_skips = skips.split_off(skips.len() - self.resnets() - 1);
            for (i, skip) in level_skips.into_iter().rev().enumerate() {
                unet.joining_resnet(&format!("up_blocks.{block}.resnets.{i}"), level, skip);
                unet.transformer(
                    &format!("up_blocks.{block}.attentions.{i}"),
                    level,
                    self.up[block][i],
                );
            }
            if let Some(&(next_skip, _)) = skips.last() {
                unet.upsample(&format!("up_blocks.{block}.upsamplers.0"), next_skip);
            }
        }

        unet.model.stage(
            "",
            [unet.x],
            |w| Head::new(w, base, self.channels, self.norms()),
            Head::forward,
        );
        unet.model.giving(Latents)
    }

    /// The timestep, with any pooled text and sizes, as one vector, through its SiLU.
    fn time_embedding(&self, model: &mut Model, inputs: [Value; 3]) -> Value {
        let base = self.widths[0];
        let added = self.pooled + 6 * self.size_features;
        let of_time = |w: &Scope| Embedder::new(w.at("time_embedding"), base, 4 * base);
        if added == 0 {
            return model.stage("", [inputs[0]], of_time, |of_time, pass, [time]| {
                let embedding = of_time.forward(pass, time);
                pass.activate(Silu, embedding)
            });
        }
        model.stage(
            "",
            inputs,
            |w| (of_time(w), Embedder::new(w.at("add_embedding"), added, 4 * base)),
            |(of_time, of_added), pass, [time, pooled, sizes]| {
                let added = pass.join(pooled, sizes);
                let added = of_added.forward(pass, added);
                let embedding = of_time.forward(pass, time);
                let embedding = pass.add(embedding, added);
                pass.activate(Silu, embedding)
            },
        )
    }

    fn norms(&self) -> Groups {
        Groups { count: self.groups, epsilon: self.epsilon }
    }
}

/// The UNet so far: its latest value `x`, and that value's channels.
struct Builder<'a> {
    config: &'a UnetConfig,
    model: Model,
    time: Value,
    text: Value,
    x: Value,
    width: usize,
}

impl Builder<'_> {
    fn resnet(&mut self, path: &str, level: usize) {
        let build = self.next_resnet(self.width, level);
        self.x = self.model.stage(path, [self.x, self.time], build, |resnet, pass, [x, time]| {
            resnet.forward(pass, x, Some(time))
        });
    }

    fn joining_resnet(&mut self, path: &str, level: usize, (skip, skip_width): (Value, usize)) {
        let build = self.next_resnet(self.width + skip_width, level);
        self.x = self.model.stage(
            path,
            [self.x, skip, self.time],
            build,
            |resnet, pass, [x, skip, time]| {
                let x = pass.join(x, skip);
                resnet.forward(pass, x, Some(time))
            },
        );
    }

    fn next_resnet(
        &mut self,
        inputs: usize,
        level: usize,
    ) -> impl FnOnce(&Scope) -> Resnet + use<> {
        let outputs = self.config.widths[level];
        let time = 4 * self.config.widths[0];
        let norms = self.config.norms();
        self.width = outputs;
        move |w| Resnet::new(w, inputs, outputs, Some(time), norms)
    }

    fn transformer(&mut self, path: &str, level: usize, depth: usize) {
        if depth == 0 {
            return;
        }
        let config = self.config;
        let width = self.width;
        let projection = if config.linear_projections { Linear::new } else { Linear::pointwise };
        let norms = Groups { epsilon: 1e-6, ..config.norms() };

        let mut h = self.model.stage(
            path,
            [self.x],
            |w| (norms.norm(w.at("norm"), width), projection(w.at("proj_in"), width, width)),
            |(norm, proj_in), pass, [x]| {
                let h = norm.forward(pass, x);
                proj_in.forward(pass, h)
            },
        );
        for block in 0..depth {
            h = self.model.stage(
                &format!("{path}.transformer_blocks.{block}"),
                [h, self.text],
                |w| Block::new(w, width, config.context, config.heads[level]),
                Block::forward,
            );
        }
        self.x = self.model.stage(
            path,
            [h, self.x],
            |w| projection(w.at("proj_out"), width, width),
            |proj_out, pass, [h, x]| proj_out.onto(pass, h, x),
        );
    }

    fn downsample(&mut self, path: &str) {
        let width = self.width;
        self.x = self.model.stage(
            path,
            [self.x],
            |w| Conv::halving(w.at("conv"), width, 1),
            |conv, pass, [x]| conv.forward(pass, x),
        );
    }

    /// Halving rounds an odd side up, so the size to return to is taken from the next skip.
    fn upsample(&mut self, path: &str, next_skip: Value) {
        let width = self.width;
        self.x = self.model.stage(
            path,
            [self.x, next_skip],
            |w| Conv::new(w.at("conv"), width, width),
            |conv, pass, [x, skip]| {
                let x = pass.upsample(x, [skip.shape()[1], skip.shape()[2]]);
                conv.forward(pass, x)
            },
        );
    }
}
