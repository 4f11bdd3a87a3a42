//! Writes an adapter in kohya's naming, in ai-toolkit's or in diffusers'.

use std::collections::BTreeMap;

use lorakiln_shaders::DType;
use sha2::{Digest, Sha256};

use super::names::{self, Style};
use crate::adapters::{AdapterSpec, Adapters, LORA, Module, Trainable, keys};
use crate::checkpoint::Checkpoint;
use crate::config::{Naming, word};
use crate::containers::{LazyTensor, Safetensors, View};
use crate::families::Architecture;

/// The bytes of an adapter's file, with kohya's two hashes added to `metadata`, and the hash of
/// its tensors.
pub fn write(
    lora: Trainable,
    architecture: &Architecture,
    naming: Naming,
    dtype: DType,
    mut metadata: BTreeMap<String, String>,
) -> (Vec<u8>, String) {
    let mut tensors = tensors(lora, architecture, naming, dtype);
    // The hashes are of the file as the safetensors library would write it, which sorts the keys.
    tensors.sort_by(|a, b| a.key.cmp(&b.key));
    let mut only_training = metadata.clone();
    only_training.retain(|key, _| key.starts_with("ss_"));
    let file = Safetensors::new(tensors, &only_training);

    let bytes = file.to_bytes();
    let hash = data_hash(&bytes[file.header_len()..]);
    let window = &bytes[bytes.len().min(0x10_0000)..bytes.len().min(0x11_0000)];
    metadata.insert("sshs_model_hash".into(), hash.clone());
    metadata.insert("sshs_legacy_hash".into(), data_hash(window)[..8].into());
    // They may be gigabytes, and the run's budget has room for one copy.
    drop(bytes);
    (file.with_metadata(&metadata).to_bytes(), hash)
}

/// The length of that file without its metadata.
pub fn file_len(
    adapters: &Adapters,
    architecture: &Architecture,
    naming: Naming,
    dtype: DType,
) -> usize {
    let tensors = tensors(Trainable { adapters, values: &[] }, architecture, naming, dtype);
    Safetensors::new(tensors, &BTreeMap::new()).len()
}

/// Whether this naming gives the file that the model's LoRAs have by default.
pub fn is_usual(naming: Naming, architecture: &Architecture) -> bool {
    Style::of(naming, architecture) == Style::of(Naming::Auto, architecture)
}

/// A warning, if a tool would skip some of the file's modules. ComfyUI knows a UNet's attention
/// layers only by the names that diffusers' attention processors once had.
pub fn naming_doubt(
    adapters: &Adapters,
    Checkpoint { architecture, .. }: &Checkpoint,
    naming: Naming,
) -> Option<String> {
    if is_usual(naming, architecture) || adapters.modules.is_empty() {
        return None;
    }
    if architecture.family().has_peft_loras {
        return Some(format!(
            "under --naming {}, ComfyUI or diffusers may skip layers of a LoRA for {}; --naming auto gives a file that both load",
            word(naming),
            architecture.preset.name
        ));
    }
    let is_unet = architecture.family().denoiser.subfolder == "unet";
    let is_skipped = |module: &&Module| module.layers[0].name.contains(".to_");
    let skipped = adapters.modules.iter().filter(is_skipped).count();
    (is_unet && skipped > 0).then(|| {
        format!(
            "ComfyUI skips this LoRA's {skipped} attention layers under --naming diffusers; leave --naming out for a file that it and diffusers both load"
        )
    })
}

pub fn data_hash(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// The modules as a file has them, and for each whether it has its layer's original path.
fn in_file(adapters: &Adapters, architecture: &Architecture, style: Style) -> Vec<(Module, bool)> {
    let view = |module: &Module| names::paths(architecture, &module.layers[0])[1].1;
    let can_be_original = |module: &Module| match view(module) {
        View::Rows { total, .. } => module.outputs() == total,
        _ => true,
    };
    // Splitting a fused module is exact, and fusing separate ones would multiply the rank.
    let are_original = style != Style::Diffusers
        && architecture.preset.kohya_has_original_keys
        && adapters.modules.iter().all(can_be_original);
    let parts = |module: &Module| {
        // A kind whose rows cannot be cut cannot be reordered either.
        let keeps_rows = !module.spec.kind.splits();
        match are_original || module.layers.len() > 1 && keeps_rows {
            true => vec![(module.clone(), !(keeps_rows && view(module) == View::Swapped))],
            false => module.split().map(|share| (share, false)).collect(),
        }
    };
    adapters.modules.iter().flat_map(parts).collect()
}

fn tensors<'a>(
    Trainable { adapters, values }: Trainable<'a>,
    architecture: &Architecture,
    naming: Naming,
    dtype: DType,
) -> Vec<LazyTensor<'a>> {
    let style = Style::of(naming, architecture);
    let mut tensors = Vec::new();
    for (module, original) in in_file(adapters, architecture, style) {
        let layer = &module.layers[0];
        let form = layer.form;
        let AdapterSpec { kind, rank, alpha, .. } = module.spec;
        let alpha = if module.has_rank() { alpha } else { rank as f32 };
        let (name, view) = style.name(architecture, layer, original);
        // A module with PEFT's endings has no alpha, so the scale goes into the values.
        let is_peft = style != Style::Kohya && kind.name() == LORA.name();
        for (parameter, range) in module.parameters() {
            let is_scaled = is_peft && parameter.is_up();
            let in_file = move || {
                let mut values = parameter.to_file_order(form, &values[range.clone()]);
                names::reorder(&mut values, parameter, view);
                if is_scaled {
                    values.iter_mut().for_each(|value| *value *= alpha / rank as f32);
                }
                values
            };
            let ending = parameter.endings[usize::from(is_peft && !parameter.is_magnitudes())];
            let dtype = if parameter.is_magnitudes() { DType::F32 } else { dtype };
            let shape = module.shape(parameter);
            tensors.push(LazyTensor::floats(&format!("{name}{ending}"), dtype, &shape, in_file));
        }
        if !is_peft && kind.update().is_some() {
            let key = format!("{name}{}", keys::ALPHA);
            tensors.push(LazyTensor::floats(&key, DType::F32, &[], move || vec![alpha]));
        }
    }
    tensors
}
