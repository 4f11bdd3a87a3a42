//! The autoencoder between pixels and latents (Rombach et al., 2022), with diffusers' names.

use std::fmt;

use super::resnet::{Groups, Head, Resnet};
use super::stage::{Model, Role, Value};
use super::transformer::Attention;
use super::{Size, wan_vae};
use crate::autograd::{Part, Pass, Scope, Var};
use crate::nn::{Conv, Linear};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VaeDesign {
    Kl,
    /// The same network, with the statistics of its latents kept in a batch norm.
    BatchNormed,
    /// See [`wan_vae`].
    Wan,
}

/// The denoiser sees `(latent - shift) * scale`.
#[derive(Clone, Copy, Debug)]
pub struct Scaling {
    pub shift: f32,
    pub scale: f32,
}

impl Scaling {
    /// Those that standardize values of these means and deviations.
    pub fn of(means: &[f32], deviations: &[f32]) -> Vec<Self> {
        let each = means.iter().zip(deviations);
        each.map(|(mean, deviation)| Self { shift: *mean, scale: deviation.recip() }).collect()
    }
}

#[derive(Clone)]
pub struct VaeConfig {
    /// Channels of the latents.
    pub channels: usize,
    /// From the finest level to the coarsest.
    pub widths: Vec<usize>,
    /// Resnets in each level of the encoder. The decoder has one more.
    pub resnets: usize,
    pub groups: usize,
    /// The [`Scaling`] of every latent, unless there are `statistics`.
    pub scale: f32,
    pub shift: f32,
    /// Whether a 1 × 1 convolution lies on each side of the latents.
    pub projected: bool,
    pub design: VaeDesign,
    /// A scaling for each channel, or for each (channel, row, column) of a patch of 2 × 2 cells.
    pub statistics: Vec<Scaling>,
}

/// This text names a picture's encoding in the cache, so it may not change for a VAE that it has named.
impl fmt::Debug for VaeConfig {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { channels, widths, resnets, groups, scale, shift, projected, design, statistics } =
            self;
        let mut text = f.debug_struct("VaeConfig");
        text.field("channels", channels).field("widths", widths).field("resnets", resnets);
        text.field("groups", groups)
            .field("scale", scale)
            .field("shift", shift)
            .field("projected", projected);
        if *design != VaeDesign::Kl {
            text.field("design", design).field("statistics", statistics);
        }
        text.finish()
    }
}

impl VaeConfig {
    /// Latent diffusion's KL-f8 autoencoder.
    pub fn kl_f8() -> Self {
        Self {
            channels: 4,
            widths: vec![128, 256, 512, 512],
            resnets: 2,
            groups: 32,
            scale: 0.18215,
            shift: 0.0,
            projected: true,
            design: VaeDesign::Kl,
            statistics: Vec::new(),
        }
    }

    /// Pixels along the side of one latent cell.
    pub fn factor(&self) -> usize {
        1 << (self.widths.len() - 1)
    }

    /// The scaling of each value of latents of [h, w, C], in turn.
    pub fn scalings(&self, [height, width]: Size) -> impl Iterator<Item = Scaling> {
        let corners = self.statistics.len() / self.channels.max(1);
        (0..height * width * self.channels).map(move |place| {
            let (cell, channel) = (place / self.channels, place % self.channels);
            match corners {
                0 => Scaling { shift: self.shift, scale: self.scale },
                1 => self.statistics[channel],
                _ => self.statistics[4 * channel + 2 * (cell / width % 2) + cell % width % 2],
            }
        })
    }

    /// From pixels [1, H, W, 3] in −1…1 to each cell's means, then its log variances.
    pub fn encoder(&self) -> Model {
        if self.design == VaeDesign::Wan {
            return wan_vae::encoder(self);
        }
        let (mut model, [pixels]) = Model::new(Part::Vae, [Role::Pixels]);
        let mut width = self.widths[0];
        let mut x = model.stage(
            "encoder",
            [pixels],
            |w| Conv::new(w.at("conv_in"), 3, width),
            |conv, pass, [x]| conv.forward(pass, x),
        );

        for (level, &next) in self.widths.iter().enumerate() {
            let path = format!("encoder.down_blocks.{level}");
            for i in 0..self.resnets {
                x = self.resnet(&mut model, &format!("{path}.resnets.{i}"), x, [width, next]);
                width = next;
            }
            if level + 1 < self.widths.len() {
                x = model.stage(
                    &path,
                    [x],
                    |w| Conv::halving(w.at("downsamplers.0.conv"), width, 0),
                    |conv, pass, [x]| conv.forward(pass, x),
                );
            }
        }

        let x = self.middle(&mut model, "encoder", x);
        let moments = 2 * self.channels;
        model.stage(
            "",
            [x],
            |w| {
                (
                    Head::new(&w.at("encoder"), width, moments, self.norms()),
                    self.projection(w.at("quant_conv"), moments),
                )
            },
            |(head, quant_conv), pass, x| {
                let x = head.forward(pass, x);
                project(*quant_conv, pass, x)
            },
        );
        model.giving(Role::Latents)
    }

