//! Linux and macOS. `windows.rs` has the same functions.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::ExitStatus;
use std::{env, fs};

use memmap2::{Advice, Mmap, MmapRaw, UncheckedAdvice};

/// The variable that lists where libraries are looked for.
pub const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";

/// Prepares this process to run unattended as a helper, and returns its stdin.
pub fn become_helper() -> impl Read + Send {
    io::stdin()
}

/// A closed terminal sends a signal, which the handler for Ctrl-C gets.
pub fn on_console_closing(_stop: fn()) {}

/// Whether a process was ended outright, as by a system that is out of memory.
pub fn was_killed(status: ExitStatus) -> bool {
    status.signal() == Some(9)
}

/// Gives this process these variables. The dynamic loader reads them only at startup, so the
/// program is executed again. If that fails, it goes on without them.
pub fn adopt_environment(variables: &[(&str, OsString)]) {
    if let Ok(mut program) = super::current_program_command() {
        drop(program.args(env::args_os().skip(1)).envs(variables.iter().cloned()).exec());
    }
}

/// Whether opening `path` may wait for another program to open it too.
pub fn is_pipe(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|found| found.file_type().is_fifo())
}

/// Moves a file, in place of any that has its new name.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)
}

/// Gives a file a second name, without copying it.
pub fn link(file: &Path, name: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(file, name)
}

/// Stops the pages of `range` from counting as this process's memory.
pub fn release_pages(map: &Mmap, range: Range<usize>) {
    // SAFETY: the map is read-only and backed by the file, so its pages come back unchanged.
    unsafe { map.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, range.len()) }.ok();
}

/// The same for a file that is mapped for writing.
pub fn release_shared_pages(map: &MmapRaw, range: Range<usize>) {
    // SAFETY: the map is shared with the file, so what was written stays in the system's cache.
    unsafe { map.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, range.len()) }.ok();
}

/// Asks the system to read the pages of `range` into its page cache.
pub fn read_pages_ahead(map: &Mmap, range: Range<usize>) {
    /// A size that Linux reads in full when asked.
    const CHUNK_BYTES: usize = 128 << 10;
    for start in range.clone().step_by(CHUNK_BYTES) {
        map.advise_range(Advice::WillNeed, start, CHUNK_BYTES.min(range.end - start)).ok();
    }
}

/// A file without a name, in memory where the system has such files.
pub fn memory_file() -> io::Result<File> {
    #[cfg(target_os = "linux")]
    {
        use std::os::fd::FromRawFd;
        // SAFETY: the name is a C string, and nothing else owns the descriptor.
        match unsafe { libc::memfd_create(c"lorakiln".as_ptr(), libc::MFD_CLOEXEC) } {
            -1 => Err(io::Error::last_os_error()),
            descriptor => Ok(unsafe { File::from_raw_fd(descriptor) }),
        }
    }
    #[cfg(not(target_os = "linux"))]
    tempfile::tempfile()
}

/// Leaves a file open in the processes that this one starts, and gives the number that it has there.
pub fn bequeath(file: &File) -> io::Result<usize> {
    // SAFETY: this changes only a flag of a descriptor that is open.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETFD, 0) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(file.as_raw_fd() as usize),
    }
}

/// Maps the file that [`bequeath`] gave this number.
pub fn map_inherited(number: usize) -> io::Result<MmapRaw> {
    MmapRaw::map_raw(number as RawFd)
}
