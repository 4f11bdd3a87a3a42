//! Warns that kohya's flags on a command of lorakiln's have swapped its defaults for kohya's.
//!
//! The defaults are found by comparing the run with the one that the command would give without
//! those flags.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use serde_json::{Map, Value};

use super::flags::Flags;
use super::settings::as_text;
use super::{counterparts, kohya, kohya_data, resume};
use crate::config::{TrainConfig, native};
use crate::error::Result;
use crate::event::Event;

/// Settings by their dotted keys.
type Leaves = BTreeMap<String, Value>;

/// Flags that name a file to read. It may be a pipe, so they are left out of every trial.
const READING_FILES: [&str; 2] = ["dataset_config", "sample_prompts"];
/// These come first, as they do the most to what is learned.
const WEIGHTIEST: [&str; 5] = ["learning_rate", "rank", "alpha", "steps", "pictures.buckets"];

pub struct Swap {
    /// The config without kohya's flags, and before lorakiln's.
    ours: TrainConfig,
    /// Each of kohya's flags, and the settings that it gives.
    typed: Vec<(String, Leaves)>,
}

impl Swap {
    /// `None` without kohya's flags, and for a config or a whole command of kohya's, whose author
    /// expects kohya's defaults.
    pub fn find(table: &Map<String, Value>, flags: &Flags, ignore: &[String]) -> Option<Self> {
        let is_whole_command = (flags.has("pretrained_model_name_or_path") || flags.has("dit"))
            && ["network_module", "train_data_dir", "dataset_config"]
                .iter()
                .any(|name| flags.has(name));
        if flags.is_empty() || is_whole_command || !kohya_data::lacks_recipe(table) {
            return None;
        }

        // A flag that is off changes nothing, but has the reader take kohya's defaults.
        let read_without = |left_out: &str| {
            let mut flags = flags.clone();
            flags.given.retain(|(name, _)| name != left_out && !READING_FILES.contains(&&**name));
            flags.given.push(("xformers".into(), false.into()));
            kohya::translate(table.clone(), &[], flags, ignore).0
        };
        let all = leaves(&read_without(""));
        let settings_of = |name: &str| match counterparts::key(name) {
            Some(key) => all
                .get_key_value(key)
                .map(|(key, value)| (key.clone(), value.clone()))
                .into_iter()
                .collect(),
            None => differences(&all, &leaves(&read_without(name))),
        };
        let mut seen = BTreeSet::new();
        let names = flags.given.iter().map(|(name, _)| name).filter(|name| seen.insert(*name));
        let typed = names.map(|name| (name.clone(), settings_of(name))).collect();

        let mut ours = match table.is_empty() {
            true => TrainConfig::new("", "", ""),
            false => kohya::translate(table.clone(), &[], Flags::default(), ignore).0,
        };
        if let Some(file) = flags.clone().take_path("dataset_config").filter(|file| file.is_file())
        {
            // Its faults are reported when the run's own config is read.
            kohya_data::read_alone(&file, &mut ours, ignore, &|_| ()).ok();
        }
        Some(Self { ours, typed })
    }

    /// `config` is the run as it will be, and `apply` gives a config lorakiln's own flags.
    pub fn warn(
        self,
        config: &TrainConfig,
        apply: impl FnOnce(TrainConfig) -> Result<TrainConfig>,
        report: &dyn Fn(Event),
    ) {
        // The run is sound, so a fault in the one that it is compared with must not stop it.
        let ours = apply(self.ours.clone()).unwrap_or_else(|_| self.ours.clone());
        let defaults = self.defaults_in_force(config, &ours);
        if defaults.is_empty() {
            return;
        }

        report(Event::notice(format!(
            "with a flag of kohya's, the run takes kohya's defaults in place of lorakiln's: {}. To keep lorakiln's, {}",
            defaults.join(", "),
            self.advice(),
        )));
    }

    /// What to type in place of each of kohya's flags.
    fn advice(&self) -> String {
        let unchanged = leaves(&self.ours);
        let mut replaced = Vec::new();
        let mut needless = Vec::new();
        for (name, settings) in &self.typed {
            let has_counterpart = counterparts::key(name).is_some();
            let needed = settings
                .iter()
                .filter(|(key, value)| has_counterpart || unchanged.get(*key) != Some(value));
            let usual: Vec<_> = needed.map(|(key, value)| spell(key, value)).collect();
            match usual.is_empty() {
                true if name == resume::FLAG => {
                    needless.push(format!("--{name} with its --ignore"))
                }
                true => needless.push(format!("--{name}")),
                false => replaced.push(format!("{} for --{name}", usual.join(" and "))),
            }
        }
        let clauses = [("use", replaced), ("leave out", needless)].into_iter();
        let clauses = clauses.filter(|(_, flags)| !flags.is_empty());
        let clauses = clauses.map(|(verb, flags)| format!("{verb} {}", flags.join(", ")));
        clauses.collect::<Vec<_>>().join("; and ")
    }

