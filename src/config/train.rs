//! The settings of a training run.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::adapter::AdapterOptions;
use super::base_lora::{self, BaseLora};
use super::corrections::Correction;
use super::flow::FlowOptions;
use super::kinds::Prior;
use super::loss::LossOptions;
use super::model::ModelOptions;
use super::optimizer::{OptimizerOptions, ScheduleOptions};
use super::parts::Parts;
use super::pictures::Pictures;
use super::reports::{HeldOut, SamplePrompt, Samples, Saving};
use super::{check_positive, check_range, marks};
use crate::error::{Error, Result};
use crate::hardware::Hardware;

pub(super) const DEFAULT_LORA_LEARNING_RATE: f32 = 2e-4;

/// A training run. Start from [`TrainConfig::new`], or from a file with [`TrainConfig::open`], and
/// change what you need. Each key of a config file is the field of that name.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct TrainConfig {
    /// A single-file checkpoint, a diffusers folder or a Hugging Face id.
    #[serde(with = "marks::path")]
    #[schemars(with = "PathBuf")]
    pub model: PathBuf,
    /// What goes with the model.
    #[serde(default)]
    pub model_options: ModelOptions,
    /// The folder of pictures and captions.
    #[serde(with = "marks::path")]
    #[schemars(with = "PathBuf")]
    pub data: PathBuf,
    /// The LoRA to write. The run's state, saves and sample pictures go beside it.
    #[serde(with = "marks::output_path")]
    #[schemars(with = "PathBuf")]
    pub out: PathBuf,
    /// Optimizer steps. With neither this nor `epochs`, the number of pictures decides.
    #[serde(serialize_with = "marks::not_learned")]
    pub steps: Option<usize>,
    /// Passes over the pictures.
    #[serde(serialize_with = "marks::not_learned")]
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
    /// LoRAs that are added to the frozen model while it is trained, such as a training adapter.
    #[serde(default, deserialize_with = "base_lora::list")]
    pub base_loras: Vec<BaseLora>,
    /// How timesteps are sampled in flow matching.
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
    #[serde(serialize_with = "marks::not_learned")]
    pub save_every: Option<usize>,
    /// Prompts to draw before the first step and after the last.
    #[serde(serialize_with = "marks::not_learned")]
    pub sample_prompts: Vec<String>,
    /// Also draw them after every so many steps.
    #[serde(serialize_with = "marks::not_learned")]
    pub sample_every: Option<usize>,
    /// What to do when no plan fits the GPU.
    #[serde(serialize_with = "marks::not_learned")]
    pub fallback: Fallback,
    /// Where to run.
    #[serde(serialize_with = "marks::not_learned")]
    #[schemars(skip)]
    pub hardware: Hardware,
    /// Whether the model's own weights are trained, and `out` is a checkpoint in its layout. It
    /// wants another rate: see [`Self::default_learning_rate`].
    #[serde(default)]
    pub full: bool,
    /// DreamBooth's class pictures.
    #[serde(default)]
    pub prior: Prior,
    /// How the folder `data` is read.
    #[serde(default)]
    pub pictures: Pictures,
    /// More folders, each with its own settings.
    #[serde(default)]
    pub folders: Vec<Pictures>,
    /// The optimizer.
    #[serde(default)]
    pub optimizer: OptimizerOptions,
    /// How the learning rate changes.
    #[serde(default)]
    pub schedule: ScheduleOptions,
    /// The noise and the loss.
    #[serde(default)]
    pub loss: LossOptions,
    /// What is saved, and how.
    #[serde(default, serialize_with = "marks::not_learned")]
    pub saving: Saving,
    /// More about the sample pictures.
    #[serde(default, serialize_with = "marks::not_learned")]
    pub samples: Samples,
    /// Pictures that are measured, and not trained on.
    #[serde(default)]
    pub held_out: HeldOut,
    /// Another trainer's gradient accumulation steps, which `batch` already includes. It is only
    /// reported to the user.
    #[serde(
        default,
        skip_serializing_if = "Option::is_none",
        serialize_with = "marks::not_learned"
    )]
    #[schemars(skip)]
    pub accumulated: Option<usize>,
    /// What to do with a run that is stored under `out`. It holds for one call, so no file has it.
    #[serde(
        default,
        skip_serializing_if = "Start::is_auto",
        serialize_with = "marks::not_learned"
    )]
    #[schemars(skip)]
    pub start: Start,
    /// A hash of the command and of the configs that these settings were read from.
    #[serde(skip)]
    pub(crate) given: Option<String>,
    /// What another trainer would take beside a model that lacks its other parts.
    #[serde(skip)]
    pub(crate) parts: Parts,
    /// What the first release read otherwise in another trainer's config.
    #[serde(skip)]
    pub(crate) corrections: Vec<Correction>,
    /// What that release made of the command that these settings are from, if otherwise.
    #[serde(skip)]
    pub(crate) released: Option<Box<Self>>,
}

