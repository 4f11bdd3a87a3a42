//! The settings of the learning rate's schedule.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::{check_positive, check_range, word};
use crate::error::{Error, Result};

/// How the learning rate changes over the run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct ScheduleOptions {
    /// `None` is a cosine whose rate is never 0, or for a schedule-free optimizer a constant.
    pub shape: Option<LrSchedule>,
    /// Steps, or below 1 a share of the run. `None` is 0 with a shape, and a twentieth without.
    #[serde(alias = "warm_up")]
    pub warmup: Option<f32>,
    /// For restarts: the number of cycles. For a cosine with a floor: the number of half waves.
    pub cycles: Option<usize>,
    /// For a polynomial: its power.
    pub power: Option<f32>,
    /// For an exponential: the step at which it stops falling.
    pub decay_steps: Option<usize>,
    /// For a shape that has a floor, or a ramp: the share of the peak rate that it ends at.
    #[serde(alias = "final_share")]
    pub final_lr_ratio: Option<f32>,
    /// For a ramp: the share of the peak rate that it starts at.
    pub first_lr_ratio: Option<f32>,
    /// For a stable rate with a decay: the steps of the decay, or below 1 a share of the run.
    pub cooldown: Option<f32>,
    /// For PyTorch's cosines: the steps of one fall. For an inverse root: its timescale.
    pub period: Option<usize>,
    /// For warm restarts: how many times longer each fall is than the one before.
    pub period_factor: Option<usize>,
    /// For PyTorch's cosines: the rate that they fall to.
    pub min_lr: Option<f32>,
    /// In a full fine-tune, the text encoders are trained for only this many steps.
    pub stop_text: Option<usize>,
}

/// The shapes of the learning rate after its warmup. Unless another is named, they are transformers'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum LrSchedule {
    /// It stays at its peak.
    Constant,
    /// It falls evenly to 0.
    Linear,
    /// It falls along half a cosine.
    Cosine,
    /// It falls along half a cosine in each of `cycles` cycles.
    Restarts,
    /// It falls as a `power` of what is left of the run.
    Polynomial,
    /// It falls by one factor at each step, as in Marigold.
    Exponential,
    /// PyTorch's `CosineAnnealingLR`: it falls for a `period`, rises for the next, and so on.
    Annealing,
    /// PyTorch's `CosineAnnealingWarmRestarts`: it falls for a `period`, and jumps back.
    WarmRestarts,
    /// It falls along a cosine to `final_lr_ratio`.
    CosineFloor,
    /// It falls as the inverse of the root of the step's number.
    InverseSqrt,
    /// It stays at its peak, and falls along a cosine in the last steps.
    StableDecay,
    /// PyTorch's `LinearLR`: it goes evenly from `first_lr_ratio` to `final_lr_ratio`.
    Ramp,
}

impl ScheduleOptions {
    pub(in crate::config) fn check(&self) -> Result {
        check_range("--warm-up", self.warmup.unwrap_or(0.0), 0.0..=1e9)?;
        check_range("the schedule's cycles", self.cycles.unwrap_or(1), 1..=1_000_000)?;
        check_positive("the schedule's power", self.power.unwrap_or(1.0))?;
        // An exponential cannot reach 0.
        let least = if self.shape == Some(LrSchedule::Exponential) { 1e-9 } else { 0.0 };
        check_range("`schedule.final_lr_ratio`", self.final_lr_ratio.unwrap_or(1.0), least..=1.0)?;
        check_range("`schedule.first_lr_ratio`", self.first_lr_ratio.unwrap_or(1.0), 0.0..=1.0)?;
        check_range("`schedule.cooldown`", self.cooldown.unwrap_or(0.0), 0.0..=1e9)?;
        check_range("`schedule.period`", self.period.unwrap_or(1), 1..=1 << 31)?;
        check_range("`schedule.period_factor`", self.period_factor.unwrap_or(1), 1..=1000)?;
        check_range("`schedule.min_lr`", self.min_lr.unwrap_or(0.0), 0.0..=1e9)?;
        self.check_use()
    }

    /// Refuses what its shape has no use for.
    fn check_use(&self) -> Result {
        use LrSchedule::*;
        let settings: [(&str, bool, &[LrSchedule]); 7] = [
            ("decay_steps", self.decay_steps.is_some(), &[Exponential]),
            (
                "final_lr_ratio",
                self.final_lr_ratio.is_some(),
                &[Exponential, CosineFloor, StableDecay, Ramp],
            ),
            ("first_lr_ratio", self.first_lr_ratio.is_some(), &[Ramp]),
            ("cooldown", self.cooldown.is_some(), &[StableDecay]),
            ("period", self.period.is_some(), &[Annealing, WarmRestarts, InverseSqrt]),
            ("period_factor", self.period_factor.is_some(), &[WarmRestarts]),
            ("min_lr", self.min_lr.is_some(), &[Annealing, WarmRestarts]),
        ];
        for (key, is_set, shapes) in settings {
            if is_set && !self.shape.is_some_and(|shape| shapes.contains(&shape)) {
                let shapes = Vec::from_iter(shapes.iter().map(word)).join(" or ");
                return Err(Error::input(
                    format!("`schedule.{key}` is not for this schedule"),
                    format!("add --schedule {shapes}, or leave it out"),
                ));
            }
        }
        Ok(())
    }
}
