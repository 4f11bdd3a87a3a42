//! Estimates the time that a run has left, from what its steps and its pauses have taken.

use serde::{Deserialize, Serialize};

use crate::job::{Job, duration};

/// The weight of the newest step in the speed.
const SMOOTHING: f64 = 0.05;
/// A step is a forward and a backward pass, which is about three forward passes.
const PASSES_IN_A_STEP: f64 = 3.0;

/// What a run does between two steps.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Pause {
    Samples,
    HeldOut,
}

pub struct Pace<'a> {
    job: &'a Job,
    /// Steps under the present plan, and their smoothed seconds.
    steps: u32,
    seconds: f64,
    pauses: [Pauses; 2],
}

struct Pauses {
    kind: Pause,
    /// How many are due after the steps that have not been counted yet.
    left: usize,
    /// The forward passes in one, at the size of the pictures that are trained on.
    passes: f64,
    seconds: Option<f64>,
}

impl<'a> Pace<'a> {
    /// For the steps after `step`.
    pub fn new(job: &'a Job, step: usize) -> Self {
        let kinds = [
            (Pause::Samples, duration::preview_passes(job)),
            (Pause::HeldOut, duration::held_out_passes(job) as f64),
        ];
        let pauses = kinds.map(|(kind, passes)| {
            let due = (step + 1..=job.steps()).filter(|step| kind.is_due(job, *step));
            Pauses { kind, left: if passes > 0.0 { due.count() } else { 0 }, passes, seconds: None }
        });
        Self { job, steps: 0, seconds: 0.0, pauses }
    }

    /// Forgets the speeds, as the device or its plan is another.
    pub fn replan(&mut self) {
        self.steps = 0;
        self.pauses.iter_mut().for_each(|pauses| pauses.seconds = None);
    }

    pub fn paused(&mut self, kind: Pause, seconds: f64) {
        self.pauses[kind as usize].seconds = Some(seconds);
    }

    /// Counts a step that took so many `seconds`, and gives those that are left.
    pub fn after_step(&mut self, step: usize, seconds: f64) -> f64 {
        let job = self.job;
        self.steps += 1;
        // The first step also compiles kernels, so the second replaces it.
        self.seconds +=
            (seconds - self.seconds) * SMOOTHING.max(1.0 / f64::from(self.steps.max(2) - 1));
        let pass = self.seconds / PASSES_IN_A_STEP / job.config.batch as f64;
        let mut left = self.seconds * (job.steps() - step) as f64;
        for pauses in &mut self.pauses {
            left += pauses.left as f64 * pauses.seconds.unwrap_or(pauses.passes * pass);
            pauses.left = pauses.left.saturating_sub(pauses.kind.is_due(job, step).into());
        }
        left
    }
}

impl Pause {
    fn is_due(self, job: &Job, step: usize) -> bool {
        match self {
            Self::Samples => job.calendar().samples_at(step),
            Self::HeldOut => job.calendar().measures_at(step),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::TrainConfig;
    use crate::run::tests::short_run;

    #[test]
    fn the_time_left_counts_the_sample_pictures_that_are_still_due() {
        let folder = tempfile::tempdir().unwrap();
        let config = TrainConfig {
            steps: Some(10),
            sample_every: Some(4),
            sample_prompts: vec!["a".into()],
            ..short_run(folder.path())
        };
        let job = Job::open(&config, &|_| ()).unwrap();
        let mut pace = Pace::new(&job, 2);
        // Twenty guided steps are forty passes, until one round has been timed.
        assert!((pace.after_step(3, 3.0) - (7.0 * 3.0 + 3.0 * 40.0)).abs() < 1e-9);
        pace.paused(Pause::Samples, 100.0);
        let left = [4, 5, 8, 9, 10].map(|step| pace.after_step(step, 1.0));
        assert_eq!(left, [306.0, 205.0, 202.0, 101.0, 100.0]);
    }
}
