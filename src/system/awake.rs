//! Keeps the machine from sleeping. The screen may still turn off.

#[cfg(not(windows))]
use std::process::{Child, Command, Stdio};

#[cfg(windows)]
use windows::Win32::System::Power::{ES_CONTINUOUS, ES_SYSTEM_REQUIRED, SetThreadExecutionState};

/// Prevents sleep until it is dropped or the process ends. Drop it on the thread that made it.
pub struct Awake {
    #[cfg(not(windows))]
    keeper: Option<Child>,
}

#[cfg(not(windows))]
impl Awake {
    /// Starts a program that prevents sleep until its stdin closes, as it does when this process
    /// ends. A machine that has no such program, or refuses, is usually a server that never sleeps.
    pub fn keep() -> Self {
        let words: &[&str] = match cfg!(target_os = "macos") {
            true => &["caffeinate", "-i", "cat"],
            false if std::path::Path::new("/run/systemd/system").exists() => {
                &["systemd-inhibit", "--what=sleep", "--who=lorakiln", "--why=Training", "cat"]
            }
            false => return Self { keeper: None },
        };
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        Self { keeper: command.spawn().ok() }
    }
}

#[cfg(not(windows))]
impl Drop for Awake {
    fn drop(&mut self) {
        // Waiting closes its input first.
        self.keeper.as_mut().map(Child::wait);
    }
}

#[cfg(windows)]
impl Awake {
    pub fn keep() -> Self {
        // SAFETY: this only sets a flag of the thread.
        unsafe { SetThreadExecutionState(ES_CONTINUOUS | ES_SYSTEM_REQUIRED) };
        Self {}
    }
}

#[cfg(windows)]
impl Drop for Awake {
    fn drop(&mut self) {
        // SAFETY: as above.
        unsafe { SetThreadExecutionState(ES_CONTINUOUS) };
    }
}
