//! A full fine-tune's state. It is too large to send to the supervisor, so the worker keeps it on
//! the disk itself.

mod step;
#[cfg(test)]
mod tests;

use std::time::{Duration, Instant};

pub use self::step::FullStepper;
use super::link::Uplink;
use super::outputs::Outputs;
use super::rescue;
use super::stored;
use super::stored::Stored;
use crate::autograd::{Storage, WeightSource};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::host_buffer::{HostBuffer, release};
use crate::job::Job;
use crate::job::state::State;
use crate::train::optimizer::{Optimizer, tensor_shapes};

/// The bounds on the time from one written state to the next.
const MIN_STATE_INTERVAL: Duration = Duration::from_secs(15);
const MAX_STATE_INTERVAL: Duration = Duration::from_secs(3600);
/// To spare a fast disk, it is written to no more often than one of this many bytes a second.
const MAX_DISK_RATE: f64 = 200e6;

pub struct FullTrainer<'a> {
    job: &'a Job,
    link: &'a Uplink,
    report: &'a dyn Fn(Event),
    outputs: Outputs<'a>,
    /// Whether the state on disk is to be written again even at the same step.
    is_stored_stale: bool,
    next_write: Instant,
}

impl<'a> FullTrainer<'a> {
    /// `state` comes as an outline, and is replaced with the run's last whole state, or its first.
    /// `zeros` makes each of its lists, from its place among them and its length.
    pub fn open(
        job: &'a Job,
        zeros: &dyn Fn(usize, usize) -> Result<HostBuffer>,
        state: &mut State,
        link: &'a Uplink,
        report: &'a dyn Fn(Event),
    ) -> Result<Self> {
        let shapes = tensor_shapes(&job.adapters);
        // While the supervisor's outline may be of an earlier step, the settings are its to say.
        let is_ours = |stored: &Stored| stored.state.started == state.started;
        let stored = Stored::current(&job.files)?.filter(is_ours);
        if stored.is_none() && state.optimizer.step > 0 {
            return Err(Error::file(
                &job.files.state(),
                "is gone, and the run cannot go on without it",
                "put it back, and run the command again",
            ));
        }
        let mut lists = <[HostBuffer; 5]>::default();
        let lengths = stored
            .as_ref()
            .map_or(Optimizer::lengths(&job.config.optimizer, &shapes), |stored| stored.lengths);
        for (index, len) in lengths.into_iter().enumerate() {
            lists[index] = zeros(index, len)?;
        }
        if let Some(stored) = &stored {
            let State { optimizer, scale, .. } = stored.read_into(lists)?;
            state.optimizer = optimizer;
            state.scale = scale;
            state.optimizer.fit_ema(&job.config.optimizer, |len| zeros(4, len))?;
        } else {
            let full = &job.adapters.full;
            let bytes = bytemuck::cast_slice_mut(&mut lists[0]);
            for (weight, range) in &full.weights {
                let weight_bytes: &mut [u8] = &mut bytes[full.byte_range(range.clone())];
                job.checkpoint.fill(weight, Storage::Plain(full.dtype()), weight_bytes);
                release(weight_bytes);
            }
            state.optimizer = Optimizer::of(0, lists).begun(&job.config.optimizer);
        }
        link.send_state(&state.outline());

        let step = state.optimizer.step;
        let outputs = Outputs::new(job, step, report);
        let next_write = next_state(job, Duration::ZERO);
        // A change is recorded at once, and a rescued state comes home.
        let is_stored_stale = stored.is_some_and(|stored| {
            stored.files != job.files || stored.state.record.changes != state.record.changes
        });
        let mut trainer = Self { job, link, report, outputs, is_stored_stale, next_write };
        trainer.write_state(state);
        Ok(trainer)
    }

    /// Whether anything is to be written after `step`, at which a save may have been `asked` for.
    pub fn is_due(&self, step: usize, is_last: bool, asked: bool) -> bool {
        asked || is_last || self.job.calendar().saves_at(step) || Instant::now() >= self.next_write
    }

    /// Writes that. A full disk is no reason to end the run here.
    pub fn write_due(&mut self, state: &State, asked: bool) {
        // The save is first, so that a run that is killed between the two does not go on without it.
        if asked || self.job.calendar().saves_at(state.optimizer.step) {
            self.save(state);
        }
        self.write_state(state);
    }

    /// Writes the run's result, and waits for as long as it has no place.
    pub fn finish(&mut self, state: &State) -> Result {
        let Self { job, link, report, .. } = *self;
        job.model_files.check()?;
        link.on_host(|| {
            rescue::persist(report, &|| link.is_dismissed(), || self.write_checkpoint(state))
        })
    }

    /// Writes all that a run that is stopped leaves. The state is first, as time may be short.
    pub fn stop(&mut self, state: &State, is_patient: bool) {
        let Self { link, report, .. } = *self;
        self.write_state(state);
        // There may be room for the model alone.
        self.save(state);
        if is_patient {
            let written =
                link.on_host(|| rescue::persist(report, &|| false, || self.try_write_state(state)));
            written.unwrap_or_else(|error| report(Event::notice(error)));
        }
    }

    pub fn write_state(&mut self, state: &State) {
        let link = self.link;
        link.on_host(|| self.try_write_state(state))
            .unwrap_or_else(|error| (self.report)(Event::notice(error)));
    }

    fn save(&mut self, state: &State) {
        let Self { job, link, report, .. } = *self;
        // What is not trained is copied from the model's files.
        let saved =
            job.model_files.check().and_then(|()| link.on_host(|| self.write_checkpoint(state)));
        saved.unwrap_or_else(|error| report(Event::notice(error)));
    }

    fn write_checkpoint(&mut self, state: &State) -> Result {
        if !self.outputs.lacks_save(state.optimizer.step) {
            return Ok(());
        }
        (self.report)(Event::progress("saving the model", 0, 0));
        self.outputs.write_checkpoint(state)
    }

    fn try_write_state(&mut self, state: &State) -> Result {
        if !self.is_stored_stale
            && stored::step(&self.job.files, state.started) >= state.optimizer.step
        {
            return Ok(());
        }
        (self.report)(Event::progress("saving the run's state", 0, 0));
        let start = Instant::now();
        let written = self.outputs.write_state(state.started, |to| state.file().write(to));
        self.next_write = next_state(self.job, start.elapsed());
        written?;
        self.is_stored_stale = false;
        self.link.send_state(&state.outline());
        Ok(())
    }
}

/// When the next state is due. Within the bounds, writing takes about a fiftieth of the run's time.
fn next_state(job: &Job, last_took: Duration) -> Instant {
    let at_max_rate = Duration::from_secs_f64(job.state_bytes() as f64 / MAX_DISK_RATE);
    let interval = 50 * last_took.max(at_max_rate);
    Instant::now() + interval.clamp(MIN_STATE_INTERVAL, MAX_STATE_INTERVAL)
}
