//! Puts a run's result and its numbered saves in place, without losing any that is there.

use std::path::{Path, PathBuf};
use std::{fs, io};

use walkdir::WalkDir;

use super::inputs;
use crate::checkpoint::save;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files::run::{Number, RunFiles};
use crate::job::Job;
use crate::job::state::State;
use crate::{files, system};

/// The metadata that tells which run saved a file, at which step, and of how many.
pub const STARTED: &str = "ss_training_started_at";
pub const STEP: &str = "ss_steps";
pub const STEPS: &str = "ss_max_train_steps";
/// What a whole model has in place of the hash of its tensors.
pub const MARK: &str = "lorakiln_save";

/// What one of lorakiln's saves says of itself.
pub struct SaveInfo {
    pub started: u64,
    /// The first release left it out of minimal metadata.
    pub step: Option<usize>,
    /// The length of its run then. The first release left it out of whole models too.
    steps: Option<usize>,
    hash: String,
}

/// One step's weights, ready to be written.
pub struct Save<'a> {
    pub job: &'a Job,
    pub started: u64,
    pub step: usize,
    /// It is the same for the same weights.
    pub hash: &'a str,
    /// Writes them to a path, and calls its second argument before they appear there.
    pub write: &'a dyn Fn(&Path, &dyn Fn() -> Result) -> Result,
    pub report: &'a dyn Fn(Event),
}

impl SaveInfo {
    pub fn of(path: &Path) -> Option<Self> {
        let file = save::open(path)?;
        let lora_hash =
            || file.metadata("lorakiln_lora_version").and(file.metadata("sshs_model_hash"));
        Some(Self {
            started: file.metadata(STARTED)?.parse().ok()?,
            step: file.metadata(STEP).and_then(|step| step.parse().ok()),
            steps: file.metadata(STEPS).and_then(|steps| steps.parse().ok()),
            hash: file.metadata(MARK).or_else(lora_hash)?.into(),
        })
    }

    /// The same for a numbered save, unless its number is no step or epoch of its own, but part of a
    /// name that the user gave it.
    pub fn of_numbered((number, path): &(Number, PathBuf)) -> Option<Self> {
        Self::of(path).filter(|save| match (*number, save.step) {
            (Number::Step(number), Some(step)) => number == step,
            (Number::Epoch(epoch), Some(step)) => epoch <= step,
            (_, None) => true,
        })
    }

    /// Whether its run ended there.
    fn has_ended(&self) -> bool {
        self.steps.is_some() && self.steps == self.step
    }

    fn of_run(path: &Path, started: u64) -> Option<Self> {
        Self::of(path).filter(|save| save.started == started)
    }
}

/// Whether the run of `state` has taken all of the job's steps, and has written its result among
/// `files`. The user may since have put another file in its place, such as an earlier save.
pub fn is_finished(job: &Job, files: &RunFiles, state: &State) -> bool {
    let last = Some(job.steps());
    let has_ended = |(_, path): &(Number, PathBuf)| {
        SaveInfo::of_run(path, state.started)
            .is_some_and(|save| save.has_ended() && save.step == last)
    };
    state.optimizer.step == job.steps()
        && match SaveInfo::of_run(&files.out, state.started) {
            Some(result) if result.step == last => true,
            // It is from before the run was extended.
            Some(result) if result.has_ended() || result.steps.is_none() => false,
            _ => files.out.exists() && files.saves().iter().any(has_ended),
        }
}

/// A save of `step` of the run that `started` then.
fn find(files: &RunFiles, started: u64, step: usize) -> Option<PathBuf> {
    let mut paths = files.saves().into_iter().rev().map(|(_, path)| path);
    paths.find(|path| SaveInfo::of_run(path, started).is_some_and(|save| save.step == Some(step)))
}

