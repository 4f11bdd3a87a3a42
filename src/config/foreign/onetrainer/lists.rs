//! OneTrainer's concepts and samples, which are in its config or in files of their own.

use std::path::{Path, PathBuf};

use serde_json::Value;

use super::without_versions;
use crate::config::foreign::settings::{Settings, is_neutral};
use crate::config::spelling;
use crate::error::Error;

pub struct List {
    key: &'static str,
    /// The key that names its file, and that file by default.
    file_key: &'static str,
    default_file: &'static str,
    /// What to do if the file is missing.
    remedy: &'static str,
}

pub const CONCEPTS: List = List {
    key: "concepts",
    file_key: "concept_file_name",
    default_file: "training_concepts/concepts.json",
    remedy: "put it beside the config, or give the pictures with --data",
};
pub const SAMPLES: List = List {
    key: "samples",
    file_key: "sample_definition_file_name",
    default_file: "training_samples/samples.json",
    remedy: "put it beside the config, or add --sample-prompt",
};

/// Adds the list's enabled entries to `settings`, and returns the prefix of each.
pub fn insert(
    settings: &mut Settings,
    list: &List,
    inline: Option<Value>,
    config: &Path,
) -> Vec<String> {
    let file = settings.path(list.file_key).unwrap_or(spelling::path(list.default_file));
    let entries = match inline.filter(|inline| !inline.is_null()) {
        Some(inline) => inline,
        None => read(settings, list, &file, config),
    };
    let entries = match entries {
        Value::Array(entries) if entries.iter().all(Value::is_object) => entries,
        _ => {
            let cause = format!("the {} are not a list of tables", list.key);
            settings.fail(Error::input(cause, "save them again from OneTrainer"));
            Vec::new()
        }
    };

    let mut prefixes = Vec::new();
    for (index, entry) in entries.into_iter().enumerate() {
        if !entry.get("enabled").is_some_and(is_neutral) {
            let key = format!("{}.{index}", list.key);
            settings.insert(&key, without_versions(entry));
            settings.take(&format!("{key}.enabled"));
            prefixes.push(key + ".");
        }
    }
    prefixes
}

fn read(settings: &mut Settings, list: &List, file: &Path, config: &Path) -> Value {
    let nothing = Value::Array(Vec::new());
    let Some(path) = places(file, config).find(|path| path.is_file()) else {
        let List { key, remedy, .. } = list;
        settings.remark(format!("`{}`, the file of {key}, is missing; {remedy}", file.display()));
        return nothing;
    };
    settings.read_file(&path).unwrap_or(nothing)
}

/// OneTrainer's paths start from its own folder, and its configs lie one or two folders below that.
/// A config that was copied elsewhere may have the file beside it.
fn places(file: &Path, config: &Path) -> impl Iterator<Item = PathBuf> {
    let folder = config.parent().unwrap_or(Path::new(""));
    let above = ["", "..", "../.."].map(|up| folder.join(up).join(file));
    let beside = file.file_name().map(|name| folder.join(name));
    [file.into()].into_iter().chain(above).chain(beside)
}
