//! The runs under the named folders, whoever started them.

use std::collections::{BTreeMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use walkdir::{DirEntry, WalkDir};

use super::folders::Folders;
use super::http::{HttpResult, Refusal};
use super::removal;
use super::run::{Run, State, is_locked};
use crate::config::{Start, TrainConfig};
use crate::error::Error;
use crate::files;
use crate::files::run::RunFiles;
use crate::run::journal;
use crate::run::journal::{History, Mark, RunSpec, index};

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