impl Save<'_> {
    /// Whether `path` holds these very weights.
    pub fn is_at(&self, path: &Path) -> bool {
        SaveInfo::of_run(path, self.started).is_some_and(|save| save.hash == self.hash)
    }

    /// Whether the result holds this step, but in another naming or precision.
    pub fn is_other_form(&self) -> bool {
        let result = SaveInfo::of_run(&self.job.files.out, self.started);
        result.is_some_and(|result| result.step == Some(self.step) && result.hash != self.hash)
    }

    /// Replaces such a result. The earlier one stays as its step's numbered save.
    pub fn convert(&self) -> Result {
        let files = &self.job.files;
        (self.write)(&files.out, &|| self.make_way(files, &files.out))?;
        (self.report)(Event::Saved { path: files.out.clone() });
        Ok(())
    }

    /// Writes it under each name that its step is due, or else under its step, and the last step
    /// as the result too. Saves beyond the number to keep are removed. Returns the first name.
    pub fn put(&self, files: &RunFiles) -> Result<PathBuf> {
        let job = self.job;
        let mut numbers = job.calendar().saves(self.step);
        if numbers.is_empty() {
            numbers.push(Number::Step(self.step));
        }
        let result = (self.step == job.steps()).then(|| files.out.clone());
        let numbered = numbers
            .iter()
            .map(|number| self.unless_foreign(files.save(*number, job.saves_folders())));
        let paths = Vec::from_iter(result.into_iter().chain(numbered));

        let first = &paths[0];
        if !first.exists() && !job.config.full && self.is_at(&files.out) {
            files::copy(&files.out, first)?;
        } else if !self.is_at(first) {
            (self.write)(first, &|| self.make_way(files, first))?;
        }
        for path in &paths[1..] {
            // The weights are safe by now, so another name for them is no reason to fail.
            (self.report)(match self.put_again(files, first, path) {
                Ok(()) => Event::Saved { path: path.clone() },
                Err(error) => Event::notice(error),
            });
        }
        (self.report)(Event::Saved { path: first.clone() });
        if self.step < job.steps() {
            self.prune(files).unwrap_or_else(|error| (self.report)(Event::notice(error)));
        }
        Ok(first.clone())
    }

    /// A whole model is too large to have twice, so its other names are hard links.
    fn put_again(&self, files: &RunFiles, first: &Path, path: &Path) -> Result {
        match self.job.config.full {
            _ if self.is_at(path) => Ok(()),
            true => link(first, path, &|| self.make_way(files, path)),
            false => (self.write)(path, &|| self.make_way(files, path)),
        }
    }

    /// A save that was not foreseen, as at a stop, may find its name taken by an input.
    fn unless_foreign(&self, path: PathBuf) -> PathBuf {
        let other = |number| match self.job.saves_folders() {
            true => path.with_added_extension(format!("new-{number}")),
            false => files::beside(&path, &format!(".new-{number}.safetensors")),
        };
        let mut names = [path.clone()].into_iter().chain((1..).map(other));
        names
            .find(|path| !inputs::is_foreign(&self.job.config, path))
            .expect("numbers do not run out")
    }

    /// The result from before the run was extended stays as its step's save.
    fn make_way(&self, files: &RunFiles, path: &Path) -> Result {
        if !path.exists() {
            return Ok(());
        }
        let earlier = SaveInfo::of_run(path, self.started).filter(|_| path == files.out);
        let Some(step) = earlier.and_then(|earlier| earlier.step) else {
            let is_kept = path == files.out
                && path.is_file()
                && files.saves().iter().any(|(_, save)| is_copy(path, save));
            return if is_kept { Ok(()) } else { displace(&self.job.files, path, self.report) };
        };
        let numbered = files.save(Number::Step(step), path.is_dir());
        if find(files, self.started, step).is_some_and(|save| is_copy(path, &save)) {
            // A file is replaced all at once, and a folder cannot be.
            if path.is_dir() { remove(path) } else { Ok(()) }
        } else if numbered.exists() {
            displace(&self.job.files, path, self.report)
        } else {
            system::rename(path, &numbered).map_err(|error| Error::writing(&numbered, error))?;
            (self.report)(Event::Saved { path: numbered });
            Ok(())
        }
    }

    /// Only this run's regular saves count. One that it ended on stays.
    fn prune(&self, files: &RunFiles) -> Result {
        let job = self.job;
        let saving = &job.config.saving;
        for (keep, period, by_steps) in [
            (saving.keep, job.config.save_every, true),
            (saving.keep_epochs, saving.every_epochs, false),
        ] {
            let Some((keep, period)) = keep.zip(period) else { continue };
            let is_regular = |numbered @ (number, path): &(Number, PathBuf)| {
                let is_due = match *number {
                    Number::Step(step) => by_steps && step.is_multiple_of(period),
                    Number::Epoch(epoch) => {
                        !by_steps
                            && epoch.is_multiple_of(period)
                            && epoch <= job.calendar().epoch(self.step)
                    }
                };
                let is_ours = |save: SaveInfo| {
                    save.started == self.started
                        && !save.has_ended()
                        && save.step.is_none_or(|step| step <= self.step)
                };
                is_due
                    && SaveInfo::of_numbered(numbered).is_some_and(is_ours)
                    && !inputs::is_foreign(&job.config, path)
            };
            let regular = files.saves().into_iter().filter(is_regular);
            Vec::from_iter(regular)
                .iter()
                .rev()
                .skip(keep)
                .try_for_each(|(_, path)| remove(path))?;
        }
        Ok(())
    }
}

