//! The settings of the kinds of run beyond a plain LoRA: full fine-tunes, DreamBooth and depth.

use super::marks;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::adapter::Naming;
use super::check_range;
use super::pictures::Pictures;
use super::train::TrainConfig;
use crate::error::{Error, Result};
use crate::files;

/// Pictures that the base model draws, and that the run trains on so as to keep them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Prior {
    /// They take turns. Without any, nothing is drawn.
    pub class_prompts: Vec<String>,
    /// How many are drawn.
    pub pictures: usize,
    /// Where they are kept. `None` is beside the result.
    #[serde(with = "marks::optional_path")]
    pub folder: Option<PathBuf>,
}

impl Default for Prior {
    fn default() -> Self {
        Self { class_prompts: Vec::new(), pictures: 100, folder: None }
    }
}

impl TrainConfig {
    pub(crate) fn class_folder(&self) -> Option<Pictures> {
        (!self.prior.class_prompts.is_empty()).then(|| Pictures {
            folder: self.prior.folder.clone().unwrap_or_else(|| files::beside(&self.out, "-class")),
            regularization: true,
            flip: self.pictures.flip,
            ..Pictures::default()
        })
    }

    pub(crate) fn is_depth(&self) -> bool {
        self.all_pictures().iter().any(|own| own.depth.is_some())
    }

    /// Refuses what the kind of run has no use for.
    pub(super) fn check_kind(&self) -> Result {
        let Self { adapter, prior, samples, .. } = self;
        let usual = Self::new("", "", "");
        let folders = self.all_pictures();
        let has_class = !prior.class_prompts.is_empty();
        let any = |holds: fn(&Pictures) -> bool| folders.iter().any(holds);
        check_range(
            "--class-pictures",
            prior.pictures,
            prior.class_prompts.len().max(1)..=100_000,
        )?;
        refuse(
            self.full,
            "a full fine-tune",
            &[
                ("--rank", self.rank != usual.rank),
                ("--alpha", self.alpha.is_some()),
                ("--conv-rank", adapter.conv_rank.is_some()),
                ("--dora", adapter.dora),
                ("--layers", !adapter.layers.is_empty()),
                ("--skip-layers", !adapter.skip_layers.is_empty()),
                ("--from-lora", adapter.from.is_some()),
                ("--naming", adapter.naming != Naming::default()),
                ("a LoRA's dropout", adapter.dropouts() != [0.0; 3]),
                ("--quantize", self.model_options.quantize.is_some()),
                ("`saving.metadata`", !self.saving.metadata.is_empty()),
                (
                    "a sample's strength",
                    samples.prompts.iter().any(|own| own.strength.is_some_and(|own| own != 1.0)),
                ),
            ],
        )?;
        refuse(!self.full, "a LoRA", &[("--bf16-weights", self.optimizer.bf16_weights)])?;
        refuse(
            self.optimizer.bf16_weights,
            "bf16 weights",
            &[("--ema", self.optimizer.ema_decay.is_some())],
        )?;
        refuse(
            !has_class,
            "a run without --class-prompt",
            &[
                ("--class-pictures", prior.pictures != usual.prior.pictures),
                ("--class-data", prior.folder.is_some()),
            ],
        )?;
        refuse(
            has_class,
            "a run that draws its own class pictures",
            &[
                ("--reg-data", self.folders.iter().any(|own| own.regularization)),
                (
                    "an empty --class-prompt",
                    prior.class_prompts.iter().any(|own| own.trim().is_empty()),
                ),
            ],
        )?;
        let unused = |own: &Pictures| {
            let usual = Pictures::default();
            (own.depth_unit, own.depth_range) != (usual.depth_unit, usual.depth_range)
        };
        refuse(
            !self.is_depth(),
            "a run without --depth",
            &[("a unit or a range of depth", any(unused))],
        )?;
        refuse(
            self.is_depth(),
            "learning depth",
            &[
                ("--class-prompt", has_class),
                ("a folder without depth maps", any(|own| own.depth.is_none())),
                ("a mask", any(|own| own.masks.is_some() || own.alpha_mask)),
                (
                    "a caption",
                    self.caption.is_some()
                        || any(|own| {
                            [&own.caption, &own.prefix, &own.suffix]
                                .iter()
                                .any(|text| text.is_some())
                        }),
                ),
                ("--trigger", self.trigger.is_some()),
                ("training the text encoder", adapter.trains_text()),
                ("--max-tokens", self.model_options.max_tokens.is_some()),
                (
                    "--sample-prompt",
                    !(self.sample_prompts.is_empty() && samples.prompts.is_empty()),
                ),
            ],
        )
    }
}

fn refuse(applies: bool, kind: &str, settings: &[(&str, bool)]) -> Result {
    match settings.iter().find(|(_, is_set)| applies && *is_set) {
        Some((name, _)) => Err(Error::input(format!("{name} is not for {kind}"), "leave it out")),
        None => Ok(()),
    }
}
