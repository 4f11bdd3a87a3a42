//! How Qwen3 and any reference pictures condition the transformer.

use super::transformer::KleinConfig;
use super::{KLEIN_4B, KLEIN_9B, keys};
use crate::autograd::Weight;
use crate::config::ModelOptions;
use crate::containers::Spelling;
use crate::diffusion::{Objective, Shift};
use crate::error::Result;
use crate::families::architecture::Architecture;
use crate::families::family::{Preset, Scale};
use crate::families::flux::FluxConfig;
use crate::families::networks::{Guidance, Networks};
use crate::families::{flow, vae};
use crate::models::{
    Extent, Heads, InputTensor, Model, PatchOrder, Qwen3Config, Role, Size, VaeConfig, VaeDesign,
};
use crate::text_encoders::qwen3::{States, Template};
use crate::text_encoders::{Qwen3, TextEncoder};

const ORDER: PatchOrder = PatchOrder::ChannelsFirst;
const TEMPLATE: Template = Template {
    after: "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    ..Template::CHAT
};
/// How far each reference lies from the picture before it, along the first axis.
const REFERENCE_SPACING: usize = 10;

#[derive(Debug)]
pub struct Klein {
    preset: &'static Preset,
    qwen: Qwen3,
    transformer: KleinConfig,
    is_distilled: bool,
    /// Whether it is the KV model, whose references attend only to themselves.
    caches_references: bool,
}

impl Klein {
    /// With the published text encoder for its size.
    pub fn new(transformer: KleinConfig, is_distilled: bool, caches_references: bool) -> Self {
        let (preset, decoder) = match transformer.heads.width() > KleinConfig::small().heads.width()
        {
            true => (&KLEIN_9B, Qwen3Config::large()),
            false => (&KLEIN_4B, Qwen3Config::medium()),
        };
        let qwen = Qwen3 {
            pads_to_most: true,
            ..Qwen3::new(decoder, TEMPLATE, States::After(&[9, 18, 27]))
        };
        Self { preset, qwen, transformer, is_distilled, caches_references }
    }

    /// The base model with this `transformer`, at this scale.
    pub fn at(transformer: KleinConfig, scale: Scale) -> Self {
        let published = Self::new(transformer, false, false);
        if scale == Scale::Published {
            return published;
        }
        let qwen = flow::tiny_qwen(published.qwen, scale);
        let transformer = KleinConfig {
            heads: Heads::new(2, 32),
            rope: published.transformer.rope.resized(32),
            inner_width: 96,
            double_blocks: 1,
            single_blocks: 2,
            context: qwen.context()[1],
            ..published.transformer
        };
        Self { qwen, transformer, ..published }
    }

    /// With FLUX.2's VAE at this scale.
    pub fn architecture(self, scale: Scale) -> Architecture {
        let vae = VaeConfig {
            channels: 32,
            scale: 1.0,
            design: VaeDesign::BatchNormed,
            ..VaeConfig::kl_f8()
        };
        let schedule = flow::schedule(Shift::BySizeAndSteps, Shift::BY_SIZE);
        Architecture::new(self.preset, self, vae::scaled(vae, scale), schedule)
    }
}

impl Networks for Klein {
    fn text_encoders(&self) -> Vec<&dyn TextEncoder> {
        vec![&self.qwen]
    }

    fn text_encoders_mut(&mut self) -> Vec<&mut dyn TextEncoder> {
        vec![&mut self.qwen]
    }

    fn context(&self) -> [usize; 2] {
        self.qwen.context()
    }

    fn text_model(&self) -> Model {
        self.qwen.model()
    }

    fn denoiser(&self) -> Model {
        self.transformer.model(self.qwen.tokens)
    }

    fn input(&self, role: Role, count: usize, extent: &Extent) -> InputTensor<'_> {
        match role {
            Role::Latents => ORDER.input(count, extent, self.transformer.channels / 4),
            Role::Time => {
                InputTensor::sinusoids(count, FluxConfig::FEATURES, |input| input.timestep)
            }
            FluxConfig::ROPE => {
                let text = (0..extent.tokens).map(|token| [0, 0, 0, token]);
                let pictures = extent
                    .grid()
                    .map(|[picture, row, column]| [REFERENCE_SPACING * picture, row, column, 0]);
                self.transformer.rope.input(text.chain(pictures))
            }
            // It attends to the padding too.
            FluxConfig::MASK => InputTensor::mask(count, 1, |_| 0..0),
            FluxConfig::TARGET => InputTensor::counting(extent.patches()),
            _ => unreachable!("klein has no input {role:?}"),
        }
    }

    fn takes_references(&self) -> bool {
        !self.caches_references
    }

    fn patch_order(&self, cells: Size) -> Option<Vec<usize>> {
        Some(ORDER.places(cells, self.transformer.channels / 4).collect())
    }

    fn keep_blocks(&mut self, count: usize) -> bool {
        let klein = &mut self.transformer;
        klein.double_blocks = klein.double_blocks.min(count);
        klein.single_blocks = klein.single_blocks.min(count);
        true
    }

    fn original_key(&self, weight: &Weight) -> Spelling {
        keys::original(&weight.name, weight.form.outputs())
    }

    fn flaw(&self, vae: &VaeConfig) -> Option<&'static str> {
        let KleinConfig { channels, heads, ref rope, context, .. } = self.transformer;
        flow::flaw(vae, channels, heads, rope).or_else(|| self.qwen.flaw(context))
    }

    fn apply(&mut self, options: &ModelOptions) -> Result {
        self.is_distilled = options.distilled.unwrap_or(self.is_distilled);
        self.qwen.apply(options)
    }

    fn variant(&self) -> &'static str {
        match (self.caches_references, self.is_distilled) {
            (true, _) => " KV",
            (false, true) => " distilled",
            (false, false) => " base",
        }
    }

    fn guidance(&self) -> Guidance {
        Guidance::ClassifierFree
    }

    fn is_distilled(&self) -> bool {
        self.is_distilled
    }

    fn sampling_steps(&self) -> usize {
        if self.is_distilled { 4 } else { 50 }
    }

    fn lora_metadata(&self, _: Objective) -> Vec<(&'static str, String)> {
        let architecture = if std::ptr::eq(self.preset, &KLEIN_9B) {
            "Flux.2-klein-9b"
        } else {
            "Flux.2-klein-4b"
        };
        flow::lora_metadata(self.preset, architecture, "https://github.com/black-forest-labs/flux2")
    }
}
