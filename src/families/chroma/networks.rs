//! How T5 conditions the transformer.

use super::transformer::{Approximator, ChromaConfig};
use super::{CHROMA, original_key};
use crate::autograd::{Part, Weight};
use crate::config::{ModelOptions, check_range};
use crate::containers::Spelling;
use crate::diffusion::{Objective, Shift};
use crate::error::Result;
use crate::families::architecture::{Architecture, first_broken};
use crate::families::family::Scale;
use crate::families::flux::{self, FluxConfig};
use crate::families::networks::{Guidance, Networks};
use crate::families::{flow, vae};
use crate::models::{Extent, InputTensor, Model, Role, Size, T5Config, VaeConfig};
use crate::text_encoders::{T5, TextEncoder};

#[derive(Debug)]
pub struct Chroma {
    t5: T5,
    transformer: ChromaConfig,
}

impl Chroma {
    pub const SHIFT: Shift = Shift::Fixed(3.0);

    /// With the published text encoder.
    pub fn new(transformer: ChromaConfig) -> Self {
        Self {
            t5: T5 { index: 0, config: T5Config { masked: true, ..T5Config::xxl() } },
            transformer,
        }
    }

    pub fn at(scale: Scale) -> Self {
        let mut chroma = Self::new(ChromaConfig::published());
        if scale != Scale::Published {
            chroma.t5.config = flux::tiny_t5(chroma.t5.config, scale);
            chroma.transformer.flux = chroma.transformer.flux.tiny(chroma.t5.config.width);
            chroma.transformer.approximator = Approximator { inputs: 64, width: 32, layers: 1 };
        }
        chroma
    }

    /// With FLUX.1's VAE at this scale.
    pub fn architecture(self, scale: Scale, shift: Shift) -> Architecture {
        let schedule = flow::schedule(shift, Shift::Fixed(1.0));
        Architecture::new(&CHROMA, self, vae::sixteen_channels(scale), schedule)
    }
}

impl Networks for Chroma {
    fn text_encoders(&self) -> Vec<&dyn TextEncoder> {
        vec![&self.t5]
    }

    fn text_encoders_mut(&mut self) -> Vec<&mut dyn TextEncoder> {
        vec![&mut self.t5]
    }

    fn context(&self) -> [usize; 2] {
        [self.t5.config.tokens, self.t5.config.width]
    }

    fn text_model(&self) -> Model {
        let roles = [self.t5.embeddings(), self.t5.position_bias()];
        let (mut model, [embeddings, position_bias]) = Model::new(Part::Text(0), roles);
        self.t5.config.layers(&mut model, embeddings, position_bias);
        model.giving(Role::Context)
    }

    fn denoiser(&self) -> Model {
        self.transformer.model(self.t5.config.tokens)
    }

    fn input(&self, role: Role, count: usize, extent: &Extent) -> InputTensor<'_> {
        let chroma = &self.transformer;
        let tokens = extent.tokens;
        match role {
            Role::Time => InputTensor::new(
                &[count, chroma.vectors(), chroma.approximator.inputs],
                |input, _| chroma.approximator_input(input.timestep),
            ),
            // It was trained with the first token of the padding in sight.
            FluxConfig::MASK => InputTensor::mask(count, tokens + extent.patches(), move |input| {
                input.text.tokens[0].len + 1..tokens
            }),
            _ => chroma.flux.input(role, count, extent),
        }
    }

    fn patch_order(&self, cells: Size) -> Option<Vec<usize>> {
        Some(self.transformer.flux.patch_order(cells))
    }

    fn keep_blocks(&mut self, count: usize) -> bool {
        self.transformer.flux.keep_blocks(count);
        true
    }

    fn original_key(&self, weight: &Weight) -> Spelling {
        original_key(&weight.name, weight.form.outputs(), &self.transformer.flux)
    }

    fn flaw(&self, vae: &VaeConfig) -> Option<&'static str> {
        let ChromaConfig { flux, approximator } = &self.transformer;
        let takes_sinusoids = approximator.inputs > 0 && approximator.inputs.is_multiple_of(8);
        flux.flaw(vae, &self.t5.config)
            .or_else(|| first_broken([(takes_sinusoids, "its approximator cannot take sinusoids")]))
    }

    fn apply(&mut self, options: &ModelOptions) -> Result {
        self.t5.config.tokens = options.max_tokens.unwrap_or(self.t5.config.tokens);
        check_range("--max-tokens", self.t5.config.tokens, 2..=self.t5.max_tokens())
    }

    fn variant(&self) -> &'static str {
        ""
    }

    fn guidance(&self) -> Guidance {
        Guidance::ClassifierFree
    }

    fn sampling_steps(&self) -> usize {
        35
    }

    fn lora_metadata(&self, _: Objective) -> Vec<(&'static str, String)> {
        let mut pairs =
            flow::lora_metadata(&CHROMA, "chroma", "https://huggingface.co/lodestones/Chroma");
        pairs.push(("ss_network_module", "networks.lora_flux".into()));
        pairs
    }
}
