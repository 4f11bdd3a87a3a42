//! What a supervisor needs to know of the run that it keeps, whatever that trains.

use std::fs::File;
use std::io;

use crate::error::Result;
use crate::files::run::RunFiles;
use crate::job::state::State;

/// Which of a run's files are to be written.
#[derive(Clone, Copy, Default)]
pub struct Due {
    pub state: bool,
    pub result: bool,
}

/// Whoever writes through this needs the run's [`super::lock::RunLock`] to be held.
pub trait Subject {
    fn files(&self) -> &RunFiles;

    /// Those of the whole run.
    fn steps(&self) -> usize;

    /// Whether the command that began it would set it aside again.
    fn is_restart(&self) -> bool;

    /// Whether the worker writes the files itself, and sends only outlines of its state.
    fn is_written_by_worker(&self) -> bool {
        false
    }

    /// Fails if what the workers read has gone.
    fn check_present(&self) -> Result {
        Ok(())
    }

    /// Fails if that has changed.
    fn check_unchanged(&self) -> Result {
        Ok(())
    }

    /// Whether the run's files are its own yet. Until then nothing is written.
    fn has_name(&self) -> bool;

    /// Moves what must make way for a run that has taken so many steps. The state is then due even
    /// if that of the same step is on the disk.
    fn take_name(&mut self, step: usize) -> Result<Due>;

    fn due(&self, step: usize) -> Due;

    /// Writes the state of the run that `started` then.
    fn write_state(
        &self,
        started: u64,
        write: &mut dyn FnMut(&mut File) -> io::Result<()>,
    ) -> Result;

    /// Whether the result of `step` is still to be written.
    fn lacks_result(&self, step: usize) -> bool;

    fn write_result(&mut self, state: State) -> Result;
}
