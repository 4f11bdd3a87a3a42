//! Writes an adapter in kohya's naming or in diffusers'.

use std::collections::BTreeMap;

use lorakiln_shaders::DType;
use sha2::{Digest, Sha256};

use super::names;
use crate::adapters::{AdapterSpec, Adapters, Module, Side, Trainable, keys};
use crate::checkpoint::Checkpoint;
use crate::config::Naming;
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

/// A warning, if ComfyUI would skip some of the file's modules. It knows a UNet's attention layers
/// only by the names that diffusers' attention processors once had.
pub fn naming_doubt(
    adapters: &Adapters,
    checkpoint: &Checkpoint,
    naming: Naming,
) -> Option<String> {
    let is_unet = checkpoint.architecture.family().denoiser.subfolder == "unet";
    let is_skipped = |module: &&Module| module.layers[0].name.contains(".to_");
    let skipped = adapters.modules.iter().filter(is_skipped).count();
    (naming == Naming::Diffusers && is_unet && skipped > 0).then(|| {
        format!(
            "ComfyUI skips this LoRA's {skipped} attention layers under --naming diffusers; leave --naming out for a file that it and diffusers both load"
        )
    })
}

pub fn data_hash(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

fn tensors<'a>(
    Trainable { adapters, values }: Trainable<'a>,
    architecture: &Architecture,
    naming: Naming,
    dtype: DType,
) -> Vec<LazyTensor<'a>> {
    let is_whole = |module: &Module| match names::kohya(architecture, &module.layers[0], true) {
        (_, View::Rows { total, .. }) => module.outputs() == total,
        _ => true,
    };
    // Splitting a fused module is exact, and fusing separate ones would multiply the rank.
    let fused = naming == Naming::Kohya && adapters.modules.iter().all(is_whole);
    let modules = adapters.modules.iter().flat_map(|module| {
        // A kind whose rows cannot be cut cannot be reordered either.
        let keeps_rows = !module.spec.kind.splits();
        let is_swapped = names::kohya(architecture, &module.layers[0], true).1 == View::Swapped;
        match fused || module.layers.len() > 1 && keeps_rows {
            true => vec![(module.clone(), !(keeps_rows && is_swapped))],
            false => module.split().map(|share| (share, false)).collect(),
        }
    });

    let mut tensors = Vec::new();
    for (module, fused) in modules {
        let layer = &module.layers[0];
        let form = layer.form;
        let AdapterSpec { kind, rank, alpha, .. } = module.spec;
        let alpha = if module.has_rank() { alpha } else { rank as f32 };
        let (name, view) = match naming {
            Naming::Kohya => names::kohya(architecture, layer, fused),
            Naming::Diffusers => {
                let network = architecture.preset.component(layer.part).subfolder;
                (format!("{network}.{}", layer.layer()), View::Whole)
            }
        };
        for (parameter, range) in module.parameters() {
            // diffusers' files have no alpha, so the scale goes into the values.
            let is_scaled = naming == Naming::Diffusers && parameter.side == Side::Output;
            let in_file = move || {
                let mut values = parameter.to_file_order(form, &values[range.clone()]);
                names::reorder(&mut values, parameter, view);
                if is_scaled {
                    values.iter_mut().for_each(|value| *value *= alpha / rank as f32);
                }
                values
            };
            let key =
                format!("{name}{}", parameter.endings[usize::from(naming == Naming::Diffusers)]);
            let dtype = if parameter.is_magnitudes() { DType::F32 } else { dtype };
            tensors.push(LazyTensor::floats(&key, dtype, &module.shape(parameter), in_file));
        }
        if naming == Naming::Kohya && kind.update().is_some() {
            tensors.push(LazyTensor::floats(
                &format!("{name}{}", keys::ALPHA),
                DType::F32,
                &[],
                move || vec![alpha],
            ));
        }
    }
    tensors
}
