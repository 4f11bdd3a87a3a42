//! The settings that only one optimizer takes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::{check_positive, check_range};
use crate::error::Result;

/// Adafactor's settings, under transformers' names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct AdafactorOptions {
    /// With it, the step's number decides the rate, and the learning rates do not count.
    pub relative_step: bool,
    /// Whether each tensor's step is scaled by its root mean square.
    pub scale_parameter: bool,
    /// Whether a relative step rises from 0.
    pub warmup_init: bool,
    /// The most that the root mean square of an update may be.
    pub clip_threshold: f32,
    /// The power of the step's number by which the second moment forgets.
    pub decay_rate: f32,
    /// The least size that `scale_parameter` takes a tensor to have.
    #[serde(alias = "least_scale")]
    pub min_parameter_scale: f32,
}

/// Prodigy's settings, under prodigyopt's names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct ProdigyOptions {
    /// The decay of its estimate of the step size. `None` is the root of `beta2`.
    pub beta3: Option<f32>,
    /// Whether weight decay is applied to the weights, and not added to the gradient.
    pub decouple: bool,
    /// Whether Adam's bias correction is applied.
    pub use_bias_correction: bool,
    /// Whether the estimate ignores the learning rate, which suits a warmup.
    pub safeguard_warmup: bool,
    /// The first estimate of the step size.
    pub d0: f32,
    /// What the estimate is multiplied by.
    pub d_coef: f32,
    /// The most that the estimate may grow by in a step. `None` is no limit.
    pub growth_rate: Option<f32>,
}

/// Schedule-free AdamW's settings, under schedulefree's names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct ScheduleFreeOptions {
    /// The power of a step's number in its weight in the average.
    pub r: f32,
    /// The power of the greatest rate so far in that weight.
    pub weight_lr_power: f32,
}

/// Schedule-free Prodigy's settings, under prodigy-plus-schedule-free's names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct ProdigyPlusOptions {
    /// The decay of its estimate of the step size. `None` is the root of `beta2`.
    pub beta3: Option<f32>,
    /// Whether weight decay is multiplied by the step size.
    pub weight_decay_by_lr: bool,
    /// The first estimate of the step size.
    pub d0: f32,
    /// What the estimate is multiplied by.
    pub d_coef: f32,
    /// Whether the estimate takes at least four steps to double.
    pub d_limiter: bool,
    /// The step from which the estimate stays as it is. 0 is never.
    pub prodigy_steps: usize,
    /// How closely the average follows the latest steps. 0 is the plain average.
    pub schedulefree_c: f32,
    /// Whether each network, and each rate within it, has its own estimate.
    pub split_groups: bool,
    /// Whether all groups then step by the harmonic mean of those estimates.
    pub split_groups_mean: bool,
    /// Whether the second moment of a large tensor is factored into rows and columns.
    pub factored: bool,
    /// Whether the first steps are damped, as in RAdam.
    pub use_bias_correction: bool,
    /// Whether a large update is scaled down, as in StableAdamW.
    pub use_stableadamw: bool,
    /// Whether an arctangent replaces the division and its epsilon. The library's `eps=None`.
    pub use_atan2: bool,
    /// Whether the step size is estimated by the library's SPEED rule.
    pub use_speed: bool,
    /// Whether a weight moves only where that agrees with its update.
    pub use_cautious: bool,
    /// Whether a weight always moves in the direction of its update.
    pub use_grams: bool,
    /// Whether the second moment that divides a gradient is that of the step before.
    pub use_adopt: bool,
    /// Whether a tensor's update is made orthogonal to its weights.
    pub use_orthograd: bool,
}

/// CAME's settings.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct CameOptions {
    /// The decay of its measure of how unsteady the updates are.
    pub beta3: f32,
    /// What keeps that measure from 0.
    pub instability_epsilon: f32,
    /// The most that the root mean square of an update may be.
    pub clip_threshold: f32,
}

/// The settings of D-Adaptation's Adam, under dadaptation's names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct DAdaptOptions {
    /// Whether weight decay is applied to the weights, and not added to the gradient.
    pub decouple: bool,
    /// Whether Adam's bias correction is applied.
    pub use_bias_correction: bool,
    /// The first estimate of the step size.
    pub d0: f32,
    /// The most that the estimate may grow by in a step. `None` is no limit.
    pub growth_rate: Option<f32>,
}

/// Unlike the defaults of transformers, these use the learning rate.
impl Default for AdafactorOptions {
    fn default() -> Self {
        Self {
            relative_step: false,
            scale_parameter: false,
            warmup_init: false,
            clip_threshold: 1.0,
            decay_rate: -0.8,
            min_parameter_scale: 1e-3,
        }
    }
}

impl Default for ProdigyOptions {
    fn default() -> Self {
        Self {
            beta3: None,
            decouple: true,
            use_bias_correction: false,
            safeguard_warmup: false,
            d0: 1e-6,
            d_coef: 1.0,
            growth_rate: None,
        }
    }
}

impl Default for ScheduleFreeOptions {
    fn default() -> Self {
        Self { r: 0.0, weight_lr_power: 2.0 }
    }
}

impl Default for ProdigyPlusOptions {
    fn default() -> Self {
        Self {
            beta3: None,
            weight_decay_by_lr: true,
            d0: 1e-6,
            d_coef: 1.0,
            d_limiter: true,
            prodigy_steps: 0,
            schedulefree_c: 0.0,
            split_groups: true,
            split_groups_mean: false,
            factored: true,
            use_bias_correction: false,
            use_stableadamw: true,
            use_atan2: false,
            use_speed: false,
            use_cautious: false,
            use_grams: false,
            use_adopt: false,
            use_orthograd: false,
        }
    }
}

impl Default for CameOptions {
    fn default() -> Self {
        Self { beta3: 0.9999, instability_epsilon: 1e-16, clip_threshold: 1.0 }
    }
}

impl Default for DAdaptOptions {
    fn default() -> Self {
        Self { decouple: false, use_bias_correction: false, d0: 1e-6, growth_rate: None }
    }
}

impl AdafactorOptions {
    pub(super) fn check(&self) -> Result {
        check_positive("clip_threshold", self.clip_threshold)?;
        check_range("decay_rate", self.decay_rate, -1.0..=0.0)?;
        check_range("min_parameter_scale", self.min_parameter_scale, 0.0..=1.0)
    }
}

impl ProdigyOptions {
    pub(super) fn check(&self) -> Result {
        check_positive("d0", self.d0)?;
        check_positive("d_coef", self.d_coef)?;
        check_range("growth_rate", self.growth_rate.unwrap_or(1.0), 1.0..=f32::MAX)
    }
}

impl ScheduleFreeOptions {
    pub(super) fn check(&self) -> Result {
        check_range("`optimizer.schedule_free.r`", self.r, 0.0..=10.0)?;
        check_range("weight_lr_power", self.weight_lr_power, 0.0..=10.0)
    }
}

impl ProdigyPlusOptions {
    pub(super) fn check(&self) -> Result {
        check_positive("d0", self.d0)?;
        check_positive("d_coef", self.d_coef)?;
        check_range("schedulefree_c", self.schedulefree_c, 0.0..=1e9)
    }
}

impl CameOptions {
    pub(super) fn check(&self) -> Result {
        check_positive("instability_epsilon", self.instability_epsilon)?;
        check_positive("clip_threshold", self.clip_threshold)
    }
}

impl DAdaptOptions {
    pub(super) fn check(&self) -> Result {
        check_positive("d0", self.d0)?;
        check_range("growth_rate", self.growth_rate.unwrap_or(1.0), 1.0..=f32::MAX)
    }
}
