//! Our own TOML, which is [`TrainConfig`]'s fields under their own names.

use std::collections::BTreeMap;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::reports::SamplePrompt;
use super::train::TrainConfig;
use super::{aliases, marks, spelling, walk};
use crate::error::{Error, Result};

const VERSION_KEY: &str = "lorakiln_config_version";
const VERSION: u64 = 1;

/// Whether a file's top has a setting that is ours and not kohya's.
pub fn recognizes(file: &Map<String, Value>) -> bool {
    let mut file = file.clone();
    // Reading the file reports a setting that is there under both of its names.
    aliases::rename("", &mut file).ok();
    let known = tree(&TrainConfig::new("", "", ""));
    let is_ours = |(key, value): (&String, &Value)| match (known.get(key), value) {
        (Some(Value::Object(group)), Value::Object(given)) => {
            given.keys().any(|key| group.contains_key(key) && key != "caption_extension")
        }
        (known, _) => {
            known.is_some_and(|_| !value.is_object())
                && !["resolution", "seed", "learning_rate", "sample_prompts", "optimizer"]
                    .contains(&&**key)
        }
    };
    file.contains_key(VERSION_KEY) || file.iter().any(is_ours)
}

pub fn read(mut file: Map<String, Value>) -> Result<TrainConfig> {
    if file.remove(VERSION_KEY).is_some_and(|version| version.as_u64() != Some(VERSION)) {
        return Err(Error::input("it was written by a newer lorakiln", "use that version"));
    }
    aliases::rename("", &mut file)?;
    let folders = file.remove("folders");
    let prompts =
        file.get_mut("samples").and_then(|samples| samples.as_object_mut()?.remove("prompts"));
    let has_rate = file.contains_key("learning_rate");
    let mut config = fill(TrainConfig::new("", "", ""), file)?;
    if !has_rate {
        config.learning_rate = config.default_learning_rate();
    }
    config.folders = each(folders, "folders", &config.pictures)?;
    config.samples.prompts = each(prompts, "samples.prompts", &SamplePrompt::default())?;
    Ok(config)
}

/// Applies `KEY=VALUE`. A key under `pictures` holds for every folder.
pub fn set(config: TrainConfig, setting: &str) -> Result<TrainConfig> {
    let Some((key, text)) = setting.split_once('=') else {
        return Err(Error::input(
            format!("--set `{setting}` has no value"),
            "write it as KEY=VALUE",
        ));
    };
    let value = toml::from_str::<Value>(&format!("value = {text}"));
    let value = value.map_or_else(|_| text.into(), |mut all| all["value"].take());
    // The value may be a table, with earlier names in it.
    let mut assignment = Map::from_iter([(key.trim().into(), value)]);
    aliases::rename("", &mut assignment)?;
    let (key, value) = assignment.into_iter().next().expect("it has one entry");
    let key = key.as_str();
    let had_default_rate = config.learning_rate == config.default_learning_rate();
    let mut config = put(&config, key, &value)?;
    if ["optimizer.kind", "full"].contains(&key) && had_default_rate {
        config.learning_rate = config.default_learning_rate();
    }
    if let Some(key) = key.strip_prefix("pictures.") {
        config.folders =
            config.folders.iter().map(|folder| put(folder, key, &value)).collect::<Result<_>>()?;
    }
    Ok(config)
}

/// Every setting that has a value.
pub fn print(config: &TrainConfig) -> String {
    let mut all = tree(config);
    all[VERSION_KEY] = VERSION.into();
    // It is only there to be told to the user.
    all["accumulated"].take();
    let text = as_toml(all).and_then(|all| toml::to_string(&all).ok());
    text.expect("settings are a table of plain values")
}

/// Whether `text` is what [`print`] gives for `config`, or gave when its keys had earlier names.
pub fn is_printed(text: &str, config: &TrainConfig) -> bool {
    let Ok(table) = text.parse::<toml::Table>() else { return false };
    let present = |text: &str| {
        let mut table = toml::from_str(text).ok()?;
        aliases::rename("", &mut table).ok().map(|()| table)
    };
    table.to_string() == text && present(text) == present(&print(config))
}

/// Each setting of `config` that may change what a run learns, by its dotted key, with its value as
/// JSON. The text is empty for one that is as in `default`.
pub fn learned<T: Serialize>(config: &T, default: &T) -> BTreeMap<String, String> {
    let exempt = walk::marked(config, marks::NOT_LEARNED);
    let [values, defaults] = [config, default]
        .map(|all| leaves("", tree(all), &|key| exempt.iter().any(|exempt| exempt == key)));
    let text = |(key, value): (String, Value)| {
        let text =
            if defaults.get(&key) == Some(&value) { String::new() } else { value.to_string() };
        (key, text)
    };
    values.into_iter().filter(|(key, _)| !exempt.contains(key)).map(text).collect()
}

