//! The settings of the noise and of the loss.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{check_positive, check_range, first_that_holds};
use crate::error::{Error, Result};

/// The noise that pictures get, and how errors count. The default is the plain mean squared error.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct LossOptions {
    /// The loss function.
    pub kind: LossKind,
    /// The error at which Huber's loss turns from a square into a line.
    #[serde(alias = "knee")]
    pub huber_c: f32,
    /// What `huber_c` is multiplied by, unless it follows the SNR.
    #[serde(alias = "knee_scale")]
    pub huber_scale: f32,
    /// How `huber_c` follows the timestep.
    #[serde(alias = "knee_schedule")]
    pub huber_schedule: HuberSchedule,
    /// The weight of regularization pictures' loss.
    #[serde(alias = "prior_weight")]
    pub prior_loss_weight: f32,
    /// The weight of a second loss, which holds the LoRA to what the model predicts without it
    /// (differential output preservation). 0 turns it off.
    pub preservation: f32,
    /// What takes the trigger's place in the captions of that loss. `None` empties them.
    pub preservation_class: Option<String>,
    /// The weight of the loss where a mask is black.
    pub mask_floor: f32,
    /// Whether each picture's mask is scaled to a mean of 1.
    pub normalize_masks: bool,
    /// Noise that is in the input and not in the target.
    #[serde(alias = "input_noise")]
    pub input_perturbation: f32,
    /// Whether each picture gets a random share of that noise.
    #[serde(alias = "random_input_noise")]
    pub random_input_perturbation: bool,

    /// Min-SNR weighting's gamma. Not for flow matching.
    pub min_snr: Option<f32>,
    /// Whether the loss is weighted by debiased estimation. Not for flow matching.
    pub debiased: bool,
    /// Weights v-prediction's loss as the noise's would be.
    #[serde(alias = "v_like_noise")]
    pub scale_v_pred_loss: bool,
    /// The strength of noise that shifts each channel as a whole.
    pub noise_offset: f32,
    /// Whether each picture gets a random share of that offset.
    #[serde(alias = "random_offset")]
    pub random_noise_offset: bool,
    /// Adds to the offset this much of each channel's mean.
    #[serde(alias = "adaptive_offset")]
    pub adaptive_noise_scale: f32,
    /// How many coarser levels of noise are added. Not for flow matching.
    #[serde(alias = "multires_levels")]
    pub multires_iterations: usize,
    /// What each level's strength is multiplied by, against the level before.
    pub multires_discount: f32,
    /// The discount at the last timestep, of noise whose coarse levels fade with the timestep.
    /// `None` is 0.9 for depth.
    pub annealed_noise: Option<f32>,
    /// The timesteps that are trained: from the first up to, and without, the second. Flow
    /// matching squeezes its draw between them, and shifts it afterwards.
    pub timesteps: [usize; 2],
    /// The end of the timesteps that is drawn more often.
    pub timestep_bias: Option<TimestepBias>,

    /// How the loss is weighted by the share of noise, for flow matching.
    pub weighting: Option<Weighting>,
    /// The guidance scale that a guidance-distilled model is given during training.
    pub guidance: f32,
    /// Whether such a model is trained without its embedding of the guidance, as Flex.1 should be.
    pub bypass_guidance: bool,
}

/// The loss function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum LossKind {
    /// The squared error.
    L2,
    /// The absolute error.
    L1,
    /// The pseudo-Huber loss: a square near 0, and a line beyond `huber_c`.
    Huber,
    /// The same, divided by `huber_c`.
    SmoothL1,
}

/// How `huber_c` follows the timestep.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum HuberSchedule {
    /// It is the same at every timestep.
    Constant,
    /// It falls from 1 at the first timestep to its value at the last.
    Exponential,
    /// It falls from 1 to its value as the signal-to-noise ratio does.
    Snr,
}

/// The end that cubic sampling favours (Mou et al., 2023). Half of the draws fall in its eighth.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum TimestepBias {
    /// Much noise, where a picture's layout is decided.
    HighNoise,
    /// Little noise, where its texture is.
    LowNoise,
}

/// Weights of the loss by the share of noise, σ. The first two are from Esser et al., 2024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Weighting {
    /// 1 ÷ σ²
    SigmaSqrt,
    /// Most in the middle, as a cosine schedule would visit it.
    Cosmap,
    /// σ
    Sigma,
    /// A bell that is 0 at both ends, with a mean of 1.
    Bell,
    /// That bell, held at its peak wherever σ is below a half.
    HalfBell,
    /// The curve that ai-toolkit measured on Flex.1. It rises from 0.44 to 1.53 at σ = 0.86.
    Empirical,
}

