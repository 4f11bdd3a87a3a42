//! One run's state, as its journal and its lock tell it, and what can be asked of it.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::folders::Folders;
use super::http::{HttpResult, Refusal};
use super::usage;
use crate::config::{Start, TrainConfig, check_range};
use crate::error::{Error, ErrorKind, Result};
use crate::files;
use crate::files::run::LOCK;
use crate::run::journal::{self, History, Mark, Phase, RunSpec};
use crate::run::lock;

pub struct Run {
    pub history: History,
    /// Whether this server's child is at work on it.
    pub is_ours: bool,
    pub is_told_to_stop: bool,
    /// Whether another process held its lock at the last refresh.
    is_held: bool,
    /// The journal's length when the lock was last found free.
    abandoned_at: Option<u64>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Queued,
    Running,
    Stopping,
    Stopped,
    Failed,
    Finished,
}

impl State {
    pub fn is_live(self) -> bool {
        matches!(self, Self::Running | Self::Stopping)
    }
}

impl Run {
    pub fn new(journal: PathBuf) -> Self {
        let history = History::new(journal);
        let mut run = Self {
            history,
            is_ours: false,
            is_told_to_stop: false,
            is_held: false,
            abandoned_at: None,
        };
        run.refresh();
        run
    }

    pub fn refresh(&mut self) {
        self.history.catch_up();
        // Trying a lock takes it for a moment, which could turn away a run that is starting.
        let is_in_doubt = !self.is_ours
            && matches!(self.history.phase, Phase::Began)
            && self.abandoned_at != Some(self.history.bytes_read);
        self.is_held = is_in_doubt && is_locked(&self.history);
        if is_in_doubt && !self.is_held {
            self.history.catch_up();
            self.abandoned_at = Some(self.history.bytes_read);
        }
        self.is_told_to_stop &= self.is_ours || self.is_held;
    }

    pub fn state(&self) -> State {
        match &self.history.phase {
            _ if self.is_told_to_stop => State::Stopping,
            _ if self.is_ours || self.is_held => State::Running,
            _ if self.history.error.is_some() || self.history.spec.is_none() => State::Failed,
            Phase::Queued => State::Queued,
            Phase::Began if self.history.outcome.is_some() => State::Finished,
            Phase::Began => State::Stopped,
            Phase::Ended(None) => State::Finished,
            Phase::Ended(Some(error)) if error.kind() == ErrorKind::Interrupted => State::Stopped,
            Phase::Ended(Some(_)) => State::Failed,
        }
    }

    /// Why it is not going on, unless it finished or was told to stop.
    pub fn error(&self) -> Option<Error> {
        match (self.state(), &self.history.phase) {
            (State::Failed, Phase::Ended(Some(error))) if self.history.error.is_none() => {
                Some(error.clone())
            }
            (State::Failed, _) => self.config_and_folder().err(),
            (State::Stopped, Phase::Began) => Some(Error::input(
                "the run was cut off, as by a kill or a power failure",
                "resume it: it goes on from its last state on disk",
            )),
            _ => None,
        }
    }

    /// Its settings, and the folder in which their relative paths start.
    pub fn config_and_folder(&self) -> Result<(&TrainConfig, &Path)> {
        let History { config, spec, error, path, .. } = &self.history;
        match (config, spec, error) {
            (Some(config), Some(spec), None) => Ok((config, &spec.folder)),
            (.., Some(error)) => Err(error.clone()),
            _ => Err(Error::file(path, "is not the journal of a run", "delete it, or rename it")),
        }
    }

    pub fn stop(&mut self, id: &str) -> HttpResult<()> {
        match self.state() {
            State::Queued => self.end(stopped())?,
            State::Running | State::Stopping => {
                journal::request_stop(&self.history.path, id)?;
                self.is_told_to_stop = true;
            }
            _ => return Err(Refusal::conflict("the run has already ended", "reload the page")),
        }
        Ok(())
    }

    pub fn save(&self) -> HttpResult<()> {
        if self.state() != State::Running {
            return Err(Refusal::conflict("the run is not under way", "reload the page"));
        }
        Ok(journal::request_save(&self.history.path)?)
    }

    pub fn resume(&mut self, start: Start, folders: &Folders) -> HttpResult<()> {
        if !matches!(self.state(), State::Stopped | State::Failed) {
            return Err(Refusal::conflict(
                "the run is neither stopped nor failed",
                "reload the page",
            ));
        }
        self.queue(folders, |config| config.start = start)
    }

    /// Has a run that has ended go on until it has taken so many `steps`.
    pub fn extend(&mut self, steps: usize, folders: &Folders) -> HttpResult<()> {
        if self.state().is_live() || self.state() == State::Queued {
            return Err(Refusal::conflict("the run has not ended", "stop it first"));
        }
        let taken = self.history.step();
        check_range("the steps in all", steps, taken + 1..=1_000_000_000)?;
        self.queue(folders, |config| {
            config.steps = Some(steps);
            config.epochs = None;
            config.start = if taken > 0 { Start::Continue } else { Start::Auto };
        })
    }

    fn queue(
        &mut self,
        folders: &Folders,
        change: impl FnOnce(&mut TrainConfig),
    ) -> HttpResult<()> {
        let (config, folder) = self.config_and_folder()?;
        folders.confine_run(config, folder)?;
        let mut config = config.clone();
        change(&mut config);
        journal::mark(&self.history.path, &Mark::Queued(RunSpec::new(&config, folder)))?;
        self.refresh();
        Ok(())
    }

    /// Records `error` as the end of a run that could not record its own.
    pub fn end(&mut self, error: Error) -> Result {
        let written =
            journal::mark(&self.history.path, &Mark::Ended { error: Some(error.clone()) });
        self.refresh();
        // Even with a full disk, the queue must not start it again.
        self.history.phase = Phase::Ended(Some(error));
        written
    }
}

pub fn stopped() -> Error {
    Error::new(ErrorKind::Interrupted, "stopped before its first step", "resume it")
}

/// Whether a process is writing the run. On a drive without locks, its process is looked for.
pub fn is_locked(history: &History) -> bool {
    let is_alive = || {
        history.spec.as_ref().is_some_and(|spec| {
            spec.process != std::process::id() && usage::ram(spec.process).is_some()
        })
    };
    lock::is_held(&files::beside(&history.path, LOCK)).unwrap_or_else(is_alive)
}
