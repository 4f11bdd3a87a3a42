//! The fields of the form: each flag of `train`, and each key of a config that no flag stands for.
//!
//! Both come from their own definitions, so a new flag or setting is in the page without more work.

use std::any::TypeId;
use std::path::PathBuf;

use clap::{Arg, ArgAction, Command};
use serde::Serialize;
use serde_json::Value;

use crate::config::BaseLora;
use crate::config::schema::{self, Kind, Setting};

/// These concern one call, and not the run. The page has buttons for them.
const NOT_SETTINGS: [&str; 5] = ["help", "json", "continue", "restart", "ignore"];
/// The flags that are not named for their keys.
const KEYS: [(&str, &str); 32] = [
    ("lr", "learning_rate"),
    ("sample-prompt", "sample_prompts"),
    ("base-lora", "base_loras"),
    ("save-every-epochs", "saving.every_epochs"),
    ("sample-every-epochs", "samples.every_epochs"),
    ("held-out", "held_out.fraction"),
    ("optimizer", "optimizer.kind"),
    ("ema", "optimizer.ema_decay"),
    ("schedule", "schedule.shape"),
    ("warm-up", "schedule.warmup"),
    ("prior-weight", "loss.prior_loss_weight"),
    ("class-pictures", "prior.pictures"),
    ("class-prompt", "prior.class_prompts"),
    ("class-data", "prior.folder"),
    ("adapter", "adapter.kind"),
    ("lokr-factor", "adapter.lokr.factor"),
    ("text-lora", "adapter.text"),
    ("text-lr", "adapter.text_learning_rate"),
    ("train-norms", "adapter.norms"),
    ("from-lora", "adapter.from"),
    ("timesteps", "flow.timesteps"),
    ("flow-shift", "flow.shift"),
    ("timestep-scale", "flow.scale"),
    ("timestep-mean", "flow.mean"),
    ("device", "hardware.device"),
    ("engine", "hardware.engine"),
    ("precision", "hardware.precision"),
    ("vram", "hardware.vram"),
    ("ram", "hardware.ram"),
    // These stand for no one key.
    ("sample-prompts", ""),
    ("keep-saves", ""),
    ("set", ""),
];

#[derive(Serialize)]
pub struct Field {
    /// A flag without its dashes, or a key with its dots.
    pub name: String,
    /// The key that it sets, if that is one.
    pub key: Option<String>,
    pub is_flag: bool,
    /// The flag's heading, or the key's table.
    group: String,
    help: String,
    /// In words.
    default: String,
    pub kind: Kind,
    pub is_list: bool,
    pub choices: Vec<String>,
    /// Whether its value must follow an `=`.
    #[serde(skip)]
    pub needs_equals: bool,
}

pub fn all(train: &Command) -> Vec<Field> {
    let settings = schema::settings();
    let named = train.get_arguments().filter_map(|flag| Some((flag.get_long()?, flag)));
    let flags = named.filter(|(name, _)| !NOT_SETTINGS.contains(name));
    let mut fields = Vec::from_iter(flags.map(|(name, flag)| of_flag(name, flag, &settings)));
    for setting in settings {
        if fields.iter().all(|field| field.key.as_ref() != Some(&setting.key)) {
            fields.push(of_setting(setting));
        }
    }
    fields
}

fn of_flag(name: &str, flag: &Arg, settings: &[Setting]) -> Field {
    let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
    let (help, default) = help.split_once("[default: ").unwrap_or((&help, ""));
    let choices = flag.get_possible_values();
    let choices = Vec::from_iter(choices.iter().map(|choice| choice.get_name().to_owned()));
    let gives = |types: &[TypeId]| types.iter().any(|id| flag.get_value_parser().type_id() == *id);
    let is_size = flag.get_value_names().is_some_and(|names| names == ["SIZE"]);
    let kind = match flag.get_action() {
        ArgAction::SetTrue => Kind::Switch,
        _ if !choices.is_empty() => Kind::Choice,
        _ if gives(&[TypeId::of::<PathBuf>(), TypeId::of::<BaseLora>()]) => Kind::Path,
        _ if gives(&[TypeId::of::<f32>()]) => Kind::Number,
        _ if gives(&[TypeId::of::<usize>(), TypeId::of::<u64>()]) && !is_size => Kind::Integer,
        _ => Kind::Text,
    };
    Field {
        name: name.into(),
        key: key_of(name, settings),
        is_flag: true,
        group: flag.get_help_heading().unwrap_or("Run").into(),
        help: help.trim().replace("; may be repeated", ""),
        default: default.trim_end_matches(']').into(),
        kind,
        is_list: matches!(flag.get_action(), ArgAction::Append),
        choices: if kind == Kind::Switch { Vec::new() } else { choices },
        needs_equals: flag.is_require_equals_set(),
    }
}

/// Unless [`KEYS`] says otherwise, a flag is named for a key at the top, or for the only such key.
fn key_of(flag: &str, settings: &[Setting]) -> Option<String> {
    if let Some((_, key)) = KEYS.iter().find(|(name, _)| *name == flag) {
        return (!key.is_empty()).then(|| key.to_string());
    }
    let name = flag.replace('-', "_");
    let keys = settings.iter().map(|setting| &setting.key);
    let within = Vec::from_iter(keys.clone().filter(|key| key.rsplit('.').next() == Some(&name)));
    let only = (within.len() == 1).then(|| within[0]);
    keys.clone().find(|key| **key == name).or(only).cloned()
}

fn of_setting(Setting { key, help, kind, choices, default }: Setting) -> Field {
    Field {
        name: key.clone(),
        group: key.split('.').next().unwrap_or_default().into(),
        key: Some(key),
        is_flag: false,
        help,
        default: match default {
            Value::String(text) => text,
            Value::Null => String::new(),
            _ if matches!(kind, Kind::Tables | Kind::Entries) => String::new(),
            other => other.to_string(),
        },
        kind,
        is_list: matches!(kind, Kind::Tables | Kind::Entries),
        choices,
        needs_equals: false,
    }
}