impl Default for LossOptions {
    fn default() -> Self {
        Self {
            kind: LossKind::L2,
            huber_c: 0.1,
            huber_scale: 1.0,
            huber_schedule: HuberSchedule::Snr,
            prior_loss_weight: 1.0,
            preservation: 0.0,
            preservation_class: None,
            mask_floor: 0.0,
            normalize_masks: false,
            input_perturbation: 0.0,
            random_input_perturbation: false,
            min_snr: None,
            debiased: false,
            scale_v_pred_loss: false,
            noise_offset: 0.0,
            random_noise_offset: false,
            adaptive_noise_scale: 0.0,
            multires_iterations: 0,
            multires_discount: 0.3,
            annealed_noise: None,
            timesteps: [0, 1000],
            timestep_bias: None,
            weighting: None,
            guidance: 1.0,
            bypass_guidance: false,
        }
    }
}

impl LossOptions {
    pub(crate) fn preserves(&self) -> bool {
        self.preservation > 0.0
    }

    /// Turns on annealed noise, as Marigold does, unless multi-resolution noise is already set.
    pub(crate) fn anneal_by_default(&mut self) {
        if self.annealed_noise.is_none() && self.multires_iterations == 0 {
            self.annealed_noise = Some(0.9);
        }
    }

    pub(super) fn check(&self) -> Result {
        check_range("`loss.annealed_noise`", self.annealed_noise.unwrap_or(0.0), 0.0..=1.0)?;
        if self.annealed_noise.is_some_and(|discount| discount > 0.0)
            && self.multires_iterations > 0
        {
            return Err(Error::input(
                "`loss.annealed_noise` and `loss.multires_iterations` are two kinds of noise",
                "leave one of them out",
            ));
        }
        check_range("`loss.huber_c`", self.huber_c, 1e-6..=1e3)?;
        check_range("`loss.huber_scale`", self.huber_scale, 1e-3..=1e3)?;
        check_range("`loss.prior_loss_weight`", self.prior_loss_weight, 0.0..=1e3)?;
        check_range("`loss.preservation`", self.preservation, 0.0..=1e3)?;
        check_range("`loss.mask_floor`", self.mask_floor, 0.0..=1.0)?;
        check_range("`loss.input_perturbation`", self.input_perturbation, 0.0..=10.0)?;
        check_positive("--min-snr", self.min_snr.unwrap_or(1.0))?;
        check_range("--noise-offset", self.noise_offset, 0.0..=10.0)?;
        check_range("`loss.adaptive_noise_scale`", self.adaptive_noise_scale, -10.0..=10.0)?;
        check_range("`loss.multires_iterations`", self.multires_iterations, 0..=100)?;
        check_range("the discount of multi-resolution noise", self.multires_discount, 0.0..=1.0)?;
        check_range("the last timestep", self.timesteps[1], 1..=1000)?;
        check_range("the first timestep", self.timesteps[0], 0..=self.timesteps[1] - 1)?;
        check_range("the training guidance", self.guidance, 0.0..=100.0)
    }

    /// Refuses what would have no effect on the model called `name`.
    pub(crate) fn check_for(
        &self,
        name: &str,
        is_flow: bool,
        is_velocity: bool,
        is_classifier_free: bool,
    ) -> Result {
        let has_huber_c = matches!(self.kind, LossKind::Huber | LossKind::SmoothL1);
        let misplaced = [
            ("min_snr", self.min_snr.is_some() && is_flow),
            ("debiased", self.debiased && is_flow),
            ("scale_v_pred_loss", self.scale_v_pred_loss && !is_velocity),
            ("multires_iterations", self.multires_iterations > 0 && is_flow),
            ("annealed_noise", self.annealed_noise.is_some() && is_flow),
            ("huber_schedule", has_huber_c && self.huber_schedule == HuberSchedule::Snr && is_flow),
            ("weighting", self.weighting.is_some() && !is_flow),
            ("guidance", self.guidance != 1.0 && is_classifier_free),
            ("bypass_guidance", self.bypass_guidance && is_classifier_free),
        ];
        match first_that_holds(&misplaced) {
            Some("huber_schedule") => Err(Error::input(
                format!("{name} has no SNR for `huber_c` to follow"),
                "add --set loss.huber_schedule=exponential",
            )),
            Some(key) => Err(Error::input(
                format!("`loss.{key}` is not for this {name} model"),
                "leave it out",
            )),
            None => Ok(()),
        }
    }
}
