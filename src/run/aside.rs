//! Sets a run aside with all its files, and brings one back.

use std::path::{Path, PathBuf};
use std::{fs, io};

use super::difference::Difference;
use super::saves::{self, SaveInfo};
use super::start::Course;
use super::stored::{self, Stored};
use super::{inputs, journal};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::files::run::{CONFIG, JOURNAL, Number, REPORT, RunFiles, SAMPLES};
use crate::job::Job;
use crate::{files, system};

/// Gives the job's name to the run that `course` has chosen.
pub fn make_way(job: &Job, course: &Course, report: &dyn Fn(Event)) -> Result {
    let Some(stored) = course.stored() else {
        return if has_run(job) { set_aside(job, course, report) } else { Ok(()) };
    };
    // Its state is the one at home, or was rescued from there.
    if Stored::current(&job.files)?.is_some_and(|now| now.files == stored.files) {
        return Ok(());
    }
    // Even a run that took no step has files in the way.
    set_aside(job, course, report)?;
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

/// Saves of the run that goes on are left where they are.
fn set_aside(job: &Job, course: &Course, report: &dyn Fn(Event)) -> Result {
    let stays = course.stored().map(|stored| stored.state.started);
    let files = &job.files;
    let stored = Stored::current(files).ok().flatten();
    let aside = half_moved(job).filter(|_| stored.is_none()).unwrap_or_else(|| files.next_aside());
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
        files::copy(&from, &aside.state())?;
        fs::remove_file(&from).map_err(|error| Error::writing(&from, error))?;
    }
    journal::index::add(&aside.with(JOURNAL));

    if moves.is_empty() && stored.is_none() {
        return Ok(());
    }

    let out = aside.out.display();
    let again = format!("run its own command again, or train `{}`", aside.with(CONFIG).display());
    let way_back = match course {
        _ if stored.is_none() => String::new(),
        // Its own command might resume the new run.
        Course::Afresh(None) => {
            format!("; to get back to it, run its own command with `--out {out}`")
        }
        Course::Afresh(Some((_, Difference { obstacle: None, .. }))) => format!(
            "; to get back to it, {again}. To go on with it and these changes, run this command with `--continue --out {out}`"
        ),
        _ => format!("; to get back to it, {again}"),
    };
    let name = aside.with("");
    report(Event::notice(format!(
        "the earlier run's files now have names that start with `{}`{way_back}",
        name.display()
    )));
    Ok(())
}

/// The latest run to be set aside, if a kill left some of its files behind. Its state went first.
fn half_moved(job: &Job) -> Option<RunFiles> {
    let files = &job.files;
    let aside = files.asides().last()?;
    let started = stored::peek(&aside)?.started;
    let left = results(job, files, &aside, |save| save.started == started);
    let is_free = left.iter().all(|(_, to)| !to.exists())
        && [SAMPLES, JOURNAL, REPORT, CONFIG].iter().all(|ending| !aside.with(ending).exists());
    (is_free && !left.is_empty()).then_some(aside)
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
        if to.is_dir() || !saves::is_copy(to, from) || fs::remove_file(to).is_err() {
            saves::displace(&job.files, to, report)?;
        }
    }
    rename_all(&moves)?;
    if moves.iter().any(|(moved, _)| *moved == from.out) {
        report(Event::notice(format!(
            "`{}` is now the result that was `{}`",
            to.out.display(),
            from.out.display()
        )));
    }
    Ok(())
}

/// The result and the numbered saves among `from` that are wanted, each with its name among `to`.
fn results(
    job: &Job,
    from: &RunFiles,
    to: &RunFiles,
    is_wanted: impl Fn(&SaveInfo) -> bool,
) -> Vec<(PathBuf, PathBuf)> {
    let is_its_own = |save: &(Number, PathBuf)| {
        SaveInfo::of_numbered(save).is_some() && !inputs::is_foreign(&job.config, &save.1)
    };
    let saves = from.saves().into_iter().filter(is_its_own);
    let saves = saves.map(|(number, path)| (path.clone(), to.save(number, path.is_dir())));
    let all = saves.chain([(from.out.clone(), to.out.clone())]);
    all.filter(|(path, _)| SaveInfo::of(path).is_some_and(|save| is_wanted(&save))).collect()
}

/// Moves all of them, or none, and replaces nothing.
pub fn rename_all(moves: &[(PathBuf, PathBuf)]) -> Result {
    for (done, (from, to)) in moves.iter().enumerate() {
        let is_taken = to.symlink_metadata().is_ok();
        let renamed = if is_taken {
            Err(io::ErrorKind::AlreadyExists.into())
        } else {
            system::rename(from, to)
        };
        if let Err(error) = renamed {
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
