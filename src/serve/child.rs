//! The commands that the server starts. A lost device can then end only one of them.

use std::fs;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use tempfile::NamedTempFile;

use crate::error::{Error, ErrorKind, Result};
use crate::{files, mpi, system};

/// A temporary file, which is deleted when it is dropped.
pub fn temporary(suffix: &str, bytes: &[u8]) -> Result<NamedTempFile> {
    let file = tempfile::Builder::new().prefix("lorakiln-").suffix(suffix).tempfile();
    file.and_then(|mut file| file.write_all(bytes).map(|()| file))
        .map_err(|error| Error::writing(&std::env::temp_dir(), error))
}

/// Another `lorakiln` command, which is killed when this is dropped.
pub struct ChildCommand {
    pub child: Child,
    /// A file and not a pipe, so that the command can outlive a server that is killed.
    errors: fs::File,
}

impl ChildCommand {
    pub fn start(folder: &Path, configure: impl FnOnce(&mut Command)) -> Result<Self> {
        let start = || -> io::Result<Self> {
            let mut command = system::current_program_command()?;
            let errors = tempfile::tempfile()?;
            command.current_dir(folder).stdin(Stdio::null()).stderr(errors.try_clone()?);
            configure(&mut command);
            command.env("LORAKILN_CACHE", std::path::absolute(files::cache_folder())?);
            // A server that `srun` has started is one task, and so is each of its runs.
            command.env(mpi::LIBRARY, "off");
            Ok(Self { child: command.spawn()?, errors })
        };
        start().map_err(|error| {
            Error::file(
                folder,
                format!("is where the run belongs, and lorakiln cannot start there: {error}"),
                "check that it is still there",
            )
        })
    }

    /// `None` while it runs.
    pub fn ending(&mut self) -> Option<Result> {
        match self.child.try_wait() {
            Ok(None) => None,
            Ok(Some(status)) if status.success() => Some(Ok(())),
            Ok(Some(status)) => Some(Err(self.error(status))),
            Err(error) => Some(Err(Error::device(error))),
        }
    }

    /// The error that it printed last.
    fn error(&mut self, status: ExitStatus) -> Error {
        let mut bytes = Vec::new();
        let tail =
            self.errors.metadata().map_or(0, |metadata| metadata.len().saturating_sub(1 << 16));
        self.errors
            .seek(SeekFrom::Start(tail))
            .and_then(|_| self.errors.read_to_end(&mut bytes))
            .ok();

        let text = format!("\n{}", String::from_utf8_lossy(&bytes));
        let printed = text.rsplit_once("\nerror: ").map(|(_, printed)| printed.trim_end());
        let printed = printed
            .map(|printed| printed.rsplit_once("\n help: ").unwrap_or((printed, "try again")));
        let fallback = format!("lorakiln ended without a word ({status})");
        let (message, remedy) =
            printed.unwrap_or((&fallback, "close other programs that take memory, and try again"));
        let kind = match status.code() {
            Some(2) => ErrorKind::BadInput,
            Some(130) => ErrorKind::Interrupted,
            _ => ErrorKind::Device,
        };
        Error::new(kind, message, remedy)
    }
}

impl Drop for ChildCommand {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}
