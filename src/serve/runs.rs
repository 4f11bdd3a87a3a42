//! The runs under the named folders, whoever started them, and the state of each.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use serde::Serialize;
use walkdir::{DirEntry, WalkDir};

use super::folders::Folders;
use super::http::{HttpResult, Refusal};
use super::{removal, usage};
use crate::config::{Start, TrainConfig, check_range};
use crate::error::{Error, ErrorKind, Result};
use crate::files;
use crate::files::run::{LOCK, RunFiles};
use crate::run::journal;
use crate::run::journal::{History, Mark, Phase, RunSpec, index};
use crate::run::lock;

/// How far below a named folder a journal is searched for. The index knows of any depth.
const SEARCH_DEPTH: usize = 5;
/// The least time between two searches. A search takes at most a twentieth of the time.
const SEARCH_EVERY: Duration = Duration::from_secs(2);

pub struct Runs {
    folders: Folders,
    known: Mutex<Known>,
    /// Whether anyone has asked for the list since the last search.
    is_watched: AtomicBool,
}

#[derive(Default)]
pub struct Known {
    /// By their ids.
    pub runs: BTreeMap<String, Run>,
    /// The ids in the index that are not this server's to show.
    foreign: HashSet<String>,
}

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
    fn new(journal: PathBuf) -> Self {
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

impl Runs {
    pub fn new(folders: Folders) -> Self {
        Self { folders, known: Mutex::default(), is_watched: true.into() }
    }

    fn lock(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Every run as it is now.
    pub fn all(&self) -> MutexGuard<'_, Known> {
        let mut known = self.lock();
        known.runs.retain(|_, run| run.is_ours || run.history.path.is_file());
        known.runs.values_mut().for_each(Run::refresh);
        for id in index::ids() {
            if known.runs.contains_key(&id) || known.foreign.contains(&id) {
                continue;
            }
            match index::journal(&id).filter(|journal| self.folders.holds(journal)) {
                Some(journal) if journal.is_file() => _ = known.adopt(&journal),
                Some(_) => index::remove(&id),
                None => _ = known.foreign.insert(id),
            }
        }
        known
    }

    /// Does something with one run as it is now.
    pub fn with<T>(&self, id: &str, work: impl FnOnce(&mut Run) -> HttpResult<T>) -> HttpResult<T> {
        if !self.lock().runs.contains_key(id) {
            drop(self.all());
        }
        let mut known = self.lock();
        let run = known.runs.get_mut(id).ok_or_else(|| Refusal::missing("run"))?;
        run.refresh();
        work(run)
    }

    /// Every run, for someone who will ask again.
    pub fn watch(&self) -> MutexGuard<'_, Known> {
        self.is_watched.store(true, Ordering::Relaxed);
        self.all()
    }

    /// Searches now, and again for as long as the list is watched.
    pub fn keep_searching(&self) -> ! {
        loop {
            let start = Instant::now();
            if self.is_watched.swap(false, Ordering::Relaxed) {
                self.search();
            }
            thread::sleep(SEARCH_EVERY.max(20 * start.elapsed()));
        }
    }

    /// Finds the runs that the index lacks, such as those that were moved here.
    fn search(&self) {
        let is_visible = |entry: &DirEntry| {
            entry.depth() == 0 || !entry.file_name().as_encoded_bytes().starts_with(b".")
        };
        let walk = |folder| {
            WalkDir::new(folder).max_depth(SEARCH_DEPTH).into_iter().filter_entry(is_visible)
        };
        for entry in self.folders.all().flat_map(walk).flatten() {
            if entry.file_type().is_file()
                && files::extension(entry.path()) == journal::EXTENSION
                && journal::is_journal(entry.path())
            {
                self.lock().adopt(entry.path());
            }
        }
    }

    /// Refuses a name that a new run cannot have.
    pub fn check_name(&self, out: &Path) -> HttpResult<()> {
        self.all().check_name(out)
    }

    /// Takes a run that is not under way off the list. Returns where its files are kept, if they are.
    pub fn remove(&self, id: &str, deletes: bool) -> HttpResult<Option<PathBuf>> {
        let kept = self.with(id, |run| {
            if run.state().is_live() || is_locked(&run.history) {
                return Err(Refusal::conflict("the run is under way", "stop it first"));
            }
            removal::remove(&run.history, deletes, &self.folders)
        })?;
        self.lock().runs.remove(id);
        index::remove(id);
        Ok(kept)
    }

    /// Puts a new run at the end of the queue, and gives its id.
    pub fn add(&self, config: &TrainConfig) -> HttpResult<String> {
        let out = &config.out;
        let path = journal::path(&config.out);
        let mut known = self.all();
        known.check_name(out)?;
        // It would otherwise resume a run that was set aside with the same settings.
        let start = RunFiles::of(out).asides().next().map_or(Start::Auto, |_| Start::Restart);
        let config = &TrainConfig { start, ..config.clone() };

        let folder = files::folder(out);
        fs::create_dir_all(folder).map_err(|error| Error::writing(folder, error))?;
        files::check_writable(out, &[])?;
        journal::mark(&path, &Mark::Queued(RunSpec::new(config, self.folders.first())))?;
        index::add(&path);
        known.adopt(&path).ok_or_else(|| Refusal::missing("run"))
    }
}

impl Known {
    /// The ids of the queued runs, the next to start first.
    pub fn queue(&self) -> Vec<&String> {
        let mut queued = Vec::from_iter(self.runs.iter());
        queued.retain(|(_, run)| run.state() == State::Queued);
        queued.sort_by_key(|(_, run)| run.history.time);
        queued.into_iter().map(|(id, _)| id).collect()
    }

    /// A run that ended before it wrote anything leaves its name to another.
    fn check_name(&self, out: &Path) -> HttpResult<()> {
        let path = journal::path(out);
        let earlier = index::id(&path).and_then(|id| Some(self.runs.get(&id)?.state()));
        let has_ended = || {
            matches!(earlier, Some(State::Stopped | State::Failed)) && journal::is_journal(&path)
        };
        if out.file_name().is_none() || !has_results(out) && (!path.exists() || has_ended()) {
            return Ok(());
        }
        let message = format!("`{}` belongs to an earlier run", out.display());
        let remedy = "choose another name, or resume or remove that run";
        Err(Refusal { field: Some("out".into()), ..Refusal::conflict(message, remedy) })
    }

    fn adopt(&mut self, journal: &Path) -> Option<String> {
        let id = index::id(journal).filter(|_| journal.is_file())?;
        self.runs.entry(id.clone()).or_insert_with(|| Run::new(journal.into())).refresh();
        Some(id)
    }
}

pub fn is_name_free(out: &Path) -> bool {
    !has_results(out) && !journal::path(out).exists()
}

fn has_results(out: &Path) -> bool {
    out.exists()
        || RunFiles::of(out).state().exists()
        || is_locked(&History::new(journal::path(out)))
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
