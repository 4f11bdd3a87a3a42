//! The settings of the kinds of run beyond a plain LoRA: full fine-tunes, DreamBooth and depth.

use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::adapter::Naming;
use super::pictures::Pictures;
use super::train::TrainConfig;
use super::{check_range, marks, refuse_for};
use crate::error::{Error, Result};
use crate::files;

/// DreamBooth's prior preservation: the base model draws pictures of the subject's class, and the
/// run trains on them too, so that the model does not forget the class.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct Prior {
    /// The prompts, which are used in turn. Without any, nothing is drawn.
    pub class_prompts: Vec<String>,
    /// How many are drawn.
    pub pictures: usize,
    /// Where they are kept. `None` is beside the result.
    #[serde(with = "marks::optional_path")]
    #[schemars(with = "Option<PathBuf>")]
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
            folder: self.prior.folder.clone().unwrap_or_else(|| self.default_class_folder()),
            regularization: true,
            flip: self.pictures.flip,
            ..Pictures::default()
        })
    }

    /// A run that was set aside shares it with the run that has its name now.
    fn default_class_folder(&self) -> PathBuf {
        let beside = files::beside(&self.out, "-class");
        let name = beside.file_name().and_then(|name| name.to_str()).filter(|_| !beside.exists());
        name.map_or(beside.clone(), |name| beside.with_file_name(files::run::without_old(name)))
    }

    pub(crate) fn is_depth(&self) -> bool {
        self.all_pictures().iter().any(|folder| folder.depth.is_some())
    }

    /// Refuses what the kind of run has no use for.
    pub(super) fn check_kind(&self) -> Result {
        let min_pictures = self.prior.class_prompts.len().max(1);
        check_range("--class-pictures", self.prior.pictures, min_pictures..=100_000)?;
        self.check_full()?;
        self.check_prior()?;
        self.check_preservation()?;
        self.check_depth()
    }

    fn check_full(&self) -> Result {
        let Self { adapter, optimizer, samples, .. } = self;
        if !self.full {
            return refuse_for("a LoRA", &[("--bf16-weights", optimizer.bf16_weights)]);
        }

        let default = Self::new("", "", "");
        let mut strengths = samples.prompts.iter().filter_map(|prompt| prompt.strength);
        refuse_for(
            "a full fine-tune",
            &[
                ("--rank", self.rank != default.rank),
                ("--alpha", self.alpha.is_some()),
                ("--conv-rank", adapter.conv_rank.is_some()),
                ("--dora", adapter.dora),
                ("--adapter", adapter.kind != default.adapter.kind),
                ("--train-norms", adapter.norms),
                ("--preset", adapter.preset.is_some()),
                ("`adapter.groups`", !adapter.groups.is_empty()),
                ("--from-lora", adapter.from.is_some()),
                ("--naming", adapter.naming == Naming::Diffusers),
                ("a LoRA's dropout", adapter.dropouts() != [0.0; 3]),
                ("--quantize", self.model_options.quantize.is_some()),
                ("`saving.metadata`", !self.saving.metadata.is_empty()),
                ("a sample's strength", strengths.any(|strength| strength != 1.0)),
            ],
        )?;
        refuse_for(
            "bf16 weights",
            &[("--ema", optimizer.bf16_weights && optimizer.ema_decay.is_some())],
        )
    }

    fn check_prior(&self) -> Result {
        let Prior { class_prompts, pictures, folder } = &self.prior;
        if class_prompts.is_empty() {
            return refuse_for(
                "a run without --class-prompt",
                &[
                    ("--class-pictures", *pictures != Prior::default().pictures),
                    ("--class-data", folder.is_some()),
                ],
            );
        }

        let has_regularization = self.folders.iter().any(|folder| folder.regularization);
        let has_empty_prompt = class_prompts.iter().any(|prompt| prompt.trim().is_empty());
        refuse_for(
            "a run that draws its own class pictures",
            &[("--reg-data", has_regularization), ("an empty --class-prompt", has_empty_prompt)],
        )
    }

    fn check_preservation(&self) -> Result {
        let has_class = self.loss.preservation_class.is_some();
        if !self.loss.preserves() {
            let unused = [("`loss.preservation_class`", has_class)];
            return refuse_for("a run without `loss.preservation`", &unused);
        }
        if has_class && self.trigger.as_deref().is_none_or(|trigger| trigger.trim().is_empty()) {
            return Err(Error::input(
                "output preservation has no trigger to replace with its class",
                "add --trigger",
            ));
        }
        let kind = if self.full { "a full fine-tune" } else { "learning depth" };
        refuse_for(kind, &[("`loss.preservation`", self.full || self.is_depth())])
    }

    fn check_depth(&self) -> Result {
        let folders = self.all_pictures();
        if !self.is_depth() {
            let default = Pictures::default();
            let has_depth_settings = folders.iter().any(|folder| {
                folder.depth_unit != default.depth_unit || folder.depth_range != default.depth_range
            });
            return refuse_for(
                "a run without --depth",
                &[("a unit or a range of depth", has_depth_settings)],
            );
        }

        let lacks_maps = folders.iter().any(|folder| folder.depth.is_none());
        let has_folder_caption = folders.iter().any(|folder| {
            folder.caption.is_some() || folder.prefix.is_some() || folder.suffix.is_some()
        });
        refuse_for(
            "learning depth",
            &[
                ("--class-prompt", !self.prior.class_prompts.is_empty()),
                ("a folder without depth maps", lacks_maps),
                ("a mask", folders.iter().any(Pictures::has_masks)),
                ("a caption", self.caption.is_some() || has_folder_caption),
                ("--trigger", self.trigger.is_some()),
                ("training the text encoder", self.adapter.trains_text()),
                ("--max-tokens", self.model_options.max_tokens.is_some()),
                ("--sample-prompt", self.has_sample_prompts()),
            ],
        )
    }
}
