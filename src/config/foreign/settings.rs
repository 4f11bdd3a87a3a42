//! A foreign config's values by their dotted keys, and the account of what became of each.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde_json::Value;

use crate::config::spelling;
use crate::error::{Error, Result};
use crate::event::Event;

/// Reading a value takes it out, so that what is left at the end is what nobody knew.
/// Faults are kept for then too, which lets a reader be a plain list.
#[derive(Default)]
pub struct Settings {
    values: BTreeMap<String, Value>,
    /// Every key that was asked for, for guessing at slips.
    known: BTreeSet<String>,
    needless: BTreeSet<String>,
    /// Each key, and how it is named to the user.
    refused: Vec<(String, String)>,
    remarks: Vec<String>,
    fault: Option<Error>,
    /// What the user goes on without, and whether the config had it.
    ignored: Vec<(String, bool)>,
}

impl Settings {
    pub fn ignoring(keys: &[String]) -> Self {
        let ignored = keys.iter().map(|key| (key.trim_start_matches('-').into(), false)).collect();
        Self { ignored, ..Self::default() }
    }

    /// Tables, and lists of them, are taken apart.
    pub fn insert(&mut self, key: &str, value: Value) {
        if let Some((_, seen)) = self.ignored.iter_mut().find(|(own, _)| matches(own, key)) {
            return *seen = true;
        }
        let parts: Vec<_> = match value {
            Value::Object(table) => table.into_iter().collect(),
            Value::Array(list) if list.iter().any(Value::is_object) => {
                list.into_iter().enumerate().map(|(place, own)| (place.to_string(), own)).collect()
            }
            value => return drop(self.values.insert(key.into(), value)),
        };
        for (name, value) in parts {
            self.insert(format!("{key}.{name}").trim_start_matches('.'), value);
        }
    }

    /// The prefixes `key.0.`, `key.1.` and so on that have anything under them.
    pub fn entries(&self, key: &str) -> Vec<String> {
        let under = self.values.range(format!("{key}.")..format!("{key}/"));
        let places =
            under.filter_map(|(own, _)| own[key.len() + 1..].split_once('.')?.0.parse().ok());
        places.collect::<BTreeSet<usize>>().iter().map(|place| format!("{key}.{place}.")).collect()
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
        self.values.get(key).map(spell).unwrap_or_default()
    }

