//! The files that a run writes beside its LoRA. None of an earlier run's is ever overwritten.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};

use half::{bf16, f16};

use super::snapshot::Snapshot;
use super::state::{State, Unreadable};
use super::{Job, metadata, settings};
use crate::config::size::MIB;
use crate::config::{Stored, TrainConfig, own};
use crate::error::{Error, ErrorKind, Result};
use crate::event::Event;
use crate::files;
use crate::weights::{TensorFile, lora};

/// The right to write one run's files.
pub struct Outputs<'a> {
    out: &'a Path,
    lock: PathBuf,
    _locked: File,
    /// Whether the state on disk is another run's.
    foreign_state: bool,
    config_written: bool,
    report: &'a dyn Fn(Event),
}

impl<'a> Outputs<'a> {
    pub fn claim(config: &'a TrainConfig, report: &'a dyn Fn(Event)) -> Result<Self> {
        let out = &config.out;
        if *out == PathBuf::new() {
            return Err(Error::input("no output is named", "add --out FILE.safetensors"));
        }
        if config.saving.create_folder {
            fs::create_dir_all(files::folder(out))
                .map_err(|error| Error::writing(files::folder(out), error))?;
        }
        let inputs: Vec<_> = config
            .model_options
            .files()
            .chain([&*config.model])
            .chain(config.adapter.from.as_deref())
            .collect();
        files::check_writable(out, &inputs)?;
        if out.extension().is_some_and(|extension| {
            extension == "state" || extension == "lock" || extension == "toml"
        }) {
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
        let outputs = Self {
            out,
            lock,
            _locked: locked,
            foreign_state: false,
            config_written: false,
            report,
        };
        [out, &outputs.state_path()].into_iter().for_each(|path| files::remove_drafts(path));
        Ok(outputs)
    }

    /// Fails now if the disk has no room for what the run will write after `step`.
    pub fn check_room(&self, job: &Job, step: usize) -> Result {
        let (saving, state) = (&job.config.saving, job.state_bytes());
        let kinds = job.save_periods().into_iter().zip([saving.keep, saving.keep_epochs]);
        // A save is written before the oldest goes.
        let left = |(period, keep): (Option<usize>, Option<usize>)| {
            let count = (job.steps() - 1) / period? - step.min(job.steps() - 1) / period?;
            Some(keep.map_or(count, |keep| count.min(keep + 1)))
        };
        let loras = (1 + kinds.filter_map(left).sum::<usize>())
            * job.adapters.len()
            * saving.precision.dtype().size();
        // So is a state, and a large one has two nameless copies as well.
        let states = if step == 0 { 2 } else { usize::from(step < job.steps()) }
            + 2 * usize::from(Snapshot::is_on_disk(state));
        let pixels: usize =
            job.drawings().iter().map(|(drawing, _)| drawing.size[0] * drawing.size[1]).sum();
        let samples = if pixels == 0 {
            0
        } else {
            2 * pixels * (step..=job.steps()).filter(|step| job.samples_at(*step)).count()
        };
        let bytes = (loras + states * state + samples) as u64 + MIB;
        files::check_room(
            files::folder(self.out),
            bytes,
            "the run's files",
            "choose another --out, or keep fewer saves with --keep-saves",
        )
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

    pub fn write_state(&mut self, job: &Job, state: &mut Snapshot) -> Result {
        if !self.config_written {
            self.write_config(&job.config)?;
            self.config_written = true;
        }
        if self.foreign_state {
            self.make_way(&self.state_path())?;
            self.foreign_state = false;
        }
        files::write_with(&self.state_path(), |file| state.copy(file))
    }

    /// Writes the LoRA: under the run's own name after the last step, and before it with the step's.
    pub fn write_lora(&self, job: &Job, state: State) -> Result {
        let metadata = metadata::describe(job, &state);
        let (step, values, saving) =
            (state.optimizer.step, state.optimizer.values, &job.config.saving);
        let stored = |value: &f32| match saving.precision {
            Stored::F16 => f16::from_f32(*value).to_f32(),
            Stored::Bf16 => bf16::from_f32(*value).to_f32(),
            Stored::F32 => *value,
        };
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
        let form = (job.config.adapter.naming, saving.precision.dtype());
        let (bytes, hash) =
            lora::write(&job.adapters, values, &job.checkpoint.architecture, form, metadata);
        let write = |path: PathBuf| {
            if !TensorFile::open(&path)
                .is_ok_and(|file| file.metadata("sshs_model_hash") == Some(&hash))
            {
                self.make_way(&path)?;
            }
            files::remove_drafts(&path);
            files::write(&path, &bytes).map(|()| (self.report)(Event::Saved { path }))
        };
        if step == job.steps() {
            return write(self.out.into());
        }
        let by_steps = |step: usize| format!("-step{step:08}.safetensors");
        let by_epochs = |step: usize| format!("-{:06}.safetensors", step / job.epoch_steps());
        let kinds: [(&dyn Fn(usize) -> String, _); 2] =
            [(&by_steps, saving.keep), (&by_epochs, saving.keep_epochs)];
        for ((ending, keep), period) in kinds.into_iter().zip(job.save_periods()) {
            let Some(period) = period.filter(|period| step.is_multiple_of(*period)) else {
                continue;
            };
            write(files::beside(self.out, &ending(step)))?;
            let old = (1..=(step / period).saturating_sub(keep.unwrap_or(usize::MAX))).rev();
            let old = old.map(|count| files::beside(self.out, &ending(count * period)));
            old.take_while(|path| path.exists())
                .try_for_each(|path| remove_save(&path, state.started))?;
        }
        Ok(())
    }

    /// Prints every setting beside the LoRA. A file that another run printed, or a person edited, is kept.
    fn write_config(&self, config: &TrainConfig) -> Result {
        let (path, text) = (files::beside(self.out, ".lorakiln.toml"), own::print(config));
        let earlier = fs::read(&path).unwrap_or_default();
        if earlier == text.as_bytes() {
            return Ok(());
        }
        let is_as_printed = TrainConfig::open(&path, |_| ())
            .is_ok_and(|config| own::print(&config).as_bytes() == earlier);
        if self.foreign_state || !is_as_printed || !self.state_path().exists() {
            self.make_way(&path)?;
        }
        files::write(&path, text.as_bytes())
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

/// Removes a save, if it is of the run that `started` then.
fn remove_save(path: &Path, started: u64) -> Result {
    let is_ours = TensorFile::open(path)
        .is_ok_and(|file| file.metadata("ss_training_started_at") == Some(&started.to_string()));
    if is_ours {
        fs::remove_file(path).map_err(|error| Error::writing(path, error))
    } else {
        Ok(())
    }
}

impl Drop for Outputs<'_> {
    fn drop(&mut self) {
        // One that stays behind is not locked, and stops nothing.
        fs::remove_file(&self.lock).ok();
    }
}
