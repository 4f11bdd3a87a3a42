//! The autoencoder between pixels and latents (Rombach et al., 2022), with diffusers' names.

use super::resnet::{Groups, Head, Resnet};
use super::stage::{Model, Role, Value};
use super::transformer::Attention;
use crate::autograd::{Part, Pass, Scope, Var};
use crate::nn::{Conv, Linear};

#[derive(Clone, Debug)]
pub struct VaeConfig {
    /// Channels of the latents.
    pub channels: usize,
    /// From the finest level to the coarsest.
    pub widths: Vec<usize>,
    /// Resnets in each level of the encoder. The decoder has one more.
    pub resnets: usize,
    pub groups: usize,
    /// The denoiser sees `(latents - shift) * scale`.
    pub scale: f32,
    pub shift: f32,
    /// Whether a 1 × 1 convolution lies on each side of the latents.
    pub projected: bool,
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
        }
    }

    /// Pixels along the side of one latent cell.
    pub fn factor(&self) -> usize {
        1 << (self.widths.len() - 1)
    }

    /// From pixels [1, H, W, 3] in −1…1 to each cell's means, then its log variances.
    pub fn encoder(&self) -> Model {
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
                x = model.stage(
                    &path,
                    [x],
                    |w| Conv::new(w.at("upsamplers.0.conv"), width, width),
                    |conv, pass, [x]| {
                        let size = [2 * x.shape()[1], 2 * x.shape()[2]];
                        let x = pass.upsample(x, size);
                        conv.forward(pass, x)
                    },
                );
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

    fn widest(&self) -> usize {
        self.widths[self.widths.len() - 1]
    }

    fn norms(&self) -> Groups {
        Groups { count: self.groups, epsilon: 1e-6 }
    }
}

/// `x` through the 1 × 1 convolution beside the latents, if the model has one.
fn project(conv: Option<Linear>, pass: &Pass, x: Var) -> Var {
    match conv {
        Some(conv) => conv.forward(pass, x),
        None => x,
    }
}
