//! Prompts that are tried with a run's saves, each by a `lorakiln sample`. They last as long as the server.

use std::collections::VecDeque;
use std::ffi::OsString;
use std::path::Path;
use std::process::Stdio;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{fs, io};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tempfile::TempDir;

use super::child::Offspring;
use super::folders::Folders;
use super::http::{Answer, Refusal};
use super::runs::Run;
use crate::config::{TrainConfig, check_range, word};
use crate::error::{Error, Result};

/// So many pictures are kept, of all runs.
const MOST: usize = 48;

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Wish {
    prompt: String,
    /// The name of one of the run's saves. `None` is the base model.
    save: Option<String>,
    strength: Option<f32>,
    seed: Option<u32>,
}

#[derive(Clone, Serialize)]
pub struct Trial {
    number: u64,
    #[serde(flatten)]
    wish: Wish,
    step: usize,
    drawing: bool,
    error: Option<Error>,
    #[serde(skip)]
    run: String,
    #[serde(skip)]
    png: Vec<u8>,
}

#[derive(Default)]
pub struct Trials(Mutex<Easel>);

#[derive(Default)]
struct Easel {
    /// The newest is first.
    trials: VecDeque<Trial>,
    /// What is drawing the newest, and where to.
    painter: Option<(Offspring, TempDir)>,
}

impl Trials {
    /// Starts to draw, and gives the trial's number.
    pub fn start(&self, id: &str, run: &Run, wish: Wish, folders: &Folders) -> Answer<u64> {
        let (config, folder) = run.order()?;
        folders.confine_model(config, folder)?;
        check_range("the strength", wish.strength.unwrap_or(1.0), -10.0..=10.0)?;
        if wish.prompt.len() > 4096 || wish.prompt.contains('\0') {
            return Err(Error::input(
                "the prompt is too long, or is not plain text",
                "keep it within 4,096 bytes",
            )
            .into());
        }
        let (mut words, mut model, mut step) = (flags(config, &wish), config.model.clone(), 0);
        if let Some(name) = &wish.save {
            step = run.history.saves.get(name).ok_or_else(|| Refusal::missing("save"))?.0;
            let save = folders.confine_all(run.history.path.with_file_name(name))?;
            if run.history.is_full() {
                model = save;
            } else {
                words.extend([
                    flag("lora", save),
                    flag("strength", wish.strength.unwrap_or(1.0).to_string()),
                ]);
            }
        }
        let mut easel = self.easel();
        if easel.painter.is_some() {
            return Err(Refusal::conflict("another picture is being drawn", "wait for it"));
        }
        let scratch =
            tempfile::tempdir().map_err(|error| Error::writing(&std::env::temp_dir(), error))?;
        words.extend([flag("model", model), flag("out", scratch.path().join("trial.png"))]);
        let painter = Offspring::start(folder, |command| {
            command.arg("sample").args(words).stdout(Stdio::null());
        })?;
        // Numbers go on from the clock, so that a browser never takes an earlier server's picture for one.
        let number = easel.trials.front().map_or_else(super::journal::now, |last| last.number + 1);
        let trial = Trial {
            number,
            wish,
            step,
            drawing: true,
            error: None,
            run: id.into(),
            png: Vec::new(),
        };
        easel.trials.push_front(trial);
        easel.trials.truncate(MOST);
        easel.painter = Some((painter, scratch));
        Ok(number)
    }

    /// Those of one run, without their pictures.
    pub fn of(&self, id: &str) -> Value {
        let easel = self.easel();
        let own: Vec<_> = easel.trials.iter().filter(|trial| trial.run == id).collect();
        serde_json::to_value(own).expect("trials are plain data")
    }

    pub fn picture(&self, id: &str, number: &str) -> Answer<Vec<u8>> {
        let easel = self.easel();
        let trial =
            easel.trials.iter().find(|own| own.run == id && own.number.to_string() == number);
        let png = trial.map(|own| own.png.clone()).filter(|png| !png.is_empty());
        png.ok_or_else(|| Refusal::missing("picture"))
    }

    /// Ends any drawing.
    pub fn abandon(&self) {
        self.easel().painter = None;
    }

    /// With the picture taken in, if it has been drawn by now.
    fn easel(&self) -> MutexGuard<'_, Easel> {
        let mut easel = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let Easel { trials, painter } = &mut *easel;
        if let (Some(trial), Some((child, scratch))) = (trials.front_mut(), painter.as_mut())
            && let Some(ending) = child.ending()
        {
            match ending.and_then(|()| read(&scratch.path().join("trial.png"))) {
                Ok(png) => trial.png = png,
                Err(error) => trial.error = Some(error),
            }
            (trial.drawing, *painter) = (false, None);
        }
        easel
    }
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).map_err(|error: io::Error| Error::reading(path, &error))
}

/// Those of `sample` that draw as the run's own samples are drawn.
fn flags(config: &TrainConfig, wish: &Wish) -> Vec<OsString> {
    let (hardware, trigger) = (&config.hardware, config.trigger.as_deref().unwrap_or("[trigger]"));
    let size = |bytes: u64| format!("{}KiB", bytes >> 10);
    let own = [
        ("prompt", Some(wish.prompt.replace("[trigger]", trigger))),
        ("seed", Some(wish.seed.map_or(config.seed, u64::from).to_string())),
        ("size", config.resolution.map(|side| side.to_string())),
        ("device", hardware.device.map(String::from)),
        ("precision", Some(word(hardware.precision))),
        ("vram", hardware.vram.map(size)),
        ("ram", hardware.ram.map(size)),
    ];
    let mut words: Vec<_> =
        own.into_iter().filter_map(|(name, text)| Some(flag(name, text?))).collect();
    // Each of the model's options has the flag of its own name.
    let options = serde_json::to_value(&config.model_options).expect("settings are plain data");
    for (key, value) in options.as_object().into_iter().flatten() {
        let name = key.replace('_', "-");
        words.extend(match (&*name, value) {
            (_, Value::Null) | ("t5-mask", Value::Bool(false)) => None,
            ("t5-mask", _) => Some("--t5-mask".into()),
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
