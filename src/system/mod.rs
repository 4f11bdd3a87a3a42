//! What Windows, macOS and Linux each do in their own way.

mod awake;
#[cfg(not(windows))]
mod unix;
#[cfg(windows)]
mod windows;

use std::env;
use std::io;
use std::process::Command;

#[cfg(windows)]
pub use self::windows::*;
pub use awake::Awake;
#[cfg(not(windows))]
pub use unix::*;

/// Starts this program again. On Linux that works even after its file has been replaced.
pub fn current_program_command() -> io::Result<Command> {
    let path = env::current_exe()?;
    let is_gone = cfg!(target_os = "linux") && !path.exists();
    Ok(Command::new(if is_gone { "/proc/self/exe".into() } else { path }))
}
