//! Keeps a run's outputs off its inputs, off one another, and off other runs' files.

use std::path::{Path, PathBuf};

use super::saves::SaveInfo;
use crate::checkpoint::save;
use crate::config::{Pictures, TrainConfig, walk};
use crate::containers::TensorFile;
use crate::error::{Error, Result};
use crate::files::run::{ENDINGS, Number, RunFiles, SAMPLES, STATE};
use crate::files::{self, is_within};
use crate::job::Job;

const OTHER_OUT: &str = "choose another --out";

/// Whether the result will be a folder, as far as that shows before the model is opened.
pub fn is_folder(config: &TrainConfig) -> bool {
    config.full && !config.model.is_file()
}

/// Refuses an `--out` that the run could not have without harm.
pub fn check(config: &TrainConfig, files: &RunFiles) -> Result {
    let out = &config.out;
    let is_folder = is_folder(config);
    let inputs = all(config);
    let inputs = Vec::from_iter(inputs.iter().map(PathBuf::as_path));
    if is_folder {
        let model_files = config.model_options.files();
        let models = model_files.iter().chain([&config.model]).map(PathBuf::as_path);
        save::check_folder(out, &Vec::from_iter(models))?;
        if holds_input(config, out) {
            return Err(Error::file(out, "holds an input, which would be moved", OTHER_OUT));
        }
    } else if out.to_string_lossy().ends_with(std::path::is_separator) {
        return Err(Error::file(out, "is the name of a folder", "name a file to write"));
    } else {
        files::check_writable(out, &inputs)?;
    }
    check_name(files, is_folder)?;
    check_class_folder(config)?;
    let mut plain = ENDINGS.into_iter().filter(|ending| *ending != SAMPLES);
    plain.try_for_each(|ending| files::check_plain(&files.with(ending)))?;

    // A run that an earlier release began there is let finish.
    let mut models = config.model_options.files().into_iter().chain([config.model.clone()]);
    let model = models.find(|model| is_within(files.folder(), model));
    if let Some(model) = model.filter(|_| !files.state().exists()) {
        let cause = format!("is inside the model's folder, `{}`", model.display());
        return Err(Error::file(out, cause, "choose an --out outside it"));
    }
    let is_other = out.metadata().is_ok_and(|file| file.is_file() && file.len() > 0)
        && files::extension(out) != "safetensors"
        && TensorFile::open(out).is_err();
    if is_other {
        return Err(Error::file(
            out,
            "holds something other than weights, which would be displaced",
            OTHER_OUT,
        ));
    }

    let is_written = |ending: &&str| *ending != SAMPLES || config.has_sample_prompts();
    let beside = ENDINGS.into_iter().filter(is_written).map(|ending| files.with(ending));
    if let Some(path) = beside.into_iter().find(|path| holds_input(config, path)) {
        return Err(Error::file(&path, "is an input, and this run would write it", OTHER_OUT));
    }
    for (flag, folder) in [("--log", &config.saving.log), ("--class-data", &config.prior.folder)] {
        let Some(folder) = folder else { continue };
        let is_beside =
            same_file::is_same_file(files::folder(folder), files.folder()).unwrap_or(false);
        if is_beside && folder.file_name().is_some_and(|name| files.includes(name)) {
            let cause = format!("is named by {flag}, and is also one of the run's own files");
            return Err(Error::file(folder, cause, format!("choose another {flag}")));
        }
    }
    Ok(())
}

/// Refuses a run that would save, after `step`, over an input or another run's result.
pub fn check_saves(job: &Job, step: usize) -> Result {
    let is_folder = job.saves_folders();
    let is_taken = |(number, path): &(Number, PathBuf)| {
        *path == job.files.save(*number, is_folder)
            && job.calendar().will_save(*number, step)
            && is_foreign(&job.config, path)
    };
    let Some((_, path)) = job.files.saves().into_iter().find(is_taken) else { return Ok(()) };
    let what = if holds_input(&job.config, &path) { "an input" } else { "another run's result" };
    let cause = format!("is {what}, and one of this run's saves would take its name");
    Err(Error::file(&path, cause, "choose another --out, or give that file another name"))
}

/// Whether a file with the name of a numbered save is not the run's to move or to replace.
pub fn is_foreign(config: &TrainConfig, save: &Path) -> bool {
    holds_input(config, save) || RunFiles::of(save).state().exists()
}

/// Whether `path` is an input, or a folder with one in it.
pub fn holds_input(config: &TrainConfig, path: &Path) -> bool {
    path.exists() && all(config).iter().any(|input| is_within(input, path))
}

/// Class pictures that were drawn among the subject's would be taken for the subject next time.
fn check_class_folder(config: &TrainConfig) -> Result {
    let Some(class) = config.class_folder() else { return Ok(()) };
    let is_shared = |other: &Pictures| {
        !other.regularization
            && same_file::is_same_file(&other.folder, &class.folder).unwrap_or(false)
    };
    match config.all_pictures().iter().any(is_shared) {
        true => Err(Error::file(
            &class.folder,
            "holds the pictures to learn, and the class pictures would be drawn among them",
            "choose another --class-data",
        )),
        false => Ok(()),
    }
}

/// The result may not have the name of a file that some run keeps beside its own.
fn check_name(files: &RunFiles, is_folder: bool) -> Result {
    let out = &files.out;
    let name = out.file_name().unwrap_or_default().to_string_lossy();
    let is_reserved =
        ENDINGS.iter().chain(&[".toml"]).any(|end| name.to_lowercase().ends_with(end));
    if is_reserved && !(name.ends_with(SAMPLES) && files.state().exists()) {
        return Err(Error::file(
            out,
            "has the name of a file that the run keeps beside its result",
            if is_folder { "give it another ending" } else { "end the name in .safetensors" },
        ));
    }
    let other_run = name.rfind('-').and_then(|at| {
        let save = SaveInfo::of_numbered(&(Number::parse(&name[at..])?, out.clone()));
        let state = out.with_file_name(format!("{}{STATE}", &name[..at]));
        (save.is_some() && state.exists() && !files.state().exists()).then_some(state)
    });
    other_run.map_or(Ok(()), |state| {
        Err(Error::file(out, format!("is a save of the run in `{}`", state.display()), OTHER_OUT))
    })
}

/// Every file and folder that the run reads.
fn all(config: &TrainConfig) -> Vec<PathBuf> {
    let mut config = TrainConfig { out: PathBuf::new(), ..config.clone() };
    config.saving.log = None;
    config.prior.folder = None;
    walk::paths(&config)
}
