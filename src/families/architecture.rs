//! The sizes of a checkpoint's networks, and what follows from them.

use super::family::{Family, Preset};
use super::networks::{Guidance, Networks};
use super::vae;
use crate::autograd::{Part, Weight};
use crate::containers::{Spelling, View};
use crate::diffusion::Schedule;
use crate::models::{DenoiserInput, Extent, InputTensor, Role, Size, Text, VaeConfig};
use crate::text_encoders::{LookUp, TextEncoder};

#[derive(Debug)]
pub struct Architecture {
    pub preset: &'static Preset,
    pub networks: Box<dyn Networks>,
    pub vae: VaeConfig,
    pub schedule: Schedule,
    /// The side of the pictures that the model was trained on.
    pub resolution: usize,
}

impl Architecture {
    /// At the preset's resolution for this schedule.
    pub fn new(
        preset: &'static Preset,
        networks: impl Networks + 'static,
        vae: VaeConfig,
        schedule: Schedule,
    ) -> Self {
        let resolution = (preset.resolution)(schedule.objective);
        Self { preset, networks: Box::new(networks), vae, schedule, resolution }
    }

    pub fn family(&self) -> &'static Family {
        self.preset.family
    }

    pub fn name(&self) -> String {
        format!("{}{}", self.preset.name, self.networks.variant())
    }

    pub fn is_depth(&self) -> bool {
        self.networks.is_depth()
    }

    /// What a picture's sides are multiples of.
    pub fn side_multiple(&self) -> usize {
        self.vae.factor() * self.family().patch
    }

    /// A picture's size in latent cells.
    pub fn cells(&self, size: Size) -> Size {
        size.map(|side| side / self.vae.factor())
    }

    /// How many numbers a picture's latents have.
    pub fn latents(&self, size: Size) -> usize {
        self.cells(size).iter().product::<usize>() * self.vae.channels
    }

    /// How many tokens the denoiser makes of a picture.
    pub fn patches(&self, size: Size) -> usize {
        self.cells(size).iter().product::<usize>() / self.family().patch.pow(2)
    }

    /// How many numbers a text's context has.
    pub fn context_len(&self) -> usize {
        self.networks.context().iter().product()
    }

    /// Whether drawing asks for a second prediction, for the negative prompt.
    pub fn is_classifier_free(&self) -> bool {
        self.networks.guidance() == Guidance::ClassifierFree
    }

    /// The guidance to draw with, unless the user sets one. The preset's oversaturates the
    /// colours of a model made for small pictures.
    pub fn guidance(&self) -> f32 {
        match self.is_classifier_free() {
            true if self.networks.is_distilled() => 1.0,
            true if self.resolution < 256 => 2.0,
            _ => self.preset.guidance,
        }
    }

    /// Whether a weight is in one of the denoiser's transformers.
    pub fn is_in_blocks(&self, weight: &Weight) -> bool {
        weight.part == Part::Denoiser && weight.name.contains(self.family().block_mark)
    }

    /// Whether a LoRA adapts this weight of the denoiser, or its norm, unless the user chooses.
    pub fn is_adapted_by_default(&self, weight: &Weight) -> bool {
        match self.family().default_layers {
            Some(is_default) => weight.part == Part::Denoiser && is_default(&weight.name),
            None => self.is_in_blocks(weight),
        }
    }

    /// The text encoder that `part` is, if it is one.
    pub fn text_encoder(&self, part: Part) -> Option<&dyn TextEncoder> {
        let Part::Text(index) = part else { return None };
        Some(self.networks.text_encoders()[index])
    }

    /// The keys that a weight may have, below its network's prefix: diffusers', then the original,
    /// then any others.
    pub fn spellings(&self, weight: &Weight) -> Vec<Spelling> {
        let others = match weight.part {
            Part::Denoiser => vec![self.networks.original_key(weight)],
            Part::Vae => vae::keys(&weight.name, &self.vae),
            Part::Vision => Vec::new(),
            Part::Text(index) => {
                (self.preset.text_encoders[index].other_keys)(&weight.name, weight.form.outputs())
            }
        };
        [(weight.name.clone(), View::Whole)].into_iter().chain(others).collect()
    }

    pub fn extent(&self, input: &DenoiserInput) -> Extent {
        let references = input.references.iter().map(|reference| self.cells(reference.size));
        Extent {
            cells: self.cells(input.size),
            tokens: self.networks.context_tokens(&input.text),
            references: references.collect(),
        }
    }

    /// The input of `role` for `count` pictures of the same extent as the `first`.
    pub fn input<'a>(
        &'a self,
        role: Role,
        count: usize,
        first: &DenoiserInput,
        look_up: LookUp<'a>,
    ) -> InputTensor<'a> {
        let extent = self.extent(first);
        match (role, role.text_encoder()) {
            (_, Some(index)) => {
                let length = first.text.tokens[index].ids.len();
                self.networks.text_encoders()[index].input(role, [count, length], look_up)
            }
            (Role::Context, _) => {
                let shape = [count, extent.tokens, self.networks.context()[1]];
                let context = InputTensor::new(&shape, |input, _| input.text.context.clone());
                InputTensor { is_f32: self.networks.is_context_wide(), ..context }
            }
            (Role::Pooled, _) => InputTensor::new(&[count, self.networks.pooled()], |input, _| {
                input.text.pooled.clone()
            }),
            _ => self.networks.input(role, count, &extent),
        }
    }

    /// The lengths that the text of one picture may have in tokens, if that varies, without the longest.
    pub fn shorter_texts(&self) -> Vec<usize> {
        let mut lengths = self.networks.context_encoder().lengths();
        lengths.pop();
        lengths
    }

    /// A text of these token `ids`, whose encodings are what `values` gives for a purpose and a count.
    /// It is padded as far as any text is.
    pub fn made_up_text(&self, ids: &[usize], values: impl Fn(&str, usize) -> Vec<f32>) -> Text {
        self.made_up_text_of(None, ids, values)
    }

    /// The same, of any `length` among the [`Self::shorter_texts`].
    pub fn made_up_text_of(
        &self,
        length: Option<usize>,
        ids: &[usize],
        values: impl Fn(&str, usize) -> Vec<f32>,
    ) -> Text {
        let pad = |encoder: &dyn TextEncoder| {
            let ids = Vec::from_iter(ids.iter().map(|id| id % encoder.vocabulary()));
            let mut tokens = encoder.pad(&ids, [0, 1]);
            if let Some(length) = length.or(encoder.lengths().pop()) {
                tokens.ids.resize(length, 1);
            }
            tokens
        };
        let text = Text {
            tokens: self.networks.text_encoders().into_iter().map(pad).collect(),
            ..Text::default()
        };
        let context = self.networks.context_tokens(&text) * self.networks.context()[1];
        Text {
            context: values("context", context),
            pooled: values("pooled", self.networks.pooled()),
            ..text
        }
    }

    /// Why no models can be built with these sizes, if none can.
    pub fn flaw(&self) -> Option<&'static str> {
        let VaeConfig { channels, widths, resnets, groups, statistics, .. } = &self.vae;
        let vae_flaw = first_broken([
            (are_few(&[widths.len(), *resnets]), "it has too few or too many layers"),
            (
                widths.iter().all(|width| divides(*groups, *width)),
                "its VAE's groups do not divide its widths",
            ),
            (
                [0, *channels, 4 * channels].contains(&statistics.len()),
                "its VAE has other latents than its statistics are for",
            ),
        ]);
        vae_flaw.or_else(|| self.networks.flaw(&self.vae))
    }
}

/// The complaint of the first rule that does not hold.
pub fn first_broken<const N: usize>(rules: [(bool, &'static str); N]) -> Option<&'static str> {
    rules.into_iter().find(|(holds, _)| !holds).map(|(_, flaw)| flaw)
}

pub fn divides(part: usize, whole: usize) -> bool {
    whole > 0 && whole.is_multiple_of(part)
}

/// Whether these are believable numbers of levels, or of layers in one.
pub fn are_few(counts: &[usize]) -> bool {
    counts.iter().all(|count| (1..=8).contains(count))
}
