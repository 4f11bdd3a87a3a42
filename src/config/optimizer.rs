//! The settings of the optimizer and of the learning rate's schedule.

use serde::{Deserialize, Serialize};

use super::{check_positive, check_range, refuse_for, word};
use crate::error::{Error, Result};

/// The optimizer. A field that is `None` has the default of the optimizer's Python library.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct OptimizerOptions {
    /// Which optimizer. Prodigy wants another rate: see
    /// [`TrainConfig::default_learning_rate`](super::TrainConfig::default_learning_rate).
    pub kind: OptimizerKind,
    /// The decay of the first moment. By default Adafactor keeps none.
    pub beta1: Option<f32>,
    /// The decay of the second moment. Adafactor has `decay_rate` instead.
    pub beta2: Option<f32>,
    /// What keeps a step's divisor from 0. Lion has none.
    pub epsilon: Option<f32>,
    /// Decoupled weight decay.
    pub weight_decay: Option<f32>,
    /// Gradient clipping: the gradient is scaled down to this norm. 0 turns it off.
    #[serde(alias = "largest_norm")]
    pub max_grad_norm: f32,
    /// Saves and samples use an EMA of the weights, with this decay.
    #[serde(alias = "average")]
    pub ema_decay: Option<f32>,
    /// Whether a full fine-tune's master weights are bf16, with stochastic rounding.
    pub bf16_weights: bool,
    /// What only Adafactor takes.
    pub adafactor: AdafactorOptions,
    /// What only Prodigy takes.
    pub prodigy: ProdigyOptions,
}

/// The optimizers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum OptimizerKind {
    /// AdamW, as in PyTorch.
    AdamW,
    /// AdamW with its moments in 8 bits.
    AdamW8bit,
    /// Adafactor, whose second moment is factored into rows and columns.
    Adafactor,
    /// Lion, which follows the sign of its momentum.
    Lion,
    /// Prodigy, which finds its own step size.
    Prodigy,
}

/// Adafactor's settings, under transformers' names.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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

/// How the learning rate changes over the run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ScheduleOptions {
    /// `None` is a cosine whose rate is never 0.
    pub shape: Option<LrSchedule>,
    /// Steps, or below 1 a share of the run. `None` is 0 with a shape, and a twentieth without.
    #[serde(alias = "warm_up")]
    pub warmup: Option<f32>,
    /// For restarts: the number of cycles.
    pub cycles: Option<usize>,
    /// For a polynomial: its power.
    pub power: Option<f32>,
    /// For an exponential: the step at which it stops falling.
    pub decay_steps: Option<usize>,
    /// For an exponential: the share of the peak rate that is left then.
    #[serde(alias = "final_share")]
    pub final_lr_ratio: Option<f32>,
}

/// The shapes of the learning rate after its warmup, as transformers has them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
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
}

impl Default for OptimizerOptions {
    fn default() -> Self {
        Self {
            kind: OptimizerKind::AdamW,
            beta1: None,
            beta2: None,
            epsilon: None,
            weight_decay: None,
            max_grad_norm: 1.0,
            ema_decay: None,
            bf16_weights: false,
            adafactor: AdafactorOptions::default(),
            prodigy: ProdigyOptions::default(),
        }
    }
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

impl OptimizerOptions {
    pub(crate) fn betas(&self) -> [f32; 2] {
        let default_beta2 = if self.kind == OptimizerKind::Lion { 0.99 } else { 0.999 };
        [self.beta1.unwrap_or(0.9), self.beta2.unwrap_or(default_beta2)]
    }

    pub(crate) fn epsilon(&self) -> f32 {
        self.epsilon.unwrap_or(if self.kind == OptimizerKind::Adafactor { 1e-30 } else { 1e-8 })
    }

    pub(crate) fn weight_decay(&self) -> f32 {
        let is_adamw = matches!(self.kind, OptimizerKind::AdamW | OptimizerKind::AdamW8bit);
        self.weight_decay.unwrap_or(if is_adamw { 0.01 } else { 0.0 })
    }

    /// The options for another optimizer, keeping only those that every optimizer takes.
    pub(crate) fn changed_to(&self, kind: OptimizerKind) -> Self {
        let Self { max_grad_norm, ema_decay, bf16_weights, .. } = *self;
        Self { kind, max_grad_norm, ema_decay, bf16_weights, ..Self::default() }
    }

    /// Whether the step can run on a GPU. Master weights in bf16 are stepped only on the host.
    pub(crate) fn runs_on_gpus(&self) -> bool {
        !self.bf16_weights
    }

    pub(super) fn check(&self) -> Result {
        let Self { kind, adafactor, prodigy, .. } = self;
        for decay in [self.beta1, self.beta2, prodigy.beta3, self.ema_decay].into_iter().flatten() {
            check_range("a beta or the EMA's decay", decay, 0.0..=0.999_999)?;
        }
        check_positive("the optimizer's epsilon", self.epsilon())?;
        check_range("weight decay", self.weight_decay(), 0.0..=100.0)?;
        check_range("`optimizer.max_grad_norm`", self.max_grad_norm, 0.0..=1e9)?;
        check_positive("clip_threshold", adafactor.clip_threshold)?;
        check_range("decay_rate", adafactor.decay_rate, -1.0..=0.0)?;
        check_range("min_parameter_scale", adafactor.min_parameter_scale, 0.0..=1.0)?;
        check_positive("d0", prodigy.d0)?;
        check_positive("d_coef", prodigy.d_coef)?;
        check_range("growth_rate", prodigy.growth_rate.unwrap_or(1.0), 1.0..=f32::MAX)?;

        let unused = [
            (
                "optimizer.adafactor",
                *adafactor != AdafactorOptions::default() && *kind != OptimizerKind::Adafactor,
            ),
            (
                "optimizer.prodigy",
                *prodigy != ProdigyOptions::default() && *kind != OptimizerKind::Prodigy,
            ),
            ("--bf16-weights", self.bf16_weights && *kind == OptimizerKind::Prodigy),
            ("optimizer.beta2", self.beta2.is_some() && *kind == OptimizerKind::Adafactor),
            ("optimizer.epsilon", self.epsilon.is_some() && *kind == OptimizerKind::Lion),
            (
                "warmup_init without relative_step",
                adafactor.warmup_init && !adafactor.relative_step,
            ),
        ];
        refuse_for(&word(kind), &unused)
    }
}

impl ScheduleOptions {
    pub(super) fn check(&self) -> Result {
        check_range("--warm-up", self.warmup.unwrap_or(0.0), 0.0..=1e9)?;
        check_range("the schedule's cycles", self.cycles.unwrap_or(1), 1..=1_000_000)?;
        check_range("`schedule.final_lr_ratio`", self.final_lr_ratio.unwrap_or(1.0), 1e-9..=1.0)?;
        if (self.decay_steps.is_some() || self.final_lr_ratio.is_some())
            && self.shape != Some(LrSchedule::Exponential)
        {
            return Err(Error::input(
                "`decay_steps` and `final_lr_ratio` are for an exponential schedule",
                "add --schedule exponential",
            ));
        }
        check_positive("the schedule's power", self.power.unwrap_or(1.0))
    }
}
