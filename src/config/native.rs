//! Reads and prints lorakiln's own config format, whose keys are the fields of [`TrainConfig`].

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::reports::SamplePrompt;
use super::train::TrainConfig;
use super::{aliases, marks, spelling, walk};
use crate::error::{Error, Result};

const VERSION_KEY: &str = "lorakiln_config_version";
const VERSION: u64 = 1;
/// More than there are settings. Each key copies them all, and dotted keys into a list or into
/// `saving.metadata` could be of any number.
const MAX_KEYS: usize = 500;
/// The one setting whose keys are the user's own. They may have dots.
const METADATA: &str = "saving.metadata";
/// Top-level keys that kohya's configs have too.
const SHARED_WITH_KOHYA: [&str; 5] =
    ["resolution", "seed", "learning_rate", "sample_prompts", "optimizer"];

/// Whether a file has a setting that lorakiln has and kohya does not.
pub fn recognizes(file: &Map<String, Value>) -> bool {
    let mut file = file.clone();
    // Reading the file reports a setting that is there under both of its names.
    aliases::rename("", &mut file).ok();

    let known = tree(&TrainConfig::new("", "", ""));
    let is_ours = |(key, value): (&String, &Value)| match (known.get(key), value) {
        (Some(Value::Object(group)), Value::Object(given)) => {
            given.keys().any(|key| group.contains_key(key) && key != "caption_extension")
        }
        (Some(_), _) => !value.is_object() && !SHARED_WITH_KOHYA.contains(&key.as_str()),
        (None, _) => false,
    };
    file.contains_key(VERSION_KEY) || file.iter().any(is_ours)
}

