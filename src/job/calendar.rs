//! How long a run is, and after which steps it saves, draws and measures.

use serde::{Deserialize, Serialize};

use crate::config::{HeldOut, TrainConfig};
use crate::files::run::Number;

#[derive(Clone, Copy)]
pub struct Calendar<'a> {
    pub config: &'a TrainConfig,
    /// The pictures in an epoch, with their repeats.
    pub epoch_len: usize,
    /// Whether any pictures are held out.
    pub holds_out: bool,
    pub shift: Shift,
}

/// What is added to a step to give its place in the run as it is now. It keeps a run that was
/// continued with other pictures or another batch as far along as it was.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Shift {
    pub in_epochs: isize,
    pub in_default_length: isize,
}

/// What a run's pictures and batch decide of its length.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lengths {
    pub epoch: usize,
    /// The steps of a run that sets no length.
    pub default: usize,
}

impl Lengths {
    /// For an epoch of so many `pictures`, with their repeats.
    pub fn new(pictures: usize, batch: usize) -> Self {
        let seen = (100 * pictures).clamp(1000, 3000).max(pictures);
        Self { epoch: pictures.div_ceil(batch), default: seen.div_ceil(batch) }
    }
}

impl Shift {
    /// The shift once the lengths have changed after `step` steps.
    pub fn after_change(self, step: usize, from: Lengths, to: Lengths) -> Self {
        let rescaled = |shift: isize, from: usize, to: usize| {
            let place =
                step.saturating_add_signed(shift) as u128 * to as u128 / from.max(1) as u128;
            place as isize - step as isize
        };
        Self {
            in_epochs: rescaled(self.in_epochs, from.epoch, to.epoch),
            in_default_length: rescaled(self.in_default_length, from.default, to.default),
        }
    }
}

impl Calendar<'_> {
    pub fn steps(self) -> usize {
        let (length, shift) = match (self.config.steps, self.config.epochs) {
            (Some(steps), _) => (steps, 0),
            (None, Some(epochs)) => (epochs * self.epoch_steps(), self.shift.in_epochs),
            (None, None) => (self.lengths().default, self.shift.in_default_length),
        };
        length.saturating_sub_signed(shift)
    }

    pub fn lengths(self) -> Lengths {
        Lengths::new(self.epoch_len, self.config.batch)
    }

    pub fn epoch_steps(self) -> usize {
        self.lengths().epoch
    }

    /// The epoch that `step` is in. Both are counted from 1.
    pub fn epoch(self, step: usize) -> usize {
        step.saturating_add_signed(self.shift.in_epochs).div_ceil(self.epoch_steps())
    }

    /// The numbered saves that are due after `step` steps. The last step always has one.
    pub fn saves(self, step: usize) -> Vec<Number> {
        let by_epochs = self.ends_epochs(step, self.config.saving.every_epochs);
        let is_scored = self.config.saves_what_it_scores() && step > 0 && self.samples_at(step);
        let needs_one = is_scored || step == self.steps();
        let by_steps = divides(self.config.save_every, step) || needs_one && !by_epochs;
        let saves = [(by_steps, Number::Step(step)), (by_epochs, Number::Epoch(self.epoch(step)))];
        saves.into_iter().filter_map(|(is_due, save)| is_due.then_some(save)).collect()
    }

    /// Whether a save is made then, before the run's result.
    pub fn saves_at(self, step: usize) -> bool {
        step < self.steps() && !self.saves(step).is_empty()
    }

    /// Whether the run would write `save` after `step`.
    pub fn will_save(self, save: Number, step: usize) -> bool {
        let due = match save {
            Number::Step(due) => due,
            Number::Epoch(epoch) => {
                epoch.saturating_mul(self.epoch_steps()).saturating_sub_signed(self.shift.in_epochs)
            }
        };
        step < due && due <= self.steps() && self.saves(due).contains(&save)
    }

    pub fn has_prompts(self) -> bool {
        self.config.has_sample_prompts()
    }

    /// Whether sample pictures are drawn after `step` steps. A scored run that sets no period for them
    /// draws them at each save.
    pub fn samples_at(self, step: usize) -> bool {
        let TrainConfig { samples, sample_every, save_every, saving, .. } = self.config;
        let follows_saves = samples.score && sample_every.or(samples.every_epochs).is_none();
        let is_due = match step {
            0 => !samples.skip_first,
            _ if follows_saves => self.is_due(step, *save_every, saving.every_epochs),
            _ => self.is_due(step, *sample_every, samples.every_epochs),
        };
        is_due && self.has_prompts()
    }

    /// Whether the held-out pictures are measured then.
    pub fn measures_at(self, step: usize) -> bool {
        let HeldOut { every, every_epochs, .. } = self.config.held_out;
        let tenth = every_epochs.is_none().then(|| self.steps().div_ceil(10));
        self.holds_out && self.is_due(step, every.or(tenth), every_epochs)
    }

    /// For something that is due by steps or by epochs, and at the end.
    fn is_due(self, step: usize, every: Option<usize>, every_epochs: Option<usize>) -> bool {
        step == self.steps() || divides(every, step) || self.ends_epochs(step, every_epochs)
    }

    fn ends_epochs(self, step: usize, every: Option<usize>) -> bool {
        let period = every.map(|epochs| epochs * self.epoch_steps());
        divides(period, step.saturating_add_signed(self.shift.in_epochs))
    }
}

fn divides(period: Option<usize>, step: usize) -> bool {
    period.is_some_and(|period| step.is_multiple_of(period))
}
