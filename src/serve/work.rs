//! Commands that the server runs for the page and follows, such as `sample` and `caption`.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::Value;
use tempfile::TempDir;

use super::child::ChildCommand;
use super::form;
use crate::config::{BaseLora, ModelOptions, native, word};
use crate::error::{Error, ErrorKind, Result};
use crate::event::Event;
use crate::hardware::Hardware;
use crate::run::journal::Task;

/// With this variable and `--json`, a command prints its progress and its notices as they come.
pub const FOLLOWED: &str = "LORAKILN_FOLLOWED";
const MAX_NOTICES: usize = 100;

/// A command's name, and then its flags.
pub type Words = Vec<OsString>;

/// One command after another, until one fails.
pub struct Work {
    pub status: Status,
    running: Option<(ChildCommand, BufReader<File>)>,
    /// For their results. It is dropped after the command that writes there.
    scratch: TempDir,
    waiting: VecDeque<Words>,
    /// Where relative paths start.
    folder: PathBuf,
    /// The start of a line that is still being written.
    line: Vec<u8>,
}

#[derive(Default, Serialize)]
pub struct Status {
    pub is_running: bool,
    pub progress: Option<Task>,
    pub notices: Vec<String>,
    pub error: Option<Error>,
}

impl Work {
    /// `commands` is given the folder for their results.
    pub fn start(
        folder: &Path,
        commands: impl FnOnce(&Path) -> Result<Vec<Words>>,
    ) -> Result<Self> {
        let scratch = tempfile::Builder::new().prefix("lorakiln-").tempdir();
        let scratch = scratch.map_err(|error| Error::writing(&std::env::temp_dir(), error))?;
        let mut work = Self {
            status: Status::default(),
            running: None,
            waiting: commands(scratch.path())?.into(),
            scratch,
            folder: folder.into(),
            line: Vec::new(),
        };
        work.start_next().map(|()| work)
    }

    pub fn result(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// Brings the status up to date, and gives `take` each new line that is no event.
    pub fn follow(&mut self, take: &mut dyn FnMut(Value)) {
        let Some((child, output)) = &mut self.running else { return };
        let ending = child.ending();
        while output.read_until(b'\n', &mut self.line).is_ok() && self.line.ends_with(b"\n") {
            let line = std::mem::take(&mut self.line);
            match serde_json::from_slice(&line) {
                Ok(Event::Progress { task, done, total, unit }) => {
                    self.status.progress = Some(Task { name: task, done, total, unit });
                }
                Ok(Event::Notice { message }) if self.status.notices.len() < MAX_NOTICES => {
                    self.status.notices.push(message);
                }
                Ok(_) => {}
                Err(_) => serde_json::from_slice(&line).into_iter().for_each(&mut *take),
            }
        }
        if let Some(Err(error)) = ending.map(|ending| ending.and_then(|()| self.start_next())) {
            self.end(error);
        }
    }

    /// Each of these commands writes a file whole or not at all, so it can be killed.
    pub fn stop(&mut self) {
        if self.status.is_running {
            self.end(Error::new(ErrorKind::Interrupted, "it was stopped", "start it again"));
        }
    }

    fn end(&mut self, error: Error) {
        self.running = None;
        self.status.is_running = false;
        self.status.error = Some(error);
    }

    fn start_next(&mut self) -> Result {
        self.running = None;
        self.status.is_running = false;
        let Some(words) = self.waiting.pop_front() else { return Ok(()) };
        let path = self.result("output.jsonl");
        let files = File::create(&path).and_then(|output| Ok((output, File::open(&path)?)));
        let (output, input) = files.map_err(|error| Error::writing(&path, error))?;
        let child = ChildCommand::start(&self.folder, |command| {
            command.args(words).arg("--json").env(FOLLOWED, "1").stdout(output);
        })?;
        self.running = Some((child, BufReader::new(input)));
        self.status.is_running = true;
        Ok(())
    }
}

/// In one word, so that no value can pass for a flag.
pub fn flag(name: &str, value: impl Into<OsString>) -> OsString {
    OsString::from_iter([format!("--{name}=").into(), value.into()])
}

/// The flags of those `settings` that have a value.
pub fn flags<'a>(settings: impl IntoIterator<Item = (&'a str, Option<String>)>) -> Words {
    settings.into_iter().filter_map(|(name, text)| Some(flag(name, text?))).collect()
}

pub fn hardware_flags(hardware: &Hardware) -> Words {
    flags([
        ("device", hardware.choice().map(String::from)),
        ("engine", Some(word(hardware.engine))),
        ("precision", Some(word(hardware.precision))),
        ("vram", hardware.vram.map(form::size)),
        ("ram", hardware.ram.map(form::size)),
    ])
}

/// Each of a model's options has the flag of its own name.
pub fn model_flags(model: &Path, options: &ModelOptions) -> Words {
    let options = native::tree(options);
    let defaults = native::tree(&ModelOptions::default());
    let spell = |(key, value): (&String, &Value)| {
        let name = key.replace('_', "-");
        match (&defaults[key], value) {
            (default, _) if default == value => None,
            // One that is off by default is a switch, and takes no value.
            (Value::Bool(_), _) => Some(format!("--{name}").into()),
            (_, Value::String(text)) => Some(flag(&name, text)),
            _ => Some(flag(&name, value.to_string())),
        }
    };
    let options = options.as_object().into_iter().flatten().filter_map(spell);
    [flag("model", model)].into_iter().chain(options).collect()
}

pub fn base_lora_flags(loras: &[BaseLora]) -> Words {
    let spell = |BaseLora { file, strength }: &BaseLora| {
        flag(
            "base-lora",
            OsString::from_iter([file.into(), OsString::from(format!(":{strength}"))]),
        )
    };
    loras.iter().map(spell).collect()
}
