//! The networks, each a list of stages. They are maths only, and sized by their configs.

mod clip;
mod resnet;
mod schedule;
mod stage;
mod transformer;
mod unet;
mod vae;

pub use clip::ClipConfig;
pub use schedule::Schedule;
pub use stage::{Model, Part, Stage};
pub use unet::UnetConfig;
pub use vae::VaeConfig;

/// The sizes of all of a checkpoint's networks.
#[derive(Clone, Debug)]
pub struct Architecture {
    pub clip: ClipConfig,
    pub vae: VaeConfig,
    pub unet: UnetConfig,
    pub schedule: Schedule,
    /// The side of the pictures that the model was trained on.
    pub resolution: usize,
}

impl Architecture {
    /// Stable Diffusion 1.x as it was published.
    pub fn sd1() -> Self {
        Self {
            clip: ClipConfig::large(),
            vae: VaeConfig::sd1(),
            unet: UnetConfig::sd1(),
            schedule: Schedule::scaled_linear(0.00085, 0.012),
            resolution: 512,
        }
    }

    /// The guidance to draw with, unless the user sets one. What Stable Diffusion needs burns the
    /// colours of a model made for small pictures.
    pub fn guidance(&self) -> f32 {
        if self.resolution < 256 { 2.0 } else { 7.5 }
    }

    /// Why no models can be built with these sizes, if none can.
    pub fn flaw(&self) -> Option<&'static str> {
        let Self { clip, vae, unet, .. } = self;
        let divides = |part: usize, whole: &usize| *whole > 0 && whole.is_multiple_of(part);
        let depths = [unet.widths.len(), unet.resnets, vae.widths.len(), vae.resnets];
        let rules = [
            (
                depths.iter().all(|depth| (1..=8).contains(depth))
                    && (1..=128).contains(&clip.layers),
                "it has too few or too many layers",
            ),
            (unet.channels == vae.channels, "its UNet and its VAE have different latents"),
            (
                unet.context == clip.width && clip.positions >= 2,
                "its UNet does not fit its text encoder",
            ),
            (
                unet.widths.iter().all(|width| divides(unet.groups, width) && divides(2, width)),
                "its UNet's groups do not divide its widths",
            ),
            (
                vae.widths.iter().all(|width| divides(vae.groups, width)),
                "its VAE's groups do not divide its widths",
            ),
            (
                unet.heads.len() == unet.widths.len()
                    && unet
                        .heads
                        .iter()
                        .zip(&unet.widths)
                        .all(|(heads, width)| divides(*heads, width)),
                "its UNet's heads do not divide its widths",
            ),
            (divides(clip.heads, &clip.width), "its text encoder's heads do not divide its width"),
        ];
        rules.into_iter().find(|(holds, _)| !holds).map(|(_, flaw)| flaw)
    }
}

/// The networks of one checkpoint.
pub struct Models {
    pub text: Model,
    pub encoder: Model,
    pub decoder: Model,
    pub unet: Model,
}

impl Models {
    pub fn new(architecture: &Architecture) -> Self {
        let Architecture { clip, vae, unet, .. } = architecture;
        Self {
            text: clip.model(),
            encoder: vae.encoder(),
            decoder: vae.decoder(),
            unet: unet.model(),
        }
    }

    pub fn all(&self) -> [&Model; 4] {
        [&self.text, &self.encoder, &self.decoder, &self.unet]
    }
}