/// What a run does with one that is stored under its name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Start {
    /// Resume it if nothing that it learns from has changed, and otherwise start afresh.
    #[default]
    Auto,
    /// Go on from its step and its optimizer's state, with whatever has changed.
    Continue,
    /// Set it aside, and start afresh.
    Restart,
}

impl Start {
    pub(crate) fn is_auto(&self) -> bool {
        *self == Self::Auto
    }
}

/// What a run does when no plan fits the GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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
            base_loras: Vec::new(),
            flow: FlowOptions::default(),
            learning_rate: DEFAULT_LORA_LEARNING_RATE,
            seed: 0,
            caption: None,
            trigger: None,
            save_every: None,
            sample_prompts: Vec::new(),
            sample_every: None,
            fallback: Fallback::default(),
            hardware: Hardware::default(),
            full: false,
            prior: Prior::default(),
            pictures: Pictures::default(),
            folders: Vec::new(),
            optimizer: OptimizerOptions::default(),
            schedule: ScheduleOptions::default(),
            loss: LossOptions::default(),
            saving: Saving::default(),
            samples: Samples::default(),
            held_out: HeldOut::default(),
            accumulated: None,
            start: Start::Auto,
            given: None,
            parts: Parts::default(),
            corrections: Vec::new(),
            released: None,
        }
    }

    /// Folds another trainer's batch size and gradient accumulation into one batch.
    pub(crate) fn set_batch(&mut self, micro_batch: usize, accumulation: usize) {
        self.batch = micro_batch.saturating_mul(accumulation);
        self.accumulated = (accumulation > 1).then_some(accumulation);
    }

    /// The learning rate that suits this optimizer and this kind of run. After changing `full` or
    /// `optimizer.kind`, give it to `learning_rate`, unless you have a rate in mind. Prodigy's rate
    /// is a factor on the step that it finds, so no other optimizer's suits it.
    pub fn default_learning_rate(&self) -> f32 {
        match self.optimizer.kind {
            kind if kind.finds_step_size() => 1.0,
            _ if self.full => 1e-5,
            _ => DEFAULT_LORA_LEARNING_RATE,
        }
    }

    /// `data`, if it is named, then the other folders, and last that of any class pictures.
    pub(crate) fn all_pictures(&self) -> Vec<Pictures> {
        let first = Pictures { folder: self.data.clone(), ..self.pictures.clone() };
        let first = (self.data != PathBuf::new()).then_some(first);
        let others = self.folders.iter().map(|folder| folder.apart_from(&self.pictures));
        first.into_iter().chain(others).chain(self.class_folder()).collect()
    }

    pub(crate) fn alpha(&self) -> f32 {
        self.alpha.unwrap_or(self.rank as f32)
    }

    /// `prompt` with the run's trigger, if it has one, in place of `[trigger]`.
    pub(crate) fn as_drawn(&self, prompt: &str) -> String {
        self.trigger.as_ref().map_or(prompt.into(), |trigger| prompt.replace("[trigger]", trigger))
    }

    /// The text of each sample prompt, as it is drawn.
    pub(crate) fn drawn_prompts(&self) -> Vec<String> {
        let own = self.samples.prompts.iter().map(|sample| &sample.prompt);
        self.sample_prompts.iter().chain(own).map(|prompt| self.as_drawn(prompt)).collect()
    }

    pub(crate) fn has_sample_prompts(&self) -> bool {
        !self.sample_prompts.is_empty() || !self.samples.prompts.is_empty()
    }

    /// Whether each sampled step is saved, so that it can be recommended. Whole models are too large.
    pub(crate) fn saves_what_it_scores(&self) -> bool {
        self.samples.score && !self.full
    }

    /// Checks each setting's value, without opening a file.
    pub(crate) fn check_settings(&self) -> Result {
        let Self { saving, samples, held_out, .. } = self;
        if self.steps.is_some() && self.epochs.is_some() {
            return Err(Error::input("both --steps and --epochs are set", "give only one of them"));
        }

        let counts = [
            ("--steps", self.steps),
            ("--epochs", self.epochs),
            ("--save-every", self.save_every),
            ("--sample-every", self.sample_every),
            ("--keep-saves", saving.keep),
            ("saving.keep_epochs", saving.keep_epochs),
            ("saving.every_epochs", saving.every_epochs),
            ("samples.every_epochs", samples.every_epochs),
            ("held_out.every", held_out.every),
            ("held_out.every_epochs", held_out.every_epochs),
        ];
        for (flag, count) in counts {
            check_range(flag, count.unwrap_or(1), 1..=1_000_000_000)?;
        }

        check_range("--batch", self.batch, 1..=4096)?;

        check_range("--rank", self.rank, 1..=1024)?;
        check_positive("--alpha", self.alpha())?;
        check_positive("--lr", self.learning_rate)?;
        check_range("--held-out", held_out.fraction, 0.0..=0.99)?;
        if self.pictures.folder != PathBuf::new() {
            return Err(Error::input(
                "`pictures.folder` is not used",
                "name that folder as `data`",
            ));
        }

        self.folders.iter().chain([&self.pictures]).try_for_each(Pictures::check)?;
        samples.prompts.iter().try_for_each(SamplePrompt::check)?;
        self.optimizer.check()?;
        self.schedule.check()?;
        self.loss.check()?;
        self.adapter.check()?;
        BaseLora::check_all(&self.base_loras)?;
        self.flow.check()
    }

    /// Checks the values, and that nothing needed is missing and that each setting has an effect.
    pub(crate) fn check(&self) -> Result {
        let Self { saving, samples, held_out, .. } = self;
        let missing = [
            (self.model == PathBuf::new(), "no model is named", "add --model"),
            (
                self.sample_every.or(samples.every_epochs).is_some() && !self.has_sample_prompts(),
                "--sample-every has no prompt to draw",
                "add --sample-prompt",
            ),
            (
                samples.score && !self.has_sample_prompts(),
                "--score has no sample pictures to score",
                "add --sample-prompt, and --sample-every",
            ),
            (
                saving.keep.or(saving.keep_epochs).is_some()
                    && self.save_every.or(saving.every_epochs).is_none()
                    && !self.saves_what_it_scores(),
                "--keep-saves has no saves to keep",
                "add --save-every",
            ),
            (
                held_out.every.or(held_out.every_epochs).is_some() && held_out.fraction == 0.0,
                "no pictures are held out to be measured",
                "add --held-out",
            ),
        ];
        if let Some((_, message, remedy)) = missing.into_iter().find(|(is_missing, ..)| *is_missing)
        {
            return Err(Error::input(message, remedy));
        }

        self.check_settings()?;
        self.check_kind()
    }
}
