//! The one error type.

use std::any::Any;
use std::fmt::{self, Display};
use std::io;
use std::path::Path;

use lorakiln_shaders::DeviceError;
use serde::{Deserialize, Serialize};

/// The result of anything in lorakiln that can fail.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// What went wrong, and what to do about it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    remedy: String,
    /// The step of the state on disk, for a run that ended early.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    step: Option<usize>,
}

/// The sort of thing that went wrong.
///
/// When [`train`](crate::train) ends with any of these after its first step, the run's state is on
/// disk, and the same call resumes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file, a setting or a device that the caller named cannot be used.
    BadInput,
    /// The job does not fit the memory there is.
    OutOfMemory,
    /// The device, its driver or the worker failed.
    Device,
    /// The numbers stopped being finite, or the LoRA learned nothing.
    Unsound,
    /// The caller stopped the run.
    Interrupted,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Display, remedy: impl Display) -> Self {
        Self { kind, message: message.to_string(), remedy: remedy.to_string(), step: None }
    }

    pub(crate) fn input(message: impl Display, remedy: impl Display) -> Self {
        Self::new(ErrorKind::BadInput, message, remedy)
    }

    /// Bad input in a file. `cause` continues a sentence whose subject is the file.
    pub(crate) fn file(path: &Path, cause: impl Display, remedy: impl Display) -> Self {
        Self::input(format!("`{}` {cause}", path.display()), remedy)
    }

    pub(crate) fn reading(path: &Path, error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::file(path, "does not exist", "check the path"),
            _ => Self::file(
                path,
                format!("cannot be read: {error}"),
                "check the path and its permissions",
            ),
        }
    }

    pub(crate) fn writing(path: &Path, error: impl Display) -> Self {
        Self::file(
            path,
            format!("cannot be written: {error}"),
            "choose a folder that you may write to, on a disk with room",
        )
    }

    pub(crate) fn device(message: impl Display) -> Self {
        Self::new(
            ErrorKind::Device,
            message,
            "update the graphics driver, or choose another --device",
        )
    }

    pub(crate) fn of_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    pub(crate) fn saved_at(self, step: usize) -> Self {
        Self { step: Some(step), ..self }
    }

    /// The sort of failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// What the user can do about it, in a sentence.
    pub fn remedy(&self) -> &str {
        &self.remedy
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Gives a device's failure a remedy.
pub(crate) fn from_device(error: DeviceError) -> Error {
    match error {
        DeviceError::Driver(message) => from_driver(&message),
        _ => out_of_memory(error),
    }
}

/// wgpu and CubeCL report a lost or a full device by panicking.
pub(crate) fn from_panic(payload: &dyn Any) -> Error {
    let text = payload
        .downcast_ref::<String>()
        .map(String::as_str)
        .or(payload.downcast_ref::<&str>().copied());
    from_driver(text.unwrap_or("no reason was given"))
}

/// Whether a driver's message says that memory ran out. Each backend has its own words.
pub(crate) fn is_out_of_memory_message(message: &str) -> bool {
    let letters: String =
        message.to_lowercase().chars().filter(char::is_ascii_alphabetic).collect();
    ["outofmemory", "outofdevicememory", "notenoughmemory", "allocatebuffer", "enoughmemoryfor"]
        .iter()
        .any(|words| letters.contains(words))
}

fn from_driver(message: &str) -> Error {
    let words: Vec<_> = message.split_whitespace().collect();
    let line: String = words.join(" ").chars().take(240).collect();
    if is_out_of_memory_message(message) {
        out_of_memory("the device ran out of memory")
    } else {
        Error::device(format!("the device failed: {line}"))
    }
}

fn out_of_memory(message: impl Display) -> Error {
    Error::new(
        ErrorKind::OutOfMemory,
        message,
        "close other programs that use the GPU, or set a lower --vram",
    )
}
