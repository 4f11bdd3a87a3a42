//! The settings that shape a LoRA, beyond its rank and alpha.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{check_positive, check_range, first_that_holds, marks};
use crate::error::{Error, Result};

/// The default is a plain LoRA of the denoiser's transformers, in kohya's naming.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct AdapterOptions {
    /// Whether CLIP is adapted too.
    pub text: bool,
    /// CLIP's peak learning rate, which implies `text`. `None` is half the denoiser's.
    pub text_learning_rate: Option<f32>,
    /// Adapts the UNet's resnets and samplers too (LoCon), their 3 × 3 kernels at this rank.
    pub conv_rank: Option<usize>,
    /// Those kernels' alpha. `None` is their rank.
    pub conv_alpha: Option<f32>,
    /// Whether each layer also learns a magnitude for each input (DoRA).
    pub dora: bool,
    /// If there are any, only the denoiser's layers whose names contain one of these are adapted.
    pub layers: Vec<String>,
    /// The denoiser's layers whose names contain one of these are not.
    pub skip_layers: Vec<String>,
    /// A LoRA to continue training. It decides the layers, their ranks and their alphas.
    #[serde(with = "marks::optional_path")]
    pub from: Option<PathBuf>,
    /// How the file names its tensors.
    #[serde(serialize_with = "marks::not_learned")]
    pub naming: Naming,
    /// Whether only the text encoders are adapted, and not the denoiser.
    pub text_only: bool,
    /// The peak rate of a second text encoder. `None` is the first one's.
    pub second_text_learning_rate: Option<f32>,
    /// The chance that one of a module's hidden values is dropped.
    pub dropout: f32,
    /// The chance that one of a module's ranks is dropped for a picture.
    pub rank_dropout: f32,
    /// The chance that a whole module is dropped for a picture.
    pub module_dropout: f32,
}

/// How a LoRA file names its tensors.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Naming {
    /// As kohya's trainer does, which every tool loads.
    #[default]
    Kohya,
    /// As diffusers and PEFT do.
    Diffusers,
}

impl AdapterOptions {
    pub(crate) fn dropouts(&self) -> [f32; 3] {
        [self.dropout, self.rank_dropout, self.module_dropout]
    }

    pub(crate) fn trains_text(&self) -> bool {
        self.text || self.text_only || self.text_learning_rate.is_some()
    }

    pub(super) fn check(&self) -> Result {
        for rate in self.dropouts() {
            check_range("the LoRA's dropout", rate, 0.0..=0.99)?;
        }
        check_range(
            "the second text encoder's rate",
            self.second_text_learning_rate.unwrap_or(0.0),
            0.0..=1e30,
        )?;
        check_range("--conv-rank", self.conv_rank.unwrap_or(1), 1..=1024)?;
        check_positive("--conv-alpha", self.conv_alpha.unwrap_or(1.0))?;
        check_positive("--text-lr", self.text_learning_rate.unwrap_or(1.0))?;
        if self.conv_alpha.is_some() && self.conv_rank.is_none() {
            return Err(Error::input(
                "--conv-alpha has no convolutions to scale",
                "add --conv-rank",
            ));
        }

        let shape_flags = [
            ("--text-lora", self.text),
            ("--conv-rank", self.conv_rank.is_some()),
            ("--dora", self.dora),
            ("training only the text encoder", self.text_only),
            ("--layers", !self.layers.is_empty()),
            ("--skip-layers", !self.skip_layers.is_empty()),
        ];
        match first_that_holds(&shape_flags) {
            Some(flag) if self.from.is_some() => Err(Error::input(
                format!("{flag} cannot change the LoRA of --from-lora"),
                format!("leave {flag} out"),
            )),
            _ => Ok(()),
        }
    }
}
