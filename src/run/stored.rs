//! Finds and reads the states that are stored under a run's name.

use std::fs::File;
use std::io::ErrorKind::NotFound;
use std::path::PathBuf;

use crate::error::{Error, Result};
use crate::files;
use crate::files::run::RunFiles;
use crate::host_buffer::HostBuffer;
use crate::job::state::{Outline, State, Unreadable};

/// A state on the disk, of which all but the lists has been read.
pub struct Stored {
    /// The files that it is among.
    pub files: RunFiles,
    pub state: State,
    /// Those of its lists.
    pub lengths: [usize; 5],
}

impl Stored {
    pub fn at(files: &RunFiles) -> Result<Option<Self>> {
        let stored = |Outline { state, lengths }| Self { files: files.clone(), state, lengths };
        Ok(read(files.state(), State::read_outline)?.map(stored))
    }

    /// The state of the run that has this name now. Its latest may have been rescued.
    pub fn current(files: &RunFiles) -> Result<Option<Self>> {
        let rescued = Self::at(&files.rescued()).ok().flatten();
        Ok(match (Self::at(files), rescued) {
            (Ok(Some(home)), Some(rescued)) => {
                let is_later =
                    rescued.state.started == home.state.started && rescued.step() > home.step();
                Some(if is_later { rescued } else { home })
            }
            (Ok(None), rescued) => rescued,
            // A folder that could not be written may not be readable either.
            (Err(_), Some(rescued)) if !files.state().exists() => Some(rescued),
            (home, _) => home?,
        })
    }

    /// The runs that had the name before, the latest last. One that cannot be read is no candidate
    /// for anything, and stays where it is.
    pub fn earlier(files: &RunFiles) -> impl Iterator<Item = Self> {
        files.asides().chain([files.rescued()]).filter_map(|files| Self::at(&files).ok()?)
    }

    pub fn step(&self) -> usize {
        self.state.optimizer.step
    }

    /// Reads and checks all of it, into `lists` of its lengths.
    pub fn read_into(&self, lists: [HostBuffer; 5]) -> Result<State> {
        let state = read(self.files.state(), |file, len| State::read_into(file, len, lists))?;
        state.ok_or_else(|| Error::reading(&self.files.state(), &NotFound.into()))
    }
}

/// The step of the state on disk of the run that `started` then, or 0. The user may have deleted
/// the last one that was written.
pub fn step(files: &RunFiles, started: u64) -> usize {
    let both = [files.clone(), files.rescued()];
    let states = both.iter().filter_map(peek).filter(|state| state.started == started);
    states.map(|state| state.optimizer.step).max().unwrap_or(0)
}

/// The state among `files` without its lists and its pictures, if that much can be read.
pub fn peek(files: &RunFiles) -> Option<State> {
    read(files.state(), State::read_header).ok()?
}

fn read<T>(
    path: PathBuf,
    read: impl FnOnce(File, u64) -> Result<T, Unreadable>,
) -> Result<Option<T>> {
    files::check_plain(&path)?;
    let stored = match File::open(&path).and_then(|file| Ok((file.metadata()?.len(), file))) {
        Err(error) if error.kind() == NotFound => return Ok(None),
        Err(error) => return Err(Error::reading(&path, &error)),
        Ok((len, file)) => read(file, len),
    };
    stored.map(Some).map_err(|why| match why {
        Unreadable::Damaged => Error::file(
            &path,
            "is damaged, so its run cannot be resumed",
            "add --restart to set it aside and start again, or choose another --out",
        ),
        Unreadable::Newer => Error::file(
            &path,
            "was written by a newer lorakiln",
            "use that version, or choose another --out",
        ),
    })
}
