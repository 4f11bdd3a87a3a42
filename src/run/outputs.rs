//! The files that a run writes beside its result. None of an earlier run's is ever overwritten.

use std::fs::{self, File};
use std::io;
use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};

use half::{bf16, f16};

use super::metadata;
use super::state::{State, Unreadable};
use crate::adapters::Trainable;
use crate::checkpoint::{lora, save};
use crate::config::{SavePrecision, TrainConfig, native};
use crate::containers::{TensorFile, writer};
use crate::error::{Error, ErrorKind, Result};
use crate::event::Event;
use crate::files;
use crate::host_buffer::HostBuffer;
use crate::job::{Job, fingerprint, full, workload};
use crate::size::MIB;

/// The metadata that tells which run saved a file, and for a checkpoint at which point.
const STARTED: &str = "ss_training_started_at";
const MARK: &str = "lorakiln_save";

/// Whoever writes through this needs the run's [`super::lock::RunLock`] to be held.
pub struct Outputs<'a> {
    out: &'a Path,
    /// Whether the state on disk is another run's.
    foreign_state: bool,
    config_written: bool,
    report: &'a dyn Fn(Event),
}

impl<'a> Outputs<'a> {
    pub fn new(config: &'a TrainConfig, report: &'a dyn Fn(Event)) -> Self {
        Self { out: &config.out, foreign_state: false, config_written: false, report }
    }

    /// Fails now if the disk has no room for what the run will write after `step`.
    pub fn check_disk_space(&self, job: &Job, step: usize) -> Result {
        let saving = &job.config.saving;
        let state_bytes = job.state_bytes();
        let kinds =
            job.calendar().save_periods().into_iter().zip([saving.keep, saving.keep_epochs]);
        // A save is written before the oldest goes.
        let saves_left = |(period, keep): (Option<usize>, Option<usize>)| {
            let count = (job.steps() - 1) / period? - step.min(job.steps() - 1) / period?;
            Some(keep.map_or(count, |keep| count.min(keep + 1)))
        };
        let save_bytes = match job.config.full {
            true => full::save(job, &[]).bytes(),
            false => job.adapters.len() * saving.lora_precision().dtype().size(),
        };
        let results = (1 + kinds.filter_map(saves_left).sum::<usize>()) * save_bytes;

        // A state is also written before the last one goes, and a LoRA's large one has two
        // temporary copies as well.
        let states = if step == 0 { 2 } else { usize::from(step < job.steps()) }
            + 2 * usize::from(!job.config.full && workload::is_state_on_disk(state_bytes));

        let pixels: usize = job
            .previews()
            .drawings()
            .iter()
            .map(|(drawing, _)| drawing.size[0] * drawing.size[1])
            .sum();
        let samples = if pixels == 0 {
            0
        } else {
            2 * pixels
                * (step..=job.steps()).filter(|step| job.calendar().samples_at(*step)).count()
        };

        let class_pictures = job.class_pictures().disk_bytes(job.missing_class_pictures().len());
        let bytes = (results + class_pictures + states * state_bytes + samples) as u64 + MIB;
        files::check_disk_space(
            files::folder(self.out),
            bytes,
            "the run's files",
            "choose another --out, or keep fewer saves with --keep-saves",
        )
    }

    /// The state on disk if it is this job's, or else the job's first. Of a full fine-tune's there
    /// is only the outline.
    pub fn resume(&mut self, job: &Job) -> Result<State> {
        let path = self.state_path();
        let settings = fingerprint::of(job, self.report)?;
        // Another run's state is left unread, as it may be a full fine-tune's.
        let Some(stored) = self.read_state(State::read_outline)? else {
            return State::first(job, settings);
        };
        let mut changed = fingerprint::differences(&stored.settings, &settings);
        if stored.optimizer.step > job.steps() {
            changed.push("--steps".into());
        }
        if changed.is_empty() {
            let whole = |file, len| State::read(file, len, true);
            let read = if job.config.full { None } else { self.read_state(whole)? };
            (self.report)(Event::notice(format!(
                "resuming after step {} of {}",
                stored.optimizer.step,
                job.steps()
            )));
            return Ok(read.unwrap_or(stored));
        }
        (self.report)(Event::notice(format!(
            "starting afresh, as the run in `{}` differs in {}",
            path.display(),
            changed.join(" and ")
        )));
        self.foreign_state = true;
        State::first(job, settings)
    }

    /// Whether the state on disk is of the run that has this `outline`, at whichever step.
    pub fn has_state(&mut self, job: &Job, outline: &State) -> Result<bool> {
        let is_ours = |stored: State| {
            stored.settings == outline.settings
                && stored.started == outline.started
                && stored.optimizer.step <= job.steps()
        };
        let is_ours = self.read_state(State::read_outline)?.map(is_ours);
        self.foreign_state = is_ours == Some(false);
        Ok(is_ours == Some(true))
    }

    pub fn read_state_into(&self, lists: [HostBuffer; 5]) -> Result<State> {
        let state = self.read_state(|file, len| State::read_into(file, len, lists))?;
        state.ok_or_else(|| Error::reading(&self.state_path(), &NotFound.into()))
    }

    fn read_state(
        &self,
        read: impl FnOnce(File, u64) -> Result<State, Unreadable>,
    ) -> Result<Option<State>> {
        let path = self.state_path();
        let stored = match File::open(&path).and_then(|file| Ok((file.metadata()?.len(), file))) {
            Err(error) if error.kind() == NotFound => return Ok(None),
            Err(error) => return Err(Error::reading(&path, &error)),
            Ok((len, file)) => read(file, len),
        };
        stored.map(Some).map_err(|why| match why {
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
        })
    }

