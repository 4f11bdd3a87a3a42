//! Notices a run that is being wrecked, and one that cannot move.

use std::collections::VecDeque;

use crate::config::{SavePrecision, TrainConfig};
use crate::data::Item;
use crate::error::{Error, ErrorKind, Result};
use crate::job::Job;

pub const IF_UNMOVED: &str = "raise --lr, or check that the model is not damaged";

/// A sound model's loss is well under half of what predicting zeros would give, and a wrecked one's
/// is about all of it. That shows in a few pictures, whatever their timesteps.
const COLLAPSE: (usize, f64) = (12, 0.9);
/// A slower decline takes this many pictures to stand out from their timesteps, and this factor.
const DECLINE: (usize, f64) = (100, 2.5);
/// The held-out loss has the same noise each time, so a smaller factor is sure.
const HELD_OUT_RISE: f32 = 1.5;

/// Watches the losses, and warns once.
pub struct Losses {
    /// Whether the model starts out knowing its task, at timesteps where that shows.
    knows_task: bool,
    batch: usize,
    /// The latest steps' losses, and what each would be for a prediction of zeros.
    recent: VecDeque<[f64; 2]>,
    /// The first as a share of the second, over the first window of [`DECLINE`].
    first_share: Option<f64>,
    best_held_out: Option<f32>,
    has_warned: bool,
}

impl Losses {
    pub fn new(job: &Job) -> Self {
        let TrainConfig { loss, batch, .. } = &job.config;
        Self {
            knows_task: !job.config.is_depth() && loss.timesteps[1] >= 500,
            batch: *batch,
            recent: VecDeque::new(),
            first_share: None,
            best_held_out: None,
            has_warned: false,
        }
    }

    /// `of_zeros` is the loss that predicting zeros would have had.
    pub fn after_step(&mut self, step: usize, loss: f32, of_zeros: f64) -> Option<String> {
        self.recent.push_front([loss.into(), of_zeros]);
        self.recent.truncate(DECLINE.0.div_ceil(self.batch));
        let share = |pictures: usize| {
            let steps = pictures.div_ceil(self.batch);
            let sum =
                |part: usize| self.recent.iter().take(steps).map(|pair| pair[part]).sum::<f64>();
            (self.recent.len() >= steps && sum(1) > 0.0).then(|| sum(0) / sum(1))
        };
        let has_collapsed =
            self.knows_task && share(COLLAPSE.0).is_some_and(|share| share >= COLLAPSE.1);
        let now = share(DECLINE.0);
        self.first_share = self.first_share.or(now);
        match now.zip(self.first_share).map(|(now, first)| now / first) {
            _ if has_collapsed => self.warn(
                step,
                "the model's predictions are hardly better than zeros",
                ", or check --prediction",
            ),
            Some(rise) if rise >= DECLINE.1 => {
                self.warn(step, &format!("the loss is {rise:.1} times what it was"), "")
            }
            _ => None,
        }
    }

    pub fn after_held_out(&mut self, step: usize, loss: f32) -> Option<String> {
        let best =
            *self.best_held_out.insert(self.best_held_out.map_or(loss, |best| best.min(loss)));
        let sign = format!("the held-out loss is {:.1} times what it was", loss / best);
        if loss > HELD_OUT_RISE * best { self.warn(step, &sign, "") } else { None }
    }

    fn warn(&mut self, step: usize, sign: &str, or: &str) -> Option<String> {
        let warning = format!(
            "warning: this run may be wrecked, as after step {step} {sign}; stop it, and start afresh with a lower --lr{or}"
        );
        (!std::mem::replace(&mut self.has_warned, true)).then_some(warning)
    }
}

/// How many values are watched, evenly spread.
const WATCHED: usize = 1 << 16;
/// The steps that must have had something to learn.
const MIN_STEPS: usize = 3;
/// The first steps, in which RAdam's bias correction lets nothing move.
const DAMPED_STEPS: usize = 5;
/// A change below this is lost even in f16's smallest numbers.
const LEAST_CHANGE: f64 = 1e-8;
/// By how much an optimizer that finds its own step might still raise it.
const ADAPTIVE_GROWTH: f64 = 1e6;

/// Watches the first steps, to see whether the whole run could change anything.
pub struct Movement {
    first: Vec<f32>,
    /// The steps so far, and of those that had something to learn their count and their rates, as
    /// shares of the peak.
    steps: usize,
    informed: usize,
    shares: f64,
}

