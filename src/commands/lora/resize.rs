//! The best approximation of a LoRA at a lower rank.

use std::path::Path;

use super::output::{NewLora, inherited};
use super::{Listener, Made, Output, check_limits, factors};
use crate::adapters::{Module, Truncation};
use crate::checkpoint::lora::{self, LoraFile, Namer, alphas};
use crate::config::Naming;
use crate::error::Result;

pub fn resize(name: &Path, limits: Truncation, output: &Output, listener: Listener) -> Result {
    check_limits(limits)?;
    let path = lora::locate(name, listener.report)?;
    output.check(&[&path])?;
    let (lora, published) = LoraFile::open_alone(&path)?;
    let modules = &lora.adapters.modules;
    let is_plain = lora.adapters.is_lora();
    let max_rank = lora.adapters.max_rank();
    if !is_plain {
        let kind = lora.adapters.name();
        listener.notice(format!("the result is a LoRA, which may be larger than this {kind}"));
    } else if let Some(rank) = limits.rank.filter(|_| limits.keep.is_none())
        && max_rank <= rank
    {
        listener.notice(format!("no layer has a rank above {rank}, so none is cut down"));
    }

    // A LoRA's keys are those that its tools load. Another kind's may be no LoRA's.
    let keeps_keys =
        is_plain && !alphas::is_of_peft_folder(&lora.file) || published.unknown.is_some();
    let layers = modules.iter().map(|module| &module.layers[..]);
    let namer = Namer::new(&published.architecture, Naming::Auto, layers);
    let alpha = limits.rank.filter(|rank| *rank < max_rank || !is_plain).unwrap_or(max_rank) as f32;
    let dtype = output.dtype(lora.dtype());
    let mut result = NewLora::new(output, listener)?;
    listener.in_batches(
        "resizing",
        &Vec::from_iter(0..modules.len()),
        |number| modules[*number].work_bytes(),
        |number| Ok(resized(&modules[*number], factors(&lora, *number)?, limits, alpha)),
        |&number, made| {
            let tensors = match keeps_keys {
                true => lora.in_place_of(number, &made.module, &made.values, dtype),
                false => namer.tensors(&made.module, &made.values, dtype),
            };
            result.add(lora.name(number), &made, tensors)
        },
    )?;
    result.copy_others(&lora)?;
    result.write_described(inherited(&lora.file)?, &published.architecture)
}

/// A change of norms has no rank, and stays as it is.
fn resized(module: &Module, values: Vec<f32>, limits: Truncation, alpha: f32) -> Made {
    let Some((product, kept)) = module.change(&values).map(|change| change.truncated(limits))
    else {
        return Made { module: module.alone(), values, kept: None };
    };
    let (module, values) =
        Module::of_product(module.layers.clone(), product, alpha, module.magnitudes(&values));
    Made { module, values, kept: Some(kept) }
}
