//! A model with LoRAs merged into its weights.

use std::cell::Cell;
use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::merge::{located, origin};
use super::{Listener, Output};
use crate::autograd::Weight;
use crate::checkpoint::Checkpoint;
use crate::checkpoint::save::{self, Changed, Save};
use crate::config::{BaseLora, ModelOptions, SavePrecision};
use crate::error::{Error, Result};
use crate::event::Event;
use crate::{cancel, files};

/// Writes `model` in its own layout, with each LoRA merged into it in turn.
pub fn merge_into_model(
    loras: &[BaseLora],
    (model, options): (&Path, &ModelOptions),
    output: &Output,
    listener: Listener,
) -> Result {
    let loras = located(loras, listener)?;
    let mut checkpoint = Checkpoint::open_weights(model, options, listener.report)?;
    checkpoint.refuse_depth()?;
    let others = options.files();
    let named = loras.iter().map(|lora| &lora.file).chain([&checkpoint.path]).chain(&others);
    let inputs = Vec::from_iter(named.map(PathBuf::as_path));
    match checkpoint.path.is_dir() {
        true => save::check_folder(&output.path, &inputs)
            .and_then(|()| check_outside(output, &checkpoint.path))?,
        false => output.check(&inputs)?,
    }
    checkpoint.add_base_loras(&loras, false, listener.report)?;
    let weights = changed_weights(&checkpoint, listener)?;

    let [done, total] = [Cell::new(0), Cell::new(0)];
    let tick = || {
        done.update(|done| done + 1);
        (listener.report)(Event::progress("merging", done.get().min(total.get()), total.get()));
        cancel::check()
    };
    let save = Save {
        checkpoint: &checkpoint,
        changed: Changed::Merged { weights: &weights, tick: &tick },
        precision: output.precision.map(SavePrecision::dtype),
        longest_side: 0,
        metadata: origin(&loras),
    };
    save.check(&output.path, listener.report)?;
    total.set(save.count());
    let bytes = save.bytes();
    output.check_room(bytes)?;
    save.write(&output.path, &|| output.make_way(listener), listener.report)
        .or_else(|error| cancel::check().and(Err(error)))?;
    output.announce(bytes, listener);
    Ok(())
}

fn check_outside(output: &Output, model: &Path) -> Result {
    match files::is_within(files::folder(&output.path), model) {
        true => Err(Error::file(&output.path, "lies within the model", "name a folder beside it")),
        false => Ok(()),
    }
}

/// Those that the LoRAs change and the model's own files hold.
fn changed_weights(checkpoint: &Checkpoint, listener: Listener) -> Result<Vec<Weight>> {
    let mut seen = HashSet::new();
    let changed = checkpoint
        .models
        .weights()
        .filter(|weight| seen.insert(*weight) && checkpoint.base.changes(weight));
    let is_held = |weight: &&Weight| {
        checkpoint.has(weight.part) && checkpoint.owns(checkpoint.network(weight.part))
    };
    let (held, elsewhere): (Vec<_>, Vec<_>) = changed.partition(is_held);
    for alike in elsewhere.chunk_by(|a, b| a.part == b.part) {
        let title = checkpoint.architecture.preset.component(alike[0].part).title;
        listener.notice(format!(
            "the changes to {} weights of the {title} are left out, as `{}` does not hold it",
            alike.len(),
            checkpoint.path.display()
        ));
    }
    if let Some(packed) = held.iter().find(|weight| checkpoint.is_quantized(weight)) {
        return Err(Error::file(
            checkpoint.network(packed.part).path(),
            "is quantized, and its rounding would lose most of a LoRA",
            "merge into a copy in f16, bf16 or f32, and quantize the result",
        ));
    }
    Ok(held.into_iter().cloned().collect())
}
