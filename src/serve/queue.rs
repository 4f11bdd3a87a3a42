//! Starts each queued run in turn, as a `lorakiln train` of its own.

use std::process::Stdio;
use std::thread;
use std::time::Duration;

use super::Site;
use super::child::{ChildCommand, temporary};
use super::http::HttpResult;
use super::run::{Run, State, is_locked, stopped};
use crate::config::native;
use crate::config::word;
use crate::error::{Error, Result};
use crate::run::journal;
use crate::run::journal::Phase;

const POLL: Duration = Duration::from_millis(200);

/// How long a run that has no plan yet gets to stop by itself. It may be renaming an earlier run.
const GRACE_POLLS: usize = 15;

pub fn work(site: &Site, wants_stop: &dyn Fn() -> bool, remark: &dyn Fn(&str)) {
    while !wants_stop() {
        match next(site) {
            Some(id) => follow(site, &id, wants_stop, remark),
            None => thread::sleep(POLL),
        }
    }
}

/// Takes the run that has waited longest, unless any is under way or captions are being written.
fn next(site: &Site) -> Option<String> {
    let is_captioning = site.tasks.is_captioning();
    let mut known = site.runs.all();
    if is_captioning || known.runs.values().any(|run| run.state().is_live()) {
        return None;
    }
    let id = known.queue().first()?.to_string();
    known.runs.get_mut(&id)?.is_ours = true;
    Some(id)
}

fn follow(site: &Site, id: &str, wants_stop: &dyn Fn() -> bool, remark: &dyn Fn(&str)) {
    let error = train(site, id, wants_stop, remark).err().map(|refusal| refusal.error);
    let closed = site.runs.with(id, |run| Ok(close(run, id, error)?));
    remark(&closed.unwrap_or_else(|refusal| format!("note: {}", refusal.error)));
}

/// Starts the run in a child process, and waits for it to end.
fn train(
    site: &Site,
    id: &str,
    wants_stop: &dyn Fn() -> bool,
    remark: &dyn Fn(&str),
) -> HttpResult<()> {
    let (config, folder, name) = site.runs.with(id, |run| {
        let (config, folder) = run.config_and_folder()?;
        Ok((config.clone(), folder.to_owned(), run.history.name()))
    })?;
    site.folders.confine_run(&config, &folder)?;
    let file = temporary(".toml", native::print(&config).as_bytes())?;
    let mut child = ChildCommand::start(&folder, |command| {
        command.arg("train").arg(file.path()).stdout(Stdio::null());
        command.args((!config.start.is_auto()).then(|| format!("--{}", word(config.start))));
    })?;
    remark(&format!("Training {name}."));

    let mut has_had_plan = false;
    let mut polls_since_stop = 0;
    loop {
        if let Some(ending) = child.ending() {
            return Ok(ending?);
        }
        let is_told_to_stop = site.runs.with(id, |run| {
            run.is_told_to_stop |= wants_stop();
            // The journal may go with its folder.
            has_had_plan |= run.history.has_plan;
            // A run that is just starting deletes the request, so it is written again if it is gone.
            if run.is_told_to_stop {
                journal::request_stop(&run.history.path, id)
                    .unwrap_or_else(|error| remark(&format!("note: {error}")));
            }
            Ok(run.is_told_to_stop)
        })?;
        polls_since_stop += usize::from(is_told_to_stop);
        // A download would not look at the request until it is over.
        if !has_had_plan && polls_since_stop > GRACE_POLLS {
            return Err(stopped().into());
        }
        thread::sleep(POLL);
    }
}

/// Makes sure that the journal records how the child ended, and returns a line that says so.
fn close(run: &mut Run, id: &str, error: Option<Error>) -> Result<String> {
    run.is_ours = false;
    let path = run.history.path.clone();
    let name = run.history.name();
    // Someone else may have started the same run in the meantime, and the journal is then theirs.
    if is_locked(&run.history) {
        return Ok(format!("{name} is being trained by another process."));
    }
    journal::clear_stop(&path, Some(id));
    if !matches!(run.history.phase, Phase::Ended(_)) {
        let lost = || {
            Error::file(
                &path,
                "could not be kept up, though the run finished",
                "make room on its disk, and resume",
            )
        };
        run.end(error.unwrap_or_else(lost))?;
    }
    run.refresh();
    Ok(match (run.state(), run.error()) {
        (State::Finished, _) => format!("{name} is finished."),
        (_, Some(error)) => format!("{name} failed: {error}"),
        _ => format!("{name} is stopped after step {}.", run.history.step()),
    })
}
