//! Fills a form from the demo, from a config file or from a run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::Value;

use super::fields::Field;
use super::{CREATE_FOLDER, Form, Forms, SET, Typed, size, tables};
use crate::commands::demo;
use crate::config::schema::Kind;
use crate::config::{BaseLora, Sources, TrainConfig, native, spelling, walk};
use crate::error::Result;
use crate::files;
use crate::hardware::Hardware;
use crate::serve::folders::Folders;
use crate::serve::http::HttpResult;
use crate::serve::preview::collect_notices;
use crate::serve::runs::is_name_free;

/// `--from-lora` refuses these flags, though a config may have their keys beside it.
const OF_A_NEW_LORA: [&str; 3] = ["rank", "alpha", "preset"];

#[derive(Serialize)]
pub struct Filled {
    form: Form,
    notices: Vec<String>,
}

impl Forms {
    /// Unpacks the demo in the first folder, and gives its run a name that is free.
    pub fn of_demo(&self) -> HttpResult<Form> {
        let folder = self.folders.confine_all("lorakiln-demo")?;
        let mut config = demo::prepare(&folder, &Hardware::default())?;
        config.out = free_name(&config.out);
        config.held_out.fraction = 0.1;
        config.save_every = Some(50);
        config.sample_every = Some(50);
        config.sample_prompts = demo::PROMPTS.map(Into::into).into();
        Ok(self.fill(config).form)
    }

    /// The settings of any config that `train` reads, less those of another trainer to `ignore`.
    pub fn of_config(&self, path: &str, ignore: &[String]) -> HttpResult<Filled> {
        let path = self.folders.confine(spelling::path(path))?;
        let sources = Sources { file: Some(&path), ignore, ..Sources::default() };
        let (config, notices) =
            collect_notices(|report| self.folders.guarding(|| sources.read(report)));
        let starts = [self.folders.first(), files::folder(&path)];
        let found = |path: PathBuf| {
            let mut places = starts.iter().map(|start| start.join(&path));
            let is_there = |place: &PathBuf| self.folders.holds(place) && place.exists();
            places.find(is_there).filter(|_| path != PathBuf::new()).unwrap_or(path)
        };
        let filled = self.fill(walk::with_paths(&config?, found));
        Ok(Filled { notices: [notices, filled.notices].concat(), ..filled })
    }

    /// The settings of a run that was started in `folder`, under a name that is free.
    pub fn of_run(&self, config: &TrainConfig, folder: &Path) -> Filled {
        let config = Folders::absolute(config, folder);
        self.fill(TrainConfig { out: free_name(&config.out), ..config })
    }

    /// A form that reads as `config`. What its fields cannot say goes under `set`.
    fn fill(&self, mut config: TrainConfig) -> Filled {
        name_first_folder(&mut config);
        let learning_rate = config.default_learning_rate();
        let usual = native::tree(&TrainConfig { learning_rate, ..TrainConfig::new("", "", "") });
        let wanted = native::tree(&config);
        let mut form = Form::default();
        for field in &self.fields {
            let Some(key) = field.key.as_deref().filter(|key| *key != CREATE_FOLDER) else {
                continue;
            };
            let [usual, wanted] = [&usual, &wanted].map(|tree| tree.pointer(&native::pointer(key)));
            let is_refused = config.adapter.from.is_some() && OF_A_NEW_LORA.contains(&&*field.name);
            let value = wanted.filter(|_| wanted != usual && !is_refused);
            let typed = value.and_then(|value| typed(field, value, &config));
            form.0.extend(typed.map(|typed| (field.name.clone(), typed)));
        }

        let assign = |(key, value): (String, Value)| format!("{key}={}", tables::literal(&value));
        // A form that cannot be read shows why at its field.
        let mut rest = self.differences(&form, &config).unwrap_or_default();
        rest.retain(|key, _| {
            self.fields.iter().all(|field| field.kind != Kind::Tables || field.name != *key)
        });
        if !rest.is_empty() {
            form.0.insert(SET.into(), Typed::Texts(rest.into_iter().map(assign).collect()));
        }
        let lost = self.differences(&form, &config).unwrap_or_default().into_keys();
        let notice = |key| format!("the form cannot hold `{key}` as it is written; check it");
        Filled { notices: lost.map(notice).collect(), form }
    }

    /// The values of `config` that `form` does not give.
    fn differences(&self, form: &Form, config: &TrainConfig) -> Result<BTreeMap<String, Value>> {
        let given = native::tree(&self.parse(form)?.0);
        let wanted = native::tree(config);
        let keys = self.fields.iter().filter_map(|field| field.key.as_ref());
        let differs = |key: &String| {
            let [given, wanted] = [&given, &wanted].map(|tree| tree.pointer(&native::pointer(key)));
            let value = wanted.filter(|_| given != wanted && key != CREATE_FOLDER)?;
            Some((key.clone(), value.clone()))
        };
        Ok(keys.filter_map(differs).collect())
    }
}

/// `value` as it is typed in `field`, unless it has a line break, which no field can hold.
fn typed(field: &Field, value: &Value, config: &TrainConfig) -> Option<Typed> {
    let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let lora = |BaseLora { file, strength }: &BaseLora| format!("{}:{strength}", file.display());
    let entry = |(key, text)| format!("{key}={}", tables::literal(text));
    let typed = match value {
        Value::Null => return None,
        _ if field.kind == Kind::Tables => Typed::Texts(tables::lines(config, &field.name)),
        _ if field.name == "base-lora" => {
            Typed::Texts(config.base_loras.iter().map(lora).collect())
        }
        Value::Bool(is_on) if field.kind == Kind::Switch => Typed::Switch(*is_on),
        Value::Number(bytes) if ["vram", "ram"].contains(&&*field.name) => {
            Typed::Text(size(bytes.as_u64()?))
        }
        Value::Object(entries) => Typed::Texts(entries.iter().map(entry).collect()),
        Value::Array(list) if field.is_list => Typed::Texts(list.iter().map(plain).collect()),
        value => Typed::Text(plain(value)),
    };
    let texts = match &typed {
        Typed::Text(text) => std::slice::from_ref(text),
        Typed::Texts(texts) => texts,
        _ => &[],
    };
    texts.iter().all(|text| !text.contains(['\r', '\n'])).then_some(typed)
}

/// Other trainers' configs list all their folders. The first becomes the picture folder, if the run
/// stays the same.
fn name_first_folder(config: &mut TrainConfig) {
    if config.data != PathBuf::new() || config.folders.is_empty() {
        return;
    }
    let mut named = config.clone();
    named.pictures = named.folders.remove(0);
    named.data = std::mem::take(&mut named.pictures.folder);
    if !named.pictures.regularization && named.all_pictures() == config.all_pictures() {
        *config = named;
    }
}

/// `out`, or else that with the first number after its name that no run has.
fn free_name(out: &Path) -> PathBuf {
    let name = files::run::without_old(&out.file_name().unwrap_or_default().to_string_lossy());
    let stem = name.strip_suffix(".safetensors");
    let ending = if stem.is_some() { ".safetensors" } else { "" };
    let stem = stem.unwrap_or(&name);
    let numbered = stem.rsplit_once('-').filter(|(_, end)| end.len() < 3);
    let parts = numbered.and_then(|(start, end)| Some((start, end.parse::<usize>().ok()?)));
    let (start, last) = parts.unwrap_or((stem, 1));
    let numbered = (last + 1..).map(|n| out.with_file_name(format!("{start}-{n}{ending}")));
    let mut names = [out.to_owned()].into_iter().chain(numbered);
    names.find(|out| is_name_free(out)).expect("numbers do not run out")
}
