//! The files that a run writes beside its LoRA. None of an earlier run's is ever overwritten.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};

use half::f16;

use super::snapshot::Snapshot;
use super::state::{State, Unreadable};
use super::{Job, metadata, settings};
use crate::config::TrainConfig;
use crate::error::{Error, ErrorKind, Result};
use crate::event::Event;
use crate::files;
use crate::weights::{TensorFile, lora};

pub fn samples_folder(out: &Path) -> PathBuf {
    files::beside(out, "-samples")
}

/// The right to write one run's files.
pub struct Outputs<'a> {
    out: &'a Path,
    lock: PathBuf,
    _locked: File,
    /// Whether the state on disk is another run's.
    foreign_state: bool,
    report: &'a dyn Fn(Event),
}

impl<'a> Outputs<'a> {
    pub fn claim(config: &'a TrainConfig, report: &'a dyn Fn(Event)) -> Result<Self> {
        let out = &config.out;
        let inputs: Vec<_> = config
            .model_options
            .files()
            .chain([&*config.model])
            .chain(config.adapter.from.as_deref())
            .collect();
        files::check_writable(out, &inputs)?;
        if out.extension().is_some_and(|extension| extension == "state" || extension == "lock") {
            return Err(Error::file(
                out,
                "has the name of a file that the run keeps beside its LoRA",
                "end the name in .safetensors",
            ));
        }
        if out.extension().is_none_or(|extension| extension != "safetensors") {
            report(Event::notice(format!(
                "other tools will load `{}` only if its name ends in .safetensors",
                out.display()
            )));
        }
        let lock = files::beside(out, ".lock");
        let locked = File::options()
            .create(true)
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
        Ok(Self { out, lock, _locked: locked, foreign_state: false, report })
    }

    /// The state on disk if it is this job's, or else the job's first.
    pub fn resume(&mut self, job: &Job) -> Result<State> {
        let (path, settings) = (self.state_path(), settings::of(job)?);
        let stored = match File::open(&path).and_then(|file| Ok((file.metadata()?.len(), file))) {
            Err(error) if error.kind() == NotFound => return job.first_state(settings),
            Err(error) => return Err(Error::reading(&path, &error)),
            Ok((len, file)) => State::read(file, len, true),
        };
        let stored = stored.map_err(|why| match why {
            Unreadable::Damaged => Error::file(
                &path,
                "is damaged, so its run cannot be resumed",
                "delete it to start again, or choose another --out",
            ),
            Unreadable::Newer => Error::file(
                &path,
                "was written by a newer lorakiln",
                "use that version, or choose another --out",
            ),
        })?;
        let names: BTreeSet<_> = settings.keys().chain(stored.settings.keys()).collect();
        let differs = |name: &&String| stored.settings.get(*name) != settings.get(*name);
        let mut changed: Vec<_> = names.into_iter().filter(differs).map(String::as_str).collect();
        changed.extend((stored.optimizer.step > job.steps()).then_some("--steps"));
        if changed.is_empty() {
            (self.report)(Event::notice(format!(
                "resuming after step {} of {}",
                stored.optimizer.step,
                job.steps()
            )));
            return Ok(stored);
        }
        (self.report)(Event::notice(format!(
            "starting afresh, as the run in `{}` differs in {}",
            path.display(),
            changed.join(" and ")
        )));
        self.foreign_state = true;
        drop(stored);
        job.first_state(settings)
    }

    pub fn write_state(&mut self, state: &mut Snapshot) -> Result {
        if self.foreign_state {
            self.make_way(&self.state_path())?;
            self.foreign_state = false;
        }
        files::write_with(&self.state_path(), |file| state.copy(file))
    }

    /// Writes the LoRA: under the run's own name after the last step, and before it with the step's.
    pub fn write_lora(&self, job: &Job, state: State) -> Result {
        let metadata = metadata::describe(job, &state);
        let (step, values) = (state.optimizer.step, state.optimizer.values);
        let stored = |value: &f32| f16::from_f32(*value).to_f32();
        if !values.iter().map(stored).all(f32::is_finite) {
            return Err(Error::new(
                ErrorKind::Unsound,
                "the LoRA has grown beyond finite numbers, and was not saved",
                "lower --lr",
            ));
        }
        if job
            .adapters
            .modules
            .iter()
            .all(|module| values[module.up.clone()].iter().all(|value| stored(value) == 0.0))
        {
            let message = "the LoRA never moved, so it would change nothing, and was not saved";
            return Err(Error::new(
                ErrorKind::Unsound,
                message,
                "raise --lr, or check that the model is not damaged",
            ));
        }
        let path = if step == job.steps() {
            self.out.into()
        } else {
            files::beside(self.out, &format!("-step{step:08}.safetensors"))
        };
        let (bytes, hash) = lora::write(
            &job.adapters,
            values,
            &job.checkpoint.architecture,
            job.config.adapter.naming,
            metadata,
        );
        if !TensorFile::open(&path)
            .is_ok_and(|file| file.metadata("sshs_model_hash") == Some(&hash))
        {
            self.make_way(&path)?;
        }
        files::write(&path, &bytes)?;
        (self.report)(Event::Saved { path });
        Ok(())
    }

    pub fn state_path(&self) -> PathBuf {
        files::beside(self.out, ".state")
    }

    fn make_way(&self, path: &Path) -> Result {
        if path.exists() {
            let kept = files::set_aside(path)?;
            (self.report)(Event::notice(format!(
                "the earlier `{}` is now `{}`",
                path.display(),
                kept.display()
            )));
        }
        Ok(())
    }
}

impl Drop for Outputs<'_> {
    fn drop(&mut self) {
        // One that stays behind is not locked, and stops nothing.
        fs::remove_file(&self.lock).ok();
    }
}