    pub fn take(&mut self, key: &str) -> Option<Value> {
        self.known.insert(key.into());
        self.values
            .remove(key)
            .filter(|value| !["", "None", "null", "[]"].contains(&spell(value).trim()))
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

    /// With 0 for unset.
    pub fn amount(&mut self, key: &str) -> Option<f32> {
        self.number(key).filter(|number| *number != 0.0)
    }

    pub fn whole(&mut self, key: &str) -> Option<u64> {
        self.parsed(key, "a whole number", whole)
    }

    /// With 0 for unset.
    pub fn count(&mut self, key: &str) -> Option<usize> {
        self.whole(key).filter(|count| *count > 0).map(|count| count.min(1 << 31) as usize)
    }

    pub fn truth(&mut self, key: &str) -> Option<bool> {
        self.parsed(key, "true or false", |text| match text.trim().to_lowercase().as_str() {
            "true" | "1" | "yes" => Some(true),
            "false" | "0" | "no" => Some(false),
            _ => None,
        })
    }

    pub fn is_on(&mut self, key: &str) -> bool {
        self.truth(key).unwrap_or(false)
    }

    /// A list, or one value.
    pub fn texts(&mut self, key: &str) -> Vec<String> {
        match self.take(key) {
            Some(Value::Array(list)) => list.iter().map(spell).collect(),
            one => one.iter().map(spell).collect(),
        }
    }

    /// One number or several, as a list or in any of Python's spellings.
    pub fn numbers(&mut self, key: &str) -> Vec<f32> {
        let all = self.texts(key).join(",");
        let words = all.split(|own: char| "[](),x ".contains(own)).filter(|word| !word.is_empty());
        words.map(number).collect::<Option<_>>().unwrap_or_else(|| {
            self.wrong(key, &all, "numbers");
            Vec::new()
        })
    }

    /// Any other value is refused. Case does not count.
    pub fn choice<T: Copy>(&mut self, key: &str, choices: &[(&str, T)]) -> Option<T> {
        let text = self.text(key)?;
        let found = choices.iter().find(|(word, _)| word.eq_ignore_ascii_case(text.trim()));
        if found.is_none() {
            let words: Vec<_> = choices.iter().map(|(word, _)| *word).collect();
            self.refused
                .push((key.into(), format!("`{key}` = {text} (it has {})", words.join(", "))));
        }
        found.map(|(_, choice)| *choice)
    }

    /// Reports as needless whatever matches one of the words in `patterns`.
    pub fn pass(&mut self, patterns: &str) {
        for pattern in patterns.split_whitespace() {
            let set =
                self.take_matching(pattern).into_iter().filter(|(_, value)| !is_neutral(value));
            self.needless.extend(set.map(|(key, _)| key));
        }
    }

    /// Refuses it, unless it is unset or has the value that follows a pattern's `=`.
    pub fn refuse(&mut self, patterns: &str) {
        for pattern in patterns.split_whitespace() {
            let (pattern, usual) = pattern.split_once('=').unwrap_or((pattern, ""));
            for (key, value) in self.take_matching(pattern) {
                let text = spell(&value);
                let is_usual = match number(usual) {
                    Some(usual) => {
                        number(&text).is_none_or(|own| own == usual)
                            && (number(&text).is_some() || is_neutral(&value))
                    }
                    None => {
                        is_neutral(&value) && !(usual == "true" && text == "false")
                            || text.eq_ignore_ascii_case(usual)
                    }
                };
                self.refused.extend((!is_usual).then(|| (key.clone(), format!("`{key}`"))));
            }
        }
    }

    pub fn remark(&mut self, remark: impl ToString) {
        self.remarks.push(remark.to_string());
    }

    pub fn wrong(&mut self, key: &str, text: &str, wanted: &str) {
        let text: String = text.chars().take(60).collect();
        self.fail(Error::input(format!("`{key}` is `{text}`"), format!("give it {wanted}")));
    }

    pub fn fail(&mut self, error: Error) {
        self.fault.get_or_insert(error);
    }

    /// Nobody knows what an unknown setting would change, so it is refused too. In a file that a
    /// program wrote with every setting that it has, it is only reported.
    pub fn finish(mut self, by_program: bool, report: &dyn Fn(Event)) -> Result {
        if let Some(fault) = self.fault.take() {
            return Err(fault);
        }
        if let Some((key, _)) = self.ignored.iter().find(|(_, seen)| !seen) {
            return Err(Error::input(
                format!("there is no `{key}` to ignore"),
                "leave that --ignore out",
            ));
        }
        let last = |key: &str| key.rsplit('.').next().unwrap_or_default().to_owned();
        // First, as a job of another kind has many settings of its own.
        if !self.refused.is_empty() {
            let (keys, names): (BTreeSet<_>, Vec<_>) =
                self.refused.iter().map(|(key, name)| (last(key), &**name)).unzip();
            return Err(Error::input(
                format!("lorakiln cannot do {}, and the result would differ", names.join(", or ")),
                format!("add --ignore {} to go on without", Vec::from_iter(keys).join(",")),
            ));
        }
        let guess =
            |key: &str| spelling::nearest(key, self.known.iter().map(String::as_str)).map(last);
        // A slip may be set to false or to 0 with a purpose, as in `train_unett: false`.
        let counts = |(key, value): &(&String, &Value)| {
            !is_neutral(value) || !by_program && guess(key).is_some()
        };
        let unknown: Vec<_> =
            self.values.iter().filter(counts).map(|(key, _)| key).take(300).collect();
        if let (Some(key), false) = (unknown.first(), by_program) {
            let guess = guess(key)
                .filter(|guess| *guess != last(key))
                .map(|guess| format!("did you mean `{guess}`? Or "));
            let remedy = format!(
                "{}add --ignore {} to go on without it",
                guess.unwrap_or_default(),
                last(key)
            );
            return Err(Error::input(
                format!("`{key}` is not a setting that lorakiln knows"),
                remedy,
            ));
        }
        let lists = [
            (
                "needless here, as lorakiln decides them or they change nothing",
                self.needless.iter().collect(),
            ),
            ("not known, and passed over", unknown),
            ("left out, as --ignore says", self.ignored.iter().map(|(key, _)| key).collect()),
        ];
        for (why, keys) in lists.into_iter().filter(|(_, keys)| !keys.is_empty()) {
            report(Event::notice(format!(
                "{why}: {}",
                Vec::from_iter(keys.into_iter().cloned()).join(", ")
            )));
        }
        self.remarks.iter().for_each(|remark| report(Event::notice(remark)));
        Ok(())
    }

    fn take_matching(&mut self, pattern: &str) -> Vec<(String, Value)> {
        self.known.extend((!pattern.contains('*')).then(|| pattern.into()));
        self.values.extract_if(.., |key, _| matches(pattern, key)).collect()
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
        let parsed = parse(&spell(&value)).filter(|_| !value.is_array());
        if parsed.is_none() {
            self.wrong(key, &spell(&value), wanted);
        }
        parsed
    }
}

/// Whether the key ends, from a dot on, in the pattern, in which one `*` stands for anything.
fn matches(pattern: &str, key: &str) -> bool {
    let mut ends = [key].into_iter().chain(key.match_indices('.').map(|(at, _)| &key[at + 1..]));
    ends.any(|end| match pattern.split_once('*') {
        Some((first, last)) => end.strip_prefix(first).is_some_and(|rest| rest.ends_with(last)),
        None => end == pattern,
    })
}

pub fn spell(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

pub fn is_neutral(value: &Value) -> bool {
    let text = spell(value).trim().to_lowercase();
    ["", "none", "null", "false", "[]"].contains(&&*text) || number(&text) == Some(0.0)
}

fn number(text: &str) -> Option<f32> {
    text.trim().parse().ok().filter(|number: &f32| !number.is_nan())
}

fn whole(text: &str) -> Option<u64> {
    let exact = text.trim().parse().ok();
    exact.or_else(|| {
        number(text).filter(|own| *own >= 0.0 && own.fract() == 0.0).map(|own| own as u64)
    })
}
