//! The same LoRA under other keys, or in another precision.

use std::path::{Path, PathBuf};

use super::output::{NewLora, inherited};
use super::sums::{self, Source, Sum};
use super::{Listener, Made, Output};
use crate::adapters::{Truncation, keys};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::lora::alphas::PEFT_CONFIG;
use crate::checkpoint::lora::{self, LoraFile, Published};
use crate::config::{AdapterOptions, ModelOptions, Naming};
use crate::error::{Error, Result};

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
    let sources = &[open(&path, model, naming.is_some(), listener)?];
    let [Source { lora, published: Published { architecture, .. }, .. }] = sources;
    let mut metadata = inherited(&lora.file)?;
    if let Some(naming) = naming {
        lora.adapters.check(&AdapterOptions { naming, ..AdapterOptions::default() })?;
        let doubt = lora::naming_doubt(&lora.adapters, architecture, naming);
        doubt.into_iter().for_each(|doubt| listener.notice(doubt));
        // Each module now has its alpha, or its scale in its numbers.
        metadata.remove(PEFT_CONFIG);
    } else if output.precision.is_none() && lora.file.container() == "safetensors" {
        listener.notice("neither --naming nor --save-precision is given, so the result is a copy");
    }

    let modules = &lora.adapters.modules;
    let sums = layout(sources, naming, listener)?;
    let namer = naming.map(|naming| sums::namer(architecture, naming, &sums));
    // diffusers misreads a UNet's alphas where they differ, as those that follow from ranks would.
    let gains_alphas = naming.is_some() && !lora.file.keys().any(|key| key.ends_with(keys::ALPHA));
    let mut alphas =
        modules.iter().filter(|module| module.has_rank()).map(|module| module.spec.alpha);
    let alpha = alphas.find(|alpha| *alpha > 0.0).unwrap_or(1.0);
    let dtype = output.dtype(lora.dtype());
    let mut result = NewLora::new(output, listener)?;
    listener.in_batches(
        "converting",
        &sums,
        |sum| sum.work_bytes(sources),
        |sum| {
            let Some(term) = sum.whole_terms(sources).next() else {
                return sum.make(sources, Truncation { rank: None, keep: None }, alpha);
            };
            let mut made = Made {
                module: modules[term.module].alone(),
                values: lora.values(term.module)?,
                kept: None,
            };
            if gains_alphas {
                made.module.set_alpha(&mut made.values, alpha);
            }
            Ok(made)
        },
        |sum, made| {
            let tensors = match &namer {
                Some(namer) => namer.tensors(&made.module, &made.values, dtype),
                None => sum
                    .whole_terms(sources)
                    .flat_map(|term| lora.as_stored(term.module, dtype))
                    .collect(),
            };
            result.add(sum.name(sources), &made, tensors)
        },
    )?;
    result.copy_others(lora)?;
    result.write(metadata)
}

/// kohya's names for a layer that the original files fuse are those of one module.
fn layout(sources: &[Source; 1], naming: Option<Naming>, listener: Listener) -> Result<Vec<Sum>> {
    let [Source { lora, published: Published { architecture, .. }, .. }] = sources;
    let given = sums::as_given(sources)?;
    let is_apart = naming.is_some_and(|naming| naming != Naming::Diffusers)
        && architecture.preset.kohya_has_original_keys
        && !sums::namer(architecture, Naming::Auto, &given).has_original_paths();
    if !is_apart {
        return Ok(given);
    }
    let can_be_summed = lora.adapters.is_lora() && !lora.adapters.has_magnitudes();
    match sums::as_original(sources, architecture)?.filter(|_| can_be_summed) {
        Some(fused) => {
            listener.notice("layers that the original files fuse now share a module, which may have the sum of their ranks");
            Ok(fused)
        }
        None => {
            listener.notice("its layers cannot be fused as in the original files, so they have their paths in diffusers, which not every tool reads in this naming");
            Ok(given)
        }
    }
}

fn open(
    path: &Path,
    model: Option<&PathBuf>,
    needs_layers: bool,
    listener: Listener,
) -> Result<Source> {
    let (lora, published) = match model {
        Some(model) => {
            let checkpoint =
                Checkpoint::open_weights(model, &ModelOptions::default(), listener.report)?;
            let lora = LoraFile::open(path, &checkpoint)?;
            (
                lora,
                Published {
                    architecture: checkpoint.architecture,
                    is_certain: true,
                    unknown: None,
                },
            )
        }
        None => LoraFile::open_alone(path)?,
    };
    if let Some(key) = published.unknown.as_ref().filter(|_| needs_layers) {
        let cause = format!("holds `{key}`, which is of a layer that no published model has");
        return Err(Error::file(path, cause, "add --model, with the model that it was made for"));
    }
    Ok(Source { lora, published, strength: 1.0 })
}
