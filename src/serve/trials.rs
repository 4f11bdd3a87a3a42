//! Tries prompts with a run's saves, each in a `lorakiln sample` of its own.
//!
//! The pictures are kept in memory, and last as long as the server.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::path::Path;
use std::process::Stdio;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::TempDir;

use super::child::ChildCommand;
use super::folders::Folders;
use super::http::{HttpResult, Refusal};
use super::runs::Run;
use crate::config::{
    MAX_REFERENCES, ModelOptions, TrainConfig, check_range, native, spelling, word,
};
use crate::error::{Error, Result};
use crate::job::clock;

/// How many pictures are kept, over all runs.
const MAX_TRIALS: usize = 48;

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TrialRequest {
    prompt: String,
    /// The name of one of the run's saves. `None` is the base model.
    save: Option<String>,
    strength: Option<f32>,
    seed: Option<u32>,
    /// Pictures to edit, within the named folders.
    #[serde(default)]
    references: Vec<String>,
}

#[derive(Clone, Serialize)]
pub struct Trial {
    number: u64,
    #[serde(flatten)]
    request: TrialRequest,
    step: usize,
    drawing: bool,
    error: Option<Error>,
    #[serde(skip)]
    run: String,
    #[serde(skip)]
    png: Vec<u8>,
}

#[derive(Default)]
pub struct Trials(Mutex<Inner>);

#[derive(Default)]
struct Inner {
    /// The newest is first.
    trials: VecDeque<Trial>,
    /// What is drawing the newest, and where to.
    drawing: Option<(ChildCommand, TempDir)>,
}

impl Trials {
    /// Starts to draw, and gives the trial's number.
    pub fn start(
        &self,
        id: &str,
        run: &Run,
        request: TrialRequest,
        folders: &Folders,
    ) -> HttpResult<u64> {
        let (config, folder) = run.config_and_folder()?;
        folders.confine_model(config, folder)?;
        check_range("the strength", request.strength.unwrap_or(1.0), -10.0..=10.0)?;
        if request.prompt.len() > 4096 || request.prompt.contains('\0') {
            return Err(Error::input(
                "the prompt is too long, or is not plain text",
                "keep it within 4,096 bytes",
            )
            .into());
        }

        check_range("the number of references", request.references.len(), 0..=MAX_REFERENCES)?;

        let mut words = flags(config, &request);
        for reference in &request.references {
            words.push(flag("reference", folders.confine(spelling::path(reference.trim()))?));
        }
        let mut model = config.model.clone();
        let mut step = 0;
        if let Some(name) = &request.save {
            step = run.history.saves.get(name).ok_or_else(|| Refusal::missing("save"))?.0;
            let save = folders.confine_all(run.history.path.with_file_name(name))?;
            if run.history.is_full() {
                model = save;
            } else {
                words.extend([
                    flag("lora", save),
                    flag("strength", request.strength.unwrap_or(1.0).to_string()),
                ]);
            }
        }

        let mut inner = self.inner();
        if inner.drawing.is_some() {
            return Err(Refusal::conflict("another picture is being drawn", "wait for it"));
        }
        let temporary =
            tempfile::tempdir().map_err(|error| Error::writing(&std::env::temp_dir(), error))?;
        words.extend([flag("model", model), flag("out", temporary.path().join("trial.png"))]);
        let drawing = ChildCommand::start(folder, |command| {
            command.arg("sample").args(words).stdout(Stdio::null());
        })?;

        // Numbers start from the clock, so that a browser's cache never has an earlier server's
        // picture under the same address.
        let number = inner.trials.front().map_or_else(clock::milliseconds, |last| last.number + 1);
        let trial = Trial {
            number,
            request,
            step,
            drawing: true,
            error: None,
            run: id.into(),
            png: Vec::new(),
        };
        inner.trials.push_front(trial);
        inner.trials.truncate(MAX_TRIALS);
        inner.drawing = Some((drawing, temporary));
        Ok(number)
    }

    /// Those of one run, without their pictures.
    pub fn of(&self, id: &str) -> Value {
        let inner = self.inner();
        let trials: Vec<_> = inner.trials.iter().filter(|trial| trial.run == id).collect();
        serde_json::to_value(trials).expect("trials are plain data")
    }

    pub fn picture(&self, id: &str, number: &str) -> HttpResult<Vec<u8>> {
        let inner = self.inner();
        let trial =
            inner.trials.iter().find(|trial| trial.run == id && trial.number.to_string() == number);
        let png = trial.map(|trial| trial.png.clone()).filter(|png| !png.is_empty());
        png.ok_or_else(|| Refusal::missing("picture"))
    }

    /// Ends any drawing.
    pub fn abandon(&self) {
        self.inner().drawing = None;
    }

    /// Locks the trials, and first collects the newest one's picture if it is finished.
    fn inner(&self) -> MutexGuard<'_, Inner> {
        let mut inner = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Inner { trials, drawing } = &mut *inner;
        if let (Some(trial), Some((child, temporary))) = (trials.front_mut(), drawing.as_mut())
            && let Some(ending) = child.ending()
        {
            match ending.and_then(|()| read(&temporary.path().join("trial.png"))) {
                Ok(png) => trial.png = png,
                Err(error) => trial.error = Some(error),
            }
            trial.drawing = false;
            *drawing = None;
        }
        inner
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).map_err(|error: io::Error| Error::reading(path, &error))
}

/// The flags that make `sample` draw as the run's own samples are drawn.
fn flags(config: &TrainConfig, request: &TrialRequest) -> Vec<OsString> {
    let hardware = &config.hardware;
    let trigger = config.trigger.as_deref().unwrap_or("[trigger]");
    let size = |bytes: u64| format!("{}KiB", bytes >> 10);
    // An edit has the shape of its first reference.
    let sizing = if request.references.is_empty() { "size" } else { "reference-resolution" };
    let settings = [
        ("prompt", Some(request.prompt.replace("[trigger]", trigger))),
        ("seed", Some(request.seed.map_or(config.seed, u64::from).to_string())),
        (sizing, config.resolution.map(|side| side.to_string())),
        ("device", hardware.device.map(String::from)),
        ("engine", Some(word(hardware.engine))),
        ("precision", Some(word(hardware.precision))),
        ("vram", hardware.vram.map(size)),
        ("ram", hardware.ram.map(size)),
    ];
    let mut words: Vec<_> =
        settings.into_iter().filter_map(|(name, text)| Some(flag(name, text?))).collect();

    // Each of the model's options has the flag of its own name.
    let options = native::tree(&config.model_options);
    let defaults = native::tree(&ModelOptions::default());
    for (key, value) in options.as_object().into_iter().flatten() {
        let name = key.replace('_', "-");
        words.extend(match (&defaults[key], value) {
            (default, _) if default == value => None,
            // One that is off by default is a switch, and takes no value.
            (Value::Bool(_), _) => Some(format!("--{name}").into()),
            (_, Value::String(text)) => Some(flag(&name, text)),
            _ => Some(flag(&name, value.to_string())),
        });
    }
    words
}

/// In one word, so that no value can pass for a flag.
fn flag(name: &str, value: impl Into<OsString>) -> OsString {
    OsString::from_iter([format!("--{name}=").into(), value.into()])
}
