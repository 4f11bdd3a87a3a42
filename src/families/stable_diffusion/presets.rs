//! The three models as they were published, and tiny ones like them.

use super::FAMILY;
use super::networks::StableDiffusion;
use crate::autograd::Part;
use crate::containers::Component;
use crate::diffusion::{Objective, Schedule, Spacing};
use crate::families::Networks;
use crate::families::architecture::Architecture;
use crate::families::family::{Preset, Scale};
use crate::families::vae;
use crate::models::{ClipConfig, UnetConfig, VaeConfig};
use crate::text_encoders::{Clip, clip};

pub static SD1: Preset = Preset {
    family: &FAMILY,
    name: "Stable Diffusion 1.x",
    ids: &["sd15"],
    kohya_version: "sd_v1",
    kohya_has_original_keys: false,
    vae: &Component {
        if_missing: "give one as --vae, such as stabilityai/sd-vae-ft-mse",
        ..vae::COMPONENT
    },
    text_encoders: &[&clip::COMPONENT],
    resolution: |_| 512,
    guidance: 7.5,
    has_zero_negative: false,
    has_clip_skip: true,
    is_examined: true,
    build,
};

pub static SD2: Preset = Preset {
    name: "Stable Diffusion 2",
    ids: &["sd21"],
    kohya_version: "sd_v2",
    resolution: |objective| if objective == Objective::Epsilon { 512 } else { 768 },
    is_examined: false,
    ..SD1
};

pub static SDXL: Preset = Preset {
    name: "SDXL",
    ids: &["sdxl"],
    kohya_version: "sdxl",
    kohya_has_original_keys: true,
    vae: &Component {
        if_missing: "give one as --vae, such as stabilityai/sdxl-vae",
        ..vae::COMPONENT
    },
    text_encoders: &[&clip::COMPONENT, &SECOND_CLIP],
    resolution: |_| 1024,
    guidance: 5.0,
    has_zero_negative: true,
    has_clip_skip: false,
    ..SD1
};

static SECOND_CLIP: Component = Component {
    part: Part::Text(1),
    title: "second text encoder",
    subfolder: "text_encoder_2",
    prefixes: &["conditioner.embedders.1.model."],
    lora_prefixes: &["lora_te2_", "text_encoder_2_"],
    ..clip::COMPONENT
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    Sd1,
    Sd2,
    Sdxl,
}

impl Version {
    pub fn preset(self) -> &'static Preset {
        [&SD1, &SD2, &SDXL][self as usize]
    }

    pub fn unet(self) -> UnetConfig {
        let sd1 = UnetConfig {
            channels: 4,
            is_depth: false,
            widths: vec![320, 640, 1280, 1280],
            heads: vec![8; 4],
            down: Vec::new(),
            middle: 1,
            up: Vec::new(),
            linear_projections: false,
            context: 768,
            pooled: 0,
            size_features: 0,
            groups: 32,
            epsilon: 1e-5,
        }
        .with_depths(&[1, 1, 1, 0], 2);
        match self {
            Self::Sd1 => sd1,
            Self::Sd2 => UnetConfig {
                heads: vec![5, 10, 20, 20],
                linear_projections: true,
                context: 1024,
                ..sd1
            },
            Self::Sdxl => UnetConfig {
                widths: vec![320, 640, 1280],
                heads: vec![5, 10, 20],
                middle: 10,
                linear_projections: true,
                context: 2048,
                pooled: 1280,
                size_features: 256,
                ..sd1
            }
            .with_depths(&[0, 2, 10], 2),
        }
    }

    /// SD2's is that of 2.1 at 768 px.
    pub fn schedule(self) -> Schedule {
        let default = Schedule::latent_diffusion();
        match self {
            Self::Sd1 => default,
            Self::Sd2 => Schedule { objective: Objective::Velocity, ..default },
            Self::Sdxl => Schedule { spacing: Some(Spacing::Leading), ..default },
        }
    }

    /// With this UNet and schedule, and the published text encoders and VAE.
    pub fn architecture(self, unet: UnetConfig, schedule: Schedule) -> Architecture {
        let mut clips = self.clips();
        clips.iter_mut().for_each(|clip| clip.is_bare = unet.is_depth);
        Architecture::new(
            self.preset(),
            StableDiffusion { version: self, clips, unet },
            self.vae(),
            schedule,
        )
    }

    fn clips(self) -> Vec<Clip> {
        match self {
            Self::Sd1 => vec![Clip::new(0, ClipConfig::large())],
            Self::Sd2 => vec![Clip { spare_layers: 1, ..Clip::new(0, ClipConfig::huge()) }],
            Self::Sdxl => {
                vec![Clip::new(0, ClipConfig::large()), Clip::new(1, ClipConfig::big_g())]
            }
        }
    }

    fn vae(self) -> VaeConfig {
        let default = VaeConfig::kl_f8();
        if self == Self::Sdxl { VaeConfig { scale: 0.13025, ..default } } else { default }
    }

    pub fn networks(self, scale: Scale) -> StableDiffusion {
        let mut networks =
            StableDiffusion { version: self, clips: self.clips(), unet: self.unet() };
        if scale == Scale::Published {
            return networks;
        }
        for clip in &mut networks.clips {
            // SDXL reads the layer before the last.
            clip.config = clip.config.tiny(if self == Self::Sdxl { 2 } else { 1 });
        }
        let (width, heads) = match (scale, self) {
            (Scale::SelfCheck, _) => (32, 1),
            (_, Self::Sd1) => (64, 8),
            _ => (64, 1),
        };
        networks.unet = UnetConfig {
            widths: vec![width; 2],
            heads: vec![heads; 2],
            middle: networks.unet.middle.min(2),
            context: networks.context()[1],
            pooled: networks.pooled(),
            ..self.unet()
        }
        .with_depths(&[1, 0], 1);
        networks
    }
}

fn build(preset: &'static Preset, scale: Scale) -> Architecture {
    let mut versions = [Version::Sd1, Version::Sd2, Version::Sdxl].into_iter();
    let version = versions
        .find(|version| version.preset().name == preset.name)
        .expect("it is one of the three");
    Architecture::new(
        preset,
        version.networks(scale),
        vae::scaled(version.vae(), scale),
        version.schedule(),
    )
}
