//! Reads what a run has trained, from its LoRA or from its state.

use std::collections::HashMap;
use std::path::Path;

use super::record::{self, Module};
use super::{State, Unreadable, is_state};
use crate::adapters::Adapters;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::lora::{self, Loaded};
use crate::config::TrainConfig;
use crate::containers::TensorFile;
use crate::error::{Error, Result};
use crate::files;
use crate::files::run::CONFIG;
use crate::job::fingerprint;
use crate::train::optimizer::{Optimizer, tensor_shapes};
use crate::train::targets;

/// A LoRA's file, or the LoRA in a run's state.
pub fn read_lora(path: &Path, checkpoint: &Checkpoint) -> Result<Loaded> {
    read(path, checkpoint, false)
}

/// The same, or with `may_be_full` the weights in a full fine-tune's state.
pub fn read(path: &Path, checkpoint: &Checkpoint, may_be_full: bool) -> Result<Loaded> {
    let file = lora::open(path)?;
    if !is_state(&file) {
        return lora::read(path, checkpoint);
    }
    let (state, result) = State::check(&file).map_err(|why| unreadable(path, &why))?;
    let config = shape(&state);
    if config.full && !may_be_full {
        return Err(Error::file(
            path,
            "is the state of a full fine-tune, which is no LoRA",
            "give one of its saves as --model; stopping the run makes one",
        ));
    }
    let adapters = match &state.record.layout[..] {
        [] if config.full => targets::whole(&config, checkpoint)?,
        [] if config.adapter.from.is_some() => first_lora(path, &state, checkpoint)?,
        [] => targets::choose(&config, checkpoint)?,
        layout => laid_out(layout, checkpoint),
    };
    let values = file.get(result)?;
    let [len, ..] = Optimizer::lengths(&config.optimizer, &tensor_shapes(&adapters));
    let fits = adapters.modules.iter().all(|module| module.spec.kind.fits(module.size()));
    let is_whole =
        state.record.layout.is_empty() || fits && record::layout(&adapters) == state.record.layout;
    if !is_whole || len != values.count() {
        let cause =
            format!("was not trained on this {} model", checkpoint.architecture.preset.name);
        return Err(Error::file(path, cause, "give the model that its run was trained on"));
    }
    Ok(Loaded::new(adapters, values.values()))
}

/// What a state's file says, once all of it has been checked.
pub fn check(file: &TensorFile) -> Result<State, Unreadable> {
    State::check(file).map(|(state, _)| state)
}

/// A config with the settings that shape what `state` trains.
pub fn shape(state: &State) -> TrainConfig {
    fingerprint::shape(&state.settings)
}

/// Whether any of the state's modules is of the denoiser, and whether any is of a text encoder.
pub fn networks(state: &State) -> [bool; 2] {
    let adapter = shape(state).adapter;
    let layers = state.record.layout.iter().flat_map(|module| &module.layers);
    let has = |text: bool| layers.clone().any(|layer| layer.starts_with(record::TEXT) == text);
    match state.record.layout.is_empty() {
        true => [!adapter.text_only, adapter.trains_text()],
        false => [has(false), has(true)],
    }
}

fn unreadable(path: &Path, why: &Unreadable) -> Error {
    match why {
        Unreadable::Damaged => Error::file(path, "is damaged", "use one of its run's saves"),
        Unreadable::Newer => {
            Error::file(path, "was written by a newer lorakiln", "use that version")
        }
    }
}

fn laid_out(layout: &[Module], checkpoint: &Checkpoint) -> Adapters {
    let layers =
        layout.iter().flat_map(|module| module.layers.iter().map(move |layer| (layer, module)));
    let modules: HashMap<_, _> = layers.collect();
    checkpoint.models.adapters(|weight| modules.get(&record::layer(weight))?.spec(weight))
}

/// A state before version 3 lacks the layers of the LoRA that its run started from. The config
/// beside it names that LoRA, relative to the working folder or to its own.
fn first_lora(path: &Path, state: &State, checkpoint: &Checkpoint) -> Result<Adapters> {
    let config = TrainConfig::open(files::beside(path, CONFIG), |_| ()).ok();
    let named = config.and_then(|config| config.adapter.from).into_iter();
    let mut candidates = named.flat_map(|from| [files::folder(path).join(&from), from]);
    let from = candidates.find(|from| fingerprint::started_from(&state.settings, from));
    let from = from.ok_or_else(|| {
        Error::file(
            path,
            "does not list its layers, and the LoRA that its run started from cannot be found",
            "resume the run and stop it, which writes its LoRA",
        )
    })?;
    Ok(lora::read(&from, checkpoint)?.adapters)
}