pub fn read(mut file: Map<String, Value>) -> Result<TrainConfig> {
    let is_ours = |version: Value| {
        version.as_u64().or_else(|| version.as_str()?.parse().ok()) == Some(VERSION)
    };
    if !file.remove(VERSION_KEY).is_none_or(is_ours) {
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
    config.folders = fill_each(folders, "folders", &config.pictures)?;
    config.samples.prompts = fill_each(prompts, "samples.prompts", &SamplePrompt::default())?;
    Ok(config)
}

/// Applies `KEY=VALUE`. A key under `pictures` holds for every folder.
pub fn set(mut config: TrainConfig, setting: &str) -> Result<TrainConfig> {
    let Some((key, text)) = setting.split_once('=') else {
        return Err(Error::input(
            format!("--set `{setting}` has no value"),
            "write it as KEY=VALUE",
        ));
    };
    let value = toml::from_str::<Value>(&format!("value = {text}"));
    let value = value.map_or_else(|_| text.into(), |mut table| table["value"].take());
    // An entry such as a version, 1.10, is text however it looks.
    let is_text = metadata_entry(key.trim()).is_some() && !value.is_string();
    let value = if is_text { text.into() } else { value };

    // The value may be a table, with earlier names in it.
    let mut assignment = Map::from_iter([(key.trim().into(), value)]);
    aliases::rename("", &mut assignment)?;
    let (key, value) = assignment.into_iter().next().expect("it has one entry");
    let key = key.as_str();

    let had_default_rate = config.learning_rate == config.default_learning_rate();
    let corrections = std::mem::take(&mut config.corrections);
    let mut config = TrainConfig { corrections, ..put(&config, key, &value)? };
    if ["optimizer.kind", "full"].contains(&key) && had_default_rate {
        config.learning_rate = config.default_learning_rate();
    }
    if key == "adapter.dora" && !config.adapter.dora {
        config.adapter.dora_axis = Default::default();
    }
    if let Some(key) = key.strip_prefix("pictures.") {
        config.folders =
            config.folders.iter().map(|folder| put(folder, key, &value)).collect::<Result<_>>()?;
    }
    Ok(config)
}

/// Every setting that has a value.
pub fn print(config: &TrainConfig) -> String {
    let mut settings = tree(config);
    settings[VERSION_KEY] = VERSION.into();
    // `accumulated` is only reported to the user, and is not a setting to read back.
    settings["accumulated"].take();
    settings["start"].take();
    let text = as_toml(settings).and_then(|table| toml::to_string(&table).ok());
    text.expect("settings are a table of plain values")
}

/// Whether `text` is what [`print`] gives for `config`, or gave when its keys had earlier names.
pub fn is_printed(text: &str, config: &TrainConfig) -> bool {
    let Ok(table) = text.parse::<toml::Table>() else { return false };
    let with_present_keys = |text: &str| {
        let mut table = toml::from_str(text).ok()?;
        aliases::rename("", &mut table).ok().map(|()| table)
    };
    table.to_string() == text && with_present_keys(text) == with_present_keys(&print(config))
}

/// Each setting of `config` that may change what a run learns, by its dotted key, with its value as
/// JSON. The text is empty for one that is as in `default`.
pub fn learned<T: Serialize>(config: &T, default: &T) -> BTreeMap<String, String> {
    let exempt = walk::marked(config, marks::NOT_LEARNED);
    let is_exempt = |key: &str| exempt.iter().any(|exempt_key| exempt_key == key);
    let values = leaves("", tree(config), &is_exempt);
    let defaults = leaves("", tree(default), &is_exempt);

    let mut learned = BTreeMap::new();
    for (key, value) in values {
        if is_exempt(&key) {
            continue;
        }
        let is_default = defaults.get(&key) == Some(&value);
        learned.insert(key, if is_default { String::new() } else { value.to_string() });
    }
    learned
}

/// Reads a list of tables, each of which starts from `default`.
fn fill_each<T: Clone + Serialize + DeserializeOwned>(
    list: Option<Value>,
    key: &str,
    default: &T,
) -> Result<Vec<T>> {
    let tables = serde_json::from_value::<Vec<Map<_, _>>>(list.unwrap_or(Value::Array(Vec::new())));
    let tables = tables.map_err(|_| {
        Error::input(
            format!("`{key}` is not a list of tables"),
            format!("start each with [[{key}]]"),
        )
    })?;
    tables.into_iter().map(|table| fill(default.clone(), table)).collect()
}

/// `default` with each setting of `table` applied to it.
pub fn fill<T: Serialize + DeserializeOwned>(default: T, table: Map<String, Value>) -> Result<T> {
    // The defaults say what is one setting, since a path that is not Unicode is a table too.
    let known = tree(&default);
    let is_leaf = |key: &str| known.pointer(&pointer(key)).is_some_and(|value| !is_group(value));
    let given = leaves("", table.into(), &is_leaf);

    let mut settings = default;
    for (count, (key, value)) in given.iter().enumerate() {
        if count == MAX_KEYS {
            return Err(Error::input(
                format!("it has more than {MAX_KEYS} dotted keys, such as `{key}`"),
                "give each list and table as one value",
            ));
        }
        settings = put(&settings, key, value)?;
    }
    Ok(settings)
}

/// Whether `value` is a table of settings. An empty table, such as `saving.metadata`, is one
/// setting.
fn is_group(value: &Value) -> bool {
    value.as_object().is_some_and(|table| !table.is_empty())
}

/// `settings` with `key` set to `value`. An empty string unsets it, and a number or a boolean may
/// be written as a string.
fn put<T: Serialize + DeserializeOwned>(settings: &T, key: &str, value: &Value) -> Result<T> {
    let mut tree = tree(settings);
    if let Some(Value::Object(entries)) = tree.pointer_mut(&pointer(METADATA))
        && (metadata_entry(key).is_some() || key == METADATA && value.is_object())
    {
        if key == METADATA {
            entries.clear();
        }
        let start = metadata_entry(key).unwrap_or_default();
        for (entry, value) in leaves(start, value.clone(), &|_| false) {
            match value {
                Value::String(text) if text.is_empty() && key != METADATA => entries.remove(&entry),
                Value::String(_) => entries.insert(entry, value),
                _ => entries.insert(entry, value.to_string().into()),
            };
        }
        return Ok(T::deserialize(&tree).expect("only texts were added"));
    }
    let previous = tree.pointer(&pointer(key)).cloned();
    if previous.as_ref().is_none_or(|previous| is_group(previous) && !value.is_object()) {
        let known = leaves("", tree, &|_| false);
        let guess = spelling::nearest(key, known.keys().map(String::as_str));
        let remedy = guess.map_or("docs/settings.md lists them".into(), |guess| {
            format!("did you mean `{guess}`?")
        });
        return Err(Error::input(format!("`{key}` is not a setting"), remedy));
    }

    let text = value.as_str().map(str::trim);
    let has_mark = |mark| walk::marked(settings, mark).iter().any(|marked| marked == key);
    let is_path = has_mark(marks::PATH);
    let candidates = match text {
        Some("") => vec![Some(Value::Null), previous],
        _ if has_mark(marks::PATH_LIST) => vec![Some(respelled(value))],
        Some(text) if is_path => vec![spelling::path(text).to_str().map(Value::from)],
        Some(text) => vec![Some(value.clone()), serde_json::from_str(&text.to_lowercase()).ok()],
        None => {
            vec![Some(value.clone()), Some(value.to_string().into()).filter(|_| value.is_number())]
        }
    };

    let mut cause = None;
    for candidate in candidates.into_iter().flatten() {
        *tree.pointer_mut(&pointer(key)).expect("the key is known") = candidate;
        match T::deserialize(&tree) {
            Ok(settings) => return Ok(settings),
            Err(error) => cause = cause.or(Some(error.to_string())),
        }
    }
    Err(Error::input(
        format!("`{key}` cannot be {value}: {}", cause.unwrap_or_default()),
        "see docs/settings.md",
    ))
}

/// The entry of the metadata that a dotted key names.
fn metadata_entry(key: &str) -> Option<&str> {
    let entry = key.strip_prefix(METADATA)?.strip_prefix('.')?.trim_matches(['"', '\'']);
    (!entry.is_empty()).then_some(entry)
}

/// A path, or a list of them, as this system spells it.
fn respelled(paths: &Value) -> Value {
    match paths {
        Value::Array(list) => list.iter().map(respelled).collect(),
        Value::String(text) => spelling::path(text).to_str().into(),
        Value::Number(name) => name.to_string().into(),
        other => other.clone(),
    }
}

/// The JSON pointer of a dotted key.
pub fn pointer(key: &str) -> String {
    format!("/{}", key.replace('.', "/"))
}

/// `settings` as JSON. It goes through text, so that an f32 keeps its short spelling.
pub fn tree(settings: &impl Serialize) -> Value {
    serde_json::to_string(settings)
        .and_then(|text| serde_json::from_str(&text))
        .expect("settings are plain data")
}

/// Flattens nested tables to dotted keys. A table whose key `is_leaf` stays whole.
fn leaves(key: &str, value: Value, is_leaf: &dyn Fn(&str) -> bool) -> BTreeMap<String, Value> {
    match value {
        Value::Object(table) if key.is_empty() || !is_leaf(key) => {
            let inner = |(name, value)| {
                leaves(format!("{key}.{name}").trim_start_matches('.'), value, is_leaf)
            };
            table.into_iter().flat_map(inner).collect()
        }
        value => [(key.into(), value)].into(),
    }
}

/// TOML has no null, so those are left out. A seed that is too large for it becomes a string.
fn as_toml(value: Value) -> Option<toml::Value> {
    Some(match value {
        Value::Null => return None,
        Value::Bool(boolean) => boolean.into(),
        Value::Number(number) if number.is_f64() => number.as_f64()?.into(),
        Value::Number(number) => {
            number.as_i64().map_or_else(|| number.to_string().into(), Into::into)
        }
        Value::String(text) => text.into(),
        Value::Array(list) => toml::Value::Array(list.into_iter().filter_map(as_toml).collect()),
        Value::Object(mut table) => {
            blank_unset_folder_keys(&mut table);
            let entries = table.into_iter().filter_map(|(key, value)| Some((key, as_toml(value)?)));
            toml::Value::Table(entries.collect())
        }
    })
}

/// Gives an empty string to each unset key of a folder that would otherwise inherit from
/// `pictures`.
fn blank_unset_folder_keys(table: &mut Map<String, Value>) {
    let inherited = table.get("pictures").and_then(Value::as_object).cloned().unwrap_or_default();
    let Some(Value::Array(folders)) = table.get_mut("folders") else { return };
    for (key, value) in folders.iter_mut().filter_map(Value::as_object_mut).flatten() {
        if value.is_null() && inherited.get(key).is_some_and(|default| !default.is_null()) {
            *value = "".into();
        }
    }
}

/// The config that [`print`] gave `text` for, in this release or an earlier one.
pub fn parse(text: &str) -> Result<TrainConfig> {
    read(toml::from_str(text).map_err(|error| Error::input(error.message(), ""))?)
}

/// Whether two configs agree in all that may change what a run learns, paths included.
pub fn learn_alike(a: &TrainConfig, b: &TrainConfig) -> bool {
    learned(a, b).values().all(String::is_empty)
}

/// `config` with each setting that may change what a run learns as `other` has it.
pub fn with_learned(config: &TrainConfig, other: &TrainConfig) -> Option<TrainConfig> {
    let present = tree(config);
    let mut merged = tree(other);
    for key in walk::marked(config, marks::NOT_LEARNED) {
        let slot = key.split('.').fold(&mut merged, |table, name| &mut table[name]);
        *slot = present.pointer(&pointer(&key))?.clone();
    }
    let merged = TrainConfig::deserialize(&merged).ok()?;
    Some(TrainConfig { given: config.given.clone(), ..merged })
}