    pub fn write_state(
        &mut self,
        job: &Job,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result {
        if !self.config_written {
            self.write_config(&job.config)?;
            self.config_written = true;
        }
        if self.foreign_state {
            self.set_aside_earlier(&self.state_path())?;
            self.foreign_state = false;
        }
        files::remove_drafts(&self.state_path());
        files::write_with(&self.state_path(), write)
    }

    pub fn write_lora(&self, job: &Job, state: State) -> Result {
        let metadata = metadata::describe(job, &state);
        let step = state.optimizer.step;
        let values = &state.optimizer.values;
        let saving = &job.config.saving;
        let stored = |value: f32| match saving.lora_precision() {
            SavePrecision::F16 => f16::from_f32(value).to_f32(),
            SavePrecision::Bf16 => bf16::from_f32(value).to_f32(),
            SavePrecision::F32 => value,
        };
        if !values.iter().copied().map(stored).all(f32::is_finite) {
            return Err(Error::new(
                ErrorKind::Unsound,
                "the LoRA has grown beyond finite numbers, and was not saved",
                "lower --lr",
            ));
        }
        if job.adapters.is_unmoved(values, stored) {
            let message = "the LoRA never moved, so it would change nothing, and was not saved";
            return Err(Error::new(
                ErrorKind::Unsound,
                message,
                "raise --lr, or check that the model is not damaged",
            ));
        }

        let lora = Trainable { adapters: &job.adapters, values };
        let dtype = saving.lora_precision().dtype();
        let (bytes, hash) = lora::write(
            lora,
            &job.checkpoint.architecture,
            job.config.adapter.naming,
            dtype,
            metadata,
        );
        let write = |path: PathBuf| {
            if !TensorFile::open(&path)
                .is_ok_and(|file| file.metadata("sshs_model_hash") == Some(&hash))
            {
                self.set_aside_earlier(&path)?;
            }
            files::remove_drafts(&path);
            files::write(&path, &bytes).map(|()| (self.report)(Event::Saved { path }))
        };
        self.write_result(job, step, state.started, write)
    }

    pub fn write_checkpoint(&self, job: &Job, state: &State) -> Result {
        let step = state.optimizer.step;
        let mut save = full::save(job, state.optimizer.result());
        // Saves on the disk hold the hash of this text, so its form may not change.
        let precision =
            save.precision.map_or("None".into(), |dtype| format!("Some({})", writer::name(dtype)));
        let recipe = format!("{:?} {step} {} {precision}", state.settings, job.steps());
        let mark = blake3::hash(recipe.as_bytes()).to_hex()[..16].to_owned();
        save.metadata =
            [(STARTED, state.started.to_string()), ("ss_steps", step.to_string()), (MARK, mark)]
                .map(|(key, value)| (key.into(), value))
                .into();
        self.write_result(job, step, state.started, |path| {
            let is_same = |key: &str| save::metadata(&path, key).as_ref() == save.metadata.get(key);
            if !(is_same(STARTED) && is_same(MARK)) {
                save.write(&path, &|| self.set_aside_earlier(&path), self.report)?;
            }
            (self.report)(Event::Saved { path });
            Ok(())
        })
    }

    /// Writes the last step's save under the run's own name, and an earlier one under its step or
    /// epoch. Saves beyond the number to keep are removed.
    fn write_result(
        &self,
        job: &Job,
        step: usize,
        started: u64,
        write: impl Fn(PathBuf) -> Result,
    ) -> Result {
        if step == job.steps() {
            return write(self.out.into());
        }
        let saving = &job.config.saving;
        let is_folder = job.config.full && job.checkpoint.path.is_dir();
        let extension = if is_folder { "" } else { ".safetensors" };
        let by_steps = |step: usize| format!("-step{step:08}{extension}");
        let by_epochs =
            |step: usize| format!("-{:06}{extension}", step / job.calendar().epoch_steps());
        let kinds: [(&dyn Fn(usize) -> String, _); 2] =
            [(&by_steps, saving.keep), (&by_epochs, saving.keep_epochs)];

        for ((ending, keep), period) in kinds.into_iter().zip(job.calendar().save_periods()) {
            let Some(period) = period.filter(|period| step.is_multiple_of(*period)) else {
                continue;
            };
            write(files::beside(self.out, &ending(step)))?;
            let old = (1..=(step / period).saturating_sub(keep.unwrap_or(usize::MAX))).rev();
            let old = old.map(|count| files::beside(self.out, &ending(count * period)));
            for path in old.take_while(|path| path.exists()) {
                remove_save(&path, started)?;
            }
        }
        Ok(())
    }

    /// Prints every setting beside the result. A file that another run printed, or a person
    /// edited, is kept.
    fn write_config(&self, config: &TrainConfig) -> Result {
        let path = files::beside(self.out, ".lorakiln.toml");
        let text = native::print(config);
        let earlier = fs::read(&path).unwrap_or_default();
        if earlier == text.as_bytes() {
            return Ok(());
        }
        let is_as_printed = TrainConfig::open(&path, |_| ())
            .is_ok_and(|config| native::is_printed(&String::from_utf8_lossy(&earlier), &config));
        if self.foreign_state || !is_as_printed || !self.state_path().exists() {
            self.set_aside_earlier(&path)?;
        }
        files::write(&path, text.as_bytes())
    }

    pub fn state_path(&self) -> PathBuf {
        files::beside(self.out, ".state")
    }

    fn set_aside_earlier(&self, path: &Path) -> Result {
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
    if save::metadata(path, STARTED) != Some(started.to_string()) {
        return Ok(());
    }
    let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    removed.map_err(|error| Error::writing(path, error))
}
