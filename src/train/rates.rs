//! The learning rate of each part of what a run trains.

use std::ops::Range;

use super::lr_schedule;
use crate::adapters::{Adapters, Module};
use crate::autograd::Part;
use crate::config::{LrSchedule, OptimizerKind, TrainConfig, word};
use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub struct PeakRates<'a> {
    pub config: &'a TrainConfig,
    pub adapters: &'a Adapters,
}

impl PeakRates<'_> {
    /// The text encoders', if they are trained.
    pub fn text(self) -> Option<f32> {
        let TrainConfig { adapter, optimizer, learning_rate, .. } = self.config;
        let share = if optimizer.kind.finds_step_size() || adapter.text_only { 1.0 } else { 0.5 };
        self.adapters
            .text_start()
            .map(|_| adapter.text_learning_rate.unwrap_or(share * learning_rate))
    }

    /// The schedule's shape, which by default depends on the optimizer.
    pub fn shape(self) -> LrSchedule {
        let is_schedule_free = self.config.optimizer.kind.is_schedule_free();
        let default = if is_schedule_free { LrSchedule::Constant } else { LrSchedule::Cosine };
        self.config.schedule.shape.unwrap_or(default)
    }

    /// The share of its peak that a rate has at `step` of `steps`.
    pub fn share(self, step: usize, steps: usize) -> f32 {
        let TrainConfig { schedule, learning_rate, .. } = self.config;
        if self.shape() == LrSchedule::Constant && step > lr_schedule::warmup(schedule, steps) {
            return 1.0;
        }
        lr_schedule::share(schedule, *learning_rate, step, steps)
    }

    /// The rate of each part of the flat list that is trained at `step` of `steps`.
    pub fn at(self, step: usize, steps: usize) -> Vec<(Range<usize>, f32)> {
        let share = self.share(step, steps);
        let has_text = self.config.schedule.stop_text.is_none_or(|last| step <= last);
        let parts = self.by_range(has_text).into_iter();
        parts.map(|(range, peak)| (range, self.scheduled(peak, share))).collect()
    }

    /// The rate that stands for them all: the first network's, without any factor.
    pub fn shown(self, step: usize, steps: usize) -> f32 {
        let is_text = self.adapters.text_start() == Some(0);
        let peak = self.text().filter(|_| is_text).unwrap_or(self.config.learning_rate);
        self.scheduled(peak, self.share(step, steps))
    }

    /// Warnings about rates that are probably not what was meant.
    pub fn doubts(self) -> Vec<String> {
        self.doubt_of_size().into_iter().chain(self.doubt_of_lora_plus()).collect()
    }

    fn doubt_of_lora_plus(self) -> Option<String> {
        let optimizer = &self.config.optimizer;
        optimizer.lora_plus.or(optimizer.text_lora_plus)?;
        let mut modules = self.adapters.modules.iter();
        let has_effect = modules.any(|module| {
            self.boost(module).is_some() && module.parameters().any(|(own, _)| own.is_boosted())
        });
        (!has_effect)
            .then(|| "LoRA+ changes nothing here, as none of its up matrices is trained".into())
    }

    /// Whether the rate is one that only another optimizer wants.
    fn doubt_of_size(self) -> Option<String> {
        let TrainConfig { optimizer, learning_rate, .. } = self.config;
        let adafactor = &optimizer.adafactor;
        match (optimizer.kind.finds_step_size(), *learning_rate < 0.1) {
            (true, true) => Some(format!(
                "{} finds its own step, and is meant to have a rate near 1",
                self.adaptive_name()
            )),
            (true, false) | (false, true) => None,
            _ if adafactor.relative_step || adafactor.scale_parameter => None,
            (false, false) => Some(format!(
                "with {}, a rate of {learning_rate} will probably wreck the run; the usual --lr is {}, and only Prodigy and D-Adaptation take one near 1",
                word(optimizer.kind),
                self.config.default_learning_rate()
            )),
        }
    }

    /// Refuses rates that could not be honoured.
    pub fn check(self) -> Result {
        let TrainConfig { adapter, optimizer, schedule, full, .. } = self.config;
        let has = |part: Part| self.adapters.start_of(|trained| trained == part).is_some();
        let has_both = has(Part::Denoiser) && self.text().is_some();
        let has_lora_plus = optimizer.lora_plus.or(optimizer.text_lora_plus).is_some();
        let refusals = [
            (
                adapter.second_text_learning_rate.is_some() && !has(Part::Text(1)),
                "no second text encoder is trained, so it has no rate",
                "give one rate",
            ),
            (*full && has_lora_plus, "LoRA+ is not for a full fine-tune", "leave it out"),
            (
                *full && optimizer.max_weight_norm.is_some(),
                "`optimizer.max_weight_norm` is not for a full fine-tune",
                "leave it out",
            ),
            (
                schedule.stop_text.is_some() && !(*full && has_both),
                "`schedule.stop_text` is for a full fine-tune of the denoiser and the text encoder",
                "add --full and --text-lr, or leave it out",
            ),
        ];
        match refusals.into_iter().find(|(is_refused, ..)| *is_refused) {
            Some((_, cause, remedy)) => Err(Error::input(cause, remedy)),
            None => self.check_one_step_size(),
        }
    }

    /// prodigyopt and dadaptation stop with an error if their groups' rates differ.
    fn check_one_step_size(self) -> Result {
        let kind = self.config.optimizer.kind;
        let has_one = matches!(kind, OptimizerKind::Prodigy | OptimizerKind::DAdaptAdam);
        if !has_one || self.by_range(true).len() == 1 {
            return Ok(());
        }
        Err(Error::input(
            format!("{} has one step size, so its rates cannot differ", self.adaptive_name()),
            "give --lr and --text-lr the same, with no LoRA+ and no rates for blocks, or use --optimizer prodigy-schedule-free",
        ))
    }

    fn adaptive_name(self) -> &'static str {
        let is_prodigy = self.config.optimizer.kind != OptimizerKind::DAdaptAdam;
        if is_prodigy { "Prodigy" } else { "D-Adaptation" }
    }

    /// The ratio of LoRA+ for the module's network.
    fn boost(self, module: &Module) -> Option<f32> {
        let optimizer = &self.config.optimizer;
        if module.part() == Part::Denoiser { optimizer.lora_plus } else { optimizer.text_lora_plus }
    }

    fn scheduled(self, peak: f32, share: f32) -> f32 {
        let floor = self.config.schedule.min_lr.unwrap_or(0.0);
        floor + (peak - floor) * share
    }

    /// The peak rates. Neighbours that have the same one are joined.
    fn by_range(self, has_text: bool) -> Vec<(Range<usize>, f32)> {
        let TrainConfig { adapter, learning_rate, .. } = self.config;
        let text_rate = self.text().unwrap_or(0.0);
        let peak = |part| match part {
            Part::Denoiser => *learning_rate,
            Part::Text(0) => text_rate,
            _ => adapter.second_text_learning_rate.unwrap_or(text_rate),
        };
        let of_modules = self.adapters.modules.iter().flat_map(|module| {
            let boost = self.boost(module);
            let rate = peak(module.part()) * module.rate;
            module.parameters().map(move |(parameter, range)| {
                (range, rate * boost.filter(|_| parameter.is_boosted()).unwrap_or(1.0))
            })
        });
        let weights = self.adapters.full.weights.iter();
        let whole = weights.filter(|(weight, _)| has_text || weight.part == Part::Denoiser);
        let whole = whole.map(|(weight, range)| (range.clone(), peak(weight.part)));

        let mut parts: Vec<(Range<usize>, f32)> = Vec::new();
        for (range, rate) in of_modules.chain(whole).filter(|(range, _)| !range.is_empty()) {
            match parts.last_mut() {
                Some(last) if last.1 == rate => last.0.end = range.end,
                _ => parts.push((range, rate)),
            }
        }
        parts
    }
}
