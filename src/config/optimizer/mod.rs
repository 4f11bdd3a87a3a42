//! The settings of the optimizer and of the learning rate's schedule.

mod schedule;
mod tables;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::schedule::{LrSchedule, ScheduleOptions};
pub use self::tables::{
    AdafactorOptions, CameOptions, DAdaptOptions, ProdigyOptions, ProdigyPlusOptions,
    ScheduleFreeOptions,
};
use super::{check_positive, check_range, refuse_for, word};
use crate::error::Result;

/// The optimizer. A field that is `None` has the default of the optimizer's Python library.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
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
    /// After each step, a module whose change to its weight has a greater norm is scaled down.
    pub max_weight_norm: Option<f32>,
    /// LoRA+: the factor on the rate of the denoiser's up matrices.
    pub lora_plus: Option<f32>,
    /// The same for the text encoders'.
    pub text_lora_plus: Option<f32>,
    /// What only Adafactor takes.
    pub adafactor: AdafactorOptions,
    /// What only Prodigy takes.
    pub prodigy: ProdigyOptions,
    /// What only schedule-free AdamW takes.
    pub schedule_free: ScheduleFreeOptions,
    /// What only schedule-free Prodigy takes.
    pub prodigy_plus: ProdigyPlusOptions,
    /// What only CAME takes.
    pub came: CameOptions,
    /// What only D-Adaptation's Adam takes.
    pub dadapt: DAdaptOptions,
}

/// The optimizers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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
    /// AdamW that averages its weights, and needs no falling rate.
    #[serde(rename = "adamw-schedule-free")]
    AdamWScheduleFree,
    /// Prodigy that does the same, as prodigy-plus-schedule-free has it.
    #[serde(rename = "prodigy-schedule-free")]
    ProdigyScheduleFree,
    /// CAME, which is like Adafactor, and steps less where its updates are unsteady.
    Came,
    /// D-Adaptation's Adam, which finds its own step size.
    #[serde(rename = "dadapt-adam")]
    DAdaptAdam,
}

impl OptimizerKind {
    /// Whether its learning rate is a factor near 1 on a step size that it estimates.
    pub(crate) fn finds_step_size(self) -> bool {
        matches!(self, Self::Prodigy | Self::ProdigyScheduleFree | Self::DAdaptAdam)
    }

    /// Whether its result is an average of the weights, which takes the place of a falling rate.
    pub(crate) fn is_schedule_free(self) -> bool {
        matches!(self, Self::AdamWScheduleFree | Self::ProdigyScheduleFree)
    }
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
            max_weight_norm: None,
            lora_plus: None,
            text_lora_plus: None,
            adafactor: AdafactorOptions::default(),
            prodigy: ProdigyOptions::default(),
            schedule_free: ScheduleFreeOptions::default(),
            prodigy_plus: ProdigyPlusOptions::default(),
            came: CameOptions::default(),
            dadapt: DAdaptOptions::default(),
        }
    }
}

impl OptimizerOptions {
    pub(crate) fn betas(&self) -> [f32; 2] {
        let default_beta2 = match self.kind {
            OptimizerKind::Lion | OptimizerKind::ProdigyScheduleFree => 0.99,
            _ => 0.999,
        };
        [self.beta1.unwrap_or(0.9), self.beta2.unwrap_or(default_beta2)]
    }

    pub(crate) fn epsilon(&self) -> f32 {
        let is_under_root = matches!(self.kind, OptimizerKind::Adafactor | OptimizerKind::Came);
        self.epsilon.unwrap_or(if is_under_root { 1e-30 } else { 1e-8 })
    }

    pub(crate) fn weight_decay(&self) -> f32 {
        let is_adamw = matches!(self.kind, OptimizerKind::AdamW | OptimizerKind::AdamW8bit);
        self.weight_decay.unwrap_or(if is_adamw { 0.01 } else { 0.0 })
    }

