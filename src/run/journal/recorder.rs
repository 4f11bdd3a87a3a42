//! Keeps the journal of a run in this process, and writes its report.

use std::env;
use std::fs::File;
use std::io::{self, Seek};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::history::{History, Phase};
use super::{Mark, RunSpec, index, report};
use crate::config::{TrainConfig, native};
use crate::error::{Error, ErrorKind, Result};
use crate::event::Event;
use crate::files;

/// How often a task's progress is written down, and a request to stop is looked for.
const PROGRESS_EVERY: Duration = Duration::from_millis(500);
const CHECK_EVERY: Duration = Duration::from_millis(100);

pub struct Recorder<'a> {
    config: &'a TrainConfig,
    path: PathBuf,
    /// Its id in the index, once the journal is there.
    id: Option<String>,
    /// It is opened with the first plan, so that a run that is refused leaves no file and touches no
    /// other run's. A run that was queued has its journal already, and shows its progress there.
    file: Option<File>,
    is_queued: bool,
    /// The events before the first plan, which is `None` from then on.
    early: Option<Vec<Event>>,
    is_lost: bool,
    /// Whether a step or a score has come that the report lacks.
    has_news: bool,
    progressed: Option<Instant>,
    checked: Instant,
}

impl<'a> Recorder<'a> {
    pub fn new(config: &'a TrainConfig) -> Self {
        let path = super::path(&config.out);
        // A request to stop that is there already was meant for an earlier run.
        let id = index::id(&path);
        super::clear_stop(&path, id.as_deref());
        let mut history = History::new(path.clone());
        history.catch_up();
        Self {
            config,
            path,
            id,
            file: None,
            is_queued: matches!(history.phase, Phase::Queued)
                && history
                    .config
                    .is_some_and(|queued| native::print(&queued) == native::print(config)),
            early: Some(Vec::new()),
            is_lost: false,
            has_news: false,
            progressed: None,
            checked: Instant::now(),
        }
    }

    /// Fails at most once, after which nothing more is recorded. The run should go on.
    pub fn add(&mut self, event: &Event) -> Result {
        if self.is_lost {
            return Ok(());
        }
        self.has_news |= matches!(event, Event::Step { .. } | Event::Score { .. });
        if let Event::Progress { done, total, .. } = event {
            if done != total && self.progressed.is_some_and(|then| then.elapsed() < PROGRESS_EVERY)
            {
                return Ok(());
            }
            self.progressed = Some(Instant::now());
        }
        self.write(event).map_err(|error| {
            self.file = None;
            self.is_lost = true;
            let cause = format!(
                "cannot be written: {error}; the page and the report will lack the rest of this run"
            );
            Error::file(&self.path, cause, "make room on its disk")
        })
    }

    fn write(&mut self, event: &Event) -> io::Result<()> {
        match (event, &mut self.early) {
            (Event::Plan(_), Some(_)) => {
                self.leave_if_set_aside()?;
                self.begin()?;
                self.early = None;
            }
            // The run holds its lock by now, so the journal is its own.
            (Event::Progress { .. }, Some(_)) if self.is_queued => self.begin()?,
            (Event::Progress { .. }, Some(_)) => {}
            (_, Some(early)) => early.push(event.clone()),
            (_, None) => self.follow_folder(),
        }
        self.file.as_mut().map_or(Ok(()), |file| super::add(file, event))
    }

    /// Opens the journal, unless it is open.
    fn begin(&mut self) -> io::Result<()> {
        if self.file.is_none() {
            let mut file = super::open(&self.path)?;
            super::add(&mut file, &Mark::Began(RunSpec::new(self.config, &env::current_dir()?)))?;
            self.early.iter().flatten().try_for_each(|event| super::add(&mut file, event))?;
            index::add(&self.path);
            self.id = index::id(&self.path);
            self.file = Some(file);
        }
        Ok(())
    }

    /// A run that starts afresh has its first plan once the journal has gone with the earlier run.
    fn leave_if_set_aside(&mut self) -> io::Result<()> {
        let Some(mut earlier) = self.file.take_if(|file| !files::is_open_at(file, &self.path))
        else {
            return Ok(());
        };
        let error = Error::new(ErrorKind::Interrupted, "set aside for another run", "resume it");
        super::add(&mut earlier, &Mark::Ended { error: Some(error) })
    }

    /// Copies a journal that went with its folder into the one that the run has made in its place.
    /// Until that works, the lines go on into the first.
    fn follow_folder(&mut self) {
        let Some(file) = self.file.as_mut().filter(|_| !self.path.exists()) else { return };
        let copied = files::folder(&self.path).is_dir()
            && files::write_with(&self.path, |to| {
                file.rewind().and_then(|()| io::copy(file, to)).map(drop)
            })
            .is_ok();
        if let Some(Ok(copy)) = copied.then(|| super::open(&self.path)) {
            *file = copy;
            index::add(&self.path);
        }
    }

    pub fn is_stop_requested(&mut self) -> bool {
        if self.checked.elapsed() < CHECK_EVERY {
            return false;
        }
        self.checked = Instant::now();
        super::stop_path(&self.path).exists()
            || self.id.as_ref().is_some_and(|id| super::spare_stop_path(id).exists())
    }

    /// Closes the journal. If the run has just finished, writes its report and says where.
    pub fn end(mut self, error: Option<&Error>) -> Result<Option<PathBuf>> {
        if self.early.is_none() {
            self.follow_folder();
        }
        let Some(mut file) = self.file else { return Ok(None) };
        super::clear_stop(&self.path, self.id.as_deref());
        let is_due = error.is_none()
            && files::is_open_at(&file, &self.path)
            && (self.has_news || !report::path(&self.path).exists());
        let report = is_due.then(|| {
            let mut history = History::new(self.path.clone());
            history.catch_up();
            report::write(&history)
        });
        super::add(&mut file, &Mark::Ended { error: error.cloned() })
            .map_err(|error| Error::writing(&self.path, error))?;
        report.transpose()
    }
}
