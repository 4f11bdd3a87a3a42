//! Parses the command-line flags of kohya's sd-scripts and musubi-tuner.

use std::ffi::OsString;
use std::path::PathBuf;

use serde_json::Value;

use super::resume;
use super::settings::{Settings, as_text};
use crate::config::spelling;

/// Those of kohya's flags that have no underscore to tell them by.
const WITHOUT_UNDERSCORE: [&str; 18] = [
    "sdxl",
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
    "qwen3",
    "dit",
    "flash3",
    "compile",
    // These are for models that are refused by name.
    "task",
    "clip",
    "byt5",
];
/// The flags whose value may end in `.toml` or the like. After any other, such a word is the run's
/// config.
const TAKING_CONFIG_FILES: [&str; 6] = [
    "config_file",
    "dataset_config",
    "sample_prompts",
    "in_json",
    "log_tracker_config",
    "t5_tokenizer",
];

#[derive(Clone, Default)]
pub struct Flags {
    pub(super) given: Vec<(String, Value)>,
    /// Whether a `--resume` that was taken out turns off that of the config.
    pub(super) unsets_resume: bool,
    /// Whether lorakiln's `--full` stands beside them, which makes the config a fine-tune's.
    pub(super) is_full: bool,
}

impl Flags {
    /// Takes kohya's flags and their values out of a command line, and leaves ours.
    pub fn extract(words: &mut Vec<OsString>) -> Self {
        Self::extract_if(words, |name| name.contains('_') || WITHOUT_UNDERSCORE.contains(&name))
    }

    /// Parses a line of flags. It is `None` if any word belongs to no flag.
    pub(super) fn parse(line: &str) -> Option<Self> {
        let mut words =
            shlex::split(&line.replace('\\', r"\\"))?.into_iter().map(Into::into).collect();
        Some(Self::extract_if(&mut words, |_| true)).filter(|_| words.is_empty())
    }

    fn extract_if(words: &mut Vec<OsString>, is_wanted: impl Fn(&str) -> bool) -> Self {
        let mut flags = Vec::new();
        let mut remaining = std::mem::take(words).into_iter().peekable();
        while let Some(word) = remaining.next() {
            let flag = word.to_str().and_then(|word| word.strip_prefix("--")).unwrap_or_default();
            let (name, inline_value) =
                flag.split_once('=').map_or((flag, None), |(name, value)| (name, Some(value)));
            if name.is_empty() || name.contains(' ') || !is_wanted(name) {
                words.push(word);
                continue;
            }

            let is_value = |word: &OsString| {
                let word = word.to_string_lossy();
                let is_config =
                    [".toml", ".json", ".yaml", ".yml"].iter().any(|end| word.ends_with(end));
                !word.starts_with("--") && (!is_config || TAKING_CONFIG_FILES.contains(&name))
            };
            let mut values: Vec<Value> = inline_value.into_iter().map(Into::into).collect();
            let is_taken = |word: &OsString, count: usize| {
                name != resume::FLAG || count == 0 && resume::may_be_value(word, words)
            };
            while let Some(value) = remaining.next_if(|word| {
                inline_value.is_none() && is_value(word) && is_taken(word, values.len())
            }) {
                values.push(value.to_string_lossy().into());
            }
            let value =
                if values.len() > 1 { values.into() } else { values.pop().unwrap_or(true.into()) };
            flags.push((name.into(), value));
        }
        let is_full = words.iter().any(|word| word == "--full");
        Self { given: flags, unsets_resume: false, is_full }
    }

    pub fn is_empty(&self) -> bool {
        self.given.is_empty()
    }

    pub fn take_path(&mut self, name: &str) -> Option<PathBuf> {
        let (_, value) = self.given.extract_if(.., |(flag, _)| flag == name).last()?;
        Some(spelling::path(&as_text(&value)))
    }

    /// Leaves `--resume` bare, and returns the word that followed it.
    pub fn give_back_resume_value(&mut self) -> Option<OsString> {
        let is_resume = |(name, value): &&mut (_, Value)| name == resume::FLAG && value.is_string();
        let (_, value) = self.given.iter_mut().find(is_resume)?;
        Some(as_text(&std::mem::replace(value, true.into())).into())
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.given.iter().any(|(flag, _)| flag == name)
    }

    pub(super) fn apply(self, settings: &mut Settings) {
        if self.unsets_resume {
            settings.take(resume::FLAG);
        }
        for (name, value) in self.given {
            settings.require_known(&name);
            settings.insert(&name, value);
        }
    }
}

/// Takes a list of `key=value` apart into `list.key`. It may be one text, and a value may hold
/// spaces, as in `betas=(0.9, 0.99)`.
pub(super) fn expand(settings: &mut Settings, list: &str) {
    const QUOTES: [char; 2] = ['"', '\''];
    let mut pairs: Vec<(String, String)> = Vec::new();
    let text = settings.texts(list).join(" ");
    for word in text.split_whitespace() {
        // The quotes within a list of texts are its own.
        let is_open =
            |value: &str| value.starts_with('[') && value.contains(QUOTES) && !value.ends_with(']');
        if let Some((_, value)) = pairs.last_mut().filter(|(_, value)| is_open(value)) {
            let is_last = word.trim_end_matches(QUOTES).ends_with("']") || word.ends_with("\"]'");
            value.extend([" ", if is_last { word.trim_end_matches(QUOTES) } else { word }]);
            continue;
        }
        let word = word.trim_matches(QUOTES);
        match (word.split_once('='), pairs.last_mut()) {
            (Some((key, value)), _) => pairs.push((key.into(), value.trim_matches(QUOTES).into())),
            (None, Some((_, value))) => *value += &format!(" {word}"),
            (None, None) => settings.invalid(list, word, "a list of KEY=VALUE"),
        }
    }

    for (key, value) in pairs {
        settings.insert(&format!("{list}.{key}"), value.trim().trim_end_matches(',').into());
    }
}
