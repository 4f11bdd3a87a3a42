//! The settings of the noise and of the loss.

use serde::{Deserialize, Serialize};

use super::{check_positive, check_range};
use crate::error::{Error, Result};

/// The default is the plain mean squared error.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LossOptions {
    pub kind: LossKind,
    /// Where Huber's loss turns from a square into a line, and how that follows the timestep.
    pub knee: f32,
    pub knee_scale: f32,
    pub knee_schedule: KneeSchedule,
    /// For regularization pictures.
    pub prior_weight: f32,
    /// Noise that is in the input and not in the target.
    pub input_noise: f32,
    /// Whether each picture gets a random share of it.
    pub random_input_noise: bool,

    // For Stable Diffusion.
    pub min_snr: Option<f32>,
    pub debiased: bool,
    /// Weights v-prediction's loss as the noise's would be.
    pub v_like_noise: bool,
    pub noise_offset: f32,
    pub random_offset: bool,
    /// Adds to the offset this much of each channel's mean.
    pub adaptive_offset: f32,
    pub multires_levels: usize,
    pub multires_discount: f32,
    /// The discount at the last timestep, of noise whose coarse levels fade with the timestep.
    /// `None` is 0.9 for depth.
    pub annealed_noise: Option<f32>,
    /// From the first up to, and without, the second.
    pub timesteps: [usize; 2],

    // For FLUX.
    pub weighting: Option<Weighting>,
    /// What FLUX dev is told while it trains.
    pub guidance: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LossKind {
    L2,
    L1,
    Huber,
    SmoothL1,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum KneeSchedule {
    Constant,
    Exponential,
    Snr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Weighting {
    SigmaSqrt,
    Cosmap,
}

impl Default for LossOptions {
    fn default() -> Self {
        Self {
            kind: LossKind::L2,
            knee: 0.1,
            knee_scale: 1.0,
            knee_schedule: KneeSchedule::Snr,
            prior_weight: 1.0,
            input_noise: 0.0,
            random_input_noise: false,
            min_snr: None,
            debiased: false,
            v_like_noise: false,
            noise_offset: 0.0,
            random_offset: false,
            adaptive_offset: 0.0,
            multires_levels: 0,
            multires_discount: 0.3,
            annealed_noise: None,
            timesteps: [0, 1000],
            weighting: None,
            guidance: 1.0,
        }
    }
}

impl LossOptions {
    /// As Marigold does, unless other noise was asked for.
    pub fn anneal_by_default(&mut self) {
        self.annealed_noise = self.annealed_noise.or((self.multires_levels == 0).then_some(0.9));
    }

    pub(super) fn check(&self) -> Result {
        check_range("`loss.annealed_noise`", self.annealed_noise.unwrap_or(0.0), 0.0..=1.0)?;
        if self.annealed_noise.is_some_and(|own| own > 0.0) && self.multires_levels > 0 {
            return Err(Error::input(
                "`loss.annealed_noise` and `loss.multires_levels` are two kinds of noise",
                "leave one of them out",
            ));
        }
        check_range("Huber's knee", self.knee, 1e-6..=1e3)?;
        check_range("the scale of Huber's knee", self.knee_scale, 1e-3..=1e3)?;
        check_range("the prior's weight", self.prior_weight, 0.0..=1e3)?;
        check_range("the input's noise", self.input_noise, 0.0..=10.0)?;
        check_positive("--min-snr", self.min_snr.unwrap_or(1.0))?;
        check_range("--noise-offset", self.noise_offset, 0.0..=10.0)?;
        check_range("the adaptive offset", self.adaptive_offset, -10.0..=10.0)?;
        check_range("the levels of multi-resolution noise", self.multires_levels, 0..=100)?;
        check_range("the discount of multi-resolution noise", self.multires_discount, 0.0..=1.0)?;
        check_range("the last timestep", self.timesteps[1], 1..=1000)?;
        check_range("the first timestep", self.timesteps[0], 0..=self.timesteps[1] - 1)?;
        check_range("the training guidance", self.guidance, 0.0..=100.0)
    }

    /// Refuses what would have no effect on FLUX, or on Stable Diffusion with its objective.
    pub fn check_for(&self, name: &str, is_flux: bool, is_velocity: bool) -> Result {
        let has_knee = matches!(self.kind, LossKind::Huber | LossKind::SmoothL1);
        let misplaced = [
            ("min_snr", self.min_snr.is_some() && is_flux),
            ("debiased", self.debiased && is_flux),
            ("v_like_noise", self.v_like_noise && !is_velocity),
            ("noise_offset", self.noise_offset > 0.0 && is_flux),
            ("multires_levels", self.multires_levels > 0 && is_flux),
            ("annealed_noise", self.annealed_noise.is_some() && is_flux),
            ("timesteps", self.timesteps != [0, 1000] && is_flux),
            ("knee_schedule", has_knee && self.knee_schedule == KneeSchedule::Snr && is_flux),
            ("weighting", self.weighting.is_some() && !is_flux),
            ("guidance", self.guidance != 1.0 && !is_flux),
        ];
        match misplaced.into_iter().find(|(_, is_misplaced)| *is_misplaced) {
            Some(("knee_schedule", _)) => Err(Error::input(
                format!("{name} has no SNR for Huber's knee to follow"),
                "add --set loss.knee_schedule=exponential",
            )),
            Some((key, _)) => Err(Error::input(
                format!("`loss.{key}` is not for this {name} model"),
                "leave it out",
            )),
            None => Ok(()),
        }
    }
}
