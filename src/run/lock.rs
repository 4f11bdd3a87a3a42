//! The lock that lets only one process write a run's files.

use std::cell::RefCell;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use super::{inputs, journal};
use crate::checkpoint::save;
use crate::config::TrainConfig;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files;
use crate::files::run::{JOURNAL, LOCK, RunFiles};

pub struct RunLock {
    files: RunFiles,
    locked: RefCell<File>,
}

impl RunLock {
    pub fn new(config: &TrainConfig, report: &dyn Fn(Event)) -> Result<Self> {
        let out = &config.out;
        let is_folder = inputs::is_folder(config);
        if *out == PathBuf::new() {
            return Err(Error::input(
                "no output is named",
                if is_folder { "add --out FOLDER" } else { "add --out FILE.safetensors" },
            ));
        }
        if config.saving.create_folder {
            fs::create_dir_all(files::folder(out))
                .map_err(|error| Error::writing(files::folder(out), error))?;
        }
        let files = RunFiles::of(out);
        inputs::check(config, &files)?;
        if !is_folder && out.extension().is_none_or(|extension| extension != "safetensors") {
            report(Event::notice(format!(
                "other tools will load `{}` only if its name ends in .safetensors",
                out.display()
            )));
        }
        Self::take(files)
    }

    /// For files whose names have been checked.
    pub fn take(files: RunFiles) -> Result<Self> {
        let locked = lock(&files)?.into();
        save::remove_drafts(&files.out);
        files::remove_drafts(&files.state());
        // A request that is there already was meant for an earlier run.
        fs::remove_file(journal::save_path(&files.with(JOURNAL))).ok();
        Ok(Self { files, locked })
    }

    /// Takes the lock again if it went with its folder, and that is back.
    pub fn renew(&self) {
        if !self.files.with(LOCK).exists()
            && let Ok(locked) = lock(&self.files)
        {
            self.locked.replace(locked);
        }
    }
}

impl Drop for RunLock {
    fn drop(&mut self) {
        // One that stays behind is not locked, and stops nothing.
        if files::is_open_at(self.locked.get_mut(), &self.files.with(LOCK)) {
            fs::remove_file(self.files.with(LOCK)).ok();
        }
    }
}

/// Whether a process holds the lock at `path`. `None` on a drive that has no locks.
pub fn is_held(path: &Path) -> Option<bool> {
    let Ok(lock) = files::open_plain(path) else { return Some(false) };
    match lock.try_lock_shared() {
        Ok(()) => Some(false),
        Err(TryLockError::WouldBlock) => Some(true),
        Err(TryLockError::Error(_)) => None,
    }
}

fn lock(files: &RunFiles) -> Result<File> {
    let path = files.with(LOCK);
    // Windows locks no file that is open only for appending.
    let locked = File::options().create(true).read(true).append(true).open(&path);
    let locked = locked.map_err(|error| Error::writing(&path, error))?;
    // Some network drives have no locks, which is no reason to refuse the run.
    if let Err(TryLockError::WouldBlock) = locked.try_lock() {
        return Err(Error::file(
            &files.out,
            "is being written by another run",
            "wait for that run, or choose another --out",
        ));
    }
    Ok(locked)
}
