//! Windows. `unix.rs` has the same functions, and says what each is for.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::windows::io::{AsRawHandle, FromRawHandle};
use std::path::Path;
use std::process::ExitStatus;
use std::sync::OnceLock;
use std::time::Duration;
use std::{env, thread};

use memmap2::{Mmap, MmapRaw};
use windows::Win32::Foundation::{HANDLE, HANDLE_FLAG_INHERIT, SetHandleInformation};
use windows::Win32::System::Console::{
    CTRL_CLOSE_EVENT, STD_INPUT_HANDLE, SetConsoleCtrlHandler, SetStdHandle,
};
use windows::Win32::System::Diagnostics::Debug::{
    SEM_FAILCRITICALERRORS, SEM_NOGPFAULTERRORBOX, SetErrorMode,
};
use windows::Win32::System::Memory::{
    PrefetchVirtualMemory, VirtualUnlock, WIN32_MEMORY_RANGE_ENTRY,
};
use windows::Win32::System::Threading::GetCurrentProcess;
use windows::core::BOOL;

pub const LIBRARY_PATH: &str = "PATH";

/// A crash must end the process, and not open a dialogue. And a driver's library asks about the
/// standard input as it loads, which would wait for as long as another thread reads from it.
pub fn become_helper() -> impl Read + Send {
    let input = io::stdin().as_raw_handle();
    // SAFETY: the parent gave this process an input, and nothing else can reach it afterwards.
    unsafe {
        SetErrorMode(SEM_FAILCRITICALERRORS | SEM_NOGPFAULTERRORBOX);
        SetStdHandle(STD_INPUT_HANDLE, HANDLE::default()).ok();
        File::from_raw_handle(input)
    }
}

/// Calls `stop` when the window is closed. Windows ends the process as soon as the handler returns,
/// or after five seconds, so it does not return. Call this after setting any other handler.
pub fn on_console_closing(stop: fn()) {
    static STOP: OnceLock<fn()> = OnceLock::new();
    unsafe extern "system" fn handle(event: u32) -> BOOL {
        if let (CTRL_CLOSE_EVENT, Some(stop)) = (event, STOP.get()) {
            stop();
            thread::sleep(Duration::from_secs(60));
        }
        false.into()
    }
    STOP.get_or_init(|| stop);
    // SAFETY: the handler lasts as long as the process.
    unsafe { SetConsoleCtrlHandler(Some(handle), true) }.ok();
}

/// Windows fails an allocation instead of killing the process.
pub fn was_killed(_: ExitStatus) -> bool {
    false
}

pub fn adopt_environment(variables: &[(&str, OsString)]) {
    for (name, value) in variables {
        // SAFETY: on Windows this is safe with any threads.
        unsafe { env::set_var(name, value) };
    }
}

/// Windows opens a pipe, or fails to, without waiting.
pub fn is_pipe(_: &Path) -> bool {
    false
}

/// Virus scanners and the indexer hold each new file for a moment, so this tries for two seconds.
/// A file that is mapped cannot be replaced, but it can be moved out of the way.
pub fn rename(from: &Path, to: &Path) -> io::Result<()> {
    const DENIED_OR_IN_USE: [Option<i32>; 3] = [Some(5), Some(32), Some(1224)];
    for _ in 0..20 {
        match fs::rename(from, to) {
            Err(error) if DENIED_OR_IN_USE.contains(&error.raw_os_error()) => {
                thread::sleep(Duration::from_millis(100))
            }
            result => return result,
        }
    }
    let aside = from.with_added_extension("replaced");
    if to.is_file() && fs::rename(to, &aside).is_ok() {
        let result = fs::rename(from, to);
        if result.is_ok() { fs::remove_file(aside) } else { fs::rename(aside, to) }.ok();
        return result;
    }
    fs::rename(from, to).map_err(|error| {
        io::Error::new(error.kind(), format!("{error}; another program may have it open"))
    })
}

/// A symbolic link would need an administrator.
pub fn link(file: &Path, name: &Path) -> io::Result<()> {
    fs::hard_link(file, name)
}

pub fn release_pages(map: &Mmap, range: Range<usize>) {
    let pages = &map[range];
    // SAFETY: unlocking pages that are not locked only takes them out of the working set.
    unsafe { VirtualUnlock(pages.as_ptr().cast(), pages.len()) }.ok();
}

pub fn release_shared_pages(map: &MmapRaw, range: Range<usize>) {
    // SAFETY: as above, and the range is within the map.
    unsafe { VirtualUnlock(map.as_ptr().add(range.start).cast(), range.len()) }.ok();
}

pub fn read_pages_ahead(map: &Mmap, range: Range<usize>) {
    let pages = &map[range];
    let entry = WIN32_MEMORY_RANGE_ENTRY {
        VirtualAddress: pages.as_ptr().cast_mut().cast(),
        NumberOfBytes: pages.len(),
    };
    // SAFETY: the range is mapped, and is only read.
    unsafe { PrefetchVirtualMemory(GetCurrentProcess(), &[entry], 0) }.ok();
}

/// Windows keeps a temporary file in its cache for as long as there is room.
pub fn memory_file() -> io::Result<File> {
    tempfile::tempfile()
}

pub fn bequeath(file: &File) -> io::Result<usize> {
    let handle = file.as_raw_handle();
    // SAFETY: this changes only a flag of a handle that is open.
    unsafe { SetHandleInformation(HANDLE(handle), HANDLE_FLAG_INHERIT.0, HANDLE_FLAG_INHERIT) }?;
    Ok(handle.addr())
}

pub fn map_inherited(number: usize) -> io::Result<MmapRaw> {
    MmapRaw::map_raw(std::ptr::without_provenance_mut::<std::ffi::c_void>(number))
}
