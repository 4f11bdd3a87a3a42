//! How a job differs from a stored run, and whether that run could go on as the job.

use std::fmt;

use super::stored::Stored;
use crate::config::{HeldOut, TrainConfig, foreign};
use crate::data::Item;
use crate::error::Result;
use crate::job::state::{self, State};
use crate::job::{Fingerprint, Job, Lengths, fingerprint, pictures};
use crate::train::optimizer::{Optimizer, tensor_shapes};

/// The entries without which a state's numbers mean something else, beside a LoRA's layout.
const FIXED: [&str; 4] = ["the model", "--full", "optimizer.kind", "optimizer.bf16_weights"];
/// A run from before these settings is held to the pictures and captions that they give instead.
const OF_READING: [&str; 3] =
    ["pictures.conventions", "pictures.caption_lines", "pictures.mask_labels"];
/// A longer value, such as a hash, is not shown.
const MAX_SHOWN: usize = 24;

#[derive(Default)]
pub struct Difference {
    /// By the names that the user knows.
    settings: Vec<String>,
    /// The same, with their values where those tell anything.
    pub changes: Vec<String>,
    /// Phrases that say more, and name the files.
    details: Vec<String>,
    /// Why the run cannot go on, and what to do instead.
    pub obstacle: Option<(String, String)>,
    /// Whether the job has taken the stored run's pictures, as the same files now read otherwise.
    pub is_read_as_before: bool,
}

impl Difference {
    /// Gives `job` the stored run's order of pictures and its place among the epochs, and compares
    /// the two. `found` is the job's pictures as it read them, and `settings` its fingerprint.
    pub fn between(
        job: &mut Job,
        found: &[Item],
        settings: &mut Fingerprint,
        stored: &Stored,
    ) -> Result<Self> {
        let earlier = stored.state.items();
        let ordered = match &earlier {
            Some(earlier) => pictures::in_stored_order(found, earlier, &job.folders),
            None => found.into(),
        };
        let original = earlier
            .as_ref()
            .filter(|earlier| is_original_reading(job, &ordered, &stored.state, earlier));
        take_pictures(job, settings, original.cloned().unwrap_or(ordered))?;
        let record = &stored.state.record;
        // A state before version 3 knows its batch, and not how many pictures it had.
        let batch = stored.state.settings.get("--batch").and_then(|batch| batch.parse().ok());
        let guessed = || Lengths::new(job.dataset.epoch_len(), batch.unwrap_or(1).max(1));
        let lengths = record.lengths.unwrap_or_else(guessed);
        job.shift = record.shift.after_change(stored.step(), lengths, job.calendar().lengths());

        let mut names = fingerprint::differences(&stored.state.settings, settings);
        let is_of_reading = |name: &str| OF_READING.iter().any(|key| name.ends_with(key));
        names.retain(|name| stored.state.settings.contains_key(name) || !is_of_reading(name));
        let changes =
            names.iter().map(|name| change(name, &stored.state.settings, settings)).collect();
        let obstacle = obstacle(job, stored, &names);
        let has_other_pictures = names.iter().any(|name| name == fingerprint::PICTURES);
        let pictures = earlier.as_ref().filter(|_| has_other_pictures);
        let mut details = pictures
            .map_or(Vec::new(), |earlier| other_pictures(job, found, &stored.state, earlier));
        details.extend(
            names.iter().filter_map(|key| Some(format!("{key} is set by {}", foreign::flag(key)?))),
        );
        if stored.step() > job.steps() {
            names.push("--steps".into());
            details.push(format!("it has taken {} steps already", stored.step()));
        }
        Ok(Self {
            settings: names,
            changes,
            details,
            obstacle,
            is_read_as_before: original.is_some(),
        })
    }

    /// How many settings differ.
    pub fn count(&self) -> usize {
        self.settings.len()
    }

    pub fn is_empty(&self) -> bool {
        self.settings.is_empty()
    }
}

