//! The settings of a training run.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{
    AdapterOptions, FlowOptions, Hardware, ModelOptions, any_path, check_positive, check_range,
};
use crate::error::{Error, Result};

/// A training run. Start from [`TrainConfig::new`] and change what you need.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TrainConfig {
    /// A single-file checkpoint, a diffusers folder or a Hugging Face id.
    #[serde(with = "any_path")]
    pub model: PathBuf,
    /// What goes with the model.
    #[serde(default)]
    pub model_options: ModelOptions,
    /// The folder of pictures and captions.
    #[serde(with = "any_path")]
    pub data: PathBuf,
    /// The LoRA to write. The run's state, saves and sample pictures go beside it.
    #[serde(with = "any_path")]
    pub out: PathBuf,
    /// Optimizer steps. With neither this nor `epochs`, the number of pictures decides.
    pub steps: Option<usize>,
    /// Passes over the pictures.
    pub epochs: Option<usize>,
    /// Pictures in each optimizer step.
    pub batch: usize,
    /// The side of a square picture. `None` is the model's own.
    pub resolution: Option<usize>,
    /// The LoRA's rank.
    pub rank: usize,
    /// The LoRA is scaled by alpha ÷ rank. `None` is the rank.
    pub alpha: Option<f32>,
    /// The rest of the LoRA's shape.
    #[serde(default)]
    pub adapter: AdapterOptions,
    /// How FLUX's timesteps are drawn.
    #[serde(default)]
    pub flow: FlowOptions,
    /// The peak learning rate.
    pub learning_rate: f32,
    /// Decides the LoRA's first values, the order of the pictures, and all noise.
    pub seed: u64,
    /// The caption of pictures that have none.
    pub caption: Option<String>,
    /// A word put at the start of each caption that lacks it.
    pub trigger: Option<String>,
    /// Also save the LoRA after every so many steps.
    pub save_every: Option<usize>,
    /// Prompts to draw before the first step and after the last.
    pub sample_prompts: Vec<String>,
    /// Also draw them after every so many steps.
    pub sample_every: Option<usize>,
    /// What to do when no plan fits the GPU.
    pub fallback: Fallback,
    /// Where to run.
    pub hardware: Hardware,
}

/// What a run does when no plan fits the GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Fallback {
    /// Go on with the CPU, and return to the GPU when it has room.
    #[default]
    Cpu,
    /// Wait until the GPU has room.
    Wait,
    /// End with an error. The run can be resumed.
    Stop,
}

impl TrainConfig {
    /// A run with the default settings.
    pub fn new(
        model: impl Into<PathBuf>,
        data: impl Into<PathBuf>,
        out: impl Into<PathBuf>,
    ) -> Self {
        Self {
            model: model.into(),
            data: data.into(),
            out: out.into(),
            steps: None,
            epochs: None,
            batch: 1,
            resolution: None,
            rank: 16,
            alpha: None,
            model_options: ModelOptions::default(),
            adapter: AdapterOptions::default(),
            flow: FlowOptions::default(),
            learning_rate: 2e-4,
            seed: 0,
            caption: None,
            trigger: None,
            save_every: None,
            sample_prompts: Vec::new(),
            sample_every: None,
            fallback: Fallback::default(),
            hardware: Hardware::default(),
        }
    }

    pub(crate) fn alpha(&self) -> f32 {
        self.alpha.unwrap_or(self.rank as f32)
    }

    /// The run's length, for `pictures` pictures with their repeats.
    pub(crate) fn steps(&self, pictures: usize) -> usize {
        let usual = (100 * pictures).clamp(1000, 3000).max(pictures).div_ceil(self.batch);
        self.steps
            .or(self.epochs.map(|epochs| epochs * pictures.div_ceil(self.batch)))
            .unwrap_or(usual)
    }

    pub(crate) fn check(&self) -> Result {
        if self.steps.is_some() && self.epochs.is_some() {
            return Err(Error::input("both --steps and --epochs are set", "give only one of them"));
        }
        if self.sample_every.is_some() && self.sample_prompts.is_empty() {
            return Err(Error::input(
                "--sample-every has no prompt to draw",
                "add --sample-prompt",
            ));
        }
        let counts = [
            ("--steps", self.steps),
            ("--epochs", self.epochs),
            ("--save-every", self.save_every),
            ("--sample-every", self.sample_every),
        ];
        counts.into_iter().try_for_each(|(flag, count)| {
            check_range(flag, count.unwrap_or(1), 1..=1_000_000_000)
        })?;
        check_range("--batch", self.batch, 1..=4096)?;
        check_range("--rank", self.rank, 1..=1024)?;
        check_positive("--alpha", self.alpha())?;
        check_positive("--lr", self.learning_rate)?;
        self.adapter.check()?;
        self.flow.check()
    }
}
