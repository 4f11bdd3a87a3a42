//! How Qwen3 and the conditioner condition the transformer.

use super::conditioner::Conditioner;
use super::transformer::CosmosConfig;
use super::{ANIMA, keys};
use crate::autograd::{Part, Weight};
use crate::config::ModelOptions;
use crate::containers::Spelling;
use crate::diffusion::{Objective, Shift};
use crate::error::Result;
use crate::families::architecture::{Architecture, first_broken};
use crate::families::family::Scale;
use crate::families::networks::{Guidance, Networks};
use crate::families::{flow, wan_vae};
use crate::models::{
    Extent, Heads, InputTensor, Model, PatchOrder, Qwen3Config, Role, Size, VaeConfig,
};
use crate::text_encoders::qwen3::{States, Template};
use crate::text_encoders::{Qwen3, TextEncoder};

#[derive(Debug)]
pub struct Anima {
    qwen: Qwen3,
    conditioner: Conditioner,
    transformer: CosmosConfig,
    is_distilled: bool,
}

impl Anima {
    pub const SHIFT: Shift = Shift::Fixed(3.0);

    /// With the published text encoders.
    pub fn new(transformer: CosmosConfig, is_distilled: bool) -> Self {
        let qwen = Qwen3 {
            pads_to_most: true,
            ..Qwen3::new(Qwen3Config::small(), Template::PLAIN, States::Last)
        };
        Self { qwen, conditioner: Conditioner::published(), transformer, is_distilled }
    }

    pub fn at(scale: Scale) -> Self {
        let published = Self::new(CosmosConfig::published(), false);
        if scale == Scale::Published {
            return published;
        }
        let qwen = flow::tiny_qwen(published.qwen, scale);
        let conditioner = Conditioner {
            vocabulary: 9,
            heads: Heads::new(2, 8),
            inner_width: 24,
            blocks: 1,
            source: qwen.config.width,
            ..published.conditioner
        };
        let transformer = CosmosConfig {
            heads: Heads::new(2, 32),
            inner_width: 96,
            blocks: 2,
            modulation_rank: 16,
            context: conditioner.heads.width(),
            ..published.transformer
        };
        Self { qwen, conditioner, transformer, ..published }
    }

    /// With Qwen-Image's VAE at this scale.
    pub fn architecture(self, scale: Scale, shift: Shift) -> Architecture {
        Architecture::new(
            &ANIMA,
            self,
            wan_vae::at(scale),
            flow::schedule(shift, Shift::Fixed(1.0)),
        )
    }
}

impl Networks for Anima {
    fn text_encoders(&self) -> Vec<&dyn TextEncoder> {
        vec![&self.qwen, &self.conditioner]
    }

    fn text_encoders_mut(&mut self) -> Vec<&mut dyn TextEncoder> {
        vec![&mut self.qwen, &mut self.conditioner]
    }

    fn context(&self) -> [usize; 2] {
        [Conditioner::TOKENS, self.conditioner.heads.width()]
    }

    fn text_model(&self) -> Model {
        let roles = [
            Qwen3::EMBEDDINGS,
            Qwen3::ROPE,
            Qwen3::MASK,
            Conditioner::EMBEDDINGS,
            Conditioner::ROPE,
            Conditioner::MASK,
            Conditioner::KEPT,
        ];
        let (mut model, [embeddings, rope, mask, of_conditioner @ ..]) =
            Model::new(Part::Text(0), roles);
        let states = self.qwen.append(&mut model, [embeddings, rope, mask]);
        self.conditioner.append(&mut model, of_conditioner, [states, mask]);
        model.giving(Role::Context)
    }

    fn denoiser(&self) -> Model {
        self.transformer.model()
    }

    fn input(&self, role: Role, count: usize, extent: &Extent) -> InputTensor<'_> {
        let CosmosConfig { channels, heads, .. } = self.transformer;
        match role {
            // The last channel would mark the padding of a video's frames.
            Role::Latents => {
                let patches = PatchOrder::ChannelsFirst.input(count, extent, channels / 4).fill;
                InputTensor::new(&[count, extent.patches(), channels + 4], move |input, place| {
                    let patches = patches(input, place);
                    patches
                        .chunks(channels)
                        .flat_map(|patch| patch.iter().copied().chain([0.0; 4]))
                        .collect()
                })
            }
            Role::Time => {
                InputTensor::sinusoids(count, heads.width(), |input| input.timestep / 1000.0)
            }
            CosmosConfig::ROPE => self
                .transformer
                .rope()
                .input(extent.grid().map(|[_, row, column]| [0, row, column, 0])),
            _ => unreachable!("Anima has no input {role:?}"),
        }
    }

    /// It predicts its patches in another order than it takes them.
    fn patch_order(&self, cells: Size) -> Option<Vec<usize>> {
        Some(PatchOrder::ChannelsLast.places(cells, self.transformer.channels / 4).collect())
    }

    fn keep_blocks(&mut self, count: usize) -> bool {
        self.transformer.blocks = self.transformer.blocks.min(count);
        true
    }

    fn original_key(&self, weight: &Weight) -> Spelling {
        keys::original(&weight.name)
    }

    fn flaw(&self, vae: &VaeConfig) -> Option<&'static str> {
        let Self { qwen, conditioner, transformer, .. } = self;
        let fits = transformer.context == conditioner.heads.width()
            && conditioner.rope().fits(conditioner.heads.size);
        flow::flaw(vae, transformer.channels, transformer.heads, &transformer.rope())
            .or_else(|| first_broken([(fits, "its transformer does not fit its conditioner")]))
            .or_else(|| qwen.flaw(conditioner.source))
    }

    fn apply(&mut self, options: &ModelOptions) -> Result {
        self.is_distilled = options.distilled.unwrap_or(self.is_distilled);
        self.qwen.apply(options)?;
        self.conditioner.counted = self.qwen.tokens;
        Ok(())
    }

    fn variant(&self) -> &'static str {
        if self.is_distilled { " Turbo" } else { "" }
    }

    fn guidance(&self) -> Guidance {
        Guidance::ClassifierFree
    }

    fn is_distilled(&self) -> bool {
        self.is_distilled
    }

    fn sampling_steps(&self) -> usize {
        if self.is_distilled { 8 } else { 50 }
    }

    fn lora_metadata(&self, _: Objective) -> Vec<(&'static str, String)> {
        flow::lora_metadata(&ANIMA, "Anima", "https://huggingface.co/circlestone-labs/Anima")
    }
}