impl Movement {
    /// `None` where heavy dropout could leave the first steps without a gradient.
    pub fn new(job: &Job, values: &[f32]) -> Option<Self> {
        let is_steady = job.config.adapter.dropouts().iter().all(|rate| *rate <= 0.5);
        is_steady.then(|| Self { first: watched(values), steps: 0, informed: 0, shares: 0.0 })
    }

    /// Counts a step, and says whether there have been enough for [`Self::check`].
    pub fn is_due(&mut self, job: &Job, step: usize, loss_of_zeros: f64) -> bool {
        self.steps += 1;
        if job.config.optimizer.prodigy_plus.use_bias_correction && step <= DAMPED_STEPS {
            return false;
        }
        if loss_of_zeros > 0.0 {
            self.informed += 1;
            self.shares += f64::from(job.peak_rates().share(step, job.steps()));
        }
        // Wherever they began, two epochs' steps have shown every picture.
        let has_seen_all = self.steps >= 2 * job.calendar().epoch_steps();
        let has_no_weight = self.informed == 0
            && (has_seen_all
                || self.steps == 1 && job.dataset.items.iter().all(Item::has_black_mask));
        has_no_weight || self.informed >= MIN_STEPS && self.shares >= 1.0
    }

    /// Fails if all the steps after `step`, at the peak rate, would add up to nothing that is saved.
    /// Gives a warning if they add up to next to nothing.
    pub fn check(self, job: &Job, step: usize, values: &[f32]) -> Result<Option<String>> {
        let stop = |cause: String, remedy| {
            let what = if job.config.full { "model" } else { "LoRA" };
            Err(Error::new(ErrorKind::Unsound, format!("the {what} never moved {cause}"), remedy))
        };
        if self.informed == 0 {
            let black = job.dataset.items.iter().find(|item| item.has_black_mask());
            let mask = black.and_then(Item::mask_file);
            let example = mask.map(|mask| format!(": `{}` is black", mask.display()));
            return stop(
                format!("as no picture's loss has any weight{}", example.unwrap_or_default()),
                "check the masks: the loss counts where they are white",
            );
        }
        let change = |(now, first): (f32, &f32)| f64::from((now - first).abs());
        let moved = watched(values).into_iter().zip(&self.first).map(change).fold(0.0, f64::max);
        let optimizer = &job.config.optimizer;
        let is_adaptive = optimizer.kind.finds_step_size() || optimizer.adafactor.relative_step;
        let growth = if is_adaptive { ADAPTIVE_GROWTH } else { 1.0 };
        let reach = moved * growth * (1.0 + (job.steps() - step) as f64 / self.shares);
        let is_f16 = job.config.saving.lora_precision() == SavePrecision::F16;
        if reach == 0.0 || is_f16 && reach < LEAST_CHANGE {
            return stop(
                format!("in its first {} steps, and the rest would not move it either", self.steps),
                IF_UNMOVED,
            );
        }
        Ok((reach < LEAST_CHANGE)
            .then(|| format!("warning: this run moves too little to learn anything; {IF_UNMOVED}")))
    }
}

fn watched(values: &[f32]) -> Vec<f32> {
    // A piece at a time, so that a list on the disk does not all come into memory.
    let stride = (values.len() / WATCHED) | 1;
    let mut watched = Vec::new();
    let take = |piece: &[f32]| {
        watched.extend(piece.iter().step_by(stride));
        Ok::<_, ()>(())
    };
    crate::host_buffer::each_piece(values, take).ok();
    watched
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::run::tests::short_run;

    /// The step of the first warning, for losses that are given as shares of that of zeros.
    fn first_warning(share: impl Fn(usize) -> f32) -> Option<usize> {
        let folder = tempfile::tempdir().unwrap();
        let mut losses = Losses::new(&Job::open(&short_run(folder.path()), &|_| ()).unwrap());
        let warned = Vec::from_iter(
            (1..2000).filter(|step| losses.after_step(*step, share(*step), 1.0).is_some()),
        );
        assert!(warned.len() <= 1);
        warned.first().copied()
    }

    #[test]
    fn a_collapse_and_a_slow_decline_are_told_from_the_timesteps_noise() {
        let noisy = |step: usize| [0.01, 0.02, 0.9, 0.05, 0.3, 0.002, 0.1][step % 7];
        assert_eq!(first_warning(noisy), None);
        assert!(matches!(
            first_warning(|step| if step > 500 { 1.0 } else { noisy(step) }),
            Some(501..=512)
        ));
        assert!(matches!(
            first_warning(|step| noisy(step) + if step > 500 { 0.4 } else { 0.0 }),
            Some(501..=600)
        ));
    }
}
