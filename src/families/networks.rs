//! What a family knows of one checkpoint: its text encoders and its denoiser, with their sizes.

use crate::autograd::Weight;
use crate::config::{ModelOptions, SampleConfig};
use crate::containers::Spelling;
use crate::diffusion::{Objective, Shift};
use crate::error::Result;
use crate::models::{Extent, InputTensor, Model, Role, Size, Text, VaeConfig};
use crate::text_encoders::TextEncoder;
use std::fmt::Debug;

pub trait Networks: Debug + Send + Sync {
    /// In the order of [`Preset::text_encoders`].
    fn text_encoders(&self) -> Vec<&dyn TextEncoder>;

    fn text_encoders_mut(&mut self) -> Vec<&mut dyn TextEncoder>;

    /// The encoder whose length is that of the context.
    fn context_encoder(&self) -> &dyn TextEncoder {
        self.text_encoders().pop().expect("a model reads text")
    }

    /// The most tokens, and the channels, of the states that the denoiser attends to.
    fn context(&self) -> [usize; 2];

    /// How many tokens those are for one text.
    fn context_tokens(&self, _text: &Text) -> usize {
        self.context()[0]
    }

    /// Whether those states may pass f16's range, and so are given in f32.
    fn is_context_wide(&self) -> bool {
        false
    }

    /// The channels of the pooled text, or 0 if there is none.
    fn pooled(&self) -> usize {
        0
    }

    /// From embeddings to the context and any pooled text. It has every layer, also those that
    /// lead to neither, as LoRA files adapt those too.
    fn text_model(&self) -> Model;

    /// From noisy latents to the prediction.
    fn denoiser(&self) -> Model;

    /// The denoiser's input of `role`, for `count` pictures of one `extent`. It is not asked for
    /// the context or the pooled text.
    fn input(&self, role: Role, count: usize, extent: &Extent) -> InputTensor<'_>;

    /// Whether the denoiser can be shown reference pictures, as for editing.
    fn takes_references(&self) -> bool {
        false
    }

    /// For each value that the denoiser predicts, where it lies in latents of [h, w, C], unless
    /// that is their order already.
    fn patch_order(&self, _cells: Size) -> Option<Vec<usize>> {
        None
    }

    /// The key of one of the denoiser's weights in the original single files.
    fn original_key(&self, weight: &Weight) -> Spelling;

    /// Why no models can be built with these sizes, if none can.
    fn flaw(&self, vae: &VaeConfig) -> Option<&'static str>;

    /// Applies what the user says of the networks.
    fn apply(&mut self, options: &ModelOptions) -> Result;

    /// Makes room for a prompt of so many tokens, if the context can grow.
    fn fit_prompt(&mut self, _tokens: usize) {}

    /// What follows the preset's name, with a space before it.
    fn variant(&self) -> &'static str;

    fn guidance(&self) -> Guidance;

    /// Whether it was distilled to draw in a few steps, which training wears away.
    fn is_distilled(&self) -> bool {
        false
    }

    /// How the sampler shifts its levels, if distilling fixed that.
    fn distilled_shift(&self) -> Option<Shift> {
        None
    }

    /// The LoRA on Hugging Face that keeps training from wearing away its distillation.
    fn training_adapter(&self) -> Option<&'static str> {
        None
    }

    /// The denoising steps of a sample picture, unless the user sets them.
    fn sampling_steps(&self) -> usize {
        SampleConfig::STEPS
    }

    /// What a LoRA says of its base model, in kohya's keys and the model spec's.
    fn lora_metadata(&self, objective: Objective) -> Vec<(&'static str, String)>;

    /// Whether it predicts depth.
    fn is_depth(&self) -> bool {
        false
    }

    /// Makes it one that does, and returns whether it can be.
    fn turn_to_depth(&mut self) -> bool {
        false
    }

    /// Keeps at most `count` of each kind of the denoiser's blocks, and returns whether it can.
    fn keep_blocks(&mut self, _count: usize) -> bool {
        false
    }
}

/// How a picture is pushed towards its prompt.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Guidance {
    /// Away from a second prediction, which is for the negative prompt.
    ClassifierFree,
    /// The denoiser is told the guidance, and was distilled to heed it.
    Embedded,
    /// It was distilled to need none.
    Ignored,
}
