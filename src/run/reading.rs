//! How a stored run read its config and its folders, where this lorakiln reads them otherwise.

use super::stored::Stored;
use crate::config::{Conventions, Pictures, TrainConfig, native};
use crate::data::SampleGenerator;
use crate::data::caption::Captioner;
use crate::error::Result;
use crate::event::Event;
use crate::job::state::Record;
use crate::job::{Encodings, Job};

const CONFIG: &str = "its config";
pub const PICTURES: &str = "its pictures and captions";

pub struct Reading {
    pub config: TrainConfig,
    /// What would be read otherwise now.
    pub parts: Vec<&'static str>,
    /// Whether only the fingerprint can tell that the run was read so.
    pub is_guess: bool,
}

impl Reading {
    /// `config` is what the command gives now.
    pub fn of(stored: &Stored, config: &TrainConfig, report: &dyn Fn(Event)) -> Option<Self> {
        let record = &stored.state.record;
        let recorded = recorded_config(record, config);
        let conventions = recorded_conventions(record);
        if conventions.is_some_and(|own| own != Conventions::FirstRelease) {
            return recorded.map(|config| Self { config, parts: vec![CONFIG], is_guess: false });
        }

        let is_guess = recorded.is_none();
        let released = by_first_release(recorded.or_else(|| guessed_config(config))?);
        let progress = |event: Event| {
            if !matches!(event, Event::Notice { .. }) {
                report(event);
            }
        };
        let earlier = lessons(&released, &progress).ok()?;
        let changes = [
            (!native::learn_alike(&released, &by_first_release(config.clone()))).then_some(CONFIG),
            (lessons(config, &progress).ok() != Some(earlier)).then_some(PICTURES),
        ];
        let parts = Vec::from_iter(changes.into_iter().flatten());
        // A run that would be read alike needs no special conventions, unless it has them already.
        let is_needed = !parts.is_empty() || conventions.is_some();
        is_needed.then_some(Self { config: released, parts, is_guess })
    }
}

/// The stored run's own config, if the same command and files now give another.
fn recorded_config(record: &Record, config: &TrainConfig) -> Option<TrainConfig> {
    let is_same_command = record.given.iter().any(|given| Some(given) == config.given.as_ref());
    if !is_same_command || record.has_settings_of(config) {
        return None;
    }
    native::with_learned(config, &record.config()?)
}

/// `None` for a run that began before there were any.
fn recorded_conventions(record: &Record) -> Option<Conventions> {
    let config: toml::Table = record.config.as_ref()?.parse().ok()?;
    config.get("pictures")?.get("conventions")?.clone().try_into().ok()
}

/// What the first release made of the command, unless the user asks for what it did not have.
fn guessed_config(config: &TrainConfig) -> Option<TrainConfig> {
    let is_old = |pictures: &Pictures| *pictures == with_only(pictures, Conventions::Lorakiln);
    match config.as_released() {
        // A folder that a flag has added may have copied the corrections of another.
        Some(released) => is_old(&released.pictures).then_some(released),
        None => config.folders.iter().chain([&config.pictures]).all(is_old).then(|| config.clone()),
    }
}

fn by_first_release(mut config: TrainConfig) -> TrainConfig {
    for pictures in config.folders.iter_mut().chain([&mut config.pictures]) {
        *pictures = with_only(pictures, Conventions::FirstRelease);
    }
    config
}

/// `pictures` under `conventions`, without the other settings that the first release lacked.
fn with_only(pictures: &Pictures, conventions: Conventions) -> Pictures {
    let Pictures { caption_lines, caption_column, wildcards, mask_labels, .. } =
        Pictures::default();
    Pictures {
        conventions,
        caption_lines,
        caption_column,
        wildcards,
        mask_labels,
        ..pictures.clone()
    }
}

/// A hash of which files a run of `config` trains on, and of the forms that their captions take.
fn lessons(config: &TrainConfig, report: &dyn Fn(Event)) -> Result<blake3::Hash> {
    let job = Job::open(config, report)?;
    let encodings = Encodings::open(&job, report)?;
    let mut hasher = blake3::Hasher::new();
    for item in job.dataset.all() {
        let options = &job.folders[item.folder];
        let captioner = Captioner::new(options, config.trigger.as_deref());
        let draws = if options.varies_captions() { 8 } else { 1 };
        let generators = (0..draws).map(|step| SampleGenerator { seed: 0, step, place: 0 });
        let drawn = generators.map(|generator| captioner.drawn(&item.caption, generator));
        let forms = drawn.chain(options.drops_captions().then(|| captioner.dropped()));
        let tokens = Vec::from_iter(forms.map(|form| encodings.tokens(&form)));
        let lesson = (&item.path, &item.caption, item.repeats, &item.mask, tokens);
        hasher.update(format!("{lesson:?}").as_bytes());
    }
    Ok(hasher.finalize())
}
