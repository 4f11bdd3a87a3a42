//! Keeps pipes and devices from being taken for files. Opening a pipe waits until something writes
//! to it, and a device may never end.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use crate::error::{Error, Result};
use crate::size::describe;
use crate::system;

/// How long a named pipe may be without a writer. One that has a writer may be silent for longer.
const PIPE_TIMEOUT: Duration = Duration::from_secs(5);
/// More than anyone types into a terminal.
const MAX_DEVICE_BYTES: u64 = 1 << 20;

type Guard = Box<dyn Fn(&Path) -> Result>;

thread_local! {
    static GUARD: RefCell<Option<Guard>> = const { RefCell::new(None) };
}

/// Does `work`, during which this thread reads only plain files that `guard` lets pass. A config
/// can name further files, which its reader opens before anyone else has seen their paths.
pub fn guarding<T>(guard: impl Fn(&Path) -> Result + 'static, work: impl FnOnce() -> T) -> T {
    let outer = GUARD.replace(Some(Box::new(guard)));
    let result = work();
    GUARD.set(outer);
    result
}

fn check_guard(path: &Path) -> Result {
    GUARD.with_borrow(|guard| {
        guard.as_ref().map_or(Ok(()), |guard| guard(path).and_then(|()| check_plain(path)))
    })
}

/// Fails if something other than a plain file is at `path`, once links are followed.
pub fn check_plain(path: &Path) -> Result {
    let kind = match fs::metadata(path) {
        Ok(found) if found.is_dir() => "a folder",
        Ok(found) if !found.is_file() && system::is_pipe(path) => "a pipe",
        Ok(found) if !found.is_file() => "a device or a socket",
        _ => return Ok(()),
    };
    Err(Error::file(path, format!("is {kind}, and not a plain file"), "use a file in its place"))
}

/// Opens a plain file for reading.
pub fn open_plain(path: &Path) -> Result<File> {
    check_guard(path)?;
    check_plain(path)?;
    File::open(path).map_err(|error| Error::reading(path, &error))
}

/// Reads a plain file of at most `max_bytes`.
pub fn read_plain(path: &Path, max_bytes: u64) -> Result<Vec<u8>> {
    read_at_most(path, open_plain(path)?, max_bytes)
}

/// The same for a file that the user names, which may also be piped or typed.
pub fn read_file_or_pipe(path: &Path, max_bytes: u64) -> Result<Vec<u8>> {
    check_guard(path)?;
    if system::is_pipe(path) {
        return read_at_most(path, open_pipe(path)?, max_bytes);
    }
    let file = File::open(path).map_err(|error| Error::reading(path, &error))?;
    if cfg!(windows) || path.is_file() {
        return read_at_most(path, file, max_bytes);
    }
    read_at_most(path, file, max_bytes.min(MAX_DEVICE_BYTES))
        .map_err(|error| check_plain(path).err().unwrap_or(error))
}

fn open_pipe(path: &Path) -> Result<File> {
    let (sender, opened) = mpsc::channel();
    let pipe = path.to_owned();
    thread::spawn(move || sender.send(File::open(pipe)).ok());
    let file = opened.recv_timeout(PIPE_TIMEOUT).map_err(|_| {
        Error::file(path, "is a pipe that nothing writes to", "start its writer, or use a file")
    })?;
    file.map_err(|error| Error::reading(path, &error))
}

fn read_at_most(path: &Path, file: File, max_bytes: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = || -> io::Result<bool> {
        let is_small = file.metadata()?.len() <= max_bytes;
        Ok(is_small && file.take(max_bytes + 1).read_to_end(&mut bytes)? as u64 <= max_bytes)
    };
    if !read().map_err(|error| Error::reading(path, &error))? {
        return Err(Error::file(
            path,
            format!("is larger than such a file may be, {}", describe(max_bytes)),
            "check that it is the right file",
        ));
    }
    Ok(bytes)
}
