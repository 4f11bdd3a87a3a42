//! Writes a LoRA in kohya's naming or in diffusers'.

use std::collections::HashMap;

use lorakiln_shaders::DType;
use sha2::{Digest, Sha256};

use super::keys::{self, Piece};
use crate::config::Naming;
use crate::layers::{Adapters, Module};
use crate::memory::Lora;
use crate::models::Architecture;
use crate::weights::file::{Entry, View, serialize};

/// The bytes of a LoRA, with kohya's two hashes added to `metadata`, and the hash of its tensors.
pub fn write(
    adapters: &Adapters,
    values: Vec<f32>,
    architecture: &Architecture,
    (naming, dtype): (Naming, DType),
    mut metadata: HashMap<String, String>,
) -> (Vec<u8>, String) {
    let entries = entries(Lora { adapters, values: &values }, architecture, (naming, dtype));
    // They may be gigabytes, and the run's budget counts on their going first.
    drop(values);
    let only_training =
        metadata.clone().into_iter().filter(|(key, _)| key.starts_with("ss_")).collect();
    let bytes = serialize(&entries, only_training);
    let header =
        8 + u64::from_le_bytes(*bytes.first_chunk().expect("a file starts with a length")) as usize;
    let window = &bytes[bytes.len().min(0x10_0000)..bytes.len().min(0x11_0000)];
    let hash = data_hash(&bytes[header..]);
    metadata.insert("sshs_model_hash".into(), hash.clone());
    metadata.insert("sshs_legacy_hash".into(), data_hash(window)[..8].into());
    drop(bytes);
    (serialize(&entries, metadata), hash)
}

pub fn data_hash(bytes: &[u8]) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

fn entries(
    Lora { adapters, values }: Lora,
    architecture: &Architecture,
    (naming, dtype): (Naming, DType),
) -> Vec<Entry> {
    let is_whole = |module: &Module| match keys::kohya(architecture, &module.layers[0], true) {
        (_, View::Rows { total, .. }) => module.outputs() == total,
        _ => true,
    };
    // Splitting a fused module is exact, and fusing separate ones would multiply the rank.
    let fused = naming == Naming::Kohya && adapters.modules.iter().all(is_whole);
    let split = |module: &Module| -> Vec<Module> {
        module
            .shares()
            .map(|(layer, up)| Module { layers: vec![layer.clone()], up, ..module.clone() })
            .collect()
    };
    let modules = adapters
        .modules
        .iter()
        .flat_map(|module| if fused { vec![module.clone()] } else { split(module) });

    let mut entries = Vec::new();
    for module in modules {
        let (layer, choice) = (&module.layers[0], &module.choice);
        let entry = |key: String, piece: Piece, dtype, values: &[f32]| {
            Entry::new(key, dtype, &piece.of(&module).1, values)
        };
        let [down, mut up, magnitudes] =
            [Piece::Down, Piece::Up, Piece::Magnitudes].map(|piece| piece.values(&module, values));
        if naming == Naming::Diffusers {
            let name =
                format!("{}.{}", keys::component(architecture.family, layer.part), layer.layer());
            up.iter_mut().for_each(|value| *value *= choice.alpha / choice.rank as f32);
            entries.push(entry(format!("{name}.lora_A.weight"), Piece::Down, dtype, &down));
            entries.push(entry(format!("{name}.lora_B.weight"), Piece::Up, dtype, &up));
            continue;
        }
        let (name, view) = keys::kohya(architecture, layer, fused);
        up.rotate_left(if view == View::Swapped { module.up.len() / 2 } else { 0 });
        entries.push(entry(format!("{name}.lora_down.weight"), Piece::Down, dtype, &down));
        entries.push(entry(format!("{name}.lora_up.weight"), Piece::Up, dtype, &up));
        entries.push(entry(format!("{name}.alpha"), Piece::Alpha, DType::F32, &[choice.alpha]));
        // Rounding a magnitude would rescale the frozen weight itself.
        entries.extend(choice.dora.then(|| {
            entry(format!("{name}.dora_scale"), Piece::Magnitudes, DType::F32, &magnitudes)
        }));
    }
    entries
}
