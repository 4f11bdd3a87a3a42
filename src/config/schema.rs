//! Each key of a config, as its field in [`TrainConfig`] defines and documents it.

use std::sync::LazyLock;

use regex::Regex;
use schemars::generate::SchemaSettings;
use serde::Serialize;
use serde_json::Value;

use super::{TrainConfig, marks, native, walk};

pub struct Setting {
    /// With dots.
    pub key: String,
    pub help: String,
    pub kind: Kind,
    pub choices: Vec<String>,
    pub default: Value,
}

/// What a setting takes.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// It is off unless it is given.
    Switch,
    Choice,
    Integer,
    Number,
    Text,
    Path,
    /// A list as TOML writes it, such as `[512, 768]`.
    Array,
    /// A list of tables, such as `[[folders]]`.
    Tables,
    /// A table whose keys are the user's own.
    Entries,
}

/// All but those of `[hardware]`, which only the command line describes.
pub fn settings() -> Vec<Setting> {
    let generator = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
    let schema = generator.into_generator().into_root_schema_for::<TrainConfig>();
    let config = TrainConfig::new("", "", "");
    let defaults = native::tree(&config);
    let paths = [marks::PATH, marks::PATH_LIST].map(|mark| walk::marked(&config, mark)).concat();
    let describe = |(key, schema): (String, &Value)| {
        let default = defaults.pointer(&native::pointer(&key)).cloned().unwrap_or_default();
        let mut choices = choices(schema);
        let has_type = |name: &str| has_type(schema, name);
        let kind = match () {
            () if paths.contains(&key) => Kind::Path,
            () if default == false => Kind::Switch,
            () if has_type("boolean") => {
                choices = vec!["true".into(), "false".into()];
                Kind::Choice
            }
            () if !choices.is_empty() => Kind::Choice,
            () if has_type("integer") => Kind::Integer,
            () if has_type("number") => Kind::Number,
            () if has_type("object") => Kind::Entries,
            () if schema["items"]["properties"].is_object() => Kind::Tables,
            () if has_type("array") => Kind::Array,
            () => Kind::Text,
        };
        let mut help = plain(schema["description"].as_str().unwrap_or_default());
        if let Some(keys) = schema["items"]["properties"].as_object().filter(|keys| keys.len() < 12)
        {
            help += &format!(" The keys are {}.", Vec::from_iter(keys.keys().cloned()).join(", "));
        }
        Setting { key, help, kind, choices, default }
    };
    // The folder of `[pictures]` is named by `data`.
    let leaves = leaves("", schema.as_value()).into_iter();
    leaves.filter(|(key, _)| key != "pictures.folder").map(describe).collect()
}

fn leaves<'a>(key: &str, schema: &'a Value) -> Vec<(String, &'a Value)> {
    let Some(fields) = schema["properties"].as_object() else { return vec![(key.into(), schema)] };
    let inner = |(name, field)| leaves(format!("{key}.{name}").trim_start_matches('.'), field);
    fields.iter().flat_map(inner).collect()
}

/// An optional setting has its own type and null.
fn has_type(schema: &Value, name: &str) -> bool {
    schema["type"] == name || items(&schema["type"]).any(|other| other == name)
}

fn choices(schema: &Value) -> Vec<String> {
    let own = items(&schema["enum"]).chain([&schema["const"]]).filter_map(Value::as_str);
    let inner = items(&schema["oneOf"]).chain(items(&schema["anyOf"])).flat_map(choices);
    own.map(String::from).chain(inner).collect()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// A doc comment without what only Rust's readers know.
fn plain(comment: &str) -> String {
    static LINK: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\[`(?:\w+::)*(\w+)`\](?:\([\w:]+\))?").expect("the pattern is sound")
    });
    let line = Vec::from_iter(comment.split_whitespace()).join(" ");
    LINK.replace_all(&line, "`$1`").replace("`None`", "Empty")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_key_of_a_config_is_described_and_takes_its_choices() {
        let all = settings();
        let mut config = TrainConfig::new("", "", "");
        let learned = native::learned(&config, &config);
        for key in learned.keys().filter(|key| *key != "pictures.folder") {
            assert!(all.iter().any(|setting| setting.key == *key), "{key}");
        }
        for Setting { key, help, kind, choices, .. } in &all {
            assert!(!help.is_empty() && !help.contains("::"), "{key}: {help}");
            assert_eq!(*kind == Kind::Choice, !choices.is_empty(), "{key}");
            choices.iter().for_each(|choice| config.set(&format!("{key}={choice}")).unwrap());
        }
        let kind = |key: &str| all.iter().find(|setting| setting.key == key).unwrap().kind;
        assert!(kind("folders") == Kind::Tables && kind("pictures.metadata") == Kind::Path);
        assert!(kind("loss.weighting") == Kind::Choice && kind("loss.timesteps") == Kind::Array);
    }
}
