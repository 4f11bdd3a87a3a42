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
use crate::models::{ClipConfig, Extent, InputTensor, Model, Role, Size, T5Config, VaeConfig};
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
        flux.t5.config = tiny_t5(flux.t5.config, scale);
        let pooled = flux.pooled();
        flux.transformer = FluxConfig { pooled, ..flux.transformer.tiny(flux.t5.config.width) };
        flux
    }

    /// With FLUX's VAE at this scale.
    pub fn architecture(self, scale: Scale, schedule: Schedule) -> Architecture {
        Architecture::new(&FLUX1, self, vae::sixteen_channels(scale), schedule)
    }
}

/// `t5` at a scale below the published one.
pub fn tiny_t5(t5: T5Config, scale: Scale) -> T5Config {
    let tokens = if scale == Scale::SelfCheck { 12 } else { t5.tokens };
    T5Config {
        vocabulary: 9,
        width: 8,
        inner_width: 12,
        heads: 2,
        head_size: 8,
        layers: 1,
        tokens,
        ..t5
    }
}

impl Networks for Flux {
    fn text_encoders(&self) -> Vec<&dyn TextEncoder> {
        vec![&self.clip, &self.t5]
    }

    fn text_encoders_mut(&mut self) -> Vec<&mut dyn TextEncoder> {
        vec![&mut self.clip, &mut self.t5]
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
        match role {
            Role::Time => {
                InputTensor::sinusoids(count, FluxConfig::FEATURES, |input| input.timestep)
            }
            FluxConfig::GUIDANCE => {
                InputTensor::sinusoids(count, FluxConfig::FEATURES, |input| 1000.0 * input.guidance)
            }
            FluxConfig::MASK => {
                InputTensor::mask(count, extent.tokens + extent.all_patches(), |input| {
                    self.t5.hidden(&input.text)
                })
            }
            _ => self.transformer.input(role, count, extent),
        }
    }

    /// Kontext's files are dev's in all but their values.
    fn takes_references(&self) -> bool {
        self.transformer.guided
    }

    fn patch_order(&self, cells: Size) -> Option<Vec<usize>> {
        Some(self.transformer.patch_order(cells))
    }

    fn keep_blocks(&mut self, count: usize) -> bool {
        self.transformer.keep_blocks(count);
        true
    }

    fn original_key(&self, weight: &Weight) -> Spelling {
        let flux = &self.transformer;
        keys::original(&weight.name, weight.form.outputs(), [flux.width(), flux.inner_width])
    }

    fn flaw(&self, vae: &VaeConfig) -> Option<&'static str> {
        let fits_clip = self.transformer.pooled == self.pooled();
        let flaw = self.clip.flaw().or_else(|| self.transformer.flaw(vae, &self.t5.config));
        flaw.or_else(|| first_broken([(fits_clip, "its transformer does not fit its CLIP")]))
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

    fn training_adapter(&self) -> Option<&'static str> {
        Some("ostris/FLUX.1-schnell-training-adapter")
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
