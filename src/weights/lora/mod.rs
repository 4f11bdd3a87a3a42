//! LoRA files in kohya's format.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use lorakiln_shaders::DType;
use sha2::{Digest, Sha256};

use super::{Checkpoint, Entry, TensorFile, names, serialize};
use crate::error::{Error, Result};
use crate::layers::{Adapters, Module};
use crate::memory::Lora;
use crate::models::{Model, Part};

/// The LoRA of one network, read from a file.
#[derive(Default)]
pub struct Loaded {
    pub adapters: Adapters,
    values: Vec<f32>,
    /// Each module's name in the file.
    pub names: Vec<String>,
}

impl Loaded {
    pub fn lora(&self) -> Lora<'_> {
        Lora { adapters: &self.adapters, values: &self.values }
    }
}

/// The LoRAs of the UNet and of the text encoder. Anything else in the file is an error.
pub fn read(path: &Path, checkpoint: &Checkpoint) -> Result<[Loaded; 2]> {
    let file = TensorFile::open(path)?;
    let [unet, text] = [&checkpoint.models.unet, &checkpoint.models.text]
        .map(|model| read_part(&file, checkpoint, model));
    let parts = [unet?, text?];
    let known: BTreeSet<&str> =
        parts.iter().flat_map(|part| &part.names).map(String::as_str).collect();
    if known.is_empty() {
        return Err(Error::file(
            path,
            "holds no LoRA for this model",
            "give a Stable Diffusion 1.x LoRA in kohya's format",
        ));
    }
    let is_known = |key: &String| {
        key.split_once('.').is_some_and(|(name, rest)| {
            known.contains(name) && ["alpha", "lora_down.weight", "lora_up.weight"].contains(&rest)
        })
    };
    match file.keys().iter().find(|key| !is_known(key)) {
        Some(key) => {
            let cause = format!(
                "holds `{key}`, which is not a plain LoRA of one of this model's linear layers"
            );
            Err(Error::file(
                path,
                cause,
                "LoCon, DoRA and LyCORIS files are not supported; give a plain LoRA made for this family",
            ))
        }
        None => Ok(parts),
    }
}

fn read_part(file: &TensorFile, checkpoint: &Checkpoint, model: &Model) -> Result<Loaded> {
    let mut names = Vec::new();
    let adapters = model.adapters(|layer| {
        let original =
            (model.part == Part::Unet).then(|| names::unet(layer, &checkpoint.architecture.unet));
        let mut spellings = [layer]
            .into_iter()
            .chain(original.as_deref())
            .map(|layer| module_name(model.part, layer));
        let (rank, name) = spellings.find_map(|name| {
            Some((*file.shape(&format!("{name}.lora_down.weight"))?.first()?, name))
        })?;
        let alpha = file.scalar(&format!("{name}.alpha")).unwrap_or(rank as f32);
        names.push(name);
        Some((rank.max(1), alpha))
    });
    let mut values = Vec::new();
    for (module, name) in adapters.modules.iter().zip(&names) {
        for (key, shape, _) in matrices(module, name) {
            let stored = file.get(&key)?;
            if stored
                .shape
                .strip_suffix(&[1, 1])
                .filter(|_| stored.shape.len() == 4)
                .unwrap_or(&stored.shape)
                != &shape[..2]
            {
                let cause = format!(
                    "holds `{key}` with the shape {:?}, where this model needs {shape:?}",
                    stored.shape
                );
                return Err(Error::file(
                    &file.path,
                    cause,
                    "give the model that the LoRA was made for",
                ));
            }
            values.extend(stored.values());
        }
    }
    if !values
        .iter()
        .chain(adapters.modules.iter().map(|module| &module.alpha))
        .all(|value| value.is_finite())
    {
        return Err(Error::file(
            &file.path,
            "holds numbers that are not finite",
            "its training diverged; use an earlier save",
        ));
    }
    Ok(Loaded { adapters, values, names })
}

/// The keys, shapes and places in the flat list of a module's two matrices.
pub fn matrices(module: &Module, name: &str) -> [(String, Vec<usize>, std::ops::Range<usize>); 2] {
    let kernel: &[usize] = if module.as_convolution { &[1, 1] } else { &[] };
    [
        ("down", [module.rank, module.inputs], &module.down),
        ("up", [module.outputs, module.rank], &module.up),
    ]
    .map(|(which, shape, range)| {
        (format!("{name}.lora_{which}.weight"), [&shape, kernel].concat(), range.clone())
    })
}

/// The bytes of a UNet's LoRA in f16, with kohya's two hashes added to `metadata`, and the hash of
/// its tensors.
pub fn write(lora: Lora, mut metadata: HashMap<String, String>) -> (Vec<u8>, String) {
    let mut entries = Vec::new();
    for module in &lora.adapters.modules {
        let name = module_name(Part::Unet, &module.layer);
        entries.extend(
            matrices(module, &name).map(|(key, shape, range)| {
                Entry::new(key, DType::F16, &shape, &lora.values[range])
            }),
        );
        entries.push(Entry::new(format!("{name}.alpha"), DType::F32, &[], &[module.alpha]));
    }
    let only_training =
        metadata.clone().into_iter().filter(|(key, _)| key.starts_with("ss_")).collect();
    let bytes = serialize(&entries, only_training);
    let header =
        8 + u64::from_le_bytes(*bytes.first_chunk().expect("a file starts with a length")) as usize;
    let window = &bytes[bytes.len().min(0x10_0000)..bytes.len().min(0x11_0000)];
    let hash = format!("{:x}", Sha256::digest(&bytes[header..]));
    metadata.insert("sshs_model_hash".into(), hash.clone());
    metadata.insert("sshs_legacy_hash".into(), format!("{:x}", Sha256::digest(window))[..8].into());
    (serialize(&entries, metadata), hash)
}

fn module_name(part: Part, layer: &str) -> String {
    format!("lora_{}_{}", if part == Part::Text { "te" } else { "unet" }, layer.replace('.', "_"))
}
