//! Holds a run's last good state for the supervisor, and writes it and the LoRA when they are due.

use std::time::{Duration, Instant};

use super::outputs::Outputs;
use super::saves::SaveInfo;
use super::snapshot::Snapshot;
use super::start::Course;
use super::supervisor::{Caller, interrupted};
use super::{aside, rescue};
use crate::config::Start;
use crate::error::{Error, ErrorKind, Result};
use crate::event::Event;
use crate::files::run::RunFiles;
use crate::job::Job;
use crate::job::state::State;

const WRITE_EVERY: Duration = Duration::from_secs(600);

/// A full fine-tune's worker writes its own files, and sends only outlines of its state.
pub struct Keeper<'a> {
    job: &'a Job,
    outputs: Outputs<'a>,
    /// How the run starts. Until its files have been made ready for that, nothing is written.
    course: Option<&'a Course>,
    started: u64,
    pub state: Snapshot,
    /// Whether the state on disk is to be written again even at the same step.
    is_stored_stale: bool,
    /// When writing the state was last tried.
    written_at: Instant,
    caller: Caller<'a>,
}

impl<'a> Keeper<'a> {
    pub fn new(
        job: &'a Job,
        course: Option<&'a Course>,
        state: &State,
        caller: Caller<'a>,
    ) -> Result<Self> {
        Ok(Self {
            job,
            outputs: Outputs::new(job, state.optimizer.step, caller.report),
            course,
            started: state.started,
            state: Snapshot::of(state, &job.files)?,
            is_stored_stale: false,
            written_at: Instant::now(),
            caller,
        })
    }

    pub fn step(&self) -> usize {
        self.state.step
    }

    /// Makes the run's files its own. That waits for a plan, so that a run that cannot even start
    /// moves nothing.
    pub fn take_name(&mut self) -> Result {
        let Some(course) = self.course else { return Ok(()) };
        self.caller.hooks.before_writing.inspect(|hook| hook());
        aside::make_way(self.job, course, self.caller.report)?;
        self.course = None;

        self.is_stored_stale = match course {
            // Its config tells others where its files are, if their names are not the usual ones.
            Course::Afresh(_) if RunFiles::of(&self.job.config.out) != self.job.files => {
                return self.outputs.write_config(&self.job.files);
            }
            Course::Afresh(_) => false,
            // A change is recorded at once, and a rescued state comes home.
            Course::Continue(..) => true,
            Course::Resume(stored) => stored.files == self.job.files.rescued(),
        };
        // The first release's minimal metadata has no step, so now is the time to number that result.
        let is_unnumbered =
            SaveInfo::of(&self.job.files.out).is_some_and(|save| save.step.is_none());
        self.write(is_unnumbered && self.step() < self.job.steps());
        Ok(())
    }

    pub fn keep(&mut self, state: Snapshot) {
        self.state = state;
        let step = self.step();
        let calendar = self.job.calendar();
        let is_due = step == calendar.steps()
            || calendar.samples_at(step)
            || self.written_at.elapsed() >= WRITE_EVERY;
        if is_due || calendar.saves_at(step) {
            self.write(calendar.saves_at(step));
        }
    }

    /// A full disk, or a LoRA that has not moved yet, is no reason to end the run here.
    pub fn write(&mut self, with_lora: bool) {
        // The LoRA is first, so that a run that is killed between the two does not go on without it.
        let lora = if with_lora { self.write_lora() } else { Ok(()) };
        let state = self.write_state();
        [lora, state].into_iter().for_each(|written| self.warn(written));
        self.caller.lock.renew();
    }

    /// Writes the result, and waits for as long as it has no place.
    pub fn finish(&mut self) -> Result {
        let Caller { report, wants_stop, .. } = self.caller;
        match rescue::persist(report, wants_stop, || self.write_lora()) {
            Err(error) if error.kind() == ErrorKind::BadInput => Err(interrupted()),
            written => written.map(|()| self.write(false)),
        }
    }

    /// Saves all that it can of a run that `error` ends after the caller was told of `reported`
    /// steps, and says truly how much that is.
    pub fn end_early(&mut self, error: Error, reported: usize) -> Error {
        let Caller { report, wants_stop, hooks, .. } = self.caller;
        let is_stop = error.kind() == ErrorKind::Interrupted;
        // The state is first, as time may be short. There may be room for the LoRA alone.
        let mut state = self.write_state();
        if error.kind() != ErrorKind::Unsound {
            let lora = self.write_lora();
            self.warn(lora);
        }
        if state.is_err() && hooks.is_attended() {
            state = rescue::persist(report, &|| !is_stop && wants_stop(), || self.write_state());
        }
        self.warn(state);

        let has_name = self.course.is_none();
        let kept = if has_name { self.outputs.stored_step(self.started) } else { self.step() };
        let lost = (kept < reported)
            .then(|| format!("steps {} to {reported} could not be saved", kept + 1));
        let is_restart = self.job.config.start == Start::Restart && has_name;
        let again = format!(
            "run the same command again{}",
            if is_restart { ", without --restart," } else { "" }
        );
        if !is_stop {
            let saved = (kept > 0)
                .then(|| format!("the run is saved after step {kept}; {again} to resume"));
            let news = lost.or(saved).filter(|_| error.kind() != ErrorKind::Unsound);
            news.into_iter().for_each(|news| report(Event::notice(news)));
            return error.saved_at(kept);
        }
        let (message, remedy) = match (lost, kept) {
            (None, 0) => return interrupted().saved_at(0),
            (None, _) => (format!("interrupted after step {kept}"), format!("{again} to resume")),
            (Some(lost), 0) => {
                (format!("interrupted, and {lost}"), format!("{again} to start over"))
            }
            (Some(lost), _) => {
                (format!("interrupted, and {lost}"), format!("{again} to resume after step {kept}"))
            }
        };
        Error::new(ErrorKind::Interrupted, message, remedy).saved_at(kept)
    }

    fn writes(&self) -> bool {
        !self.job.config.full && self.course.is_none()
    }

    fn write_state(&mut self) -> Result {
        self.written_at = Instant::now();
        if self.writes()
            && (self.is_stored_stale || self.outputs.stored_step(self.started) < self.step())
        {
            self.outputs.write_state(self.started, |file| self.state.copy(file))?;
            self.is_stored_stale = false;
        }
        Ok(())
    }

    fn write_lora(&mut self) -> Result {
        match self.writes() && self.outputs.lacks_save(self.step()) {
            true => self.outputs.write_lora(self.state.state(false)?),
            false => Ok(()),
        }
    }

    fn warn(&self, written: Result) {
        written.unwrap_or_else(|error| (self.caller.report)(Event::notice(error)));
    }
}
