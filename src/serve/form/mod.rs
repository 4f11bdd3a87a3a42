//! The page's form, which is flags of `lorakiln train` and keys of its config, under their own names.
//!
//! The command line's own parser reads it, so the command that the page shows is the run it starts.

mod fault;
pub mod fields;
mod filling;
mod tables;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use self::fields::Field;
use super::folders::Folders;
use super::http::HttpResult;
use crate::config::schema::Kind;
use crate::config::{BaseLora, TrainConfig, spelling, word};
use crate::error::{Error, Result};
use crate::files;
use crate::hardware::{Engine, Hardware, Precision};

/// The flag that takes any `KEY=VALUE`.
const SET: &str = "set";
const CREATE_FOLDER: &str = "saving.create_folder";
/// The starts of the keys whose paths may be Hugging Face ids.
const OF_WEIGHTS: [&str; 3] = ["model", "base_loras", "samples.score_model"];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Form(BTreeMap<String, Typed>);

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "a flag's value is not a text, a number, a truth or a list of texts")]
enum Typed {
    Switch(bool),
    Number(serde_json::Number),
    Text(String),
    Texts(Vec<String>),
}

pub struct Forms {
    pub fields: Vec<Field>,
    /// The server's own hardware flags.
    pub defaults: Form,
    folders: Folders,
    parse: fn(&[String]) -> Result<TrainConfig>,
}

/// A form that has been parsed. Its paths are absolute or Hugging Face ids, and may not exist.
pub struct ParsedForm {
    pub config: TrainConfig,
    pub command: String,
}

impl Forms {
    pub fn new(
        hardware: &Hardware,
        train: &clap::Command,
        parse: fn(&[String]) -> Result<TrainConfig>,
        folders: Folders,
    ) -> Self {
        let flags = [
            ("device", hardware.choice().map(String::from)),
            ("engine", (hardware.engine != Engine::Auto).then(|| word(hardware.engine))),
            (
                "precision",
                (hardware.precision != Precision::Auto).then(|| word(hardware.precision)),
            ),
            ("vram", hardware.vram.map(size)),
            ("ram", hardware.ram.map(size)),
        ];
        let flags =
            flags.into_iter().filter_map(|(flag, text)| Some((flag.into(), Typed::Text(text?))));
        Self { fields: fields::all(train), defaults: Form(flags.collect()), folders, parse }
    }

    /// A refusal names the field that is at fault.
    pub fn read(&self, form: &Form) -> HttpResult<ParsedForm> {
        let read = || {
            let (config, words) = self.parse(&self.located(form)?)?;
            let config = Folders::absolute(&config, self.folders.first());
            self.folders.confine_run(&config, self.folders.first())?;
            let quoted = words.iter().map(|word| quote(word)).collect::<Result<Vec<_>>>()?;
            Ok(ParsedForm { config, command: format!("lorakiln {}", quoted.join(" ")) })
        };
        read().map_err(|refusal| self.placed(form, refusal))
    }

    /// `form` with the server's defaults, and with each path absolute and within the named folders.
    fn located(&self, form: &Form) -> HttpResult<Form> {
        let names = || self.fields.iter().map(|field| &*field.name);
        if let Some(other) = form.0.keys().find(|key| names().all(|name| name != *key)) {
            let remedy = spelling::nearest(other, names())
                .map_or("/api/setup lists them".into(), |guess| format!("did you mean `{guess}`?"));
            let message = format!("`{other}` is not a flag that the page takes");
            return Err(Error::input(message, remedy).into());
        }

        let mut located = form.clone();
        for field in &self.fields {
            let texts = form.texts(field);
            if field.kind == Kind::Path {
                let paths = texts.iter().map(|text| self.locate(field, text));
                located.put(field, paths.collect::<HttpResult<_>>()?);
            } else if texts.is_empty() && self.defaults.0.contains_key(&field.name) {
                located.put(field, self.defaults.texts(field));
            }
        }
        let outs = self.fields.iter().filter(|field| field.name == "out");
        let mut outs = outs.flat_map(|field| located.texts(field));
        if outs.any(|out| !files::folder(Path::new(&out)).exists()) {
            located.0.insert(CREATE_FOLDER.into(), Typed::Switch(true));
        }
        Ok(located)
    }

