//! How tasks that have no MPI find out through the disk that they share an `--out`.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use crate::config::TrainConfig;
use crate::error::{Error, Result};
use crate::files;
use crate::mpi::{LIBRARY, Launch};
use crate::run::lock;

/// The first task waits this long before it begins, and one that objects for twice that.
const NOTICE_TIME: Duration = Duration::from_secs(1);

/// The first task's hold on its `--out`. Any other objects to it, and then both stop.
pub struct Claim {
    _own: Mark,
    objection: PathBuf,
    error: Error,
}

impl Claim {
    /// `why` says why the tasks cannot use MPI.
    pub fn take(config: &TrainConfig, launch: &Launch, why: &str) -> Result<Self> {
        let out = &config.out;
        let error = Error::file(
            out,
            format!(
                "is the --out of task {} and of another, which cannot train together, as {why}",
                launch.rank
            ),
            format!(
                "start lorakiln itself with mpirun, or with srun --mpi=pmix or --mpi=pmi2, where that MPI's library is installed or named in {LIBRARY}; to train alone, give each task its own --out"
            ),
        );
        // The run itself says what is wrong with a folder that cannot be written.
        if config.saving.create_folder {
            fs::create_dir_all(files::folder(out)).ok();
        }
        let objection = files::hidden(out, "objection");
        let Some(own) = Mark::take(&files::hidden(out, "claim")) else {
            let _objection = Mark::take(&objection);
            thread::sleep(2 * NOTICE_TIME);
            return Err(error);
        };
        let claim = Self { _own: own, objection, error };
        thread::sleep(NOTICE_TIME);
        claim.check().map(|()| claim)
    }

    /// Fails while another task objects.
    pub fn check(&self) -> Result {
        if lock::is_held(&self.objection) == Some(false) { Ok(()) } else { Err(self.error.clone()) }
    }
}

/// A file that is there, and locked, for as long as this is.
struct Mark {
    path: PathBuf,
    _file: Option<File>,
}

impl Mark {
    /// `None` if another process has it. On a drive without locks, that goes by whether it is there.
    fn take(path: &Path) -> Option<Self> {
        let was_there = path.exists();
        let file = File::create(path).ok();
        match file.as_ref().map(File::try_lock) {
            Some(Err(TryLockError::WouldBlock)) => None,
            Some(Err(TryLockError::Error(_))) if was_there => None,
            _ => Some(Self { path: path.into(), _file: file }),
        }
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}
