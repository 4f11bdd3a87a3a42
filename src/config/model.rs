//! The settings that go with a model, in training and in drawing alike.

use std::path::{Path, PathBuf};

use lorakiln_shaders::packed::Format;
use serde::{Deserialize, Serialize};

use super::any_path;

/// What a model's own files do not say, or what is to replace it. The default leaves all to them.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ModelOptions {
    /// A VAE in place of the model's own: a file, a folder or a Hugging Face id.
    #[serde(with = "any_path::optional")]
    pub vae: Option<PathBuf>,
    /// FLUX's CLIP text encoder.
    #[serde(with = "any_path::optional")]
    pub clip_l: Option<PathBuf>,
    /// FLUX's T5 text encoder.
    #[serde(with = "any_path::optional")]
    pub t5: Option<PathBuf>,
    /// T5's `tokenizer.json`, or its folder. `None` fetches it once, if the model has none.
    #[serde(with = "any_path::optional")]
    pub t5_tokenizer: Option<PathBuf>,
    /// What a Stable Diffusion model predicts.
    pub prediction: Option<Prediction>,
    /// Whether its last timestep is pure noise.
    pub zero_snr: Option<bool>,
    /// Which of CLIP's layers SD1 and SD2 take, counted from the end and from 1.
    pub clip_skip: Option<usize>,
    /// The tokens of a text that count: 75, 150 or 225, or for FLUX up to 512.
    pub max_tokens: Option<usize>,
    /// Whether T5 and FLUX are kept from attending to padding.
    pub t5_mask: bool,
    /// Packs the denoiser's transformers while loading. It changes the result a little.
    pub quantize: Option<Quantize>,
}

/// What a Stable Diffusion model predicts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Prediction {
    /// The noise.
    Epsilon,
    /// The velocity.
    V,
}

/// What frozen weights are packed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Quantize {
    /// 8.5 bits a weight: bytes, with a scale for each 32.
    Int8,
    /// 4.5 bits a weight: QLoRA's 16 levels, with a scale for each 64.
    Nf4,
}

impl Quantize {
    pub(crate) fn format(self) -> Format {
        if self == Self::Int8 { Format::Q8_0 } else { Format::Nf4 }
    }
}

impl ModelOptions {
    /// The files that these name.
    pub(crate) fn files(&self) -> impl Iterator<Item = &Path> {
        [&self.vae, &self.clip_l, &self.t5, &self.t5_tokenizer]
            .into_iter()
            .filter_map(Option::as_deref)
    }
}
