//! The page's form, which is flags of `lorakiln train` under their own names.
//!
//! The command line's own parser reads it, so the command that the page shows is the run it starts.

use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::folders::Folders;
use super::http::HttpResult;
use crate::checkpoint::hub;
use crate::commands::demo;
use crate::config::{BaseLora, TrainConfig, spelling, word};
use crate::error::{Error, Result};
use crate::files;
use crate::hardware::{Engine, Hardware, Precision};

/// Each of these is held to the named folders. No other flag that the page takes names a file.
const PATHS: [&str; 12] = [
    "model",
    "vae",
    "clip-l",
    "t5",
    "t5-tokenizer",
    "text-encoder",
    "tokenizer",
    "base-lora",
    "data",
    "references",
    "sample-reference",
    "out",
];
/// It may be true, false or left to the model, and takes its value only after `=`.
const DISTILLED: &str = "distilled";
const SETTINGS: [&str; 35] = [
    DISTILLED,
    "trigger",
    "caption",
    "resolution",
    "steps",
    "repeats",
    "batch",
    "rank",
    "alpha",
    "adapter",
    "lokr-factor",
    "dora-axis",
    "preset",
    "lr",
    "optimizer",
    "text-lora",
    "flip",
    "shuffle-tags",
    "caption-dropout",
    "caption-lines",
    "held-out",
    "seed",
    "save-every",
    "save-every-epochs",
    "sample-every",
    "sample-every-epochs",
    "sample-prompt",
    "score",
    "quantize",
    "device",
    "engine",
    "precision",
    "vram",
    "ram",
    "fallback",
];

#[derive(Default, Serialize, Deserialize)]
pub struct Form(BTreeMap<String, Field>);

#[derive(Serialize, Deserialize)]
#[serde(untagged, expecting = "a flag's value is not a text, a number, a truth or a list of texts")]
enum Field {
    Switch(bool),
    Number(serde_json::Number),
    Text(String),
    Texts(Vec<String>),
}

pub struct Forms {
    /// The server's own hardware flags.
    defaults: Form,
    parse: fn(&[String]) -> Result<TrainConfig>,
}

/// A form that has been parsed. Its paths are absolute, and may not exist.
pub struct ParsedForm {
    pub config: TrainConfig,
    pub command: String,
}

impl Forms {
    pub fn new(hardware: &Hardware, parse: fn(&[String]) -> Result<TrainConfig>) -> Self {
        let size = |bytes: u64| format!("{}MiB", bytes as f64 / f64::from(1 << 20));
        let flags = [
            ("device", hardware.device.map(String::from)),
            ("engine", (hardware.engine != Engine::Auto).then(|| word(hardware.engine))),
            (
                "precision",
                (hardware.precision != Precision::Auto).then(|| word(hardware.precision)),
            ),
            ("vram", hardware.vram.map(size)),
            ("ram", hardware.ram.map(size)),
        ];
        let flags =
            flags.into_iter().filter_map(|(flag, text)| Some((flag.into(), Field::Text(text?))));
        Self { defaults: Form(flags.collect()), parse }
    }

    pub fn defaults(&self) -> &Form {
        &self.defaults
    }

    pub fn read(&self, form: &Form, folders: &Folders) -> HttpResult<ParsedForm> {
        let flags = || PATHS.into_iter().chain(SETTINGS);
        if let Some(other) = form.0.keys().find(|key| flags().all(|flag| flag != *key)) {
            let remedy = spelling::nearest(other, flags())
                .map_or("docs/web.md lists them".into(), |guess| {
                    format!("did you mean `{guess}`?")
                });
            return Err(Error::input(
                format!("`{other}` is not a flag that the page takes"),
                remedy,
            )
            .into());
        }

        let mut words = vec!["train".to_owned()];
        for flag in flags() {
            match form.0.get(flag) {
                Some(Field::Switch(true)) => words.push(format!("--{flag}")),
                Some(Field::Switch(false)) if flag == DISTILLED => {
                    words.push(format!("--{flag}=false"))
                }
                _ => (),
            }
            let given = form.texts(flag);
            let texts = if given.is_empty() { self.defaults.texts(flag) } else { given };
            for mut text in texts {
                if PATHS.contains(&flag) {
                    text = locate(flag, &text, folders)?;
                }
                if flag == "out" && !files::folder(Path::new(&text)).exists() {
                    words.extend(["--set".into(), "saving.create_folder=true".into()]);
                }
                match text.starts_with('-') || flag == DISTILLED {
                    true => words.push(format!("--{flag}={text}")),
                    false => words.extend([format!("--{flag}"), text]),
                }
            }
        }

        let config = (self.parse)(&words)?;
        let quoted = words.iter().map(|word| quote(word)).collect::<Result<Vec<_>>>()?;
        folders.confine_run(&config, folders.first())?;
        Ok(ParsedForm { config, command: format!("lorakiln {}", quoted.join(" ")) })
    }
}

