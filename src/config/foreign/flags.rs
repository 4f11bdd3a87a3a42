//! kohya's command-line flags.

use std::ffi::OsString;
use std::path::PathBuf;

use serde_json::Value;

use super::settings::{Settings, spell};
use crate::config::spelling;

/// Those of kohya's flags that have no underscore to tell them by.
const PLAIN: [&str; 10] = [
    "ae",
    "t5xxl",
    "v2",
    "xformers",
    "sdpa",
    "lowram",
    "lowvram",
    "highvram",
    "deepspeed",
    "resume",
];
/// Those whose value may be taken for the run's own config.
const OF_FILES: [&str; 6] = [
    "config_file",
    "dataset_config",
    "sample_prompts",
    "in_json",
    "log_tracker_config",
    "t5_tokenizer",
];

#[derive(Default)]
pub struct Flags(Vec<(String, Value)>);

impl Flags {
    /// Takes kohya's flags and their values out of a command line, and leaves ours.
    pub fn extract(words: &mut Vec<OsString>) -> Self {
        Self::extract_if(words, |name| name.contains('_') || PLAIN.contains(&name))
    }

    /// A line of flags alone, and any words that belong to none.
    pub(super) fn parse(line: &str) -> Option<Self> {
        let mut words =
            shlex::split(&line.replace('\\', r"\\"))?.into_iter().map(Into::into).collect();
        Some(Self::extract_if(&mut words, |_| true)).filter(|_| words.is_empty())
    }

    fn extract_if(words: &mut Vec<OsString>, is_wanted: impl Fn(&str) -> bool) -> Self {
        let mut flags = Vec::new();
        let mut all = std::mem::take(words).into_iter().peekable();
        while let Some(word) = all.next() {
            let flag = word.to_str().and_then(|word| word.strip_prefix("--")).unwrap_or_default();
            let (name, first) =
                flag.split_once('=').map_or((flag, None), |(name, own)| (name, Some(own)));
            if name.is_empty() || name.contains(' ') || !is_wanted(name) {
                words.push(word);
                continue;
            }
            let is_value = |word: &OsString| {
                let word = word.to_string_lossy();
                let is_config =
                    [".toml", ".json", ".yaml", ".yml"].iter().any(|end| word.ends_with(end));
                !word.starts_with("--") && (!is_config || OF_FILES.contains(&name))
            };
            let mut values: Vec<Value> = first.into_iter().map(Into::into).collect();
            while let Some(value) = all.next_if(|word| first.is_none() && is_value(word)) {
                values.push(value.to_string_lossy().into());
            }
            let value =
                if values.len() > 1 { values.into() } else { values.pop().unwrap_or(true.into()) };
            flags.push((name.into(), value));
        }
        Self(flags)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take_path(&mut self, name: &str) -> Option<PathBuf> {
        let (_, value) = self.0.extract_if(.., |(own, _)| own == name).last()?;
        Some(spelling::path(&spell(&value)))
    }

    pub(super) fn apply(self, settings: &mut Settings) {
        self.0.into_iter().for_each(|(name, value)| settings.insert(&name, value));
    }
}

/// Takes a list of `key=value` apart into `list.key`. It may be one text, and a value may hold
/// spaces, as in `betas=(0.9, 0.99)`.
pub(super) fn expand(settings: &mut Settings, list: &str) {
    let mut pairs: Vec<(String, String)> = Vec::new();
    for word in
        settings.texts(list).join(" ").split_whitespace().map(|word| word.trim_matches(['"', '\'']))
    {
        match (word.split_once('='), pairs.last_mut()) {
            (Some((key, value)), _) => {
                pairs.push((key.into(), value.trim_matches(['"', '\'']).into()))
            }
            (None, Some((_, value))) => value.push_str(word),
            (None, None) => settings.wrong(list, word, "a list of KEY=VALUE"),
        }
    }
    pairs.into_iter().for_each(|(key, value)| {
        settings.insert(&format!("{list}.{key}"), value.trim_end_matches(',').into())
    });
}
