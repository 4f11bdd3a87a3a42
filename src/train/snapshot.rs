//! The supervisor's copy of a run's state, as the bytes of its file.

use std::io::{self, Read, Seek, Write};
use std::path::Path;

use lorakiln_shaders::DType;
use tempfile::SpooledTempFile;

use super::state::State;
use crate::error::{Error, Result};
use crate::files;

/// A larger state is kept in a nameless file beside the LoRA. The system's folder for such files
/// may itself be in memory.
const MOST_IN_MEMORY: usize = 1 << 30;

pub struct Snapshot {
    pub step: usize,
    pub len: usize,
    bytes: SpooledTempFile,
}

impl Snapshot {
    /// Whether a state of so many bytes is kept on the disk.
    pub fn is_on_disk(bytes: usize) -> bool {
        bytes > MOST_IN_MEMORY
    }

    /// The host memory that states of `bytes` take, for a LoRA of `count` numbers, in the worker and
    /// the supervisor together, at their most.
    pub fn memory(bytes: usize, count: usize, stored: DType) -> usize {
        // A step adds a gradient, and saving the LoRA takes its values and then twice its file. In
        // memory there is also the last snapshot, and at times the next.
        let (step, saving) = (4 * count, (4 + stored.size()) * count);
        bytes
            + if Self::is_on_disk(bytes) {
                step + saving
            } else {
                (2 * bytes).max(bytes + step + saving)
            }
    }

    /// Takes the `len` bytes that `write` gives, for the run that writes `out`.
    pub fn new(
        step: usize,
        len: usize,
        out: &Path,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<Self> {
        let room = if Self::is_on_disk(len) { 0 } else { usize::MAX };
        let mut bytes = SpooledTempFile::new_in(room, files::folder(out));
        let written = bytes.set_len(len as u64).and_then(|()| write(&mut bytes));
        written.map_err(|error| Error::writing(&files::beside(out, ".state"), error))?;
        Ok(Self { step, len, bytes })
    }

    pub fn of(state: &State, out: &Path) -> Result<Self> {
        let file = state.file();
        Self::new(state.optimizer.step, file.len(), out, |to| file.write(to))
    }

    pub fn reader(&mut self) -> io::Result<impl Read> {
        self.bytes.rewind().map(|()| &mut self.bytes)
    }

    pub fn copy(&mut self, to: &mut dyn Write) -> io::Result<()> {
        io::copy(&mut io::BufReader::with_capacity(1 << 20, self.reader()?), to).map(drop)
    }

    /// The state, with all its lists or with only the LoRA's values.
    pub fn state(&mut self, whole: bool) -> Result<State> {
        let len = self.len as u64;
        let state = self.reader().ok().and_then(|from| State::read(from, len, whole).ok());
        state.ok_or_else(|| {
            Error::input(
                "the run's last state cannot be read back from the disk",
                "check the disk, and run the command again",
            )
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_snapshot_is_on_the_disk_and_leaves_no_file_behind() {
        let folder = tempfile::tempdir().unwrap();
        for len in [5, MOST_IN_MEMORY + 1] {
            let mut snapshot =
                Snapshot::new(1, len, &folder.path().join("x"), |to| to.write_all(b"state"))
                    .unwrap();
            let mut start = [0; 5];
            snapshot.reader().unwrap().read_exact(&mut start).unwrap();
            assert_eq!((&start, snapshot.bytes.is_rolled()), (b"state", len > 5));
        }
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
