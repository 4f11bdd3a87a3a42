//! The settings of the optimizer and of the learning rate's schedule.

use serde::{Deserialize, Serialize};

use super::{check_positive, check_range, word};
use crate::error::{Error, Result};

/// What is `None` is as in the optimizer's own library.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OptimizerOptions {
    pub kind: OptimizerKind,
    /// Adafactor has only the first, and by default not even that.
    pub beta1: Option<f32>,
    pub beta2: Option<f32>,
    pub epsilon: Option<f32>,
    pub weight_decay: Option<f32>,
    /// The gradient is scaled down to this norm. 0 leaves it.
    pub largest_norm: f32,
    /// Saves and samples use an average of the weights, which keeps this share at each step.
    pub average: Option<f32>,
    /// Whether a full fine-tune's master weights are bf16, rounded at random.
    pub bf16_weights: bool,
    pub adafactor: Adafactor,
    pub prodigy: Prodigy,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OptimizerKind {
    AdamW,
    AdamW8bit,
    Adafactor,
    Lion,
    Prodigy,
}

/// Under transformers' names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Adafactor {
    /// With it, the step's number decides the rate, and the learning rates do not count.
    pub relative_step: bool,
    pub scale_parameter: bool,
    pub warmup_init: bool,
    pub clip_threshold: f32,
    pub decay_rate: f32,
    /// The least size that `scale_parameter` takes a tensor to have.
    pub least_scale: f32,
}

/// Under prodigyopt's names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Prodigy {
    pub beta3: Option<f32>,
    pub decouple: bool,
    pub use_bias_correction: bool,
    pub safeguard_warmup: bool,
    pub d0: f32,
    pub d_coef: f32,
    pub growth_rate: Option<f32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ScheduleOptions {
    /// `None` is a cosine whose rate is never 0.
    pub shape: Option<Shape>,
    /// Steps, or below 1 a share of the run. `None` is 0 with a shape, and a twentieth without.
    pub warm_up: Option<f32>,
    /// For restarts.
    pub cycles: Option<usize>,
    /// For a polynomial.
    pub power: Option<f32>,
    /// For an exponential: the step at which it stops falling, and the share that is left then.
    pub decay_steps: Option<usize>,
    pub final_share: Option<f32>,
}

/// As transformers has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Shape {
    Constant,
    Linear,
    Cosine,
    Restarts,
    Polynomial,
    /// Marigold's.
    Exponential,
}

impl Default for OptimizerOptions {
    fn default() -> Self {
        Self {
            kind: OptimizerKind::AdamW,
            beta1: None,
            beta2: None,
            epsilon: None,
            weight_decay: None,
            largest_norm: 1.0,
            average: None,
            bf16_weights: false,
            adafactor: Adafactor::default(),
            prodigy: Prodigy::default(),
        }
    }
}

/// Unlike transformers', this one heeds the learning rate.
impl Default for Adafactor {
    fn default() -> Self {
        Self {
            relative_step: false,
            scale_parameter: false,
            warmup_init: false,
            clip_threshold: 1.0,
            decay_rate: -0.8,
            least_scale: 1e-3,
        }
    }
}

impl Default for Prodigy {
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

impl OptimizerOptions {
    pub fn betas(&self) -> [f32; 2] {
        let usual = if self.kind == OptimizerKind::Lion { 0.99 } else { 0.999 };
        [self.beta1.unwrap_or(0.9), self.beta2.unwrap_or(usual)]
    }

    pub fn epsilon(&self) -> f32 {
        self.epsilon.unwrap_or(if self.kind == OptimizerKind::Adafactor { 1e-30 } else { 1e-8 })
    }

    pub fn weight_decay(&self) -> f32 {
        let is_adamw = matches!(self.kind, OptimizerKind::AdamW | OptimizerKind::AdamW8bit);
        self.weight_decay.unwrap_or(if is_adamw { 0.01 } else { 0.0 })
    }

    /// With another optimizer, and none of this one's arguments.
    pub fn changed_to(&self, kind: OptimizerKind) -> Self {
        let Self { largest_norm, average, bf16_weights, .. } = *self;
        Self { kind, largest_norm, average, bf16_weights, ..Self::default() }
    }

    /// Every optimizer does, but master weights in bf16 are stepped only on the host.
    pub fn runs_on_gpus(&self) -> bool {
        !self.bf16_weights
    }

    pub(super) fn check(&self) -> Result {
        let Self { kind, adafactor, prodigy, .. } = self;
        for share in [self.beta1, self.beta2, prodigy.beta3, self.average].into_iter().flatten() {
            check_range("a beta or a moving average's decay", share, 0.0..=0.999_999)?;
        }
        check_positive("the optimizer's epsilon", self.epsilon())?;
        check_range("weight decay", self.weight_decay(), 0.0..=100.0)?;
        check_range("the gradient's largest norm", self.largest_norm, 0.0..=1e9)?;
        check_positive("clip_threshold", adafactor.clip_threshold)?;
        check_range("decay_rate", adafactor.decay_rate, -1.0..=0.0)?;
        check_range("least_scale", adafactor.least_scale, 0.0..=1.0)?;
        check_positive("d0", prodigy.d0)?;
        check_positive("d_coef", prodigy.d_coef)?;
        check_range("growth_rate", prodigy.growth_rate.unwrap_or(1.0), 1.0..=f32::MAX)?;
        let idle = [
            (
                "optimizer.adafactor",
                *adafactor != Adafactor::default() && *kind != OptimizerKind::Adafactor,
            ),
            (
                "optimizer.prodigy",
                *prodigy != Prodigy::default() && *kind != OptimizerKind::Prodigy,
            ),
            ("--bf16-weights", self.bf16_weights && *kind == OptimizerKind::Prodigy),
            ("optimizer.beta2", self.beta2.is_some() && *kind == OptimizerKind::Adafactor),
            ("optimizer.epsilon", self.epsilon.is_some() && *kind == OptimizerKind::Lion),
            (
                "warmup_init without relative_step",
                adafactor.warmup_init && !adafactor.relative_step,
            ),
        ];
        match idle.into_iter().find(|(_, is_idle)| *is_idle) {
            Some((name, _)) => {
                Err(Error::input(format!("{name} is not for {}", word(kind)), "leave it out"))
            }
            None => Ok(()),
        }
    }
}

impl ScheduleOptions {
    pub(super) fn check(&self) -> Result {
        check_range("--warm-up", self.warm_up.unwrap_or(0.0), 0.0..=1e9)?;
        check_range("the schedule's cycles", self.cycles.unwrap_or(1), 1..=1_000_000)?;
        check_range("the schedule's final share", self.final_share.unwrap_or(1.0), 1e-9..=1.0)?;
        if (self.decay_steps.is_some() || self.final_share.is_some())
            && self.shape != Some(Shape::Exponential)
        {
            return Err(Error::input(
                "`decay_steps` and `final_share` are for an exponential schedule",
                "add --schedule exponential",
            ));
        }
        check_positive("the schedule's power", self.power.unwrap_or(1.0))
    }
}
