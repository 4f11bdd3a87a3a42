//! The tasks that come before a run: fetching its model, measuring its device, and captioning and
//! vetting its pictures.

use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::Site;
use super::folders::Folders;
use super::form::Form;
use super::http::{HttpResult, Refusal};
use super::pictures;
use super::tasks::Kind;
use super::work::{Words, Work, base_lora_flags, flag, flags, hardware_flags, model_flags};
use crate::config::{TrainConfig, native, spelling};
use crate::error::{Error, Result};
use crate::files;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Request {
    kind: Kind,
    form: Form,
    #[serde(default)]
    captions: Captions,
}

/// The flags of `caption`.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Captions {
    model: Option<String>,
    prompt: Option<String>,
    tags: bool,
    overwrite: bool,
}

pub fn start(site: &Site, Request { kind, form, captions }: Request) -> HttpResult<u64> {
    let config = site.forms.read(&form)?.config;
    let hardware = hardware_flags(&config.hardware);
    let (subject, commands) = match kind {
        Kind::Download => {
            let model = model_flags(&config.model, &config.model_options);
            let words = [vec!["download".into()], model, base_lora_flags(&config.base_loras)];
            (config.model.display().to_string(), vec![words.concat()])
        }
        Kind::Measure => (String::new(), vec![[vec!["doctor".into()], hardware].concat()]),
        Kind::Caption => {
            let options = [captions.flags(&site.folders)?, hardware].concat();
            (pictures::subject(&config), caption(&config, &options)?)
        }
        Kind::Vet => (pictures::subject(&config), Vec::new()),
        Kind::Grid | Kind::Export => return Err(Refusal::missing("route")),
    };
    site.tasks.start(kind, subject, None, || {
        Work::start(site.folders.first(), |scratch| match kind {
            Kind::Vet => vet(config, &scratch.join("vet.toml")).map(|words| vec![words]),
            _ => Ok(commands),
        })
    })
}

impl Captions {
    fn flags(self, folders: &Folders) -> HttpResult<Words> {
        let mut words = flags([("prompt", self.prompt)]);
        if let Some(model) = self.model.map(|text| spelling::path(&text)) {
            let is_id = Folders::is_hub_id(&model, folders.first());
            words.push(flag("model", if is_id { model } else { folders.confine_all(model)? }));
        }
        let switches = [("--tags", self.tags), ("--overwrite", self.overwrite)];
        words.extend(switches.iter().filter(|(_, is_on)| *is_on).map(|(word, _)| word.into()));
        Ok(words)
    }
}

/// A command for each folder. The run adds the trigger, so the captions are written without it.
fn caption(config: &TrainConfig, options: &Words) -> Result<Vec<Words>> {
    let folders = pictures::folders(config);
    if folders.is_empty() {
        return Err(Error::input("no pictures are named", "add --data with their folder"));
    }
    let command = |folder: PathBuf| [vec!["caption".into(), folder.into()], options.clone()];
    Ok(folders.into_iter().map(|folder| command(folder).concat()).collect())
}

fn vet(mut config: TrainConfig, file: &Path) -> Result<Words> {
    config.held_out.fraction = 0.0;
    files::write(file, native::print(&config).as_bytes())?;
    Ok(vec!["data".into(), file.into(), "--vet".into()])
}
