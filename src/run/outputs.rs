//! The files that a run writes beside its result.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use half::{bf16, f16};

use super::saves::{self, Save};
use super::{metadata, rescue};
use crate::adapters::Trainable;
use crate::checkpoint::lora;
use crate::config::{SavePrecision, TrainConfig, native};
use crate::containers::writer;
use crate::error::{Error, ErrorKind, Result};
use crate::event::Event;
use crate::files;
use crate::files::run::{CONFIG, RunFiles};
use crate::job::state::State;
use crate::job::{Job, full, workload};
use crate::size::MIB;

/// Whoever writes through this needs the run's [`super::lock::RunLock`] to be held.
pub struct Outputs<'a> {
    job: &'a Job,
    /// The steps that had been taken when this was made.
    first_step: usize,
    /// The latest step whose weights have been saved since, and where.
    saved: Option<(usize, PathBuf)>,
    report: &'a dyn Fn(Event),
}

/// Fails now if the disk has no room for what the run will write after `step`, on so many `ranks`.
pub fn check_disk_space(job: &Job, step: usize, ranks: usize) -> Result {
    let saving = &job.config.saving;
    let state_bytes = job.state_bytes() + workload::listing_bytes(job);
    let by_epochs = saving.every_epochs.map(|epochs| epochs * job.calendar().epoch_steps());
    // A save is written before the oldest goes.
    let saves_left = |(period, keep): (Option<usize>, Option<usize>)| {
        let count = (job.steps() - 1) / period? - step.min(job.steps() - 1) / period?;
        Some(keep.map_or(count, |keep| count.min(keep + 1)))
    };
    let kinds = [(job.config.save_every, saving.keep), (by_epochs, saving.keep_epochs)];
    let (save_bytes, at_the_end) = match job.config.full {
        true => (full::save(job, &[]).bytes(), 1),
        false => (job.adapters.len() * saving.lora_precision().dtype().size(), 2),
    };
    let rounds = || (step..=job.steps()).filter(|step| job.calendar().samples_at(*step)).count();
    let scored = if job.config.saves_what_it_scores() { rounds() } else { 0 };
    let saves = at_the_end + kinds.into_iter().filter_map(saves_left).sum::<usize>();
    let results = (saves + saving.keep.map_or(scored, |keep| scored.min(keep + 1))) * save_bytes;
    // A state is also written before the last one goes, and a LoRA's large one has two
    // temporary copies as well. A full fine-tune's is put together from its ranks' shards there.
    let states = if step == 0 { 2 } else { usize::from(step < job.steps()) }
        + 2 * usize::from(!job.config.full && workload::is_state_on_disk(state_bytes))
        + usize::from(job.config.full && ranks > 1);
    let drawings = job.previews().drawings();
    let pixels: usize = drawings.iter().map(|(drawing, _)| drawing.size[0] * drawing.size[1]).sum();
    let samples = if pixels == 0 { 0 } else { 2 * pixels * rounds() };
    let class_pictures = job.class_pictures().disk_bytes(job.missing_class_pictures().len());
    let bytes = (results + class_pictures + states * state_bytes + samples) as u64 + MIB;
    files::check_disk_space(
        job.files.folder(),
        bytes,
        "the run's files",
        "choose another --out, or keep fewer saves with --keep-saves",
    )
}

impl<'a> Outputs<'a> {
    pub fn new(job: &'a Job, first_step: usize, report: &'a dyn Fn(Event)) -> Self {
        Self { job, first_step, saved: None, report }
    }

    /// Writes the state of the run that `started` then.
    pub fn write_state(
        &self,
        started: u64,
        mut write: impl FnMut(&mut File) -> io::Result<()>,
    ) -> Result {
        rescue::write_state(&self.job.files, started, self.report, |files| {
            let config = self.write_config(files);
            files::write_with(&files.state(), &mut write)?;
            config.unwrap_or_else(|error| (self.report)(Event::notice(error)));
            Ok(())
        })
    }

    /// Prints every setting beside the result. A file that a person edited is kept, and so is one
    /// that no state goes with.
    pub fn write_config(&self, files: &RunFiles) -> Result {
        let path = files.with(CONFIG);
        let text = native::print(&self.job.config);
        if path.exists() {
            let earlier = Some(&path)
                .filter(|path| path.is_file())
                .and_then(|path| fs::read_to_string(path).ok());
            let is_printed = |earlier: &String| {
                native::parse(earlier)
                    .is_ok_and(|config: TrainConfig| native::is_printed(earlier, &config))
            };
            if earlier.as_ref() == Some(&text) {
                return Ok(());
            } else if !earlier.as_ref().is_some_and(is_printed) || !files.state().exists() {
                saves::displace(&self.job.files, &path, self.report)?;
            }
        }
        files::write(&path, text.as_bytes())
    }

