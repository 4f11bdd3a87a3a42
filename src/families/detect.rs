//! Tells a checkpoint's family, or what the file is instead.

use crate::containers::is_plain_fp8;
use crate::error::Result;
use std::path::Path;

use super::architecture::Architecture;
use super::family::{Family, Preset};
use super::{FAMILIES, names, presets};
use crate::adapters::{Index, keys};
use crate::containers::{JsonConfig, NetworkFiles, TensorFile, USE_SUPPORTED, folder};
use crate::error::Error;
use crate::event::Event;

/// What files and folders alike are refused as.
pub const INPAINTING: &str = "is an inpainting model, which is not supported";
pub const CONDITIONED: &str = "is conditioned on pictures, which is not supported";
/// The remedy for those.
pub const USE_BASE: &str = "use the model that it was made from";

/// What any denoiser's keys may start with in a single file. The last two are
/// left by PyTorch's wrappers for several GPUs and for compiling.
pub const DENOISER_PREFIXES: &[&str] = &[
    "model.diffusion_model.",
    "model.model.",
    "model.",
    "net.",
    "",
    "diffusion_model.",
    "module.",
    "_orig_mod.",
];

/// What a LoRA's modules for any denoiser may start with.
pub const DENOISER_LORA_PREFIXES: &[&str] = &[
    "lora_unet_",
    "lora_transformer_",
    "lycoris_",
    "unet_",
    "transformer_",
    "diffusion_model_",
    "base_model_model_",
    "",
];

/// Models that people also have and that no family reads: each one's name, what only its keys
/// contain, and its denoiser's class in diffusers.
const UNSUPPORTED: [(&str, &str, &str); 7] = [
    ("a Stable Diffusion 3", "joint_blocks.", "SD3Transformer2DModel"),
    ("a Qwen-Image", "transformer_blocks.0.img_mod.1.", "QwenImageTransformer2DModel"),
    ("a Wan", "head.modulation", "WanTransformer3DModel"),
    ("a HiDream", "double_stream_blocks.", "HiDreamImageTransformer2DModel"),
    ("a HunyuanVideo", "individual_token_refiner.", "HunyuanVideoTransformer3DModel"),
    ("an AuraFlow", "cond_seq_linear.", "AuraFlowTransformer2DModel"),
    ("a Lumina 2", "time_caption_embed.", "Lumina2Transformer2DModel"),
];

/// What a model's own file or folder must tell.
pub struct Detected {
    /// Its VAE and its text encoders are still the preset's.
    pub architecture: Architecture,
    pub denoiser: NetworkFiles,
    /// The side of the latents that it was trained on.
    pub cells: Option<usize>,
}

pub fn model(path: &Path) -> Result<Detected> {
    if !path.is_dir() {
        let file = TensorFile::open(path)?;
        let (family, denoiser) = recognize(&file)?;
        return Ok(Detected {
            architecture: (family.read_file)(&denoiser)?,
            denoiser,
            cells: None,
        });
    }
    let has_denoiser = FAMILIES.iter().any(|family| path.join(family.denoiser.subfolder).is_dir());
    if folder::index(path).is_none() && !has_denoiser {
        let remedy = "give a folder with `model_index.json` in it, or a checkpoint itself";
        return Err(Error::file(path, "is not a diffusers folder", remedy));
    }
    let (architecture, cells) = from_configs(path)?;
    let component = architecture.family().denoiser;
    let denoiser = folder::network(&path.join(component.subfolder), component)?;
    Ok(Detected { architecture, denoiser, cells })
}

/// Reads a diffusers folder whose weights need not be there yet. A family that has the subfolder
/// and not the class refuses it, and so does the first family where none has either.
pub fn from_configs(folder: &Path) -> Result<(Architecture, Option<usize>)> {
    let candidates: Vec<_> =
        FAMILIES.iter().filter(|family| folder.join(family.denoiser.subfolder).is_dir()).collect();
    let class = |family: &Family| {
        let config = JsonConfig::read(&folder.join(family.denoiser.subfolder).join("config.json"));
        config.map(|config| config.value["_class_name"].clone()).unwrap_or_default()
    };
    let by_class = candidates.iter().find(|family| class(family) == family.denoiser_class);
    let family = by_class.or(candidates.first()).map_or(FAMILIES[0], |family| family);
    let class = class(family);
    if let Some((name, ..)) = UNSUPPORTED.iter().find(|(.., known)| class == *known) {
        return Err(unsupported(folder, name));
    }
    (family.read_folder)(folder)
}

