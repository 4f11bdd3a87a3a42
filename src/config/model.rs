//! The settings that go with a model, in training and in drawing alike.

use std::path::{Path, PathBuf};

use lorakiln_shaders::quant::Format;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{marks, walk};

/// Settings that add to a model's files or override them. By default the files decide everything.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct ModelOptions {
    /// A VAE in place of the model's own: a file, a folder or a Hugging Face id.
    #[serde(with = "marks::optional_path")]
    #[schemars(with = "Option<PathBuf>")]
    pub vae: Option<PathBuf>,
    /// A CLIP text encoder, for a model that takes one beside it.
    #[serde(with = "marks::optional_path")]
    #[schemars(with = "Option<PathBuf>")]
    pub clip_l: Option<PathBuf>,
    /// A T5 text encoder, for a model that takes one beside it.
    #[serde(with = "marks::optional_path")]
    #[schemars(with = "Option<PathBuf>")]
    pub t5: Option<PathBuf>,
    /// T5's `tokenizer.json`, or its folder. `None` fetches it once, if the model has none.
    #[serde(with = "marks::optional_path")]
    #[schemars(with = "Option<PathBuf>")]
    pub t5_tokenizer: Option<PathBuf>,
    /// A Qwen3 text encoder, for a model that takes one beside it.
    #[serde(with = "marks::optional_path")]
    #[schemars(with = "Option<PathBuf>")]
    pub text_encoder: Option<PathBuf>,
    /// Qwen's `tokenizer.json`, or its folder. `None` fetches it once, if the model has none.
    #[serde(with = "marks::optional_path")]
    #[schemars(with = "Option<PathBuf>")]
    pub tokenizer: Option<PathBuf>,
    /// Whether the model was distilled to draw in a few steps, where its weights do not tell.
    #[serde(serialize_with = "marks::not_learned")]
    pub distilled: Option<bool>,
    /// What the denoiser predicts. Not for flow matching.
    pub prediction: Option<Prediction>,
    /// Whether its last timestep is pure noise.
    pub zero_snr: Option<bool>,
    /// Which of CLIP's layers is read, counted from the end and from 1, where that is a choice.
    pub clip_skip: Option<usize>,
    /// The tokens of a text that count: 75, 150 or 225 for CLIP, or up to 512 for the others.
    pub max_tokens: Option<usize>,
    /// Whether T5 and the denoiser are kept from attending to padding.
    pub t5_mask: bool,
    /// Quantizes the denoiser's transformers while loading. It changes the result a little.
    pub quantize: Option<Quantize>,
}

/// What a denoiser predicts, unless it uses flow matching.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Prediction {
    /// The noise.
    Epsilon,
    /// The velocity.
    V,
}

/// The format that frozen weights are quantized to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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
    /// The networks that are given beside the model, each with its flag.
    pub(crate) fn networks(&self) -> impl Iterator<Item = (&'static str, &Path)> {
        let given = [
            ("--vae", &self.vae),
            ("--clip-l", &self.clip_l),
            ("--t5", &self.t5),
            ("--text-encoder", &self.text_encoder),
        ];
        given.into_iter().filter_map(|(flag, path)| Some((flag, path.as_deref()?)))
    }

    /// The flags that are set, of those that only some families take.
    pub(crate) fn family_specific_flags(&self) -> impl Iterator<Item = &'static str> {
        let flags = [
            ("--prediction", self.prediction.is_some()),
            ("--zero-snr", self.zero_snr == Some(true)),
            ("--t5-mask", self.t5_mask),
            ("--t5-tokenizer", self.t5_tokenizer.is_some()),
            ("--tokenizer", self.tokenizer.is_some()),
            ("--distilled", self.distilled.is_some()),
        ];
        flags.into_iter().filter_map(|(flag, is_set)| is_set.then_some(flag))
    }

    /// The files and folders that these settings name.
    pub(crate) fn files(&self) -> Vec<PathBuf> {
        walk::paths(self)
    }
}
