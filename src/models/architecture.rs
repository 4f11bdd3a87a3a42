//! The sizes of a checkpoint's networks, and what follows from them.

use super::{
    ClipConfig, FluxConfig, Objective, Schedule, Spacing, T5Config, TextConfig, UnetConfig,
    VaeConfig,
};
use crate::data::Size;
use crate::layers::{Part, Weight};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Sd1,
    Sd2,
    Sdxl,
    Flux,
}

impl Family {
    pub fn name(self) -> &'static str {
        ["Stable Diffusion 1.x", "Stable Diffusion 2", "SDXL", "FLUX.1"][self as usize]
    }
}

#[derive(Clone, Debug)]
pub enum Denoiser {
    Unet(UnetConfig),
    Flux(FluxConfig),
}

#[derive(Clone, Debug)]
pub struct Architecture {
    pub family: Family,
    pub text: TextConfig,
    pub vae: VaeConfig,
    pub denoiser: Denoiser,
    pub schedule: Schedule,
    /// The side of the pictures that the model was trained on.
    pub resolution: usize,
}

impl Architecture {
    /// A family as it was published: SD 2.1 at 768 px, and FLUX.1 dev.
    pub fn published(family: Family) -> Self {
        let (large, mut schedule, mut vae) =
            (ClipConfig::large(), Schedule::usual(), VaeConfig::sd1());
        let (clips, denoiser, resolution) = match family {
            Family::Sd1 => (vec![large], Denoiser::Unet(UnetConfig::sd1()), 512),
            Family::Sd2 => {
                schedule.objective = Objective::Velocity;
                (vec![ClipConfig::huge()], Denoiser::Unet(UnetConfig::sd2()), 768)
            }
            Family::Sdxl => {
                (schedule.spacing, vae.scale) = (Some(Spacing::Leading), 0.13025);
                (vec![large, ClipConfig::big_g()], Denoiser::Unet(UnetConfig::sdxl()), 1024)
            }
            Family::Flux => {
                schedule = Schedule::flow(None);
                vae = VaeConfig {
                    channels: 16,
                    scale: 0.3611,
                    shift: 0.1159,
                    projected: false,
                    ..vae
                };
                (vec![large], Denoiser::Flux(FluxConfig::dev()), 1024)
            }
        };
        let text = TextConfig::new(clips, (family == Family::Flux).then(T5Config::xxl));
        Self { family, text, vae, denoiser, schedule, resolution }
    }

    pub fn flux(&self) -> Option<&FluxConfig> {
        if let Denoiser::Flux(flux) = &self.denoiser { Some(flux) } else { None }
    }

    pub fn is_depth(&self) -> bool {
        matches!(&self.denoiser, Denoiser::Unet(unet) if unet.is_depth)
    }

    pub fn is_schnell(&self) -> bool {
        self.flux().is_some_and(|flux| !flux.guided)
    }

    pub fn name(&self) -> String {
        let variant = self.flux().map_or("", |flux| if flux.guided { " dev" } else { " schnell" });
        let variant = if self.is_depth() { " for depth" } else { variant };
        format!("{}{variant}", self.family.name())
    }

    /// What a picture's sides are multiples of.
    pub fn granule(&self) -> usize {
        self.vae.factor() * if self.family == Family::Flux { 2 } else { 1 }
    }

    /// A picture's size in latent cells.
    pub fn cells(&self, size: Size) -> Size {
        size.map(|side| side / self.vae.factor())
    }

    /// How many numbers a picture's latents have.
    pub fn latents(&self, size: Size) -> usize {
        self.cells(size).iter().product::<usize>() * self.vae.channels
    }

    /// How many patches FLUX makes of a picture.
    pub fn patches(&self, size: Size) -> usize {
        self.cells(size).iter().product::<usize>() / 4
    }

    /// The guidance to draw with, unless the user sets one. What Stable Diffusion needs burns the
    /// colours of a model made for small pictures.
    pub fn guidance(&self) -> f32 {
        match self.family {
            Family::Flux => 3.5,
            _ if self.resolution < 256 => 2.0,
            Family::Sdxl => 5.0,
            _ => 7.5,
        }
    }

    /// Whether a weight is in one of the denoiser's transformers, which LoRAs adapt by default.
    pub fn is_in_blocks(&self, weight: &Weight) -> bool {
        let mark = if self.family == Family::Flux { "transformer_blocks." } else { ".attentions." };
        weight.part == Part::Denoiser && weight.name.contains(mark)
    }

    /// Why no models can be built with these sizes, if none can.
    pub fn flaw(&self) -> Option<&'static str> {
        let Self { text, vae, .. } = self;
        let mut clips = text.clips.iter();
        let rules = [
            (
                few(&[vae.widths.len(), vae.resnets])
                    && clips.clone().all(|clip| (1..=128).contains(&clip.layers)),
                "it has too few or too many layers",
            ),
            (
                vae.widths.iter().all(|width| divides(vae.groups, *width)),
                "its VAE's groups do not divide its widths",
            ),
            (
                clips.clone().all(|clip| divides(clip.heads, clip.width)),
                "its text encoder's heads do not divide its width",
            ),
            (
                clips.all(|clip| clip.positions > 2 && clip.positions == text.clips[0].positions),
                "its text encoder has too few positions",
            ),
        ];
        broken(rules).or_else(|| match &self.denoiser {
            Denoiser::Unet(unet) => self.unet_flaw(unet),
            Denoiser::Flux(flux) => self.flux_flaw(flux),
        })
    }

    fn unet_flaw(&self, unet: &UnetConfig) -> Option<&'static str> {
        let mut levels = unet.widths.iter().zip(&unet.heads);
        broken([
            (
                few(&[unet.widths.len(), unet.resnets()]) && unet.depths().all(|depth| depth <= 64),
                "it has too few or too many layers",
            ),
            (unet.channels == self.vae.channels, "its UNet and its VAE have different latents"),
            (
                unet.context == self.text.context()[1]
                    && unet.pooled == self.text.pooled()
                    && unet.size_features.is_multiple_of(2),
                "its UNet does not fit its text encoder",
            ),
            (
                unet.widths.iter().all(|width| divides(unet.groups, *width) && divides(2, *width)),
                "its UNet's groups do not divide its widths",
            ),
            (
                unet.heads.len() == unet.widths.len()
                    && levels.all(|(width, heads)| divides(*heads, *width)),
                "its UNet's heads do not divide its widths",
            ),
        ])
    }

    fn flux_flaw(&self, flux: &FluxConfig) -> Option<&'static str> {
        let sound = |t5: &T5Config| t5.buckets >= 4 && t5.heads * t5.head_size > 0;
        broken([
            (
                flux.channels == 4 * self.vae.channels,
                "its transformer and its VAE have different latents",
            ),
            (
                flux.context == self.text.context()[1] && self.text.t5.as_ref().is_some_and(sound),
                "its transformer does not fit its T5",
            ),
            (flux.pooled == self.text.pooled(), "its transformer does not fit its CLIP"),
            (
                flux.width() > 0 && flux.axes.iter().all(|axis| axis.is_multiple_of(2)),
                "its heads cannot take rotary positions",
            ),
        ])
    }
}

fn broken<const N: usize>(rules: [(bool, &'static str); N]) -> Option<&'static str> {
    rules.into_iter().find(|(holds, _)| !holds).map(|(_, flaw)| flaw)
}

fn divides(part: usize, whole: usize) -> bool {
    whole > 0 && whole.is_multiple_of(part)
}

fn few(counts: &[usize]) -> bool {
    counts.iter().all(|count| (1..=8).contains(count))
}