fn each<T: Clone + Serialize + DeserializeOwned>(
    list: Option<Value>,
    key: &str,
    usual: &T,
) -> Result<Vec<T>> {
    let tables = serde_json::from_value::<Vec<Map<_, _>>>(list.unwrap_or(Value::Array(Vec::new())));
    let tables = tables.map_err(|_| {
        Error::input(
            format!("`{key}` is not a list of tables"),
            format!("start each with [[{key}]]"),
        )
    })?;
    tables.into_iter().map(|table| fill(usual.clone(), table)).collect()
}

fn fill<T: Serialize + DeserializeOwned>(usual: T, table: Map<String, Value>) -> Result<T> {
    // A path that is not Unicode is a table too.
    let known = tree(&usual);
    let is_whole = |key: &str| {
        known.pointer(&pointer(key)).is_some_and(|own| own.as_object().is_none_or(Map::is_empty))
    };
    leaves("", table.into(), &is_whole)
        .iter()
        .try_fold(usual, |all, (key, value)| put(&all, key, value))
}

/// An empty text unsets, and a number or a truth may be written as a text.
fn put<T: Serialize + DeserializeOwned>(all: &T, key: &str, value: &Value) -> Result<T> {
    let mut tree = tree(all);
    if tree.pointer(&pointer(key)).is_none_or(|own| {
        own.as_object().is_some_and(|group| !group.is_empty()) && !value.is_object()
    }) {
        let known = leaves("", tree, &|_| false);
        let guess = spelling::nearest(key, known.keys().map(String::as_str));
        let remedy = guess.map_or("docs/settings.md lists them".into(), |guess| {
            format!("did you mean `{guess}`?")
        });
        return Err(Error::input(format!("`{key}` is not a setting"), remedy));
    }
    let earlier = tree.pointer(&pointer(key)).cloned();
    let text = value.as_str().map(str::trim);
    let is_path = walk::marked(all, marks::PATH).iter().any(|path| path == key);
    let tries = match text {
        Some("") => vec![Some(Value::Null), earlier],
        Some(text) if is_path => vec![spelling::path(text).to_str().map(Value::from)],
        Some(text) => vec![Some(value.clone()), serde_json::from_str(&text.to_lowercase()).ok()],
        None => {
            vec![Some(value.clone()), Some(value.to_string().into()).filter(|_| value.is_number())]
        }
    };
    let mut cause = None;
    for value in tries.into_iter().flatten() {
        *tree.pointer_mut(&pointer(key)).expect("the key is known") = value;
        match T::deserialize(&tree) {
            Ok(all) => return Ok(all),
            Err(error) => cause = cause.or(Some(error.to_string())),
        }
    }
    Err(Error::input(
        format!("`{key}` cannot be {value}: {}", cause.unwrap_or_default()),
        "see docs/settings.md",
    ))
}

pub fn pointer(key: &str) -> String {
    format!("/{}", key.replace('.', "/"))
}

/// Through text, so that an f32 keeps its short spelling.
pub fn tree(all: &impl Serialize) -> Value {
    serde_json::to_string(all)
        .and_then(|text| serde_json::from_str(&text))
        .expect("settings are plain data")
}

fn leaves(key: &str, value: Value, is_whole: &dyn Fn(&str) -> bool) -> BTreeMap<String, Value> {
    match value {
        Value::Object(table) if key.is_empty() || !is_whole(key) => {
            let inner = |(name, value)| {
                leaves(format!("{key}.{name}").trim_start_matches('.'), value, is_whole)
            };
            table.into_iter().flat_map(inner).collect()
        }
        value => [(key.into(), value)].into(),
    }
}

/// TOML has no null, and no number as large as some seeds. An empty text stands for "none" where a
/// folder would otherwise inherit.
fn as_toml(value: Value) -> Option<toml::Value> {
    Some(match value {
        Value::Null => return None,
        Value::Bool(truth) => truth.into(),
        Value::Number(number) if number.is_f64() => number.as_f64()?.into(),
        Value::Number(number) => {
            number.as_i64().map_or_else(|| number.to_string().into(), Into::into)
        }
        Value::String(text) => text.into(),
        Value::Array(list) => toml::Value::Array(list.into_iter().filter_map(as_toml).collect()),
        Value::Object(mut table) => {
            let inherited =
                table.get("pictures").and_then(Value::as_object).cloned().unwrap_or_default();
            let folders =
                table.get_mut("folders").and_then(Value::as_array_mut).into_iter().flatten();
            for (key, own) in folders.filter_map(Value::as_object_mut).flatten() {
                if own.is_null() && inherited.get(key).is_some_and(|usual| !usual.is_null()) {
                    *own = "".into();
                }
            }
            toml::Value::Table(
                table.into_iter().filter_map(|(key, own)| Some((key, as_toml(own)?))).collect(),
            )
        }
    })
}
