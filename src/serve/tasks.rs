//! The page's longer jobs beside training. They go on while the page is closed, and the server
//! remembers the latest ones until it ends.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::http::{HttpResult, Refusal};
use super::work::{Status, Work};
use crate::config::native;
use crate::error::Result;
use crate::job::clock;

const MAX_TASKS: usize = 24;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Caption,
    Vet,
    Download,
    Measure,
    Grid,
    Export,
}

#[derive(Serialize)]
struct Task {
    number: u64,
    kind: Kind,
    /// The run's identity, the pictures' folders or the model that it is about.
    subject: String,
    /// The name of the file that it makes.
    file: Option<String>,
    /// The rows that the page shows.
    rows: Vec<Value>,
    #[serde(flatten, serialize_with = "status")]
    work: Work,
}

/// The newest is first.
#[derive(Default)]
pub struct Tasks(Mutex<VecDeque<Task>>);

impl Tasks {
    /// Gives the new task's number. It takes the place of the last one of its kind and subject.
    pub fn start(
        &self,
        kind: Kind,
        subject: String,
        file: Option<String>,
        work: impl FnOnce() -> Result<Work>,
    ) -> HttpResult<u64> {
        let mut tasks = self.followed();
        if tasks.iter().any(|task| task.kind == kind && task.work.status.is_running) {
            return Err(Refusal::conflict("another such job is under way", "wait for it"));
        }
        let work = work()?;
        let number = next_number(tasks.front().map(|last| last.number));
        tasks.retain(|task| task.kind != kind || task.subject != subject);
        let mut places = 1..;
        tasks.retain(|task| places.next() < Some(MAX_TASKS) || task.work.status.is_running);
        tasks.push_front(Task { number, kind, subject, file, rows: Vec::new(), work });
        Ok(number)
    }

    pub fn list(&self) -> Value {
        native::tree(&*self.followed())
    }

    pub fn stop(&self, number: &str) -> HttpResult<()> {
        self.with(number, |task| {
            task.work.stop();
            Some(())
        })
    }

    /// The file of a task that is done.
    pub fn result(&self, number: &str) -> HttpResult<PathBuf> {
        self.with(number, |Task { work, file, .. }| {
            let is_done = !work.status.is_running && work.status.error.is_none();
            file.as_ref().filter(|_| is_done).map(|name| work.result(name))
        })
    }

    /// A run must not start on half of its captions.
    pub fn is_captioning(&self) -> bool {
        self.followed().iter().any(|task| task.kind == Kind::Caption && task.work.status.is_running)
    }

    /// Ends those about one subject, or all, and deletes their files.
    pub fn abandon(&self, subject: Option<&str>) {
        self.followed().retain(|task| subject.is_some_and(|subject| task.subject != subject));
    }

    fn with<T>(&self, number: &str, work: impl FnOnce(&mut Task) -> Option<T>) -> HttpResult<T> {
        let mut tasks = self.followed();
        let task = tasks.iter_mut().find(|task| task.number.to_string() == number);
        task.and_then(work).ok_or_else(|| Refusal::missing("task"))
    }

    fn followed(&self) -> MutexGuard<'_, VecDeque<Task>> {
        let mut tasks = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        for Task { work, rows, .. } in tasks.iter_mut() {
            work.follow(&mut |row| rows.extend(is_shown(&row).then_some(row)));
        }
        tasks
    }
}

/// Numbers start from the clock, so that a browser's cache never has an earlier server's picture
/// under the same address.
pub fn next_number(last: Option<u64>) -> u64 {
    last.map_or_else(clock::milliseconds, |last| last + 1)
}

/// What `--vet` found in a picture, and the last words of `caption` and `lora resize`.
fn is_shown(row: &Value) -> bool {
    row["findings"].as_array().is_some_and(|findings| !findings.is_empty())
        || row["written"].is_number()
        || row["least"].is_number()
}

fn status<S: serde::Serializer>(work: &Work, serializer: S) -> Result<S::Ok, S::Error> {
    Status::serialize(&work.status, serializer)
}
