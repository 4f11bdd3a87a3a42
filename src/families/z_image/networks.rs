//! How Qwen3 conditions the transformer.

use std::iter::repeat_n;

use super::transformer::ZImageConfig;
use super::{Z_IMAGE, keys};
use crate::autograd::Weight;
use crate::config::ModelOptions;
use crate::containers::Spelling;
use crate::diffusion::{Objective, Shift};
use crate::error::Result;
use crate::families::architecture::Architecture;
use crate::families::family::Scale;
use crate::families::networks::{Guidance, Networks};
use crate::families::{flow, vae};
use crate::models::{
    Extent, Heads, InputTensor, Model, PatchOrder, Qwen3Config, Role, Size, Text, VaeConfig,
};
use crate::text_encoders::qwen3::{States, Template};
use crate::text_encoders::{Qwen3, TextEncoder};

const ORDER: PatchOrder = PatchOrder::ChannelsLast;

#[derive(Debug)]
pub struct ZImage {
    qwen: Qwen3,
    transformer: ZImageConfig,
    is_distilled: bool,
}

impl ZImage {
    pub const BASE_SHIFT: Shift = Shift::Fixed(6.0);

    /// With the published text encoder.
    pub fn new(transformer: ZImageConfig, is_distilled: bool) -> Self {
        let qwen = Qwen3::new(Qwen3Config::medium(), Template::CHAT, States::After(&[35]));
        Self { qwen, transformer, is_distilled }
    }

    /// The base model, at this scale.
    pub fn at(scale: Scale) -> Self {
        let published = Self::new(ZImageConfig::published(), false);
        if scale == Scale::Published {
            return published;
        }
        let qwen = flow::tiny_qwen(published.qwen, scale);
        let transformer = ZImageConfig {
            heads: Heads::new(2, 32),
            rope: published.transformer.rope.resized(32),
            inner_width: 96,
            blocks: 2,
            refiners: 1,
            context: qwen.context()[1],
            time_inner_width: 32,
            ..published.transformer
        };
        Self { qwen, transformer, ..published }
    }

    /// With FLUX.1's VAE at this scale.
    pub fn architecture(self, scale: Scale, shift: Shift) -> Architecture {
        let schedule = flow::schedule(shift, Shift::Fixed(2.0));
        Architecture::new(&Z_IMAGE, self, vae::sixteen_channels(scale), schedule)
    }
}

impl Networks for ZImage {
    fn text_encoders(&self) -> Vec<&dyn TextEncoder> {
        vec![&self.qwen]
    }

    fn text_encoders_mut(&mut self) -> Vec<&mut dyn TextEncoder> {
        vec![&mut self.qwen]
    }

    fn context(&self) -> [usize; 2] {
        self.qwen.context()
    }

    fn context_tokens(&self, text: &Text) -> usize {
        self.qwen.shown(text)[1]
    }

    fn is_context_wide(&self) -> bool {
        true
    }

    fn text_model(&self) -> Model {
        self.qwen.model()
    }

    fn denoiser(&self) -> Model {
        self.transformer.model()
    }

    fn input(&self, role: Role, count: usize, extent: &Extent) -> InputTensor<'_> {
        let ZImageConfig { channels, heads, ref rope, .. } = self.transformer;
        let tokens = extent.tokens;
        match role {
            Role::Latents => ORDER.input(count, extent, channels / 4),
            // Its time runs from noise to picture.
            Role::Time => InputTensor::sinusoids(count, ZImageConfig::FEATURES, |input| {
                1000.0 - input.timestep
            }),
            ZImageConfig::PADDING => {
                InputTensor::marks([count, tokens, heads.width()], move |input| {
                    self.qwen.shown(&input.text)[0]..tokens
                })
            }
            ZImageConfig::ROPE => {
                let patches = extent.patches();
                let picture = extent.grid().map(|[_, row, column]| [tokens + 1, row, column, 0]);
                let pads =
                    repeat_n([0; 4], patches.next_multiple_of(ZImageConfig::PADDED_TO) - patches);
                rope.input(picture.chain(pads).chain((1..=tokens).map(|token| [token, 0, 0, 0])))
            }
            _ => unreachable!("Z-Image has no input {role:?}"),
        }
    }

    fn patch_order(&self, cells: Size) -> Option<Vec<usize>> {
        Some(ORDER.places(cells, self.transformer.channels / 4).collect())
    }

    fn keep_blocks(&mut self, count: usize) -> bool {
        let z_image = &mut self.transformer;
        z_image.blocks = z_image.blocks.min(count);
        z_image.refiners = z_image.refiners.min(count);
        true
    }

    fn original_key(&self, weight: &Weight) -> Spelling {
        keys::original(&weight.name, weight.form.outputs())
    }

    fn flaw(&self, vae: &VaeConfig) -> Option<&'static str> {
        let ZImageConfig { channels, heads, ref rope, context, .. } = self.transformer;
        flow::flaw(vae, channels, heads, rope).or_else(|| self.qwen.flaw(context))
    }

    fn apply(&mut self, options: &ModelOptions) -> Result {
        self.is_distilled = options.distilled.unwrap_or(self.is_distilled);
        self.qwen.apply(options)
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

    fn distilled_shift(&self) -> Option<Shift> {
        self.is_distilled.then_some(Shift::Fixed(3.0))
    }

    fn training_adapter(&self) -> Option<&'static str> {
        Some("ostris/zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors")
    }

    fn sampling_steps(&self) -> usize {
        if self.is_distilled { 8 } else { 30 }
    }

    fn lora_metadata(&self, _: Objective) -> Vec<(&'static str, String)> {
        flow::lora_metadata(&Z_IMAGE, "Z-Image", "https://github.com/Tongyi-MAI/Z-Image")
    }
}
