//! The settings of what a run writes and measures as it goes.

use std::collections::BTreeMap;
use std::path::PathBuf;

use lorakiln_shaders::DType;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sample::Sampler;
use super::{MAX_REFERENCES, MAX_SIDE, check_range, marks};
use crate::error::Result;

/// What is saved, and how.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Saving {
    /// `None` is f16 for a LoRA, and for a whole model what its files have.
    pub precision: Option<SavePrecision>,
    /// Also save after every so many epochs.
    pub every_epochs: Option<usize>,
    /// How many of the latest saves made every so many steps are kept. `None` keeps all.
    pub keep: Option<usize>,
    /// The same for the saves made every so many epochs.
    pub keep_epochs: Option<usize>,
    /// Whether the LoRA's folder is made if it is missing.
    pub create_folder: bool,
    /// Whether the LoRA's metadata leaves out its pictures, captions and training settings.
    #[serde(alias = "bare")]
    pub minimal_metadata: bool,
    /// A folder for TensorBoard's logs.
    #[serde(with = "marks::optional_path")]
    #[schemars(with = "Option<PathBuf>")]
    pub log: Option<PathBuf>,
    /// The start of the run's name in that folder.
    pub log_prefix: Option<String>,
    /// More entries for the LoRA file's metadata.
    pub metadata: BTreeMap<String, String>,
}

/// The type of the saved weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SavePrecision {
    /// Half precision.
    #[default]
    F16,
    /// Brain floating point.
    Bf16,
    /// Single precision.
    F32,
}

/// The sample pictures of a run, beyond its plain prompts.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Samples {
    /// Also draw them after every so many epochs.
    pub every_epochs: Option<usize>,
    /// Whether none are drawn before the first step.
    pub skip_first: bool,
    /// Whether they are drawn with the run's base LoRAs.
    pub with_base_loras: bool,
    /// Whether each step's pictures are scored against the training pictures, and a save is recommended.
    pub score: bool,
    /// The DINOv2 that scores them: a folder or a Hugging Face id. `None` is `facebook/dinov2-small`.
    #[serde(with = "marks::optional_path")]
    #[schemars(with = "Option<PathBuf>")]
    pub score_model: Option<PathBuf>,
    /// They follow the run's plain prompts.
    pub prompts: Vec<SamplePrompt>,
}

/// One sample picture. A field that is `None` takes the model's default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct SamplePrompt {
    /// What to draw. `[trigger]` stands for the run's trigger word.
    pub prompt: String,
    /// What to steer away from.
    pub negative: Option<String>,
    /// In pixels.
    pub width: Option<usize>,
    /// In pixels.
    pub height: Option<usize>,
    /// Decides the starting noise. `None` counts up from the seed of the run.
    pub seed: Option<u64>,
    /// Denoising steps.
    pub steps: Option<usize>,
    /// The guidance scale: how hard the picture is pushed towards the prompt.
    pub guidance: Option<f32>,
    /// The sampler.
    pub sampler: Option<Sampler>,
    /// What the LoRA's change is multiplied by.
    pub strength: Option<f32>,
    /// Pictures for the model to edit or to draw from. The first gives the default shape.
    #[serde(with = "marks::each_path")]
    #[schemars(with = "Vec<PathBuf>")]
    pub references: Vec<PathBuf>,
}

/// The validation split: pictures that are not trained on, and whose loss is measured.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct HeldOut {
    /// Their share of all the pictures.
    #[serde(alias = "share")]
    pub fraction: f32,
    /// Decides which pictures are held out. `None` is the run's seed.
    pub seed: Option<u64>,
    /// The steps between measurements. With neither this nor `every_epochs`, there are ten.
    #[serde(serialize_with = "marks::not_learned")]
    pub every: Option<usize>,
    /// Also measure after every so many epochs.
    #[serde(serialize_with = "marks::not_learned")]
    pub every_epochs: Option<usize>,
}

impl Saving {
    pub(crate) fn lora_precision(&self) -> SavePrecision {
        self.precision.unwrap_or_default()
    }
}

impl SavePrecision {
    pub(crate) fn dtype(self) -> DType {
        [DType::F16, DType::BF16, DType::F32][self as usize]
    }
}

impl SamplePrompt {
    pub(super) fn check(&self) -> Result {
        for side in self.width.into_iter().chain(self.height) {
            check_range("a side of a sample picture", side, 16..=MAX_SIDE)?;
        }
        check_range(
            "the number of a sample's references",
            self.references.len(),
            0..=MAX_REFERENCES,
        )?;
        check_range("a sample's steps", self.steps.unwrap_or(1), 1..=1000)?;
        check_range("a sample's guidance", self.guidance.unwrap_or(0.0), 0.0..=100.0)?;
        check_range("a sample's strength", self.strength.unwrap_or(1.0), -10.0..=10.0)
    }
}