impl Form {
    /// Unpacks the demo in the first folder, and gives its run a name that is free.
    pub fn of_demo(folders: &Folders) -> HttpResult<Self> {
        let config = demo::prepare(&folders.confine_all("lorakiln-demo")?, &Hardware::default())?;
        let numbered = (2..).map(|n| files::beside(&config.out, &format!("-{n}.safetensors")));
        let is_free = |out: &std::path::PathBuf| {
            !out.exists()
                && [".journal", ".state"].iter().all(|ending| !files::beside(out, ending).exists())
        };
        let out = [config.out.clone()].into_iter().chain(numbered).find(is_free);

        let texts = [
            ("model", config.model.display().to_string()),
            ("data", config.data.display().to_string()),
            ("out", out.expect("numbers do not run out").display().to_string()),
            ("steps", config.steps.map(|steps| steps.to_string()).unwrap_or_default()),
            ("batch", config.batch.to_string()),
            ("rank", config.rank.to_string()),
            ("lr", config.learning_rate.to_string()),
            ("held-out", "0.1".into()),
            ("save-every", "50".into()),
            ("sample-every", "50".into()),
        ];
        let prompts = ("sample-prompt".into(), Field::Texts(demo::PROMPTS.map(Into::into).into()));
        let fields = texts.into_iter().map(|(flag, text)| (flag.into(), Field::Text(text)));
        Ok(Self(fields.chain([prompts]).collect()))
    }

    /// A flag's values, but for blank ones.
    fn texts(&self, flag: &str) -> Vec<String> {
        let all = match self.0.get(flag) {
            None | Some(Field::Switch(_)) => Vec::new(),
            Some(Field::Number(number)) => vec![number.to_string()],
            Some(Field::Text(text)) => vec![text.clone()],
            Some(Field::Texts(texts)) => texts.clone(),
        };
        all.iter().map(|text| text.trim().to_owned()).filter(|text| !text.is_empty()).collect()
    }
}

/// The absolute path that `text` means, or for weights the Hugging Face id that it is.
fn locate(flag: &str, text: &str, folders: &Folders) -> HttpResult<String> {
    let path = spelling::path(text);
    let is_here = path.iter().take(1).any(|first| folders.first().join(first).exists());
    if !is_here && is_hub_id(flag, &path) {
        return Ok(path.display().to_string());
    }
    let absolute = folders.confine(&path)?;
    // The command line would read a dataset's TOML, which names further files.
    if flag == "data" && absolute.is_file() {
        return Err(
            Error::file(&absolute, "is a file", "give the folder that holds the pictures").into()
        );
    }
    Ok(absolute.display().to_string())
}

fn is_hub_id(flag: &str, path: &Path) -> bool {
    match flag {
        "model" | "text-encoder" => hub::id(path).is_some(),
        "base-lora" => {
            BaseLora::parse(path.into()).is_ok_and(|lora| hub::lora_id(&lora.file).is_some())
        }
        _ => false,
    }
}

/// For a POSIX shell, or on Windows for PowerShell.
fn quote(word: &str) -> Result<String> {
    let posix = shlex::try_quote(word)
        .map_err(|_| Error::input("a setting holds a NUL character", "take it out"))?;
    let is_plain = word.chars().all(|c| c.is_alphanumeric() || r"-_.:=\/".contains(c));
    Ok(match cfg!(windows) {
        _ if is_plain && !word.contains('\\') => word.into(),
        true if is_plain => word.into(),
        true => format!("'{}'", word.replace('\'', "''")),
        false => posix.into(),
    })
}
