//! Marigold's depth models (Ke et al., 2024), and how Stable Diffusion becomes one.

use std::path::Path;

use super::configs::{self, Config};
use super::{Checkpoint, TensorFile};
use crate::config::Prediction;
use crate::error::{Error, Result};
use crate::layers::{Part, Weight};
use crate::models::{Denoiser, Family, Models, Objective, Spacing};

/// The metadata by which a single file says that it predicts depth. Other UNets have eight inputs too.
pub(super) const TASK: [&str; 2] = ["lorakiln_task", "depth"];
/// The metadata, and the key of `model_index.json`, with the longer side that suits a model.
pub(super) const SIDE: &str = "default_processing_resolution";
pub(super) const PIPELINE: &str = "MarigoldDepthPipeline";

/// How a model asks to be used.
pub struct DepthHabits {
    pub steps: usize,
    /// What a picture's longer side is scaled to.
    pub side: usize,
    /// Whether it is a latent consistency model, which has a sampler of its own.
    pub is_distilled: bool,
}

pub(super) fn is_folder_of_one(folder: &Path) -> bool {
    Config::read(&folder.join("model_index.json")).is_ok_and(|Config { value, .. }| {
        [PIPELINE, "MarigoldPipeline"].iter().any(|name| value["_class_name"] == *name)
            && value["prediction_type"].as_str().is_none_or(|kind| kind == "depth")
    })
}

pub(super) fn is_file_of_one(file: &TensorFile) -> bool {
    file.metadata(TASK[0]) == Some(TASK[1])
}

impl Checkpoint {
    /// Widens the first convolution, and takes Marigold's objective unless the user chose one. A
    /// depth model stays as it is.
    pub fn turn_to_depth(&mut self) -> Result {
        let (architecture, options) = (&mut self.architecture, &self.options);
        let (Denoiser::Unet(unet), Family::Sd1 | Family::Sd2) =
            (&mut architecture.denoiser, architecture.family)
        else {
            let cause = format!("is {}, which cannot learn depth", architecture.family.name());
            return Err(Error::file(&self.path, cause, "choose Stable Diffusion 2 or 1.x"));
        };
        if std::mem::replace(&mut unet.is_depth, true) {
            return Ok(());
        }
        let (schedule, is_velocity) =
            (&mut architecture.schedule, options.prediction.is_none_or(|own| own == Prediction::V));
        schedule.objective = if is_velocity { Objective::Velocity } else { Objective::Noise };
        schedule.zero_snr = options.zero_snr.unwrap_or(is_velocity);
        (schedule.spacing, schedule.guessed) = (Some(Spacing::Trailing), false);
        (architecture.text.is_bare, architecture.text.runs) = (true, 1);
        let first = |models: &Models| {
            let is_first = |weight: &&Weight| weight.name == "conv_in.weight";
            models.denoiser.weights().find(is_first).expect("a UNet starts with it").clone()
        };
        let narrow = first(&std::mem::replace(&mut self.models, Models::new(architecture)));
        if let Some(tensors) = &mut self.tensors {
            tensors.insert(first(&self.models), tensors[&narrow].clone().doubled());
        }
        Ok(())
    }

    pub fn refuse_depth(&self) -> Result {
        match self.architecture.is_depth() {
            true => {
                Err(Error::file(&self.path, "is a depth model", "use it with `lorakiln depth`"))
            }
            false => Ok(()),
        }
    }

    pub fn depth_habits(&self) -> DepthHabits {
        let read = |name: &str| {
            Config::read(&self.path.join(name)).map(|own| own.value).unwrap_or_default()
        };
        let (index, file) = (read("model_index.json"), &self.holder(Part::Denoiser).files[0]);
        let number = |key: &str| index[key].as_u64().map(|own| own as usize);
        DepthHabits {
            steps: number("default_denoising_steps").unwrap_or(4),
            side: number(SIDE)
                .or_else(|| file.metadata(SIDE)?.parse().ok())
                .unwrap_or(self.architecture.resolution),
            is_distilled: read(configs::SCHEDULER)["_class_name"] == "LCMScheduler",
        }
    }
}
