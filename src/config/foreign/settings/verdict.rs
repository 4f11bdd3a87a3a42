//! Ends the reading of a foreign config, with all its faults in one error or else with notices.

use std::collections::BTreeSet;

use super::{Settings, is_neutral};
use crate::config::spelling;
use crate::error::{Error, Result};
use crate::event::Event;

/// Several times the settings that any trainer has. Each is compared with every known name.
const MAX_UNKNOWN_NAMES: usize = 2000;
/// How many faults of one kind an error names.
const MAX_FAULTS: usize = 30;
/// How many unknown keys a notice names.
const MAX_PASSED_OVER: usize = 300;

impl Settings {
    /// Returns every fault, or else reports what was left out. An unknown setting could change the
    /// result, so it is a fault too, unless its trainer would pass over it or a program wrote the
    /// file with every setting that it has.
    pub fn finish(self, is_generated: bool, report: &dyn Fn(Event)) -> Result {
        // A misspelled key may be set to false or to 0 on purpose, as in `train_unett: false`.
        let typos = if is_generated { BTreeSet::new() } else { self.likely_typos()? };
        let is_typo = |key: &str| typos.contains(name(key));
        let left = self.values.iter().filter(|(key, value)| !is_neutral(value) || is_typo(key));
        let (unknown, mut passed_over): (Vec<_>, Vec<_>) = left
            .map(|(key, _)| key.as_str())
            .partition(|key| !is_generated && (is_typo(key) || self.is_checked(key)));
        self.check(&unknown)?;

        passed_over.truncate(MAX_PASSED_OVER);
        let needless = self.needless.iter().map(String::as_str).collect();
        let ignored = self.ignored.iter().map(|(key, _)| key.as_str()).collect();
        let lists = [
            ("needless here, as lorakiln decides them or they change nothing", needless),
            ("not known, and passed over", passed_over),
            ("left out, as --ignore says", ignored),
        ];
        for (why, keys) in lists.into_iter().filter(|(_, keys)| !keys.is_empty()) {
            report(Event::notice(format!("{why}: {}", keys.join(", "))));
        }
        let mut seen = BTreeSet::new();
        let remarks = self.remarks.iter().filter(|remark| seen.insert(*remark));
        remarks.for_each(|remark| report(Event::notice(remark)));
        Ok(())
    }

    /// Whether the config's own trainer would refuse `key` if it did not know it.
    pub fn is_checked(&self, key: &str) -> bool {
        let table = key.split_inclusive('.').next().unwrap_or_default();
        !self.is_lenient || self.checked.contains(key) || self.checked.contains(table)
    }

    /// Fails with all the faults, and with one `--ignore` for those that it can lift.
    fn check(&self, unknown: &[&str]) -> Result {
        let mut causes = some_of(self.errors.iter().map(Error::to_string));
        let mut remedies = some_of(self.errors.iter().map(|error| error.remedy().to_string()));
        for (key, _) in self.ignored.iter().filter(|(_, seen)| !seen) {
            causes.push(format!("there is no `{key}` to ignore"));
            remedies.push("leave that --ignore out".into());
        }

        if !self.refused.is_empty() {
            let names = some_of(self.refused.iter().map(|(_, name)| name.clone())).join(", or ");
            causes.push(format!("lorakiln cannot do {names}, and the result would differ"));
        }
        match &some_of(unknown.iter().map(|key| format!("`{key}`")))[..] {
            [] => {}
            [key] => causes.push(format!("{key} is not a setting that lorakiln knows")),
            keys => {
                causes.push(format!("{} are not settings that lorakiln knows", keys.join(", ")))
            }
        }
        remedies.extend(self.how_to_go_on(unknown));

        match causes.is_empty() {
            true => Ok(()),
            false => Err(Error::input(causes.join("; "), remedies.join("; "))),
        }
    }

    /// A guess for each typo, and the `--ignore` that leaves out all that is refused or unknown.
    fn how_to_go_on(&self, unknown: &[&str]) -> Option<String> {
        let unknown = &unknown[..unknown.len().min(MAX_FAULTS)];
        let refused = self.refused.iter().map(|(key, _)| key.as_str());
        let names: BTreeSet<_> = refused.chain(unknown.iter().copied()).map(name).collect();
        names.first()?;

        let guesses = some_of(unknown.iter().filter_map(|key| self.guess(key)));
        let question = match guesses.is_empty() {
            true => String::new(),
            false => format!("did you mean {}? Or ", guesses.join(" and ")),
        };
        let object = if self.refused.is_empty() && names.len() == 1 { " it" } else { "" };
        let names = Vec::from_iter(names).join(",");
        Some(format!("{question}add --ignore {names} to go on without{object}"))
    }

    /// The known key that `key` may have been meant to be. If only its place is wrong, that is named.
    fn guess(&self, key: &str) -> Option<String> {
        let nearest = spelling::nearest(key, self.known.iter().map(String::as_str))?;
        let guess = if name(nearest) == name(key) { nearest } else { name(nearest) };
        (guess != key).then(|| format!("`{guess}`"))
    }

    /// The names left over that are close to a known one. The entries of a list repeat their
    /// names, so each is compared only once.
    fn likely_typos(&self) -> Result<BTreeSet<&str>> {
        let known: BTreeSet<_> = self.known.iter().map(|key| name(key)).collect();
        let mut names: BTreeSet<_> = self.values.keys().map(|key| name(key)).collect();
        if names.len() > MAX_UNKNOWN_NAMES {
            return Err(Error::input(
                format!(
                    "it has more than {MAX_UNKNOWN_NAMES} settings that lorakiln does not know"
                ),
                "check that it is the right file",
            ));
        }
        names.retain(|name| spelling::nearest(name, known.iter().copied()).is_some());
        Ok(names)
    }
}

/// The first of `texts` that differ from each other, and last how many more there are.
fn some_of(texts: impl Iterator<Item = String>) -> Vec<String> {
    let mut seen = BTreeSet::new();
    let mut texts: Vec<_> = texts.filter(|text| seen.insert(text.clone())).collect();
    let more = texts.len().saturating_sub(MAX_FAULTS);
    texts.truncate(MAX_FAULTS);
    texts.extend((more > 0).then(|| format!("{more} more")));
    texts
}

/// The last part of a dotted key.
fn name(key: &str) -> &str {
    key.rsplit('.').next().unwrap_or_default()
}
