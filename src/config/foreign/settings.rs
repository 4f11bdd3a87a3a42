//! A foreign config's values by their dotted keys, and a record of what became of each.

mod verdict;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::config::{document, spelling};
use crate::error::Error;

/// Reading a value removes it, so that what is left at the end is unknown to the reader. Errors are
/// held until [`Self::finish`], so that a reader can be a plain list of assignments.
#[derive(Clone, Default)]
pub struct Settings {
    values: BTreeMap<String, Value>,
    /// Every key that was asked for, to suggest in place of a typo.
    known: BTreeSet<String>,
    needless: BTreeSet<String>,
    /// Each key, and how it is named to the user.
    refused: Vec<(String, String)>,
    remarks: Vec<String>,
    errors: Vec<Error>,
    /// Whether the config's own trainer passes over a key that it does not know.
    is_lenient: bool,
    /// The keys that it does check, and the tables, as `name.`, whose keys it checks.
    checked: BTreeSet<String>,
    /// Each key of `--ignore`, and whether the config had it.
    ignored: Vec<(String, bool)>,
}

impl Settings {
    pub fn ignoring(keys: &[String]) -> Self {
        let ignored = keys.iter().map(|key| (key.trim_start_matches('-').into(), false)).collect();
        Self { ignored, ..Self::default() }
    }

    /// Tables, and lists of tables, are flattened to dotted keys.
    pub fn insert(&mut self, key: &str, value: Value) {
        if let Some((_, seen)) = self.ignored.iter_mut().find(|(pattern, _)| matches(pattern, key))
        {
            *seen = true;
            return;
        }

        let parts: Vec<_> = match value {
            Value::Object(table) => table.into_iter().collect(),
            Value::Array(list) if list.iter().any(Value::is_object) => list
                .into_iter()
                .enumerate()
                .map(|(index, item)| (index.to_string(), item))
                .collect(),
            value => {
                self.values.insert(key.into(), value);
                return;
            }
        };
        for (name, value) in parts {
            self.insert(format!("{key}.{name}").trim_start_matches('.'), value);
        }
    }

    /// The prefixes `key.0.`, `key.1.` and so on that have anything under them.
    pub fn entries(&self, key: &str) -> Vec<String> {
        let under = self.values.range(format!("{key}.")..format!("{key}/"));
        let index_of = |inner_key: &str| {
            let (index, _) = inner_key[key.len() + 1..].split_once('.')?;
            index.parse().ok()
        };
        let indices: BTreeSet<usize> =
            under.filter_map(|(inner_key, _)| index_of(inner_key)).collect();
        indices.iter().map(|index| format!("{key}.{index}.")).collect()
    }

    /// Takes out all that lies under `prefix`, by the rest of its key.
    pub fn take_under(&mut self, prefix: &str) -> Vec<(String, Value)> {
        let under = self.values.extract_if(.., |key, _| key.starts_with(prefix));
        under.map(|(key, value)| (key[prefix.len()..].into(), value)).collect()
    }

    pub fn is_set(&self, key: &str) -> bool {
        self.values.get(key).is_some_and(|value| !is_neutral(value))
    }

    pub fn peek(&self, key: &str) -> String {
        self.values.get(key).map(as_text).unwrap_or_default()
    }

    pub fn take(&mut self, key: &str) -> Option<Value> {
        self.known.insert(key.into());
        self.values
            .remove(key)
            .filter(|value| !["", "None", "null", "[]"].contains(&as_text(value).trim()))
    }

    pub fn text(&mut self, key: &str) -> Option<String> {
        self.parsed(key, "a text", |text| Some(text.into()))
    }

    /// A text that may be inherited. An empty one unsets it.
    pub fn text_over(&mut self, key: &str, inherited: Option<String>) -> Option<String> {
        let is_there = self.values.contains_key(key);
        self.text(key).or(inherited.filter(|_| !is_there))
    }

    pub fn path(&mut self, key: &str) -> Option<PathBuf> {
        self.text(key).map(|text| spelling::path(&text))
    }

    pub fn number(&mut self, key: &str) -> Option<f32> {
        self.parsed(key, "a number", number)
    }

    /// A number, where 0 means unset.
    pub fn nonzero_number(&mut self, key: &str) -> Option<f32> {
        self.number(key).filter(|number| *number != 0.0)
    }

    pub fn integer(&mut self, key: &str) -> Option<u64> {
        self.parsed(key, "a whole number", integer)
    }

    /// A whole number, where 0 means unset.
    pub fn count(&mut self, key: &str) -> Option<usize> {
        self.count_or_zero(key).filter(|count| *count > 0)
    }

    /// A whole number, where 0 is a value like any other.
    pub fn count_or_zero(&mut self, key: &str) -> Option<usize> {
        self.integer(key).map(|count| count.min(1 << 31) as usize)
    }

    pub fn boolean(&mut self, key: &str) -> Option<bool> {
        self.parsed(key, "true or false", |text| match text.trim().to_lowercase().as_str() {
            "true" | "1" | "yes" => Some(true),
            "false" | "0" | "no" => Some(false),
            _ => None,
        })
    }

    pub fn is_on(&mut self, key: &str) -> bool {
        self.boolean(key).unwrap_or(false)
    }

    /// A list, or one value.
    pub fn texts(&mut self, key: &str) -> Vec<String> {
        match self.take(key) {
            Some(Value::Array(list)) => list.iter().map(as_text).collect(),
            one => one.iter().map(as_text).collect(),
        }
    }