    /// Each setting that nobody asked for and that differs from `ours`, with both values.
    fn defaults_in_force(&self, config: &TrainConfig, ours: &TrainConfig) -> Vec<String> {
        let usual = leaves(ours);
        let is_typed =
            |key: &str| self.typed.iter().any(|(_, settings)| settings.contains_key(key));
        let has_dataset = self.typed.iter().any(|(name, _)| name == "dataset_config");
        let is_from_dataset =
            |key: &str| has_dataset && (key == "batch" || key.starts_with("held_out."));

        let mut defaults = Vec::from_iter(differences(&leaves(config), &usual));
        defaults.retain(|(key, value)| {
            !is_typed(key) && !is_from_dataset(key) && has_effect(key, value, config, ours)
        });
        defaults.sort_by_key(|(key, _)| {
            WEIGHTIEST.iter().position(|first| first == key).unwrap_or(usize::MAX)
        });
        let describe = |(key, value): &(String, Value)| {
            let name = counterparts::flag(key).unwrap_or(key);
            let instead = usual_value(key, usual.get(key).unwrap_or(&Value::Null), config, ours);
            format!("{name} {} (lorakiln: {instead})", show(value))
        };
        defaults.iter().map(describe).collect()
    }
}

/// Whether a setting that differs from `ours` is a default that the run will use.
fn has_effect(key: &str, value: &Value, config: &TrainConfig, ours: &TrainConfig) -> bool {
    if let Some(name) = key.strip_prefix("pictures.") {
        if ["conventions", "caption_lines"].contains(&name) {
            // The listing of the pictures tells what these leave out.
            return false;
        }
        // A dataset TOML gives its folders values of their own.
        let usual_folders = ours.all_pictures();
        return config.all_pictures().iter().enumerate().any(|(index, folder)| {
            let usual = usual_folders.get(index).filter(|usual| usual.folder == folder.folder);
            native::tree(folder)[name] == *value
                && usual.is_none_or(|usual| native::tree(usual)[name] != *value)
                && (folder.buckets || !name.contains("bucket_"))
        });
    }
    match key {
        "rank" | "alpha" => config.adapter.from.is_none(),
        // These only follow from other settings.
        "folders" | "accumulated" | "adapter.second_text_learning_rate" => false,
        _ => !value.is_null() && !key.starts_with("samples."),
    }
}

/// lorakiln's value in words, as for some keys it follows from the rest of the run.
fn usual_value(key: &str, value: &Value, config: &TrainConfig, ours: &TrainConfig) -> String {
    let words = match key {
        "learning_rate" => return config.default_learning_rate().to_string(),
        _ if !value.is_null() && value != "" => return show(value),
        "alpha" => "the rank",
        "steps" => "by the number of pictures",
        "schedule.shape" => "a warm-up, then cosine",
        "adapter.text_learning_rate" if ours.adapter.trains_text() => "by --lr",
        "adapter.text_learning_rate" => "the text encoder is not trained",
        "saving.precision" if config.full => "the model's own",
        "saving.precision" => "f16",
        _ if key.contains("bucket_") || key == "flow.shift" => "by the resolution",
        _ => "none",
    };
    words.into()
}

/// lorakiln's flag for a setting, or else its `--set`.
fn spell(key: &str, value: &Value) -> String {
    match counterparts::flag(key) {
        Some(flag) => flag.into(),
        None if value.is_null() => format!("--set {key}="),
        None => format!("--set {key}={}", show(value)),
    }
}

/// A number is written as the plan writes it, with no exponent.
fn show(value: &Value) -> String {
    value
        .as_f64()
        .filter(|_| value.is_f64())
        .map_or_else(|| as_text(value), |number| number.to_string())
}

fn leaves(settings: &impl Serialize) -> Leaves {
    let mut leaves = Leaves::new();
    let mut pending = vec![(String::new(), native::tree(settings))];
    while let Some((key, value)) = pending.pop() {
        match value {
            // The metadata's own keys have dots, so it is one setting.
            Value::Object(table) if key != "saving.metadata" => {
                pending.extend(table.into_iter().map(|(name, value)| {
                    (format!("{key}.{name}").trim_start_matches('.').into(), value)
                }))
            }
            value => drop(leaves.insert(key, value)),
        }
    }
    leaves
}

/// The settings of `these` that are otherwise in `others`.
fn differences(these: &Leaves, others: &Leaves) -> Leaves {
    let differing = these.iter().filter(|(key, value)| others.get(*key) != Some(value));
    differing.map(|(key, value)| (key.clone(), value.clone())).collect()
}
