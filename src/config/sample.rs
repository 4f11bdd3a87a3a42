//! The settings of one picture.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::base_lora::BaseLora;
use super::model::ModelOptions;
use crate::hardware::Hardware;

/// A picture to draw. Start from [`SampleConfig::new`] and change what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SampleConfig {
    /// A single-file checkpoint, a diffusers folder or a Hugging Face id.
    pub model: PathBuf,
    /// What goes with the model.
    pub model_options: ModelOptions,
    /// A LoRA of any kind.
    pub lora: Option<PathBuf>,
    /// What the LoRA's change to each weight is multiplied by.
    pub strength: f32,
    /// More LoRAs, which are applied in their order before `lora`, each at its own strength.
    pub base_loras: Vec<BaseLora>,
    /// What to draw.
    pub prompt: String,
    /// Whether `(word:1.4)` weights a word and `<lora:name:0.8>` adds a LoRA, as in A1111.
    pub prompt_syntax: bool,
    /// Where such a LoRA is looked for, with its subfolders. `None` is the working folder alone.
    pub lora_folder: Option<PathBuf>,
    /// What to steer away from.
    pub negative_prompt: Option<String>,
    /// Pictures for the model to edit or to draw from.
    pub references: Vec<PathBuf>,
    /// A larger reference is shrunk to the area of a square with this side. `None` is 1024.
    pub reference_resolution: Option<usize>,
    /// The PNG file to write.
    pub out: PathBuf,
    /// Width and height. `None` is the size of the first reference, or the model's own square.
    pub size: Option<(usize, usize)>,
    /// Denoising steps.
    pub steps: usize,
    /// Whether the model's own number of steps is taken in place of `steps`.
    pub prefers_model_steps: bool,
    /// `None` is DDIM, or Euler for flow matching.
    pub sampler: Option<Sampler>,
    /// How hard the picture is pushed towards the prompt. `None` suits the model.
    pub guidance: Option<f32>,
    /// Decides the starting noise.
    pub seed: u64,
    /// A safetensors file whose `noise`, [1, C, h, w], is the starting noise instead.
    pub noise: Option<PathBuf>,
    /// Where to run.
    pub hardware: Hardware,
}

/// The method that turns noise into a picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Sampler {
    /// DDIM, with no added noise.
    Ddim,
    /// Euler's method.
    Euler,
    /// Euler's method, with fresh noise at each step.
    #[serde(rename = "euler-a")]
    EulerAncestral,
    /// The second-order multistep form of DPM-Solver++.
    #[serde(rename = "dpmpp-2m")]
    DpmPp2M,
    /// [`Self::Euler`] with the sigmas of Karras et al., which lie closer where there is little noise.
    #[serde(rename = "euler-karras")]
    EulerKarras,
    /// [`Self::EulerAncestral`] with those sigmas.
    #[serde(rename = "euler-a-karras")]
    EulerAncestralKarras,
    /// [`Self::DpmPp2M`] with those sigmas.
    #[serde(rename = "dpmpp-2m-karras")]
    DpmPp2MKarras,
}

impl Sampler {
    /// The same method with the model's own sigmas.
    pub(crate) fn method(self) -> Self {
        match self {
            Self::EulerKarras => Self::Euler,
            Self::EulerAncestralKarras => Self::EulerAncestral,
            Self::DpmPp2MKarras => Self::DpmPp2M,
            method => method,
        }
    }

    pub(crate) fn is_karras(self) -> bool {
        self != self.method()
    }
}

impl SampleConfig {
    pub(crate) const STEPS: usize = 20;

    /// A picture with the default settings.
    pub fn new(
        model: impl Into<PathBuf>,
        prompt: impl Into<String>,
        out: impl Into<PathBuf>,
    ) -> Self {
        Self {
            model: model.into(),
            lora: None,
            model_options: ModelOptions::default(),
            strength: 1.0,
            base_loras: Vec::new(),
            prompt_syntax: false,
            lora_folder: None,
            negative_prompt: None,
            sampler: None,
            noise: None,
            prompt: prompt.into(),
            out: out.into(),
            size: None,
            steps: Self::STEPS,
            prefers_model_steps: false,
            references: Vec::new(),
            reference_resolution: None,
            guidance: None,
            seed: 0,
            hardware: Hardware::default(),
        }
    }
}
