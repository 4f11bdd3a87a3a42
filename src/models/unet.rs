//! The denoiser of Stable Diffusion (Rombach et al., 2022), with diffusers' names.

use lorakiln_shaders::pointwise::Activation::Silu;

use super::resnet::{Groups, Head, Resnet};
use super::stage::{Model, Part, Value};
use super::transformer::Block;
use crate::layers::{Adapters, Conv, Linear, Scope};

#[derive(Clone, Debug)]
pub struct UnetConfig {
    /// Channels of the latents.
    pub channels: usize,
    /// From the finest level to the coarsest.
    pub widths: Vec<usize>,
    pub heads: Vec<usize>,
    /// Whether each level has transformers, on the way down and on the way up.
    pub attends: Vec<[bool; 2]>,
    pub resnets: usize,
    /// Channels of the text.
    pub context: usize,
    pub groups: usize,
    pub epsilon: f32,
}

impl UnetConfig {
    pub fn sd1() -> Self {
        Self {
            channels: 4,
            widths: vec![320, 640, 1280, 1280],
            heads: vec![8; 4],
            attends: vec![[true; 2], [true; 2], [true; 2], [false; 2]],
            resnets: 2,
            context: 768,
            groups: 32,
            epsilon: 1e-5,
        }
    }

    /// From noisy latents [B, H, W, C], [`Self::time_features`] and text [B, T, context], to the noise.
    pub fn model(&self) -> Model {
        let head_sizes = self.widths.iter().zip(&self.heads).map(|(width, heads)| width / heads);
        let (mut model, [latents, time, text]) = Model::new(Part::Unet, head_sizes);
        let (base, last) = (self.widths[0], self.widths.len() - 1);
        let time = model.stage(
            "time_embedding",
            [time],
            |w| {
                [
                    Linear::new(w.at("linear_1"), base, 4 * base),
                    Linear::new(w.at("linear_2"), 4 * base, 4 * base),
                ]
            },
            |layers, pass, [time]| {
                layers.iter().fold(time, |h, linear| pass.activate(Silu, linear.forward(pass, h)))
            },
        );
        let x = model.stage(
            "",
            [latents],
            |w| Conv::new(w.at("conv_in"), self.channels, base),
            |conv, pass, [x]| conv.forward(pass, x),
        );
        let mut unet = Builder { config: self, model, time, text, x, width: base };

        let mut skips = vec![(unet.x, base)];
        for level in 0..=last {
            for i in 0..self.resnets {
                unet.resnet(&format!("down_blocks.{level}.resnets.{i}"), level);
                if self.attends[level][0] {
                    unet.transformer(&format!("down_blocks.{level}.attentions.{i}"), level);
                }
                skips.push((unet.x, unet.width));
            }
            if level < last {
                unet.halve(&format!("down_blocks.{level}.downsamplers.0"));
                skips.push((unet.x, unet.width));
            }
        }

        unet.resnet("mid_block.resnets.0", last);
        unet.transformer("mid_block.attentions.0", last);
        unet.resnet("mid_block.resnets.1", last);

        for (block, level) in (0..=last).rev().enumerate() {
            for (i, skip) in
                skips.split_off(skips.len() - self.resnets - 1).into_iter().rev().enumerate()
            {
                unet.joining_resnet(&format!("up_blocks.{block}.resnets.{i}"), level, skip);
                if self.attends[level][1] {
                    unet.transformer(&format!("up_blocks.{block}.attentions.{i}"), level);
                }
            }
            if let Some(&(next_skip, _)) = skips.last() {
                unet.double(&format!("up_blocks.{block}.upsamplers.0"), next_skip);
            }
        }
        unet.model.stage(
            "",
            [unet.x],
            |w| Head::new(w, base, self.channels, self.norms()),
            Head::forward,
        );
        unet.model
    }

    /// A LoRA on every linear layer of the transformers, which is kohya's default.
    pub fn adapters(model: &Model, rank: usize, alpha: f32) -> Adapters {
        model.adapters(|layer| layer.contains(".attentions.").then_some((rank, alpha)))
    }

    /// The sinusoids of one timestep, cosines first.
    pub fn time_features(&self, timestep: f32) -> Vec<f32> {
        let half = self.widths[0] / 2;
        let angles =
            (0..half).map(|i| f64::from(timestep) * 10_000f64.powf(-(i as f64) / half as f64));
        angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|value| value as f32).collect()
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
            |resnet, pass, [x, skip, time]| resnet.forward(pass, pass.join(x, skip), Some(time)),
        );
    }

    fn next_resnet(
        &mut self,
        inputs: usize,
        level: usize,
    ) -> impl FnOnce(&Scope) -> Resnet + use<> {
        let (outputs, time, norms) =
            (self.config.widths[level], 4 * self.config.widths[0], self.config.norms());
        self.width = outputs;
        move |w| Resnet::new(w, inputs, outputs, Some(time), norms)
    }

    fn transformer(&mut self, path: &str, level: usize) {
        let (config, width) = (self.config, self.width);
        let norms = Groups { epsilon: 1e-6, ..config.norms() };
        let h = self.model.stage(
            path,
            [self.x],
            |w| (norms.norm(w.at("norm"), width), Linear::pointwise(w.at("proj_in"), width, width)),
            |(norm, proj_in), pass, [x]| proj_in.forward(pass, norm.forward(pass, x)),
        );
        let block = format!("{path}.transformer_blocks.0");
        let h = self.model.stage(
            &block,
            [h, self.text],
            |w| Block::new(w, width, config.context, config.heads[level]),
            Block::forward,
        );
        self.x = self.model.stage(
            path,
            [h, self.x],
            |w| Linear::pointwise(w.at("proj_out"), width, width),
            |proj_out, pass, [h, x]| pass.add(proj_out.forward(pass, h), x),
        );
    }

    fn halve(&mut self, path: &str) {
        let width = self.width;
        self.x = self.model.stage(
            path,
            [self.x],
            |w| Conv::halving(w.at("conv"), width, 1),
            |conv, pass, [x]| conv.forward(pass, x),
        );
    }

    /// Halving rounds an odd side up, so the size to return to is taken from the next skip.
    fn double(&mut self, path: &str, next_skip: Value) {
        let width = self.width;
        self.x = self.model.stage(
            path,
            [self.x, next_skip],
            |w| Conv::new(w.at("conv"), width, width),
            |conv, pass, [x, skip]| {
                conv.forward(pass, pass.enlarge(x, [skip.shape()[1], skip.shape()[2]]))
            },
        );
    }
}