    /// The options for another optimizer, keeping only those that every optimizer takes.
    pub(crate) fn changed_to(&self, kind: OptimizerKind) -> Self {
        Self {
            kind,
            max_grad_norm: self.max_grad_norm,
            ema_decay: self.ema_decay,
            bf16_weights: self.bf16_weights,
            max_weight_norm: self.max_weight_norm,
            lora_plus: self.lora_plus,
            text_lora_plus: self.text_lora_plus,
            ..Self::default()
        }
    }

    /// Whether the result is an average of the weights, which is kept beside them.
    pub(crate) fn keeps_average(&self) -> bool {
        self.ema_decay.is_some() || self.kind.is_schedule_free()
    }

    /// Whether the step can run on a GPU. All else is stepped on the host.
    pub(crate) fn runs_on_gpus(&self) -> bool {
        use OptimizerKind::*;
        let has_kernel = matches!(self.kind, AdamW | AdamW8bit | Adafactor | Lion | Prodigy);
        has_kernel && !self.bf16_weights && self.max_weight_norm.is_none()
    }

    pub(super) fn check(&self) -> Result {
        self.check_values()?;
        self.check_use()
    }

    fn check_values(&self) -> Result {
        let decays = [
            self.beta1,
            self.beta2,
            self.prodigy.beta3,
            self.prodigy_plus.beta3,
            Some(self.came.beta3),
            self.ema_decay,
        ];
        for decay in decays.into_iter().flatten() {
            check_range("a beta or the EMA's decay", decay, 0.0..=0.999_999)?;
        }
        check_positive("the optimizer's epsilon", self.epsilon())?;
        check_range("weight decay", self.weight_decay(), 0.0..=100.0)?;
        check_range("`optimizer.max_grad_norm`", self.max_grad_norm, 0.0..=1e9)?;
        check_positive("`optimizer.max_weight_norm`", self.max_weight_norm.unwrap_or(1.0))?;
        check_positive("`optimizer.lora_plus`", self.lora_plus.unwrap_or(1.0))?;
        check_positive("`optimizer.text_lora_plus`", self.text_lora_plus.unwrap_or(1.0))?;

        self.adafactor.check()?;
        self.prodigy.check()?;
        self.schedule_free.check()?;
        self.prodigy_plus.check()?;
        self.came.check()?;
        self.dadapt.check()
    }

    /// Refuses what this kind has no use for.
    fn check_use(&self) -> Result {
        use OptimizerKind::*;
        let Self { kind, adafactor, .. } = self;
        let default = Self::default();
        let tables = [
            ("optimizer.adafactor", Adafactor, *adafactor != default.adafactor),
            ("optimizer.prodigy", Prodigy, self.prodigy != default.prodigy),
            (
                "optimizer.schedule_free",
                AdamWScheduleFree,
                self.schedule_free != default.schedule_free,
            ),
            (
                "optimizer.prodigy_plus",
                ProdigyScheduleFree,
                self.prodigy_plus != default.prodigy_plus,
            ),
            ("optimizer.came", Came, self.came != default.came),
            ("optimizer.dadapt", DAdaptAdam, self.dadapt != default.dadapt),
        ];
        let tables = tables.map(|(name, owner, is_set)| (name, is_set && owner != *kind));
        refuse_for(&word(kind), &tables)?;

        let needs_f32 = kind.finds_step_size() || kind.is_schedule_free();
        let unused = [
            ("--bf16-weights", self.bf16_weights && needs_f32),
            ("--ema", self.ema_decay.is_some() && kind.is_schedule_free()),
            ("an `optimizer.beta1` of 0", self.beta1 == Some(0.0) && kind.is_schedule_free()),
            ("optimizer.beta2", self.beta2.is_some() && *kind == Adafactor),
            ("optimizer.epsilon", self.epsilon.is_some() && *kind == Lion),
            (
                "warmup_init without relative_step",
                adafactor.warmup_init && !adafactor.relative_step,
            ),
        ];
        refuse_for(&word(kind), &unused)
    }
}
