//! How long a run is, and after which steps it saves, draws and measures.

use crate::config::{HeldOut, TrainConfig};

#[derive(Clone, Copy)]
pub struct Calendar<'a> {
    pub config: &'a TrainConfig,
    /// The pictures in an epoch, with their repeats.
    pub epoch_len: usize,
    /// Whether any pictures are held out.
    pub holds_out: bool,
}

impl Calendar<'_> {
    pub fn steps(self) -> usize {
        self.config.steps(self.epoch_len)
    }

    pub fn epoch_steps(self) -> usize {
        self.epoch_len.div_ceil(self.config.batch)
    }

    /// The steps between the saves by steps, and between those by epochs.
    pub fn save_periods(self) -> [Option<usize>; 2] {
        self.periods(self.config.save_every, self.config.saving.every_epochs)
    }

    /// Whether an extra save is made after `step` steps.
    pub fn saves_at(self, step: usize) -> bool {
        step < self.steps() && divides(self.save_periods(), step)
    }

    /// Whether sample pictures are drawn then.
    pub fn samples_at(self, step: usize) -> bool {
        let TrainConfig { samples, sample_every, sample_prompts, .. } = self.config;
        let periods = self.periods(*sample_every, samples.every_epochs);
        let is_due = if step == 0 {
            !samples.skip_first
        } else {
            step == self.steps() || divides(periods, step)
        };
        is_due && !(sample_prompts.is_empty() && samples.prompts.is_empty())
    }

    /// Whether the held-out pictures are measured then.
    pub fn measures_at(self, step: usize) -> bool {
        let HeldOut { every, every_epochs, .. } = self.config.held_out;
        let tenth = every_epochs.is_none().then(|| self.steps().div_ceil(10));
        let is_due =
            step == self.steps() || divides(self.periods(every.or(tenth), every_epochs), step);
        is_due && self.holds_out
    }

    /// The steps from one time to the next, for something that is due by steps or by epochs.
    fn periods(self, steps: Option<usize>, epochs: Option<usize>) -> [Option<usize>; 2] {
        [steps, epochs.map(|epochs| epochs * self.epoch_steps())]
    }
}

fn divides(periods: [Option<usize>; 2], step: usize) -> bool {
    periods.into_iter().flatten().any(|period| step.is_multiple_of(period))
}