    /// Whether the weights of `step` are still to be saved.
    pub fn lacks_save(&self, step: usize) -> bool {
        step > 0
            && !self.saved.as_ref().is_some_and(|(saved, path)| *saved == step && path.exists())
    }

    pub fn write_lora(&mut self, state: State) -> Result {
        let job = self.job;
        let values = &state.optimizer.values;
        let saving = &job.config.saving;
        let stored = |value: f32| match saving.lora_precision() {
            SavePrecision::F16 => f16::from_f32(value).to_f32(),
            SavePrecision::Bf16 => bf16::from_f32(value).to_f32(),
            SavePrecision::F32 => value,
        };
        if !values.iter().copied().map(stored).all(f32::is_finite) {
            let message = "the LoRA has grown beyond finite numbers, and was not saved";
            return Err(Error::new(ErrorKind::Unsound, message, "lower --lr"));
        }
        if job.adapters.is_unmoved(values, stored) {
            let message = "the LoRA never moved, so it would change nothing, and was not saved";
            return Err(Error::new(ErrorKind::Unsound, message, super::health::IF_UNMOVED));
        }
        let (bytes, hash) = lora::write(
            Trainable { adapters: &job.adapters, values },
            &job.checkpoint.architecture,
            job.config.adapter.naming,
            saving.lora_precision().dtype(),
            metadata::describe(job, &state),
        );
        self.put(&state, &hash, &|path, make_way| {
            make_way()?;
            files::remove_drafts(path);
            files::write(path, &bytes)
        })
    }

    pub fn write_checkpoint(&mut self, state: &State) -> Result {
        let job = self.job;
        let report = self.report;
        let step = state.optimizer.step;
        let mut save = full::save(job, state.optimizer.result());
        // Saves on the disk hold the hash of this text, so its form may not change.
        let precision =
            save.precision.map_or("None".into(), |dtype| format!("Some({})", writer::name(dtype)));
        let recipe = format!("{:?} {step} {} {precision}", state.settings, job.steps());
        let mark = blake3::hash(recipe.as_bytes()).to_hex()[..16].to_owned();
        let metadata = [
            (saves::STARTED, state.started.to_string()),
            (saves::STEP, step.to_string()),
            (saves::STEPS, job.steps().to_string()),
            (saves::MARK, mark.clone()),
        ];
        let metadata = metadata.into_iter().chain(metadata::changes(state));
        save.metadata = metadata.map(|(key, value)| (key.into(), value)).collect();
        self.put(state, &mark, &|path, make_way| save.write(path, make_way, report))
    }

    fn put(
        &mut self,
        state: &State,
        hash: &str,
        write: &dyn Fn(&Path, &dyn Fn() -> Result) -> Result,
    ) -> Result {
        let Self { job, report, .. } = *self;
        let step = state.optimizer.step;
        let save = Save { job, started: state.started, step, hash, write, report };
        let out = job.files.out.display();
        let was_over = step == self.first_step && step == job.steps();
        let mut path = job.files.out.clone();
        // A setting that was only left out asks for nothing.
        let asks_for_form =
            !lora::is_usual(job.config.adapter.naming, &job.checkpoint.architecture)
                || job.config.saving.precision.is_some();
        if was_over && asks_for_form && save.is_other_form() {
            // Waiting for room would be no use, as the result is safe.
            save.convert().map_err(|error| error.of_kind(ErrorKind::Device))?;
            report(Event::notice(format!(
                "Already finished; `{out}` is written again in the form that you ask for, and the earlier file is kept"
            )));
        } else if was_over
            && (saves::is_finished(job, &job.files, state) || save.is_at(&job.files.out))
        {
            report(Event::notice(format!(
                "Already finished, so `{out}` is not written again. Raise --steps to train on, or move it away for a new copy"
            )));
        } else {
            let among = rescue::write_own(&job.files, state.started, report, |files| {
                save.put(files).map(|first| path = first)
            })?;
            if among != job.files && step == job.steps() {
                report(Event::notice(format!(
                    "the result is `{}`, and not `{out}`; move it out of the cache, or run the same command again once `{out}` can be written",
                    among.out.display()
                )));
            }
        }
        self.saved = Some((step, path));
        Ok(())
    }
}
