//! Finds a place for a run's files when their own folder fails them.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

use super::{saves, stored};
use crate::error::{Error, ErrorKind, Result};
use crate::event::Event;
use crate::files;
use crate::files::run::RunFiles;

const RETRY_AFTER: Duration = Duration::from_secs(2);

/// Writes with `write` among the run's files, in a folder that is made again if it is gone, or else
/// in its rescue folder. Returns the files that were written among.
fn write(
    files: &RunFiles,
    report: &dyn Fn(Event),
    mut write: impl FnMut(&RunFiles) -> Result,
) -> Result<RunFiles> {
    let error = match remake(files.folder(), report).and_then(|()| write(files)) {
        Err(error) if error.kind() == ErrorKind::BadInput => error,
        result => return result.map(|()| files.clone()),
    };
    let rescued = files.rescued();
    let neither = |second: Error| {
        Error::input(
            format!("{error}, and {second}"),
            "make room on either disk, or allow writing there",
        )
    };
    make_private(rescued.folder()).and_then(|()| write(&rescued)).map_err(neither)?;
    for entry in fs::read_dir(rescued.folder()).into_iter().flatten().flatten() {
        // The folder keeps others out already, and some drives have no permissions.
        restrict(&entry.path()).ok();
    }
    report(Event::notice(format!("{error}; it is in `{}` instead", rescued.folder().display())));
    Ok(rescued)
}

/// Like [`write()`], for the run that `started` then. While its folder was gone, nothing kept a
/// second run from its name, and that run's files are left alone.
pub fn write_own(
    home: &RunFiles,
    started: u64,
    report: &dyn Fn(Event),
    mut write_among: impl FnMut(&RunFiles) -> Result,
) -> Result<RunFiles> {
    write(home, report, |files| {
        if files == home && is_of_run(files, started) == Some(false) {
            return Err(Error::file(&files.out, "now belongs to another run", ""));
        }
        write_among(files)
    })
}

/// Like [`write_own`], where `write_among` writes the run's state.
pub fn write_state(
    home: &RunFiles,
    started: u64,
    report: &dyn Fn(Event),
    mut write_among: impl FnMut(&RunFiles) -> Result,
) -> Result {
    let among = write_own(home, started, report, |files| {
        if files != home && is_of_run(files, started) == Some(false) {
            saves::displace(home, &files.state(), report)?;
        }
        files::remove_drafts(&files.state());
        write_among(files)
    })?;
    let rescued = home.rescued();
    if among == *home && is_of_run(&rescued, started) == Some(true) {
        // One that stays is behind this one, and is passed over.
        fs::remove_file(rescued.state()).ok();
    }
    Ok(())
}

/// Whether the state among `files` is of the run that `started` then, if there is one.
fn is_of_run(files: &RunFiles, started: u64) -> Option<bool> {
    stored::peek(files).map(|state| state.started == started)
}

/// A folder for a nameless file of so many bytes: the run's own, unless that cannot take it.
pub fn scratch_folder(files: &RunFiles, bytes: usize) -> PathBuf {
    let has_room = |folder: &Path| {
        tempfile::tempfile_in(folder).is_ok()
            && files::check_disk_space(folder, bytes as u64, "", "").is_ok()
    };
    let rescued = files.rescued();
    let is_needed = !has_room(files.folder()) && make_private(rescued.folder()).is_ok();
    if is_needed { rescued.folder() } else { files.folder() }.into()
}

/// Tries `write` until it finds a place, or until `gives_up`.
pub fn persist(
    report: &dyn Fn(Event),
    gives_up: &dyn Fn() -> bool,
    mut write: impl FnMut() -> Result,
) -> Result {
    for tries in 1.. {
        let start = Instant::now();
        let error = match write() {
            Err(error) if error.kind() == ErrorKind::BadInput => error,
            result => return result,
        };
        report(Event::notice(format!("{error}; waiting to try again, so {}", error.remedy())));
        report(Event::progress("waiting to save", tries, 0));
        // A whole model fills the disk anew at each try.
        let next = Instant::now() + RETRY_AFTER.max(10 * start.elapsed());
        while Instant::now() < next {
            if gives_up() {
                return write();
            }
            thread::sleep(Duration::from_millis(100));
        }
    }
    unreachable!("the tries do not run out")
}

fn remake(folder: &Path, report: &dyn Fn(Event)) -> Result {
    if !folder.is_dir() {
        fs::create_dir_all(folder).map_err(|error| Error::writing(folder, error))?;
        report(Event::notice(format!(
            "the folder `{}` was gone, and has been made again",
            folder.display()
        )));
    }
    Ok(())
}

fn make_private(folder: &Path) -> Result {
    let made = fs::create_dir_all(folder).and_then(|()| restrict(files::folder(folder)));
    made.and_then(|()| restrict(folder)).map_err(|error| Error::writing(folder, error))
}

/// Leaves a file or a folder to its owner alone.
#[cfg(unix)]
fn restrict(path: &Path) -> io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    fs::set_permissions(path, fs::Permissions::from_mode(if path.is_dir() { 0o700 } else { 0o600 }))
}

/// On Windows, all in the user's cache folder is theirs alone already.
#[cfg(not(unix))]
fn restrict(_: &Path) -> io::Result<()> {
    Ok(())
}
