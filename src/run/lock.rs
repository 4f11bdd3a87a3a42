//! The lock that lets only one process write a run's files.

use std::fs::{self, File, TryLockError};
use std::path::PathBuf;

use crate::checkpoint::save;
use crate::config::TrainConfig;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files;

pub struct RunLock {
    lock: PathBuf,
    _locked: File,
}

impl RunLock {
    pub fn new(config: &TrainConfig, report: &dyn Fn(Event)) -> Result<Self> {
        let out = &config.out;
        let state = files::beside(&config.out, ".state");
        let is_folder = config.full && !config.model.is_file();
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

        let model_files = config.model_options.files();
        let inputs: Vec<_> = model_files
            .iter()
            .map(PathBuf::as_path)
            .chain([&*config.model])
            .chain(config.adapter.from.as_deref())
            .collect();
        if is_folder {
            save::check_folder(out, &inputs)?;
        } else {
            files::check_writable(out, &inputs)?;
        }
        if out.extension().is_some_and(|extension| {
            extension == "state" || extension == "lock" || extension == "toml"
        }) {
            return Err(Error::file(
                out,
                "has the name of a file that the run keeps beside its result",
                if is_folder { "give it another ending" } else { "end the name in .safetensors" },
            ));
        }
        if !is_folder && out.extension().is_none_or(|extension| extension != "safetensors") {
            report(Event::notice(format!(
                "other tools will load `{}` only if its name ends in .safetensors",
                out.display()
            )));
        }

        let lock = files::beside(out, ".lock");
        // Windows locks no file that is open only for appending.
        let locked = File::options()
            .create(true)
            .read(true)
            .append(true)
            .open(&lock)
            .map_err(|error| Error::writing(&lock, error))?;
        // Some network drives have no locks, which is no reason to refuse the run.
        if let Err(TryLockError::WouldBlock) = locked.try_lock() {
            return Err(Error::file(
                out,
                "is being written by another run",
                "wait for that run, or choose another --out",
            ));
        }

        save::remove_drafts(out);
        files::remove_drafts(&state);
        Ok(Self { lock, _locked: locked })
    }
}

impl Drop for RunLock {
    fn drop(&mut self) {
        // One that stays behind is not locked, and stops nothing.
        fs::remove_file(&self.lock).ok();
    }
}