/// Follows the words "differs in".
impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.settings.join(" and "))?;
        if self.details.is_empty() { Ok(()) } else { write!(f, " ({})", self.details.join("; ")) }
    }
}

/// Has `job` train on `items`, and keeps its fingerprint true.
pub fn take_pictures(job: &mut Job, settings: &mut Fingerprint, items: Vec<Item>) -> Result {
    job.replace_pictures(items)?;
    settings.insert(fingerprint::PICTURES.into(), fingerprint::pictures(&job.dataset));
    Ok(())
}

/// Whether the same files under the same settings gave the stored run other pictures or captions.
/// Only lorakiln itself can have changed then. The job's are `ordered` as the stored run's.
fn is_original_reading(job: &Job, ordered: &[Item], state: &State, earlier: &[Item]) -> bool {
    state.record.sources == job.sources
        && !ordered.iter().map(reading).eq(earlier.iter().map(reading))
        && earlier.iter().all(|item| item.folder < job.folders.len())
        && state.record.has_settings_of(&job.config)
        && pictures::are_intact(earlier, ordered)
}

/// All of a picture that decides what it teaches.
fn reading(item: &Item) -> impl PartialEq {
    let files =
        Vec::from_iter(item.with_references().map(|one| (one.digest, one.scaled, one.bucket)));
    (files, item.mask_digest(), &item.caption, item.repeats, item.crop)
}

/// Names the files that differ, or else what makes another dataset of the same files.
fn other_pictures(job: &Job, found: &[Item], state: &State, earlier: &[Item]) -> Vec<String> {
    let mut phrases = pictures::differences(found, earlier, &job.folders);
    if let (true, Some(config)) = (phrases.is_empty(), state.record.config()) {
        let split = |config: &TrainConfig| {
            let HeldOut { fraction, seed, .. } = config.held_out;
            (fraction > 0.0).then_some((fraction, seed.unwrap_or(config.seed)))
        };
        phrases.push(match split(&config) != split(&job.config) {
            true => "--held-out leaves out other pictures".into(),
            false => "the class pictures are others".into(),
        });
    }
    phrases
}

fn change(name: &str, stored: &Fingerprint, present: &Fingerprint) -> String {
    let [from, to] = [stored, present].map(|settings| match settings.get(name) {
        Some(text) if !text.is_empty() => text.as_str(),
        _ => "its default",
    });
    match from.len().max(to.len()) <= MAX_SHOWN {
        true => format!("{name} from {from} to {to}"),
        false => name.into(),
    }
}

fn obstacle(job: &Job, stored: &Stored, names: &[String]) -> Option<(String, String)> {
    let layout = &stored.state.record.layout;
    let has_same_layout = !layout.is_empty() && *layout == state::layout(&job.adapters);
    let is_fixed = |name: &&String| {
        FIXED.contains(&name.as_str())
            || !has_same_layout && fingerprint::LAYOUT.contains(&name.as_str())
    };
    let mut fixed = Vec::from_iter(names.iter().filter(is_fixed).cloned());
    // An EMA, which is the last list, can be begun or dropped.
    let lengths = Optimizer::lengths(&job.config.optimizer, &tensor_shapes(&job.adapters));
    if fixed.is_empty() && lengths[..4] != stored.lengths[..4] {
        let is_text = lengths[0] != stored.lengths[0];
        fixed.push(
            if is_text { "the networks that are trained" } else { "what the optimizer remembers" }
                .into(),
        );
    }
    let step = stored.step();
    if !fixed.is_empty() {
        let instead = match job.config.full {
            true => "one of its saves as --model".into(),
            false => format!("--from-lora {}", stored.files.state().display()),
        };
        return Some((
            format!("{} cannot change in the middle of a run", fixed.join(" and ")),
            format!(
                "undo that, add --restart, or start a new run with {instead} and another --out"
            ),
        ));
    }
    (step >= job.steps()).then(|| {
        let cause =
            format!("it has taken {step} steps, and this run is {} steps long", job.steps());
        (cause, "raise --steps or --epochs, or add --restart".into())
    })
}
