//! The settings of what a run writes and measures as it goes.

use std::collections::BTreeMap;
use std::path::PathBuf;

use lorakiln_shaders::DType;
use serde::{Deserialize, Serialize};

use super::{LONGEST_SIDE, Sampler, any_path, check_range};
use crate::error::Result;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Saving {
    /// `None` is f16 for a LoRA, and for a whole model what its files have.
    pub precision: Option<Stored>,
    pub every_epochs: Option<usize>,
    /// How many of the latest saves by steps stay, and of those by epochs. `None` is all.
    pub keep: Option<usize>,
    pub keep_epochs: Option<usize>,
    /// Whether the LoRA's folder is made if it is missing.
    pub create_folder: bool,
    /// Whether the LoRA says nothing of its pictures, captions and recipe.
    pub bare: bool,
    /// A folder for TensorBoard's logs, and the start of the run's name in it.
    #[serde(with = "any_path::optional")]
    pub log: Option<PathBuf>,
    pub log_prefix: Option<String>,
    /// More for the LoRA to say of itself.
    pub metadata: BTreeMap<String, String>,
}

/// The type of the saved weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stored {
    #[default]
    F16,
    Bf16,
    F32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Samples {
    pub every_epochs: Option<usize>,
    pub skip_first: bool,
    /// They follow the run's plain prompts.
    pub prompts: Vec<Prompt>,
}

/// One sample picture. What is `None` is as suits the model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Prompt {
    pub prompt: String,
    pub negative: Option<String>,
    pub width: Option<usize>,
    pub height: Option<usize>,
    pub seed: Option<u64>,
    pub steps: Option<usize>,
    pub guidance: Option<f32>,
    pub sampler: Option<Sampler>,
    pub strength: Option<f32>,
}

/// Pictures that are not trained on, and whose loss is measured.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct HeldOut {
    pub share: f32,
    /// Decides which they are. `None` is the run's.
    pub seed: Option<u64>,
    /// With neither, it is measured ten times in the run.
    pub every: Option<usize>,
    pub every_epochs: Option<usize>,
}

impl Saving {
    pub fn lora_precision(&self) -> Stored {
        self.precision.unwrap_or_default()
    }
}

impl Stored {
    pub fn dtype(self) -> DType {
        [DType::F16, DType::BF16, DType::F32][self as usize]
    }
}

impl Prompt {
    pub(super) fn check(&self) -> Result {
        for side in self.width.into_iter().chain(self.height) {
            check_range("a side of a sample picture", side, 16..=LONGEST_SIDE)?;
        }
        check_range("a sample's steps", self.steps.unwrap_or(1), 1..=1000)?;
        check_range("a sample's guidance", self.guidance.unwrap_or(0.0), 0.0..=100.0)?;
        check_range("a sample's strength", self.strength.unwrap_or(1.0), -10.0..=10.0)
    }
}
