//! The supervisor's copy of a run's state, as the bytes of its file.

use std::io::{self, Read, Seek, Write};

use tempfile::SpooledTempFile;

use super::rescue;
use crate::error::{Error, ErrorKind, Result};
use crate::files::run::RunFiles;
use crate::job::state::State;
use crate::job::workload;

pub struct Snapshot {
    pub step: usize,
    pub len: usize,
    bytes: SpooledTempFile,
}

impl Snapshot {
    /// Takes the `len` bytes that `write` gives, for the run of these `files`.
    pub fn new(
        step: usize,
        len: usize,
        files: &RunFiles,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<Self> {
        let mut bytes = match workload::is_state_on_disk(len) {
            true => SpooledTempFile::new_in(0, rescue::scratch_folder(files, len)),
            false => SpooledTempFile::new(usize::MAX),
        };
        let written = bytes.set_len(len as u64).and_then(|()| write(&mut bytes));
        written.map_err(|error| Error::writing(&files.state(), error))?;
        Ok(Self { step, len, bytes })
    }

    pub fn of(state: &State, files: &RunFiles) -> Result<Self> {
        let file = state.file();
        Self::new(state.optimizer.step, file.len(), files, |to| file.write(to))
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
            Error::new(
                ErrorKind::Device,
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
        for len in [5, workload::MAX_IN_MEMORY + 1] {
            let mut snapshot =
                Snapshot::new(1, len, &RunFiles::of(&folder.path().join("x")), |to| {
                    to.write_all(b"state")
                })
                .unwrap();
            let mut start = [0; 5];
            snapshot.reader().unwrap().read_exact(&mut start).unwrap();
            assert_eq!((&start, snapshot.bytes.is_rolled()), (b"state", len > 5));
        }
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
    }
}
