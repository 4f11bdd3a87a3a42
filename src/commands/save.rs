//! Tells a run that is under way to save, and to draw its sample pictures.

use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use crate::error::{Error, Result};
use crate::event::Event;
use crate::files::run::{JOURNAL, LOCK, RunFiles};
use crate::run::{Stored, journal, lock, saves};

const POLL: Duration = Duration::from_millis(100);

/// Waits until the run that writes `out` has saved, and reports the file.
pub fn run(out: &Path, report: &dyn Fn(Event)) -> Result {
    let files = RunFiles::of(out);
    let is_running = || lock::is_held(&files.with(LOCK)).unwrap_or(true);
    if !is_running() {
        return Err(Error::file(
            out,
            "is not being trained now",
            "give the --out of a run that is under way",
        ));
    }
    let journal = files.with(JOURNAL);
    journal::request_save(&journal)?;
    report(Event::notice("the run saves after the step that is under way"));
    while journal::save_path(&journal).exists() && is_running() {
        thread::sleep(POLL);
    }
    // A run that ended first has saved too, and has left the request.
    fs::remove_file(journal::save_path(&journal)).ok();

    let started = Stored::current(&files)?.map(|stored| stored.state.started);
    let all = [files.rescued(), files].map(|files| files.saves()).concat();
    let steps = all.into_iter().filter_map(|(_, path)| {
        let save = saves::SaveInfo::of(&path).filter(|save| Some(save.started) == started)?;
        Some((save.step, path))
    });
    let unsaved = || {
        Error::file(
            out,
            "has no save yet",
            "see what its run says, and try again after a few steps",
        )
    };
    let (_, path) = steps.max().ok_or_else(unsaved)?;
    report(Event::Saved { path });
    Ok(())
}
