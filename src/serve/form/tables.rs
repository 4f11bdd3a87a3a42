//! A list of tables, such as `[[folders]]`, as a field that has one entry on each line.

use serde_json::{Map, Value, json};

use crate::config::{Pictures, SamplePrompt, TrainConfig, native};
use crate::error::{Error, Result};

const FOLDERS: &str = "folders";
const PROMPTS: &str = "samples.prompts";

/// The `KEY=VALUE` that adds `lines` to the entries that `config` has under `key`.
pub fn assignment(config: &TrainConfig, key: &str, lines: &[String]) -> Result<Option<String>> {
    if lines.is_empty() {
        return Ok(None);
    }
    let mut entries = entries(config, key);
    for line in lines {
        let table = read(key, line)?;
        entries.push(match key {
            FOLDERS => native::tree(&native::fill(config.pictures.clone(), table)?),
            PROMPTS => native::tree(&native::fill(SamplePrompt::default(), table)?),
            _ => table.into(),
        });
    }
    // Under `--set` an entry inherits nothing.
    let default = if key == FOLDERS { native::tree(&Pictures::default()) } else { Value::Null };
    let tables = entries.iter().map(|entry| format!("{{ {} }}", line(entry, &default)));
    Ok(Some(format!("{key}=[{}]", Vec::from_iter(tables).join(", "))))
}

/// A line for each of the entries that `config` has under `key`.
pub fn lines(config: &TrainConfig, key: &str) -> Vec<String> {
    let inherited = if key == FOLDERS { native::tree(&config.pictures) } else { Value::Null };
    entries(config, key).iter().map(|entry| line(entry, &inherited)).collect()
}

fn entries(config: &TrainConfig, key: &str) -> Vec<Value> {
    let tree = native::tree(config);
    tree.pointer(&native::pointer(key)).and_then(Value::as_array).cloned().unwrap_or_default()
}

fn read(key: &str, line: &str) -> Result<Map<String, Value>> {
    let bare = line.strip_prefix('{').and_then(|line| line.strip_suffix('}')).unwrap_or(line);
    let table = toml::from_str::<Map<String, Value>>(&format!("entry = {{ {bare} }}"));
    match table.map(|mut table| table["entry"].take()) {
        Ok(Value::Object(entry)) => Ok(entry),
        _ => Err(Error::input(
            format!("`{key}` cannot have the line `{line}`"),
            "write each entry as KEY = VALUE, KEY = VALUE, with each text in quotes",
        )),
    }
}

/// The keys in which `entry` differs from `inherited`. An empty text unsets one.
fn line(entry: &Value, inherited: &Value) -> String {
    let is_own = |(key, value): &(&String, &Value)| {
        inherited[*key] != **value && !(inherited.is_null() && **value == Value::Array(Vec::new()))
    };
    let mut own = Vec::from_iter(entry.as_object().into_iter().flatten().filter(is_own));
    own.sort_by_key(|(key, _)| !["folder", "prompt"].contains(&key.as_str()));
    let assign = |(key, value): (&String, &Value)| format!("{key} = {}", literal(value));
    Vec::from_iter(own.into_iter().map(assign)).join(", ")
}

/// `value` in TOML on one line, which that crate's writer does not keep to. A null is an empty text.
pub fn literal(value: &Value) -> String {
    let entry = |(key, value): (&String, &Value)| format!("{} = {}", json!(key), literal(value));
    match value {
        Value::Null => r#""""#.into(),
        Value::Array(list) => format!("[{}]", Vec::from_iter(list.iter().map(literal)).join(", ")),
        Value::Object(table) => {
            format!("{{ {} }}", Vec::from_iter(table.iter().map(entry)).join(", "))
        }
        // TOML has no number as large as the largest seeds.
        Value::Number(number) if number.is_u64() && !number.is_i64() => format!("\"{number}\""),
        plain => plain.to_string(),
    }
}
