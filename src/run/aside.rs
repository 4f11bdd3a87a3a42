//! Sets a run aside with all its files, and brings one back.

use std::fs;
use std::path::{Path, PathBuf};

use super::saves::{self, SaveInfo};
use super::start::Course;
use super::stored::Stored;
use super::{inputs, journal};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files::run::{CONFIG, JOURNAL, REPORT, RunFiles, SAMPLES};
use crate::job::Job;
use crate::{files, system};

/// Gives the job's name to the run that `course` has chosen.
pub fn make_way(job: &Job, course: &Course, report: &dyn Fn(Event)) -> Result {
    let Some(stored) = course.stored() else {
        let can_go_on = matches!(course, Course::Afresh(Some((_, difference))) if difference.obstacle.is_none());
        return set_aside(job, None, can_go_on, report);
    };
    let started = stored.state.started;
    let has_the_name = Stored::current(&job.files)?.is_some_and(|now| now.state.started == started);
    if has_the_name {
        return Ok(());
    }
    set_aside(job, Some(started), false, report)?;
    if stored.files != job.files.rescued() {
        bring_back(job, stored, report)?;
    }
    Ok(())
}

/// Whether a run has left anything under the job's name that another could not make again.
pub fn has_run(job: &Job) -> bool {
    let files = &job.files;
    let samples = fs::read_dir(files.with(SAMPLES)).into_iter().flatten().flatten();
    let is_trained = |name: &str| name.starts_with("step") && !name.starts_with("step00000000-");
    [files.state(), files.rescued().state(), files.with(REPORT)].iter().any(|path| path.exists())
        || !results(job, files, files, |_| true).is_empty()
        || samples.into_iter().any(|sample| sample.file_name().to_str().is_some_and(is_trained))
}

/// Saves of the run that `stays` are left where they are.
fn set_aside(job: &Job, stays: Option<u64>, can_go_on: bool, report: &dyn Fn(Event)) -> Result {
    if !has_run(job) {
        return Ok(());
    }
    let files = &job.files;
    let aside = files.next_aside();
    let stored = Stored::current(files).ok().flatten();
    // The config may have been edited for the new run. The state knows the earlier one's.
    let config = stored.as_ref().and_then(|stored| stored.state.record.config.as_ref());
    let is_edited =
        |config: &&String| fs::read(files.with(CONFIG)).ok().as_deref() != Some(config.as_bytes());
    let config = config.filter(is_edited);

    let mut moves = vec![(files.state(), aside.state())];
    moves.extend(results(job, files, &aside, |save| Some(save.started) != stays));
    let endings = [SAMPLES, JOURNAL, REPORT].into_iter().chain(config.is_none().then_some(CONFIG));
    moves.extend(endings.map(|ending| (files.with(ending), aside.with(ending))));
    moves.retain(|(from, _)| from.exists() && !inputs::holds_input(&job.config, from));
    rename_all(&moves)?;
    if let Some(config) = config {
        files::write(&aside.with(CONFIG), config.as_bytes())?;
    }
    if let Some(rescued) = stored.as_ref().filter(|stored| stored.files != *files) {
        let from = rescued.files.state();
        files::write_with(&aside.state(), |to| {
            std::io::copy(&mut fs::File::open(&from)?, to).map(drop)
        })?;
        fs::remove_file(&from).map_err(|error| Error::writing(&from, error))?;
    }
    journal::index::add(&aside.with(JOURNAL));

    let name = aside.with("");
    let mut notice =
        format!("the earlier run's files now have names that start with `{}`", name.display());
    if stored.is_some() {
        notice += "; to get back to it, run its own command again";
    }
    if can_go_on {
        notice += &format!(
            ", or to go on with it and these changes, run this one with `--continue --out {}`",
            aside.out.display()
        );
    }
    report(Event::notice(notice));
    Ok(())
}

fn bring_back(job: &Job, stored: &Stored, report: &dyn Fn(Event)) -> Result {
    let (from, to) = (&stored.files, &job.files);
    // The first release numbered each file by itself, so these may be several runs'.
    let mut moves = results(job, from, to, |save| save.started == stored.state.started);
    moves.extend(
        [SAMPLES, JOURNAL, REPORT, CONFIG].map(|ending| (from.with(ending), to.with(ending))),
    );
    moves.push((from.state(), to.state()));
    let is_movable = |path: &Path| !inputs::holds_input(&job.config, path);
    moves.retain(|(from, to)| from.exists() && is_movable(from) && is_movable(to));
    for (from, to) in moves.iter().filter(|(_, to)| to.exists()) {
        if to.is_dir() || !saves::is_copy(to, from) {
            saves::set_aside(job, to, report)?;
        }
    }
    rename_all(&moves)
}

/// The result and the numbered saves among `from` that are wanted, each with its name among `to`.
fn results(
    job: &Job,
    from: &RunFiles,
    to: &RunFiles,
    is_wanted: impl Fn(&SaveInfo) -> bool,
) -> Vec<(PathBuf, PathBuf)> {
    let saves = from.saves().into_iter().filter(|(_, path)| !inputs::is_foreign(&job.config, path));
    let saves = saves.map(|(number, path)| (path.clone(), to.save(number, path.is_dir())));
    let all = saves.chain([(from.out.clone(), to.out.clone())]);
    all.filter(|(path, _)| SaveInfo::of(path).is_some_and(|save| is_wanted(&save))).collect()
}

/// Moves all of them, or none.
fn rename_all(moves: &[(PathBuf, PathBuf)]) -> Result {
    for (done, (from, to)) in moves.iter().enumerate() {
        if let Err(error) = system::rename(from, to) {
            // One that cannot go back is still whole under its new name.
            moves[..done].iter().rev().for_each(|(from, to)| _ = system::rename(to, from));
            let cause = format!("cannot be renamed to `{}`: {error}", to.display());
            return Err(Error::file(
                from,
                cause,
                "close what has it open, or choose another --out",
            ));
        }
    }
    Ok(())
}
