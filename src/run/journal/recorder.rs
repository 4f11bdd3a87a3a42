//! Keeps the journal of a run in this process, and writes its report.

use std::fs::{self, File};
use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{env, mem};

use super::history::History;
use super::{Mark, RunSpec, index, report};
use crate::config::TrainConfig;
use crate::error::{Error, Result};
use crate::event::Event;

/// How often a task's progress is written down, and a request to stop is looked for.
const PROGRESS_EVERY: Duration = Duration::from_millis(500);
const CHECK_EVERY: Duration = Duration::from_millis(100);

pub struct Recorder<'a> {
    config: &'a TrainConfig,
    path: PathBuf,
    journal: Journal,
    has_stepped: bool,
    progressed: Option<Instant>,
    checked: Instant,
}

enum Journal {
    /// With the notices so far. A run that is refused leaves no file, and touches no other run's.
    Unopened(Vec<Event>),
    Open(File),
    Lost,
}

impl<'a> Recorder<'a> {
    pub fn new(config: &'a TrainConfig) -> Self {
        let path = super::path(&config.out);
        // A request to stop that is there already was meant for an earlier run.
        fs::remove_file(super::stop_path(&path)).ok();
        Self {
            config,
            path,
            journal: Journal::Unopened(Vec::new()),
            has_stepped: false,
            progressed: None,
            checked: Instant::now(),
        }
    }

    /// Fails at most once, after which nothing more is recorded. The run should go on.
    pub fn add(&mut self, event: &Event) -> Result {
        self.has_stepped |= matches!(event, Event::Step { .. });
        if let Event::Progress { done, total, .. } = event {
            if done != total && self.progressed.is_some_and(|then| then.elapsed() < PROGRESS_EVERY)
            {
                return Ok(());
            }
            self.progressed = Some(Instant::now());
        }
        self.write(event).map_err(|error| {
            self.journal = Journal::Lost;
            let cause = format!(
                "cannot be written: {error}; the page and the report will lack the rest of this run"
            );
            Error::file(&self.path, cause, "make room on its disk")
        })
    }

    fn write(&mut self, event: &Event) -> std::io::Result<()> {
        if let Journal::Unopened(early) = &mut self.journal {
            match event {
                Event::Plan(_) => {}
                // The run holds its lock by now, so the journal is its own.
                Event::Progress { .. } if self.path.exists() => {}
                Event::Progress { .. } => return Ok(()),
                _ => {
                    early.push(event.clone());
                    return Ok(());
                }
            }
            let mut file = super::open(&self.path)?;
            super::add(&mut file, &Mark::Began(RunSpec::new(self.config, &env::current_dir()?)))?;
            for event in mem::take(early) {
                super::add(&mut file, &event)?;
            }
            index::add(&self.path);
            self.journal = Journal::Open(file);
        }
        match &mut self.journal {
            Journal::Open(file) => super::add(file, event),
            _ => Ok(()),
        }
    }

    pub fn is_stop_requested(&mut self) -> bool {
        if self.checked.elapsed() < CHECK_EVERY {
            return false;
        }
        self.checked = Instant::now();
        super::stop_path(&self.path).exists()
    }

    /// Closes the journal. If the run has just finished, writes its report and says where.
    pub fn end(self, error: Option<&Error>) -> Result<Option<PathBuf>> {
        let Journal::Open(mut file) = self.journal else { return Ok(None) };
        fs::remove_file(super::stop_path(&self.path)).ok();
        let is_due = error.is_none() && (self.has_stepped || !report::path(&self.path).exists());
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