/// Moves one file out of the way. A result takes a number that no run has.
pub fn displace(run: &RunFiles, path: &Path, report: &dyn Fn(Event)) -> Result {
    let kept = match path == run.out {
        true => {
            let kept = run.next_aside().out;
            system::rename(path, &kept)
                .map(|()| kept)
                .map_err(|error| Error::writing(path, error))?
        }
        false => files::set_aside(path)?,
    };
    report(Event::notice(format!("the earlier `{}` is now `{}`", path.display(), kept.display())));
    Ok(())
}

/// Whether all that is in the file or the folder `path` is in `original` too.
pub fn is_copy(path: &Path, original: &Path) -> bool {
    let hash = |path: &Path| {
        Some(blake3::Hasher::new().update_reader(fs::File::open(path).ok()?).ok()?.finalize())
    };
    let is_there = |entry: walkdir::DirEntry| {
        let other = counterpart(entry.path(), path, original);
        entry.file_type().is_dir()
            || entry.file_type().is_file()
                && other.is_file()
                && (same_file::is_same_file(entry.path(), &other).unwrap_or(false)
                    || hash(entry.path()).is_some_and(|ours| Some(ours) == hash(&other)))
    };
    WalkDir::new(path).into_iter().all(|entry| entry.is_ok_and(is_there))
}

/// Gives a file, or each file of a folder, a second name under `to`.
fn link(from: &Path, to: &Path, make_way: &dyn Fn() -> Result) -> Result {
    save::remove_drafts(to);
    let draft = save::draft(to);
    let link_one = |entry: walkdir::Result<walkdir::DirEntry>| -> io::Result<()> {
        let entry = entry?;
        let other = counterpart(entry.path(), from, &draft);
        if entry.file_type().is_dir() {
            fs::create_dir(other)
        } else {
            fs::hard_link(entry.path(), other)
        }
    };
    let unlinked = |error| {
        let cause = format!(
            "is left out, as its disk cannot give `{}` a second name: {error}",
            from.display()
        );
        Error::file(to, cause, "copy that by hand")
    };
    let linked = WalkDir::new(from).into_iter().try_for_each(link_one).map_err(unlinked);
    linked
        .and_then(|()| make_way())
        .and_then(|()| system::rename(&draft, to).map_err(|error| Error::writing(to, error)))
        .inspect_err(|_| save::remove_drafts(to))
}

/// What is to `to` as `inner` is to `from`.
fn counterpart(inner: &Path, from: &Path, to: &Path) -> PathBuf {
    to.iter().chain(inner.strip_prefix(from).unwrap_or(inner)).collect()
}

fn remove(path: &Path) -> Result {
    let removed = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    removed.map_err(|error| Error::writing(path, error))
}
