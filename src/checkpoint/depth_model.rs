//! Turns a checkpoint into one of Marigold's depth models, and reads how such a model is used.

use super::Checkpoint;
use crate::autograd::{Part, Weight};
use crate::config::Prediction;
use crate::containers::{JsonConfig, SCHEDULER};
use crate::diffusion::{Objective, Spacing};
use crate::error::{Error, Result};
use crate::families::{Models, depth};

/// The settings that a depth model's files recommend.
pub struct DepthDefaults {
    pub steps: usize,
    /// What a picture's longer side is scaled to.
    pub side: usize,
    /// Whether it is a latent consistency model, which has a sampler of its own.
    pub is_distilled: bool,
}

impl Checkpoint {
    /// Doubles the first convolution's inputs, and takes Marigold's objective unless the user chose
    /// one. A depth model stays as it is.
    pub fn turn_to_depth(&mut self) -> Result {
        let architecture = &mut self.architecture;
        let was_depth = architecture.is_depth();
        if !architecture.networks.turn_to_depth() {
            let cause = format!("is {}, which cannot learn depth", architecture.preset.name);
            return Err(Error::file(&self.path, cause, depth::USE_CAPABLE));
        } else if was_depth {
            return Ok(());
        }
        let is_velocity =
            self.options.prediction.is_none_or(|prediction| prediction == Prediction::V);
        let schedule = &mut architecture.schedule;
        schedule.objective = if is_velocity { Objective::Velocity } else { Objective::Epsilon };
        schedule.zero_snr = self.options.zero_snr.unwrap_or(is_velocity);
        schedule.spacing = Some(Spacing::Trailing);
        schedule.guessed = false;

        let first = |models: &Models| {
            let is_first = |weight: &&Weight| weight.name == depth::FIRST_LAYER;
            models.denoiser.weights().find(is_first).expect("a UNet starts with it").clone()
        };
        let original = first(&self.models);
        self.models = Models::new(architecture);
        if let Some(tensors) = &mut self.tensors {
            tensors.insert(first(&self.models), tensors[&original].clone().doubled());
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

    pub fn depth_defaults(&self) -> DepthDefaults {
        let read = |name: &str| {
            JsonConfig::read(&self.path.join(name)).map(|config| config.value).unwrap_or_default()
        };
        let index = read("model_index.json");
        let file = &self.network(Part::Denoiser).files[0];
        let number = |key: &str| index[key].as_u64().map(|number| number as usize);
        DepthDefaults {
            steps: number("default_denoising_steps").unwrap_or(4),
            side: number(depth::SIDE)
                .or_else(|| file.metadata(depth::SIDE)?.parse().ok())
                .unwrap_or(self.architecture.resolution),
            is_distilled: read(SCHEDULER)["_class_name"] == "LCMScheduler",
        }
    }
}
