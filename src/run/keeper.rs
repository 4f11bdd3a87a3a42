//! Holds a run's last good state for the supervisor, and writes it and the result when they are due.

use std::time::{Duration, Instant};

use super::snapshot::Snapshot;
use super::subject::Subject;
use super::supervisor::{Caller, interrupted};
use super::{rescue, stored};
use crate::error::{Error, ErrorKind, Result};
use crate::event::Event;
use crate::job::state::State;

const WRITE_EVERY: Duration = Duration::from_secs(600);
/// When one rank dies, a launcher may kill the others outright, with no time to save.
const WRITE_EVERY_UNDER_MPI: Duration = Duration::from_secs(60);

pub struct Keeper<'a> {
    pub subject: Box<dyn Subject + 'a>,
    started: u64,
    pub state: Snapshot,
    /// Whether the state on disk is to be written again even at the same step.
    is_stored_stale: bool,
    /// When writing the state was last tried.
    written_at: Instant,
    caller: Caller<'a>,
}

impl<'a> Keeper<'a> {
    pub fn new(subject: Box<dyn Subject + 'a>, state: &State, caller: Caller<'a>) -> Result<Self> {
        Ok(Self {
            started: state.started,
            state: Snapshot::of(state, subject.files())?,
            subject,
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
        if self.subject.has_name() {
            return Ok(());
        }
        self.caller.hooks.before_writing.inspect(|hook| hook());
        let due = self.subject.take_name(self.step())?;
        self.is_stored_stale = due.state;
        self.write(due.result);
        Ok(())
    }

    pub fn keep(&mut self, state: Snapshot) {
        self.state = state;
        let due = self.subject.due(self.step());
        let is_last = self.step() == self.subject.steps();
        let period = self.caller.hooks.ranks.map_or(WRITE_EVERY, |_| WRITE_EVERY_UNDER_MPI);
        if due.state || due.result || is_last || self.written_at.elapsed() >= period {
            self.write(due.result);
        }
    }

    /// A full disk, or a LoRA that has not moved yet, is no reason to end the run here.
    pub fn write(&mut self, with_result: bool) {
        // The result is first, so that a run that is killed between the two does not go on without it.
        let result = if with_result { self.write_result() } else { Ok(()) };
        let state = self.write_state();
        [result, state].into_iter().for_each(|written| self.warn(written));
        self.caller.lock.renew();
    }

    /// Writes the result, and waits for as long as it has no place.
    pub fn finish(&mut self) -> Result {
        let Caller { report, wants_stop, .. } = self.caller;
        match rescue::persist(report, wants_stop, || self.write_result()) {
            Err(error) if error.kind() == ErrorKind::BadInput => Err(interrupted()),
            written => written.map(|()| self.write(false)),
        }
    }

    /// Saves all that it can of a run that `error` ends after the caller was told of `reported`
    /// steps, and says truly how much that is.
    pub fn end_early(&mut self, error: Error, reported: usize) -> Error {
        let Caller { report, wants_stop, hooks, .. } = self.caller;
        let is_stop = error.kind() == ErrorKind::Interrupted;
        // The state is first, as time may be short. There may be room for the result alone.
        let mut state = self.write_state();
        if error.kind() != ErrorKind::Unsound {
            let result = self.write_result();
            self.warn(result);
        }
        if state.is_err() && hooks.is_attended() {
            state = rescue::persist(report, &|| !is_stop && wants_stop(), || self.write_state());
        }
        self.warn(state);

        let has_name = self.subject.has_name();
        let kept = if has_name { self.stored_step() } else { self.step() };
        let lost = (kept < reported)
            .then(|| format!("steps {} to {reported} could not be saved", kept + 1));
        let is_restart = self.subject.is_restart() && has_name;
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
        !self.subject.is_written_by_worker() && self.subject.has_name()
    }

    fn stored_step(&self) -> usize {
        stored::step(self.subject.files(), self.started)
    }

    fn write_state(&mut self) -> Result {
        self.written_at = Instant::now();
        if self.writes() && (self.is_stored_stale || self.stored_step() < self.step()) {
            self.subject.write_state(self.started, &mut |file| self.state.copy(file))?;
            self.is_stored_stale = false;
        }
        Ok(())
    }

    fn write_result(&mut self) -> Result {
        match self.writes() && self.subject.lacks_result(self.step()) {
            true => self.subject.write_result(self.state.state(false)?),
            false => Ok(()),
        }
    }

    fn warn(&self, written: Result) {
        written.unwrap_or_else(|error| (self.caller.report)(Event::notice(error)));
    }
}
