//! How T5 and CLIP condition the transformer.

use super::transformer::FluxConfig;
use super::{FLUX1, keys};
use crate::autograd::{Part, Weight};
use crate::config::{ModelOptions, SampleConfig, check_range};
use crate::containers::Spelling;
use crate::diffusion::{Objective, Schedule};
use crate::error::Result;
use crate::families::architecture::{Architecture, first_broken};
use crate::families::family::Scale;
use crate::families::networks::{Guidance, Networks};
use crate::families::vae;
use crate::models::{
    ClipConfig, DenoiserInput, Extent, InputTensor, Model, Role, Size, T5Config, VaeConfig,
};
use crate::text_encoders::{Clip, T5, TextEncoder};

#[derive(Debug)]
pub struct Flux {
    pub clip: Clip,
    pub t5: T5,
    pub transformer: FluxConfig,
}

impl Flux {
    /// With the published text encoders. schnell reads half as many tokens as dev.
    pub fn new(transformer: FluxConfig) -> Self {
        let tokens = if transformer.guided { 512 } else { 256 };
        let t5 = T5 { index: 1, config: T5Config { tokens, ..T5Config::xxl() } };
        Self { clip: Clip::new(0, ClipConfig::large()), t5, transformer }
    }

    /// dev, at this scale.
    pub fn at(scale: Scale) -> Self {
        let mut flux = Self::new(FluxConfig::dev());
        if scale == Scale::Published {
            return flux;
        }
        flux.clip.config = flux.clip.config.tiny(1);
        flux.t5.config = T5Config {
            vocabulary: 9,
            width: 8,
            inner_width: 12,
            heads: 2,
            head_size: 8,
            layers: 1,
            tokens: if scale == Scale::SelfCheck { 12 } else { flux.t5.config.tokens },
            ..flux.t5.config
        };
        flux.transformer = FluxConfig {
            heads: 2,
            axes: [4, 14, 14],
            inner_width: 96,
            double_blocks: 1,
            single_blocks: 2,
            context: flux.context()[1],
            pooled: flux.pooled(),
            ..flux.transformer
        };
        flux
    }

    /// With FLUX's VAE at this scale.
    pub fn architecture(self, scale: Scale, schedule: Schedule) -> Architecture {
        let vae = VaeConfig {
            channels: 16,
            scale: 0.3611,
            shift: 0.1159,
            projected: false,
            ..VaeConfig::kl_f8()
        };
        Architecture::new(&FLUX1, self, vae::scaled(vae, scale), schedule)
    }
}

impl Networks for Flux {
    fn text_encoders(&self) -> Vec<&dyn TextEncoder> {
        vec![&self.clip, &self.t5]
    }

    fn text_encoders_mut(&mut self) -> Vec<&mut dyn TextEncoder> {
        vec![&mut self.clip, &mut self.t5]
    }

    fn context_encoder(&self) -> &dyn TextEncoder {
        &self.t5
    }

    fn context(&self) -> [usize; 2] {
        [self.t5.config.tokens, self.t5.config.width]
    }

    fn pooled(&self) -> usize {
        self.clip.config.width
    }

    fn text_model(&self) -> Model {
        let Self { clip, t5, .. } = self;
        let roles = [clip.embeddings(), clip.end_tokens(), t5.embeddings(), t5.position_bias()];
        let (mut model, [clip_embeddings, end_tokens, t5_embeddings, position_bias]) =
            Model::new(Part::Text(0), roles);
        let states = clip.config.layers(&mut model, clip_embeddings);
        let pooled = clip.config.pool(&mut model, states[states.len() - 1], end_tokens);
        model.part = Part::Text(1);
        let context = t5.config.layers(&mut model, t5_embeddings, position_bias);
        Model { outputs: vec![(Role::Context, context), (Role::Pooled, pooled)], ..model }
    }

    fn denoiser(&self) -> Model {
        self.transformer.model(self.t5.config.tokens, self.t5.config.masked)
    }

