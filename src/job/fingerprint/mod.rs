//! All that decides what a run learns, but for its length. A resumed run must share it.
//!
//! Every setting is part of it, under its key, unless its field is marked `not_learned`. A run that
//! was stored before a setting existed had its default, so adding one never disowns a run.

mod released;

use std::collections::{BTreeMap, BTreeSet};

pub use self::released::{LAYOUT, PICTURES, shape, started_from};
use super::Job;
use crate::config::{Pictures, TrainConfig, aliases, native};
use crate::data::{Dataset, Item};
use crate::error::Result;
use crate::event::Event;

/// A text for each setting, by the name that the user knows. An empty one stands for the default.
pub type Fingerprint = BTreeMap<String, String>;

pub fn of(job: &Job, report: &dyn Fn(Event)) -> Result<Fingerprint> {
    let mut fingerprint = settings(&job.config);
    let entries =
        released::entries(job)?.into_iter().chain(job.checkpoint.text_fingerprint(report)?);
    fingerprint.extend(entries.map(|(name, text)| (name.into(), text)));
    fingerprint.insert(PICTURES.into(), pictures(&job.dataset));
    // They count by what their files hold, wherever those lie.
    fingerprint.insert("base_loras".into(), job.checkpoint.base.fingerprint());
    Ok(fingerprint)
}

/// A hash of what the pictures teach. Without references and moved crops it is the one that stored
/// runs have.
pub fn pictures(dataset: &Dataset) -> String {
    let mut plain = released::pictures(dataset);
    if dataset.items.iter().any(|item| item.crop.is_some()) {
        let crops = Vec::from_iter(dataset.items.iter().map(|item| item.crop));
        plain = blake3::hash(format!("{plain} {}", native::tree(&crops)).as_bytes()).to_string();
    }
    if dataset.items.iter().all(|item| item.references.is_empty()) {
        return plain;
    }
    let mut hasher = blake3::Hasher::new();
    for digests in dataset.items.iter().map(Item::reference_digests) {
        hasher.update(&(digests.len() as u64).to_le_bytes()).update(&digests);
    }
    hasher.update(plain.as_bytes()).finalize().to_string()
}

/// The names of what `stored` recorded and `present` has otherwise.
pub fn differences(stored: &Fingerprint, present: &Fingerprint) -> Vec<String> {
    let rename = |name: &String| {
        let (folder, key) = split(name);
        format!("{folder}{}", aliases::present(key))
    };
    let stored: BTreeMap<_, _> = stored.iter().map(|(name, text)| (rename(name), text)).collect();
    let differs = |name: &&String| {
        let text = present.get(*name).map_or("", String::as_str);
        match stored.get(*name) {
            Some(earlier) => *earlier != text,
            None => !text.is_empty() && !released::was_not_recorded(name),
        }
    };
    let names: BTreeSet<_> = stored.keys().chain(present.keys()).collect();
    names.into_iter().filter(differs).cloned().collect()
}

/// The entries that are a setting's key and its value.
fn settings(config: &TrainConfig) -> Fingerprint {
    let mut entries = native::learned(config, &TrainConfig::new("", "", ""));
    // Each folder's are listed in turn, whichever setting names the folder.
    entries.retain(|key, _| key != "folders" && !key.starts_with("pictures."));
    for (place, pictures) in config.all_pictures().iter().enumerate() {
        let folder =
            if place == 0 { String::new() } else { format!("folder {}{OF_FOLDER}", place + 1) };
        let settings = native::learned(pictures, &Pictures::default());
        entries.extend(
            settings.into_iter().map(|(key, text)| (format!("{folder}pictures.{key}"), text)),
        );
    }
    entries.retain(|name, text| {
        let (_, key) = split(name);
        // As with masks, where references lie counts only through what is found there.
        let is_covered = released::covers(key) || key == "pictures.references";
        !(is_covered || text.is_empty() && released::is_default_if_absent(key))
    });
    entries
}

const OF_FOLDER: &str = "'s ";

/// An entry's name as any words that tell its folder, and the rest.
fn split(name: &str) -> (&str, &str) {
    let end = name.find(OF_FOLDER).filter(|_| name.starts_with("folder "));
    name.split_at(end.map_or(0, |end| end + OF_FOLDER.len()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(assignments: &[&str]) -> Fingerprint {
        let mut config = TrainConfig::new("model", "pictures", "out");
        config.folders.push(Pictures::default());
        assignments.iter().for_each(|setting| config.set(setting).unwrap());
        settings(&config)
    }

    fn stored(entries: &[(&str, &str)]) -> Fingerprint {
        entries.iter().map(|(name, text)| (name.to_string(), text.to_string())).collect()
    }

    #[test]
    fn a_setting_counts_unless_its_field_opts_out() {
        let changed = with(&["trigger=sks", "loss.huber_c=0.5", "pictures.flip=true"]);
        assert_eq!(
            differences(&with(&[]), &changed),
            ["folder 2's pictures.flip", "loss.huber_c", "pictures.flip", "trigger"]
        );
        assert_eq!(differences(&changed, &with(&[])).len(), 4);

        let harmless = [
            "out=other",
            "steps=9",
            "hardware.device=cpu",
            "saving.keep=2",
            "samples.skip_first=true",
            "held_out.every=3",
            "adapter.naming=diffusers",
            "fallback=wait",
            "sample_every=2",
            "save_every=2",
        ];
        assert_eq!(with(&harmless), with(&[]));
    }

    #[test]
    fn only_what_a_stored_run_recorded_is_compared() {
        // The first release did not record the trigger, and recorded `min_snr` unless it was unset.
        assert_eq!(
            differences(&stored(&[]), &with(&["trigger=sks", "loss.min_snr=5"])),
            ["loss.min_snr"]
        );
        let tokenizer = |hash| stored(&[("--t5-tokenizer", hash)]);
        assert!(differences(&stored(&[]), &tokenizer("a")).is_empty());
        assert_eq!(differences(&tokenizer("b"), &tokenizer("a")), ["--t5-tokenizer"]);
    }

    #[test]
    fn a_run_that_was_stored_under_earlier_keys_is_the_same_run() {
        let earlier = stored(&[
            ("loss.knee", "0.5"),
            ("pictures.least_side", "64"),
            ("folder 2's pictures.least_side", "64"),
        ]);
        assert!(
            differences(&earlier, &with(&["loss.huber_c=0.5", "pictures.min_bucket_side=64"]))
                .is_empty()
        );
        assert_eq!(
            differences(&earlier, &with(&["loss.huber_c=0.4", "pictures.least_side=64"])),
            ["loss.huber_c"]
        );
    }
}
