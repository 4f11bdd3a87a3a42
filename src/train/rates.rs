//! The learning rate of each network that a run trains.

use std::ops::Range;

use super::lr_schedule;
use crate::adapters::Adapters;
use crate::autograd::Part;
use crate::config::word;
use crate::config::{OptimizerKind, TrainConfig};
use crate::error::Error;
use crate::error::Result;

#[derive(Clone, Copy)]
pub struct PeakRates<'a> {
    pub config: &'a TrainConfig,
    pub adapters: &'a Adapters,
}

impl PeakRates<'_> {
    /// The text encoders', if they are trained.
    pub fn text(self) -> Option<f32> {
        let TrainConfig { adapter, optimizer, learning_rate, .. } = self.config;
        let share =
            if optimizer.kind == OptimizerKind::Prodigy || adapter.text_only { 1.0 } else { 0.5 };
        self.adapters
            .text_start()
            .map(|_| adapter.text_learning_rate.unwrap_or(share * learning_rate))
    }

    /// The rate of each part of the flat list at `step` of `steps`. There is at least one.
    pub fn at(self, step: usize, steps: usize) -> Vec<(Range<usize>, f32)> {
        let share =
            lr_schedule::share(&self.config.schedule, self.config.learning_rate, step, steps);
        self.by_range().into_iter().map(|(range, peak)| (range, peak * share)).collect()
    }

    /// A warning, if the rate is one that only another optimizer wants.
    pub fn doubt(self) -> Option<String> {
        let TrainConfig { optimizer, learning_rate, .. } = self.config;
        let adafactor = &optimizer.adafactor;
        match (optimizer.kind, *learning_rate < 0.1) {
            (OptimizerKind::Prodigy, true) => {
                Some("Prodigy finds its own step, and is meant to have a rate near 1".into())
            }
            (OptimizerKind::Prodigy, false) | (_, true) => None,
            _ if adafactor.relative_step || adafactor.scale_parameter => None,
            (kind, false) => Some(format!(
                "with {}, a rate of {learning_rate} will probably wreck the run; the usual --lr is {}, and only Prodigy takes one near 1",
                word(kind),
                self.config.default_learning_rate()
            )),
        }
    }

    /// Refuses rates that could not be honoured.
    pub fn check(self) -> Result {
        if self.config.adapter.second_text_learning_rate.is_some()
            && self.second_text_start().is_none()
        {
            return Err(Error::input(
                "no second text encoder is trained, so it has no rate",
                "give one rate",
            ));
        }
        let rates = self.by_range();
        if self.config.optimizer.kind == OptimizerKind::Prodigy
            && rates.iter().any(|(_, rate)| *rate != rates[0].1)
        {
            return Err(Error::input(
                "Prodigy has one step size, so its rates cannot differ",
                "give --lr and --text-lr the same",
            ));
        }
        Ok(())
    }

    fn by_range(self) -> Vec<(Range<usize>, f32)> {
        let len = self.adapters.len();
        let text_start = self.adapters.text_start().unwrap_or(len);
        let second_start = self.second_text_start().unwrap_or(len);
        let text_rate = self.text().unwrap_or(0.0);
        let parts = [
            (0..text_start, self.config.learning_rate),
            (text_start..second_start, text_rate),
            (second_start..len, self.config.adapter.second_text_learning_rate.unwrap_or(text_rate)),
        ];
        parts.into_iter().filter(|(range, _)| !range.is_empty()).collect()
    }

    fn second_text_start(self) -> Option<usize> {
        self.adapters.start_of(|part| part == Part::Text(1))
    }
}