    /// The absolute path that `text` means, or for weights the Hugging Face id that it is.
    fn locate(&self, field: &Field, text: &str) -> HttpResult<String> {
        let path = spelling::path(text);
        let key = field.key.as_deref().unwrap_or_default();
        let file: PathBuf = BaseLora::parse(path.clone()).map_or(path.clone(), |lora| lora.file);
        let is_id = OF_WEIGHTS.iter().any(|start| key.starts_with(start))
            && Folders::is_hub_id(&file, self.folders.first());
        Ok(if is_id { path } else { self.folders.confine(path)? }.display().to_string())
    }

    /// The run of `form`, and the words of its command. No file is read outside the named folders.
    fn parse(&self, form: &Form) -> Result<(TrainConfig, Vec<String>)> {
        let parse = |words: &[String]| self.folders.guarding(|| (self.parse)(words));
        let mut words = vec!["train".to_owned()];
        let (lists, plain): (Vec<_>, Vec<_>) =
            self.fields.iter().partition(|field| field.kind == Kind::Tables);
        let (any, plain): (Vec<_>, Vec<_>) = plain.into_iter().partition(|field| field.name == SET);
        for field in plain.into_iter().chain(any) {
            words.extend(form.texts(field).into_iter().flat_map(|text| spell(field, text)));
        }

        // A list's entries follow those that the flags have made, and may inherit from them.
        let config = parse(&words)?;
        let len = words.len();
        for field in lists {
            let assignment = tables::assignment(&config, &field.name, &form.texts(field))?;
            words.extend(assignment.into_iter().flat_map(|text| [format!("--{SET}"), text]));
        }
        Ok((if words.len() == len { config } else { parse(&words)? }, words))
    }
}

impl Form {
    /// A field's values, but for blank ones. A switch that is on has one.
    fn texts(&self, field: &Field) -> Vec<String> {
        let all = match self.0.get(&field.name) {
            None => Vec::new(),
            Some(Typed::Switch(false)) if !field.choices.contains(&"false".into()) => Vec::new(),
            Some(Typed::Switch(is_on)) => vec![is_on.to_string()],
            Some(Typed::Number(number)) => vec![number.to_string()],
            Some(Typed::Text(text)) => vec![text.clone()],
            Some(Typed::Texts(texts)) => texts.clone(),
        };
        // The space in a separator counts.
        let is_exact = field.kind == Kind::Text && !field.is_flag;
        let filled = all.into_iter().filter(|text| !text.trim().is_empty());
        filled.map(|text| if is_exact { text } else { text.trim().into() }).collect()
    }

    fn put(&mut self, field: &Field, texts: Vec<String>) {
        self.0.insert(field.name.clone(), Typed::Texts(texts));
    }
}

/// The words that give `field` one value.
fn spell(field: &Field, text: String) -> Vec<String> {
    let Field { name, kind, is_flag, needs_equals, .. } = field;
    let assign = |assignment: String| vec![format!("--{SET}"), assignment];
    match kind {
        Kind::Entries => assign(format!("{name}.{text}")),
        Kind::Text | Kind::Path if !is_flag => {
            assign(format!("{name}={}", tables::literal(&text.into())))
        }
        _ if !is_flag => assign(format!("{name}={text}")),
        Kind::Switch if text == "true" => vec![format!("--{name}")],
        _ if text.starts_with('-') || *needs_equals || *kind == Kind::Switch => {
            vec![format!("--{name}={text}")]
        }
        _ => vec![format!("--{name}"), text],
    }
}

/// As `--vram` takes it.
pub fn size(bytes: u64) -> String {
    format!("{}MiB", bytes as f64 / f64::from(1 << 20))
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
