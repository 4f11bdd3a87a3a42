//! The difference between a model and its fine-tune, as a LoRA.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use lorakiln_shaders::DType;

use super::output::NewLora;
use super::{Listener, Made, Output, check_limits};
use crate::adapters::{Change, Dense, Module, Truncation};
use crate::autograd::{Part, Weight};
use crate::checkpoint::Checkpoint;
use crate::checkpoint::lora::{self, Namer};
use crate::config::{ModelOptions, Naming};
use crate::containers::StoredTensor;
use crate::error::{Error, Result};

/// Sums of larger ones could overflow.
const MAX_WEIGHT: f32 = 1e30;

pub struct Extraction {
    pub model: PathBuf,
    pub tuned: PathBuf,
    pub limits: Truncation,
    pub naming: Naming,
}

struct Pair {
    base: Checkpoint,
    tuned: Checkpoint,
}

pub fn extract(extraction: &Extraction, output: &Output, listener: Listener) -> Result {
    let Extraction { model, tuned, limits, naming } = extraction;
    check_limits(*limits)?;
    output.check(&[model, tuned])?;
    let open =
        |name: &Path| Checkpoint::open_weights(name, &ModelOptions::default(), listener.report);
    let pair = Pair { base: open(model)?, tuned: open(tuned)? };
    pair.check(listener)?;
    let architecture = &pair.tuned.architecture;
    let naming = &pair.naming(*naming);
    let modules = pair.modules(*naming);

    let namer = Namer::new(architecture, *naming, modules.iter().map(Vec::as_slice));
    let dtype = output.dtype(DType::F16);
    let mut result = NewLora::new(output, listener)?;
    listener.in_batches(
        "extracting",
        &modules,
        |layers| layers.iter().map(|layer| 12 * layer.form.count()).sum(),
        |layers| pair.make(layers, *limits),
        |layers, made| {
            let Some(made) = made else { return Ok(()) };
            let (name, _) = &lora::paths(architecture, &layers[0])[usize::from(layers.len() > 1)];
            let network = architecture.preset.component(layers[0].part).subfolder;
            result.add(
                &format!("{network}.{name}"),
                &made,
                namer.tensors(&made.module, &made.values, dtype),
            )
        },
    )?;
    pair.report_left_out(&modules, listener)?;
    if result.is_empty() {
        let cause =
            format!("differs from `{}` in no layer that a LoRA can change", model.display());
        return Err(Error::file(
            tuned,
            cause,
            "give the fine-tune as --tuned, and its base as --model",
        ));
    }

    let mut metadata = output.fresh_metadata();
    let of_family = architecture.networks.lora_metadata(architecture.schedule.objective);
    metadata.extend(of_family.into_iter().map(|(key, value)| (key.into(), value)));
    result.write_described(metadata, architecture)
}

impl Pair {
    /// Refuses two models with other layers, and names any network that only one of them holds.
    fn check(&self, listener: Listener) -> Result {
        let both = [&self.base, &self.tuned];
        both.iter().try_for_each(|model| model.refuse_depth())?;
        let [base, tuned] = both.map(|model| model.path.display());
        let [of_base, of_tuned] = both.map(|model| model.architecture.preset.name);
        let [first, second] = both.map(|model| HashSet::<_>::from_iter(self.shared(model)));
        let cause = match () {
            () if of_base != of_tuned => {
                format!("`{base}` is {of_base}, and `{tuned}` is {of_tuned}")
            }
            () if first != second => {
                format!("`{base}` and `{tuned}` are {of_base} models of different sizes")
            }
            () => String::new(),
        };
        if !cause.is_empty() {
            return Err(Error::input(
                cause,
                "give as --model the model that --tuned was trained from",
            ));
        }
        for network in self.tuned.networks.iter().filter(|network| !self.base.has(network.part())) {
            let title = network.component.title;
            listener.notice(format!(
                "the {title} of `{tuned}` is left out, as `{base}` has none to compare"
            ));
        }
        Ok(())
    }