    /// From unscaled latents [1, h, w, C] to pixels.
    pub fn decoder(&self) -> Model {
        if self.design == VaeDesign::Wan {
            return wan_vae::decoder(self);
        }
        let (mut model, [latents]) = Model::new(Part::Vae, [Role::Latents]);
        let channels = self.channels;
        let mut width = self.widest();
        let x = model.stage(
            "",
            [latents],
            |w| {
                (
                    self.projection(w.at("post_quant_conv"), channels),
                    Conv::new(w.at("decoder.conv_in"), channels, width),
                )
            },
            |(post_quant_conv, conv_in), pass, [x]| {
                let x = project(*post_quant_conv, pass, x);
                conv_in.forward(pass, x)
            },
        );

        let mut x = self.middle(&mut model, "decoder", x);
        for (block, &next) in self.widths.iter().rev().enumerate() {
            let path = format!("decoder.up_blocks.{block}");
            for i in 0..=self.resnets {
                x = self.resnet(&mut model, &format!("{path}.resnets.{i}"), x, [width, next]);
                width = next;
            }
            if block + 1 < self.widths.len() {
                x = upsampler(&mut model, &path, "upsamplers.0.conv", x, [width; 2]);
            }
        }

        model.stage("decoder", [x], |w| Head::new(w, width, 3, self.norms()), Head::forward);
        model.giving(Role::Pixels)
    }

    fn projection(&self, w: Scope, channels: usize) -> Option<Linear> {
        self.projected.then(|| Linear::pointwise(w, channels, channels))
    }

    fn middle(&self, model: &mut Model, half: &str, x: Value) -> Value {
        let width = self.widest();
        let x = self.resnet(model, &format!("{half}.mid_block.resnets.0"), x, [width; 2]);
        let x = model.stage(
            &format!("{half}.mid_block.attentions.0"),
            [x],
            |w| {
                let [q, k, v, out] = ["to_q", "to_k", "to_v", "to_out.0"]
                    .map(|name| Linear::new(w.at(name), width, width));
                (
                    self.norms().norm(w.at("group_norm"), width),
                    Attention { qkv: [q, k, v], out, heads: 1, causal: false },
                )
            },
            |(norm, attention), pass, [x]| {
                let h = norm.forward(pass, x.clone());
                attention.onto(pass, h, None, x)
            },
        );
        self.resnet(model, &format!("{half}.mid_block.resnets.1"), x, [width; 2])
    }

    fn resnet(
        &self,
        model: &mut Model,
        path: &str,
        x: Value,
        [inputs, outputs]: [usize; 2],
    ) -> Value {
        model.stage(
            path,
            [x],
            |w| Resnet::new(w, inputs, outputs, None, self.norms()),
            |resnet, pass, [x]| resnet.forward(pass, x, None),
        )
    }

    pub fn widest(&self) -> usize {
        self.widths[self.widths.len() - 1]
    }

    fn norms(&self) -> Groups {
        Groups { count: self.groups, epsilon: 1e-6 }
    }
}

/// Appends a stage that doubles the picture, and then runs the convolution of this `name`.
pub fn upsampler(
    model: &mut Model,
    path: &str,
    name: &str,
    x: Value,
    [inputs, outputs]: [usize; 2],
) -> Value {
    let build = |w: &Scope| Conv::new(w.at(name), inputs, outputs);
    model.stage(path, [x], build, |conv, pass, [x]| {
        let size = [2 * x.shape()[1], 2 * x.shape()[2]];
        let x = pass.upsample(x, size);
        conv.forward(pass, x)
    })
}

/// `x` through the 1 × 1 convolution beside the latents, if the model has one.
fn project(conv: Option<Linear>, pass: &Pass, x: Var) -> Var {
    match conv {
        Some(conv) => conv.forward(pass, x),
        None => x,
    }
}
