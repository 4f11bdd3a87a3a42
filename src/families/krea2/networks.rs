//! How the language model of Qwen3-VL conditions the transformer.

use std::iter::repeat_n;

use super::transformer::{Krea2Config, Sizes};
use super::{KREA2, keys};
use crate::autograd::Weight;
use crate::config::ModelOptions;
use crate::containers::Spelling;
use crate::diffusion::{Objective, Shift};
use crate::error::Result;
use crate::families::architecture::Architecture;
use crate::families::family::Scale;
use crate::families::networks::{Guidance, Networks};
use crate::families::{flow, wan_vae};
use crate::models::{
    Extent, Heads, InputTensor, Model, PatchOrder, Qwen3Config, Role, Size, Text, VaeConfig,
};
use crate::text_encoders::qwen3::{States, Template};
use crate::text_encoders::{Qwen3, TextEncoder};

const ORDER: PatchOrder = PatchOrder::ChannelsFirst;
/// The model was trained under this system turn.
const TEMPLATE: Template = Template {
    before: "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial relationships of the objects and background:<|im_end|>\n<|im_start|>user\n",
    dropped: 34,
    kept: 5,
    ..Template::CHAT
};

#[derive(Debug)]
pub struct Krea2 {
    qwen: Qwen3,
    transformer: Krea2Config,
    is_distilled: bool,
}

impl Krea2 {
    pub const SHIFT: Shift = Shift::BySize(6400);
    /// The layers after which the text encoder's states are read.
    pub const STATES: &[usize] = &[2, 5, 8, 11, 14, 17, 20, 23, 26, 29, 32, 35];

    /// With the published text encoder.
    pub fn new(transformer: Krea2Config, is_distilled: bool) -> Self {
        let decoder = Qwen3Config { theta: 5e6, ..Qwen3Config::medium() };
        let qwen =
            Qwen3 { is_of_vl: true, ..Qwen3::new(decoder, TEMPLATE, States::After(Self::STATES)) };
        Self { qwen, transformer, is_distilled }
    }

    /// Raw, at this scale.
    pub fn at(scale: Scale) -> Self {
        let published = Self::new(Krea2Config::published(), false);
        if scale == Scale::Published {
            return published;
        }
        let qwen = flow::tiny_qwen(published.qwen, scale);
        let transformer = Krea2Config {
            main: Sizes { heads: Heads { queries: 2, keys: 1, size: 32 }, inner_width: 96 },
            rope: published.transformer.rope.resized(32),
            blocks: 2,
            text: Sizes { heads: Heads::new(1, qwen.config.width), inner_width: 16 },
            text_blocks: [1, 1],
            ..published.transformer
        };
        Self { qwen, transformer, ..published }
    }

    /// With Qwen-Image's VAE at this scale.
    pub fn architecture(self, scale: Scale, shift: Shift) -> Architecture {
        Architecture::new(&KREA2, self, wan_vae::at(scale), flow::schedule(shift, Self::SHIFT))
    }
}

impl Networks for Krea2 {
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
        let tokens = extent.tokens;
        match role {
            Role::Latents => ORDER.input(count, extent, self.transformer.channels / 4),
            Role::Time => {
                InputTensor::sinusoids(count, Krea2Config::FEATURES, |input| input.timestep)
            }
            Krea2Config::ROPE => {
                let picture = extent.grid().map(|[_, row, column]| [0, row, column, 0]);
                self.transformer.rope.input(repeat_n([0; 4], tokens).chain(picture))
            }
            Krea2Config::MASK => {
                InputTensor::mask(count, tokens + extent.patches(), move |input| {
                    self.qwen.shown(&input.text)[0]..tokens
                })
            }
            _ => unreachable!("Krea 2 has no input {role:?}"),
        }
    }

    fn patch_order(&self, cells: Size) -> Option<Vec<usize>> {
        Some(ORDER.places(cells, self.transformer.channels / 4).collect())
    }

    fn keep_blocks(&mut self, count: usize) -> bool {
        let krea = &mut self.transformer;
        krea.blocks = krea.blocks.min(count);
        krea.text_blocks = krea.text_blocks.map(|blocks| blocks.min(count));
        true
    }

    fn original_key(&self, weight: &Weight) -> Spelling {
        keys::original(&weight.name)
    }

    fn flaw(&self, vae: &VaeConfig) -> Option<&'static str> {
        let Krea2Config { channels, main, ref rope, text, .. } = self.transformer;
        let of_text = (!text.heads.are_sound()).then_some("its heads do not divide its widths");
        flow::flaw(vae, channels, main.heads, rope)
            .or(of_text)
            .or_else(|| self.qwen.flaw(self.transformer.context()))
    }

    fn apply(&mut self, options: &ModelOptions) -> Result {
        self.is_distilled = options.distilled.unwrap_or(self.is_distilled);
        self.qwen.apply(options)
    }

    fn variant(&self) -> &'static str {
        if self.is_distilled { " Turbo" } else { " Raw" }
    }

    fn guidance(&self) -> Guidance {
        Guidance::ClassifierFree
    }

    fn is_distilled(&self) -> bool {
        self.is_distilled
    }

    fn distilled_shift(&self) -> Option<Shift> {
        self.is_distilled.then(|| Shift::Fixed(1.15f32.exp()))
    }

    fn training_adapter(&self) -> Option<&'static str> {
        Some("ostris/krea2_turbo_training_adapter/krea2_turbo_training_adapter_v1.safetensors")
    }

    fn sampling_steps(&self) -> usize {
        if self.is_distilled { 8 } else { 28 }
    }

    fn lora_metadata(&self, _: Objective) -> Vec<(&'static str, String)> {
        flow::lora_metadata(&KREA2, "Krea-2", "https://github.com/krea-ai/krea-2")
    }
}
