//! A run's journal: its events, one JSON object a line, between marks of how it began and ended.
//!
//! It is only ever added to. `docs/formats.md` has the format.

pub mod columns;
mod history;
pub mod index;
mod recorder;
pub mod report;

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use self::history::{History, Phase, SaveIdentity, Scored, Task};
pub use self::recorder::Recorder;
use crate::config::{Start, TrainConfig, native};
use crate::error::{Error, Result};
use crate::files;
use crate::files::any_path;
use crate::files::run::{JOURNAL, RunFiles};
use crate::job::clock;

pub const EXTENSION: &str = "journal";
const VERSION: u64 = 1;

#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Mark {
    Queued(RunSpec),
    Began(RunSpec),
    Ended { error: Option<Error> },
}

/// All that it takes to start a run again.
#[derive(Clone, Serialize, Deserialize)]
pub struct RunSpec {
    lorakiln_journal_version: u64,
    /// In milliseconds since 1970.
    pub time: u64,
    /// The process that wrote this.
    pub process: u32,
    /// Where the config's relative paths start.
    #[serde(with = "any_path")]
    pub folder: PathBuf,
    /// In lorakiln's TOML.
    pub config: String,
    #[serde(default, skip_serializing_if = "Start::is_auto")]
    start: Start,
}

impl RunSpec {
    pub fn new(config: &TrainConfig, folder: &Path) -> Self {
        Self {
            lorakiln_journal_version: VERSION,
            time: clock::milliseconds(),
            process: std::process::id(),
            folder: folder.into(),
            config: native::print(config),
            start: config.start,
        }
    }

    fn read(&self) -> Result<TrainConfig> {
        native::parse(&self.config).map(|config| TrainConfig { start: self.start, ..config })
    }
}

/// The journal of the run that writes `out`.
pub fn path(out: &Path) -> PathBuf {
    RunFiles::of(out).with(JOURNAL)
}

/// Whether a file starts as a journal does. Other programs use its extension too.
pub fn is_journal(path: &Path) -> bool {
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(64).read_to_end(&mut start));
    read.is_ok() && String::from_utf8_lossy(&start).contains("lorakiln_journal_version")
}

/// The file whose presence asks the run of `journal` to save and stop, as no signal can on Windows.
fn stop_path(journal: &Path) -> PathBuf {
    files::hidden(journal, "stop")
}

/// The file whose presence asks it to save and to draw its sample pictures. The run removes it once
/// it has saved.
pub fn save_path(journal: &Path) -> PathBuf {
    files::hidden(journal, "save")
}

pub fn request_save(journal: &Path) -> Result {
    files::write(&save_path(journal), b"")
}

/// The same in the cache, by the run's id in the index, for when its folder cannot be written.
fn spare_stop_path(id: &str) -> PathBuf {
    files::cache_folder().join(format!(".stop-{id}"))
}

/// It may be called again for as long as the run goes on.
pub fn request_stop(journal: &Path, id: &str) -> Result {
    if stop_path(journal).exists() {
        return Ok(());
    }
    files::write(&stop_path(journal), b"").or_else(|_| files::write(&spare_stop_path(id), b""))
}

/// Takes back any request to stop.
pub fn clear_stop(journal: &Path, id: Option<&str>) {
    for path in id.map(spare_stop_path).into_iter().chain([stop_path(journal)]) {
        std::fs::remove_file(path).ok();
    }
}

pub fn mark(journal: &Path, mark: &Mark) -> Result {
    let failed = |error| Error::writing(journal, error);
    let mut file = open(journal).map_err(failed)?;
    add(&mut file, mark).map_err(failed)
}

fn open(path: &Path) -> io::Result<File> {
    let mut file = File::options().create(true).read(true).append(true).open(path)?;
    // A line that a crash cut short must not take the next with it.
    let mut last = [b'\n'];
    if file.metadata()?.len() > 0 {
        file.seek(SeekFrom::End(-1))?;
        file.read_exact(&mut last)?;
    }
    if last != [b'\n'] {
        file.write_all(b"\n")?;
    }
    Ok(file)
}

fn add(file: &mut File, line: &impl Serialize) -> io::Result<()> {
    let mut bytes = serde_json::to_vec(line)?;
    bytes.push(b'\n');
    file.write_all(&bytes)
}