/// The preset that an adapter's file is for: by its modules, or else by its metadata.
pub fn adapted_preset(file: &TensorFile, index: &Index) -> Option<&'static Preset> {
    let version = file.metadata("ss_base_model_version").unwrap_or_default();
    let by_modules = FAMILIES.iter().rev().find_map(|family| (family.adapted_preset)(file, index));
    by_modules
        .or_else(|| presets().filter(|preset| version.starts_with(preset.kohya_version)).last())
}

/// The error for a model that is known and not supported. `name` has its article.
pub fn unsupported(path: &Path, name: &str) -> Error {
    Error::file(path, format!("is {name} model, which is not supported"), USE_SUPPORTED)
}

/// The error for a single file from which the denoiser's sizes cannot be told.
pub fn incomplete(denoiser: &NetworkFiles, preset: &Preset) -> Error {
    Error::file(
        denoiser.path(),
        format!("lacks layers that every {} checkpoint has", preset.name),
        USE_SUPPORTED,
    )
}

/// Whether a file is an adapter, and not a model that still has an adapter's keys. An adapter may
/// hold a few whole layers, so the one by which a denoiser is known does not make a model.
pub fn is_adapter(file: &TensorFile) -> bool {
    let adapted = adapter_keys(file).count();
    let is_model = |(family, denoiser): (&Family, NetworkFiles)| {
        2 * adapted < file.keys().count() || (family.read_file)(&denoiser).is_ok()
    };
    adapted > 0 && !denoiser(file).is_some_and(is_model)
}

/// The keys of an adapter in a file, with its alphas.
pub fn adapter_keys(file: &TensorFile) -> impl Iterator<Item = &str> {
    let has_adapter = file.keys().any(keys::is_of_an_adapter);
    file.keys().filter(move |key| {
        has_adapter && (keys::is_of_an_adapter(key) || key.ends_with(keys::ALPHA))
    })
}

/// What to tell the user if a model's file also has an adapter's keys.
pub fn unused_adapter(file: &TensorFile) -> Option<Event> {
    let mut keys = adapter_keys(file);
    let first = keys.next()?;
    Some(Event::notice(format!(
        "`{}` also holds {} tensors of a LoRA, such as `{first}`, which are not used",
        file.path.display(),
        1 + keys.count()
    )))
}

fn denoiser(file: &TensorFile) -> Option<(&'static Family, NetworkFiles)> {
    FAMILIES
        .iter()
        .rev()
        .find_map(|family| Some((*family, NetworkFiles::within(family.denoiser, file)?)))
}

/// A single file has no configs, so its keys tell.
fn recognize(file: &TensorFile) -> Result<(&'static Family, NetworkFiles)> {
    let has = |text: &str| file.keys().any(|key| key.contains(text));
    let found = denoiser(file);
    let lookalike = UNSUPPORTED.iter().find(|(_, mark, _)| has(mark));
    if let Some((name, ..)) = lookalike.filter(|_| !is_adapter(file)) {
        return Err(unsupported(&file.path, name));
    }
    let (cause, remedy) = match () {
        () if is_adapter(file) => {
            ("is a LoRA, not a model", "give the checkpoint that it was made for")
        }
        () if has("bitsandbytes__") || !quantizes_plainly(file) => (
            "is packed in a format that is not supported, such as bitsandbytes' NF4",
            "use a copy in bf16, fp8 or GGUF; --quantize nf4 packs it while loading",
        ),
        () if has("edm_mean") || has("edm_vpred.") => (
            "has the EDM objective of Playground 2.5 or CosXL, which is not supported",
            USE_SUPPORTED,
        ),
        () if has("input_hint_block.") || has("controlnet_") => {
            ("is a ControlNet, not a model", "give the checkpoint that it was made for")
        }
        () if found.is_none() && has("down_blocks.") => {
            ("is one part of a diffusers folder", "give the folder that holds `model_index.json`")
        }
        () => {
            let cause = format!("is not a {} checkpoint: it has no denoiser", names(|_| true));
            return found.ok_or_else(|| Error::file(&file.path, cause, USE_SUPPORTED));
        }
    };
    Err(Error::file(&file.path, cause, remedy))
}

/// Whether every layer that ComfyUI's metadata lists is fp8 with one scale.
fn quantizes_plainly(file: &TensorFile) -> bool {
    let listed =
        file.metadata("_quantization_metadata").and_then(|text| serde_json::from_str(text).ok());
    let listed: serde_json::Value = listed.unwrap_or_default();
    let mut layers = listed["layers"].as_object().into_iter().flat_map(|layers| layers.values());
    layers.all(|layer| layer["format"].as_str().or(layer.as_str()).is_none_or(is_plain_fp8))
}