    /// One number or several, as a list or in any of Python's spellings.
    pub fn numbers(&mut self, key: &str) -> Vec<f32> {
        let text = self.texts(key).join(",");
        let words = text
            .split(|character: char| "[](),x ".contains(character))
            .filter(|word| !word.is_empty());
        words.map(number).collect::<Option<_>>().unwrap_or_else(|| {
            self.invalid(key, &text, "numbers");
            Vec::new()
        })
    }

    /// The choice that the value names, ignoring case. Any other value is refused.
    pub fn choice<T: Copy>(&mut self, key: &str, choices: &[(&str, T)]) -> Option<T> {
        let text = self.text(key)?;
        let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
        if found.is_none() {
            let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
            self.refuse_as(key, format!("`{key}` = {text} (it has {})", words.join(", ")));
        }
        found.map(|(_, choice)| *choice)
    }

    /// Removes the settings that match a word of `patterns`. Those that are set are reported as
    /// needless.
    pub fn skip(&mut self, patterns: &str) {
        for pattern in patterns.split_whitespace() {
            let set =
                self.take_matching(pattern).into_iter().filter(|(_, value)| !is_neutral(value));
            self.needless.extend(set.map(|(key, _)| key));
        }
    }

    /// Refuses the settings that match a word of `patterns`, unless they are unset or have the
    /// value that follows the word's `=`.
    pub fn refuse(&mut self, patterns: &str) {
        for pattern in patterns.split_whitespace() {
            let (pattern, allowed) = pattern.split_once('=').unwrap_or((pattern, ""));
            for (key, value) in self.take_matching(pattern) {
                if !is_allowed(&value, allowed) {
                    self.refuse_as(&key, format!("`{key}`"));
                }
            }
        }
    }

    /// The tree of a file that the config names. A fault in it is recorded.
    pub fn read_file(&mut self, path: &Path) -> Option<Value> {
        document::read(path, |text| self.remark(text)).map_err(|error| self.fail(error)).ok()
    }

    pub fn remark(&mut self, remark: impl ToString) {
        self.remarks.push(remark.to_string());
    }

    /// Records that `key` has the value `text`, where it should have what `wanted` describes.
    pub fn invalid(&mut self, key: &str, text: &str, wanted: &str) {
        let text: String = text.chars().take(60).collect();
        self.fail(Error::input(format!("`{key}` is `{text}`"), format!("give it {wanted}")));
    }

    pub fn fail(&mut self, error: Error) {
        self.errors.push(error);
    }

    /// Refuses `key`, which has been read. `name` is how the message names it.
    pub fn refuse_as(&mut self, key: &str, name: impl ToString) {
        self.refused.push((key.into(), name.to_string()));
    }

    /// From now on an unknown key is only listed in a notice, unless it is near a known one.
    pub fn pass_over_unknown(&mut self) {
        self.is_lenient = true;
    }

    /// Keeps it an error if `key` is unknown. With a dot at its end, it stands for a whole table.
    pub fn require_known(&mut self, key: &str) {
        self.checked.insert(key.into());
    }

    fn take_matching(&mut self, pattern: &str) -> Vec<(String, Value)> {
        if !pattern.contains('*') {
            self.known.insert(pattern.into());
        }
        // A pattern for one entry of a list is a whole key. Searching all keys for each entry would
        // take the square of their number.
        let is_for_entry = pattern.split('.').any(|part| part.parse::<usize>().is_ok());
        let start = pattern.split('*').next().filter(|_| is_for_entry).unwrap_or_default();
        let range = start.to_owned()..format!("{start}{}", char::MAX);
        self.values.extract_if(range, |key, _| matches(pattern, key)).collect()
    }

    fn parsed<T>(
        &mut self,
        key: &str,
        wanted: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Option<T> {
        let value = match self.take(key)? {
            Value::Array(mut list) if list.len() == 1 => list.remove(0),
            value => value,
        };
        let parsed = parse(&as_text(&value)).filter(|_| !value.is_array());
        if parsed.is_none() {
            self.invalid(key, &as_text(&value), wanted);
        }
        parsed
    }
}

/// Whether `pattern` matches the key, or what follows one of its dots. One `*` stands for anything.
fn matches(pattern: &str, key: &str) -> bool {
    let mut ends = [key].into_iter().chain(key.match_indices('.').map(|(at, _)| &key[at + 1..]));
    ends.any(|end| match pattern.split_once('*') {
        Some((first, last)) => end.strip_prefix(first).is_some_and(|rest| rest.ends_with(last)),
        None => end == pattern,
    })
}

/// Whether `value` is unset or equal to `allowed`. False is not unset where `allowed` is true, and
/// 0 is not where it is another number.
fn is_allowed(value: &Value, allowed: &str) -> bool {
    let text = as_text(value);
    match (number(allowed), number(&text)) {
        (Some(allowed), Some(given)) => given == allowed,
        (Some(_), None) => is_neutral(value),
        (None, _) => {
            let is_turned_off = allowed == "true" && text == "false";
            is_neutral(value) && !is_turned_off || text.eq_ignore_ascii_case(allowed)
        }
    }
}

/// A value as text. A string has no quotes.
pub fn as_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

/// Whether a value is one of those that other trainers write for a setting that is off.
pub fn is_neutral(value: &Value) -> bool {
    let text = as_text(value).trim().to_lowercase();
    ["", "none", "null", "false", "[]"].contains(&&*text) || number(&text) == Some(0.0)
}

fn number(text: &str) -> Option<f32> {
    text.trim().parse().ok().filter(|number: &f32| !number.is_nan())
}

fn integer(text: &str) -> Option<u64> {
    if let Ok(exact) = text.trim().parse() {
        return Some(exact);
    }
    let float = number(text)?;
    (float >= 0.0 && float.fract() == 0.0).then_some(float as u64)
}
