//! The same LoRA under other keys, or in another precision.

use std::path::{Path, PathBuf};

use super::output::{NewLora, inherited};
use super::{Listener, Made, Output};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::lora::alphas::PEFT_CONFIG;
use crate::checkpoint::lora::{self, LoraFile, Namer};
use crate::config::{AdapterOptions, ModelOptions, Naming};
use crate::error::{Error, Result};
use crate::families::Architecture;

/// Without a `naming`, the keys stay. A `model` tells the layers of one that is not as published.
pub fn convert(
    name: &Path,
    naming: Option<Naming>,
    model: Option<&PathBuf>,
    output: &Output,
    listener: Listener,
) -> Result {
    let path = lora::locate(name, listener.report)?;
    output.check(&Vec::from_iter([&path].into_iter().chain(model).map(PathBuf::as_path)))?;
    let (lora, architecture) = open(&path, model, naming.is_some(), listener)?;
    let mut metadata = inherited(&lora.file)?;
    if let Some(naming) = naming {
        lora.adapters.check(&AdapterOptions { naming, ..AdapterOptions::default() })?;
        let doubt = lora::naming_doubt(&lora.adapters, &architecture, naming);
        doubt.into_iter().for_each(|doubt| listener.notice(doubt));
        // Each module now has its alpha, or its scale in its numbers.
        metadata.remove(PEFT_CONFIG);
    } else if output.precision.is_none() && lora.file.container() == "safetensors" {
        listener.notice("neither --naming nor --save-precision is given, so the result is a copy");
    }

    let modules = &lora.adapters.modules;
    let layers = || modules.iter().map(|module| &module.layers[..]);
    let namer = naming.map(|naming| Namer::new(&architecture, naming, layers()));
    let dtype = output.dtype(lora.dtype());
    let mut result = NewLora::new(output, listener)?;
    listener.in_batches(
        "converting",
        &Vec::from_iter(0..modules.len()),
        |number| 4 * modules[*number].range().len(),
        |number| lora.values(*number),
        |&number, values| {
            let made = Made { module: modules[number].alone(), values, kept: None };
            let tensors = match &namer {
                Some(namer) => namer.tensors(&made.module, &made.values, dtype),
                None => lora.as_stored(number, dtype),
            };
            result.add(lora.name(number), &made, tensors)
        },
    )?;
    result.copy_others(&lora)?;
    result.write(metadata)
}

fn open(
    path: &Path,
    model: Option<&PathBuf>,
    needs_layers: bool,
    listener: Listener,
) -> Result<(LoraFile, Architecture)> {
    if let Some(model) = model {
        let checkpoint =
            Checkpoint::open_weights(model, &ModelOptions::default(), listener.report)?;
        return Ok((LoraFile::open(path, &checkpoint)?, checkpoint.architecture));
    }
    let (lora, published) = LoraFile::open_alone(path)?;
    if let Some(key) = published.unknown.filter(|_| needs_layers) {
        let cause = format!("holds `{key}`, which is of a layer that no published model has");
        return Err(Error::file(path, cause, "add --model, with the model that it was made for"));
    }
    Ok((lora, published.architecture))
}