    fn input(&self, role: Role, count: usize, extent: &Extent) -> InputTensor<'_> {
        let cells = extent.cells;
        let flux = &self.transformer;
        let tokens = self.t5.config.tokens;
        let grid = cells.map(|side| side / 2);
        let patches = grid[0] * grid[1];
        match role {
            Role::Latents => InputTensor::new(&[count, patches, flux.channels], move |input, _| {
                flux.patch_order(cells).map(|at| input.noisy[at]).collect()
            }),
            Role::Time => {
                InputTensor::sinusoids(count, FluxConfig::FEATURES, |input| input.timestep)
            }
            FluxConfig::GUIDANCE => {
                InputTensor::sinusoids(count, FluxConfig::FEATURES, |input| 1000.0 * input.guidance)
            }
            FluxConfig::ROPE => {
                InputTensor::new(&[tokens + patches, flux.head_size()], move |_, _| {
                    flux.rope(tokens, grid)
                })
                .in_f32()
                .shared()
            }
            FluxConfig::MASK => {
                let mask = move |input: &DenoiserInput, _| {
                    (0..tokens + patches).map(|key| self.t5.mask(&input.text, key)).collect()
                };
                InputTensor::new(&[count, 1, 1, tokens + patches], mask).in_f32()
            }
            _ => unreachable!("FLUX has no input {role:?}"),
        }
    }

    fn patch_order(&self, cells: Size) -> Option<Vec<usize>> {
        Some(self.transformer.patch_order(cells).collect())
    }

    fn keep_blocks(&mut self, count: usize) -> bool {
        let flux = &mut self.transformer;
        flux.double_blocks = flux.double_blocks.min(count);
        flux.single_blocks = flux.single_blocks.min(count);
        true
    }

    fn original_key(&self, weight: &Weight) -> Spelling {
        keys::original(&weight.name, weight.form.outputs(), &self.transformer)
    }

    fn flaw(&self, vae: &VaeConfig) -> Option<&'static str> {
        let flux = &self.transformer;
        let t5 = &self.t5.config;
        self.clip.flaw().or_else(|| {
            first_broken([
                (
                    flux.channels == 4 * vae.channels,
                    "its transformer and its VAE have different latents",
                ),
                (
                    flux.context == t5.width && t5.buckets >= 4 && t5.heads * t5.head_size > 0,
                    "its transformer does not fit its T5",
                ),
                (flux.pooled == self.pooled(), "its transformer does not fit its CLIP"),
                (
                    flux.width() > 0 && flux.axes.iter().all(|axis| axis.is_multiple_of(2)),
                    "its heads cannot take rotary positions",
                ),
            ])
        })
    }

    fn apply(&mut self, options: &ModelOptions) -> Result {
        let t5 = &mut self.t5.config;
        t5.tokens = options.max_tokens.unwrap_or(t5.tokens);
        t5.masked = options.t5_mask;
        check_range("--max-tokens", t5.tokens, 2..=self.t5.max_tokens())
    }

    fn variant(&self) -> &'static str {
        if self.transformer.guided { " dev" } else { " schnell" }
    }

    fn guidance(&self) -> Guidance {
        if self.transformer.guided { Guidance::Embedded } else { Guidance::Ignored }
    }

    fn is_distilled(&self) -> bool {
        !self.transformer.guided
    }

    fn sampling_steps(&self) -> usize {
        if self.transformer.guided { SampleConfig::STEPS } else { 4 }
    }

    fn lora_metadata(&self, _: Objective) -> Vec<(&'static str, String)> {
        vec![
            ("ss_network_module", "networks.lora_flux".into()),
            ("ss_base_model_version", "flux1".into()),
            ("modelspec.architecture", format!("flux-1-{}/lora", self.variant().trim())),
            ("modelspec.implementation", "https://github.com/black-forest-labs/flux".into()),
        ]
    }
}
