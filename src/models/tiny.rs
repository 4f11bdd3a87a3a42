//! A family at about the least size that a single file can describe.

use super::{
    Architecture, ClipConfig, Denoiser, Family, FluxConfig, T5Config, UnetConfig, VaeConfig,
};

impl Architecture {
    /// Shapes do not tell groups or heads, so those are as many as in the published models.
    pub fn tiny(family: Family) -> Self {
        let mut tiny = Self::published(family);
        tiny.vae = VaeConfig { widths: vec![32, 32, 64], resnets: 1, ..tiny.vae };
        for clip in &mut tiny.text.clips {
            let layers = if family == Family::Sdxl { 2 } else { 1 };
            *clip = ClipConfig {
                width: 8,
                inner_width: 12,
                heads: 1,
                layers,
                projection: clip.projection.min(8),
                ..*clip
            };
        }
        if let Some(t5) = &mut tiny.text.t5 {
            *t5 = T5Config {
                vocabulary: 9,
                width: 8,
                inner_width: 12,
                heads: 2,
                head_size: 8,
                layers: 1,
                ..*t5
            };
        }
        let (context, pooled) = (tiny.text.context()[1], tiny.text.pooled());
        tiny.denoiser = match tiny.denoiser {
            Denoiser::Unet(unet) => {
                let heads = vec![if family == Family::Sd1 { 8 } else { 1 }; 2];
                Denoiser::Unet(
                    UnetConfig {
                        widths: vec![64, 64],
                        heads,
                        middle: unet.middle.min(2),
                        context,
                        pooled,
                        ..unet
                    }
                    .with_depths(&[1, 0], 1),
                )
            }
            Denoiser::Flux(flux) => Denoiser::Flux(FluxConfig {
                heads: 2,
                axes: [4, 14, 14],
                inner_width: 96,
                double_blocks: 1,
                single_blocks: 2,
                context,
                pooled,
                ..flux
            }),
        };
        tiny
    }
}