    /// The weights of `model` in the networks that both hold.
    fn shared<'a>(&self, model: &'a Checkpoint) -> impl Iterator<Item = &'a Weight> {
        model
            .models
            .weights()
            .filter(|weight| self.base.has(weight.part) && self.tuned.has(weight.part))
    }

    /// Under kohya's names for a transformer that fuses its layers, diffusers skips all but the blocks.
    fn naming(&self, asked: Naming) -> Naming {
        let is_kohyas = asked == Naming::Auto && !self.base.architecture.family().has_peft_loras;
        let fuses = self.modules(asked).iter().any(|layers| layers.len() > 1);
        if is_kohyas && fuses { Naming::Diffusers } else { asked }
    }

    /// The layers of each module. Those that the family's LoRAs fuse share one.
    fn modules(&self, naming: Naming) -> Vec<Vec<Weight>> {
        let architecture = &self.base.architecture;
        let fuses = naming != Naming::Diffusers && architecture.preset.kohya_has_original_keys;
        let shared = HashSet::<_>::from_iter(self.shared(&self.base));
        let is_adapted = |weight: &&Weight| {
            shared.contains(weight) && weight.is_adaptable() && !weight.is_norm()
        };
        let mut modules = Vec::<Vec<Weight>>::new();
        let mut places = HashMap::new();
        for layer in self.base.models.adaptable().flatten().filter(is_adapted) {
            let is_fused = fuses && layer.part == Part::Denoiser;
            let (name, _) = lora::paths(architecture, layer)[usize::from(is_fused)].clone();
            let place = *places.entry((layer.part, name)).or_insert(modules.len());
            modules.resize(modules.len().max(place + 1), Vec::new());
            if !modules[place].contains(layer) {
                modules[place].push(layer.clone());
            }
        }
        modules
    }

    /// `None` where nothing has changed.
    fn make(&self, layers: &[Weight], limits: Truncation) -> Result<Option<Made>> {
        let mut values = Vec::with_capacity(layers.iter().map(|layer| layer.form.count()).sum());
        for layer in layers {
            let end = values.len() + layer.form.count();
            values.extend(self.difference(layer)?.unwrap_or_default());
            values.resize(end, 0.0);
        }
        if values.iter().all(|value| *value == 0.0) {
            return Ok(None);
        }
        let rows = layers.iter().map(|layer| layer.form.outputs()).sum();
        let (product, kept) = Change::Dense(Dense { rows, values }).truncated(limits);
        let (module, values) =
            Module::of_product(layers.into(), product, limits.rank.unwrap_or(1) as f32, None);
        Ok(Some(Made { module, values, kept: Some(kept) }))
    }

    /// What the fine-tune adds to a weight, unless it only stores it in another type.
    fn difference(&self, weight: &Weight) -> Result<Option<Vec<f32>>> {
        let [base, tuned] =
            [&self.base, &self.tuned].map(|model| model.stored(weight).expect("both hold it"));
        let read = |stored: &StoredTensor, model: &Checkpoint| {
            let values = stored.values();
            stored.release();
            if values.iter().all(|value| value.abs() <= MAX_WEIGHT) {
                return Ok(values);
            }
            let cause = format!("holds numbers in `{}` that are huge or not finite", weight.name);
            Err(Error::file(&model.path, cause, "fetch it again, or use an earlier save"))
        };
        let before = read(base, &self.base)?;
        let mut after = read(tuned, &self.tuned)?;
        if is_rounded(&before, &after, tuned) || is_rounded(&after, &before, base) {
            return Ok(None);
        }
        after.iter_mut().zip(before).for_each(|(after, before)| *after -= before);
        Ok(Some(after))
    }

    fn report_left_out(&self, modules: &[Vec<Weight>], listener: Listener) -> Result {
        let mut seen = HashSet::<_>::from_iter(modules.iter().flatten());
        let mut changed = Vec::new();
        for weight in self.shared(&self.base).filter(|weight| seen.insert(weight)) {
            changed.extend(self.difference(weight)?.map(|_| &weight.name));
        }
        if let [first, ..] = changed[..] {
            listener.notice(format!(
                "the changes to {} biases, norms and other weights that a LoRA does not hold are left out, such as that to `{first}`",
                changed.len()
            ));
        }
        Ok(())
    }
}

/// Whether `rounded` is what `exact` becomes in the type of `stored`.
fn is_rounded(exact: &[f32], rounded: &[f32], stored: &StoredTensor) -> bool {
    let round = |value: f32| match stored.kind.trained() {
        Some(DType::F16) => half::f16::from_f32(value).into(),
        Some(DType::BF16) => half::bf16::from_f32(value).into(),
        _ => value,
    };
    exact.iter().zip(rounded).all(|(exact, rounded)| round(*exact) == *rounded)
}
