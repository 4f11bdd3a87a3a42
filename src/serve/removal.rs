//! Takes a run off the list and frees its name, with or without deleting its files.

use std::fs;
use std::path::{Path, PathBuf};

use super::folders::Folders;
use super::http::HttpResult;
use crate::error::{Error, Result};
use crate::files;
use crate::files::run::{CONFIG, REPORT, RunFiles, SAMPLES, STATE};
use crate::run::journal::History;
use crate::run::saves::SaveInfo;
use crate::run::{aside, stored};

/// Keeps the journal from being listed again.
const REMOVED: &str = "removed";

/// Returns the folder that the files have been moved to, unless they are to be deleted. A folder,
/// and not another name, keeps a later run with the same settings from resuming this one.
pub fn remove(history: &History, deletes: bool, folders: &Folders) -> HttpResult<Option<PathBuf>> {
    let journal = folders.confine(&history.path)?;
    let run = history.config.as_ref().map(|config| RunFiles::of(&config.out));
    let own = run.as_ref().map(|run| own_files(run, history)).unwrap_or_default();
    let rescued = run.map(|run| run.rescued().state()).filter(|state| state.exists());
    if deletes {
        // The journal goes last, so that a run that cannot be deleted whole stays in the list.
        own.iter().chain(&rescued).chain([&journal]).try_for_each(|path| delete(path))?;
        return Ok(None);
    }

    let numbered = (2..).map(|number| files::beside(&journal, &format!(".kept-{number}")));
    let mut places = [files::beside(&journal, ".kept")].into_iter().chain(numbered);
    let kept =
        places.find(|path| path.symlink_metadata().is_err()).expect("numbers do not run out");
    fs::create_dir(&kept).map_err(|error| Error::writing(&kept, error))?;
    let within = |path: &Path| kept.join(path.file_name().unwrap_or_default());
    let mut moves = Vec::from_iter(own.into_iter().map(|path| (path.clone(), within(&path))));
    moves.push((journal.clone(), within(&journal).with_added_extension(REMOVED)));
    aside::rename_all(&moves).inspect_err(|_| _ = fs::remove_dir(&kept))?;
    if let Some(state) = rescued {
        files::copy(&state, &within(&state).with_added_extension("rescued"))?;
        delete(&state)?;
    }
    Ok(Some(kept))
}

/// What the run has written but for its journal. A file that only has the name of a save is not its.
fn own_files(run: &RunFiles, history: &History) -> Vec<PathBuf> {
    let started = stored::peek(run).map(|state| state.started);
    let is_listed = |path: &Path| {
        history.saves.contains_key(&*path.file_name().unwrap_or_default().to_string_lossy())
    };
    let is_own = |path: &PathBuf| {
        let save = SaveInfo::of(path);
        save.is_some_and(|save| started.map_or(is_listed(path), |started| started == save.started))
    };
    let saves = run.saves().into_iter().map(|(_, path)| path).chain([run.out.clone()]);
    let others = [STATE, CONFIG, REPORT, SAMPLES].map(|ending| run.with(ending));
    saves.filter(is_own).chain(others.into_iter().filter(|path| path.exists())).collect()
}

/// Whatever else has been put among the samples stays, with their folder.
fn delete(path: &Path) -> Result {
    let is_folder = path.symlink_metadata().is_ok_and(|file| file.is_dir());
    let deleted = if !is_folder {
        fs::remove_file(path)
    } else if SaveInfo::of(path).is_some() {
        fs::remove_dir_all(path)
    } else {
        let files = fs::read_dir(path).map_err(|error| Error::reading(path, &error))?.flatten();
        let is_sample = |name: &str| name.starts_with("step") && name.ends_with(".png");
        let mut samples = files.filter(|file| is_sample(&file.file_name().to_string_lossy()));
        let deleted = samples.try_for_each(|file| fs::remove_file(file.path()));
        deleted.map(|()| _ = fs::remove_dir(path))
    };
    deleted.map_err(|error| {
        Error::file(path, format!("cannot be deleted: {error}"), "close what has it open")
    })
}
