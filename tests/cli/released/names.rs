//! The release's flags and config keys.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use lorakiln::TrainConfig;
use toml::{Table, Value};

use super::fixture;
use crate::support::BINARY;

/// Flags are read in order, so `--help` is reached only if all before it is understood.
fn parses(words: &str) -> bool {
    let output = Command::new(BINARY).args(words.split(' ')).arg("--help").output().unwrap();
    output.status.success()
}

/// `train --naming=kohya|diffusers` stands for two commands.
fn alternatives(line: &str) -> Vec<String> {
    let Some(bar) = line.find('|') else { return vec![line.into()] };
    let start = line[..bar].rfind([' ', '=']).map_or(0, |before| before + 1);
    let end = line[bar..].find(' ').map_or(line.len(), |after| bar + after);
    let spell = |choice| format!("{}{choice}{}", &line[..start], &line[end..]);
    line[start..end].split('|').map(spell).collect()
}

#[test]
fn every_flag_still_takes_its_values() {
    for wrong in ["train --stesp=2", "train --optimizer=sgd", "train --flip=2", "bench sd9 512"] {
        assert!(!parses(wrong), "`{wrong}` passes, so this test proves nothing");
    }
    let commands: Vec<_> = fixture("flags.txt").lines().flat_map(alternatives).collect();
    let refused: Vec<_> = commands.iter().filter(|words| !parses(words)).collect();
    assert!(commands.len() > 400 && refused.is_empty(), "{refused:#?}");
}

/// Each dotted key, with its values.
fn leaves(prefix: &str, table: &Table) -> Vec<(String, Vec<Value>)> {
    let inner = |(name, value): (&String, &Value)| match value {
        Value::Table(table) => leaves(&format!("{prefix}{name}."), table),
        values => vec![(format!("{prefix}{name}"), values.as_array().unwrap().clone())],
    };
    table.iter().flat_map(inner).collect()
}

/// The TOML that sets `key`, and any other key without which it would have no effect.
fn setting(key: &str, value: &Value) -> String {
    let other = match key.rsplit_once('.').unwrap_or(("", key)) {
        (list @ ("folders" | "samples.prompts"), name) => {
            return format!("{list} = [{{ {name} = {value} }}]");
        }
        ("optimizer.adafactor", "warmup_init") => {
            "optimizer.kind = 'adafactor'\noptimizer.adafactor.relative_step = true"
        }
        ("optimizer.adafactor", _) => "optimizer.kind = 'adafactor'",
        ("optimizer.prodigy", _) => "optimizer.kind = 'prodigy'",
        ("schedule", "decay_steps" | "final_share") => "schedule.shape = 'exponential'",
        ("adapter", "conv_alpha") => "adapter.conv_rank = 1",
        _ => "",
    };
    format!("{key} = {value}\n{other}")
}

#[test]
fn every_config_key_still_tells_its_values_apart() {
    let mut keys: Table = fixture("keys.toml").parse().unwrap();
    let pictures = keys["pictures"].as_table().unwrap().clone();
    keys["folders"].as_table_mut().unwrap().extend(pictures);
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("run.toml");
    let read = |setting: String| {
        fs::write(&file, format!("lorakiln_config_version = 1\n{setting}\n")).unwrap();
        let config = TrainConfig::open(&file, |_| ());
        format!("{:?}", config.unwrap_or_else(|error| panic!("`{setting}`: {error}")))
    };
    for (key, values) in leaves("", &keys) {
        let configs: BTreeSet<_> = values.iter().map(|value| read(setting(&key, value))).collect();
        assert_eq!(configs.len(), values.len(), "`{key}` has lost its effect");
    }
}
