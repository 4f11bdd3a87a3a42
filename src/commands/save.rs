//! Tells a run that is under way to save, and to draw its sample pictures.

use std::path::Path;
use std::time::Duration;
use std::{fs, thread};

use crate::error::{Error, Result};
use crate::event::Event;
use crate::files::run::{JOURNAL, LOCK, RunFiles};
use crate::run::saves::SaveInfo;
use crate::run::{Stored, journal, lock};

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
    let step_before = Stored::current(&files)?.map_or(0, |stored| stored.step());
    let journal = files.with(JOURNAL);
    journal::request_save(&journal)?;
    report(Event::notice("the run saves after the step that is under way"));
    while journal::save_path(&journal).exists() && is_running() {
        thread::sleep(POLL);
    }
    // A run that ended first has left the request.
    fs::remove_file(journal::save_path(&journal)).ok();

    let state = Stored::current(&files)?.map(|stored| stored.state);
    let is_new = |save: &SaveInfo| {
        let is_of_run = state.as_ref().filter(|state| state.started == save.started);
        is_of_run
            .is_some_and(|state| save.step > Some(step_before) || save.step == state.record.steps)
    };
    let all = [files.rescued(), files].map(|files| files.saves()).concat();
    let new = all
        .into_iter()
        .filter_map(|save| Some((SaveInfo::of_numbered(&save).filter(is_new)?.step, save.1)));
    let unsaved = || Error::file(out, "got no new save", "see what its run says");
    let (_, path) = new.max().ok_or_else(unsaved)?;
    report(Event::Saved { path });
    Ok(())
}
