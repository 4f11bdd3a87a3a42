//! What the families of flow-matching transformers share: their usual facts, the parts of their
//! configs that are alike, and how a distilled model is told.

use std::path::{self, Path};

use serde_json::{Value, json};

use super::architecture::first_broken;
use super::detect;
use super::family::{Family, Preset, Scale};
use crate::adapters::Index;
use crate::autograd::Part;
use crate::config::{CaptionLines, Sampler};
use crate::containers::{Component, JsonConfig, Library, SCHEDULER, USE_SUPPORTED, folder};
use crate::diffusion::{Schedule, Shift};
use crate::error::Result;
use crate::models::{Heads, Rope, VaeConfig};
use crate::text_encoders::Qwen3;

/// How files keep a transformer. A family adds its marker and its keys.
pub const TRANSFORMER: Component = Component {
    part: Part::Denoiser,
    title: "denoiser",
    subfolder: "transformer",
    library: Library::Diffusers,
    prefixes: detect::DENOISER_PREFIXES,
    marker_key: "",
    other_keys: |_, _| Vec::new(),
    is_renamed_in_files: true,
    lora_prefixes: detect::DENOISER_LORA_PREFIXES,
    flag: None,
    if_missing: USE_SUPPORTED,
};

/// The usual facts of a family that reads text with Qwen3. It gives its own for the first seven.
pub const FAMILY: Family = Family {
    name: "",
    presets: &[],
    denoiser: &TRANSFORMER,
    denoiser_class: "",
    read_file: |_| unreachable!("each family reads its own files"),
    read_folder: |_| unreachable!("each family reads its own folders"),
    adapted_preset: |_, _| None,
    other_files: &["tokenizer/chat_template.jinja", "tokenizer/added_tokens.json"],
    flags: &["--tokenizer", "--distilled"],
    editor: None,
    is_flow: true,
    patch: 2,
    prefers_bf16: true,
    caption_lines: CaptionLines::All,
    samplers: &[Sampler::Euler],
    block_mark: "transformer_blocks.",
    convolution_marks: &[],
    default_layers: None,
    has_peft_loras: true,
    unused_keys: &[],
};

/// The config of the denoiser in a diffusers `folder`.
pub fn transformer_config(folder: &Path) -> Result<JsonConfig> {
    JsonConfig::read(&folder.join("transformer/config.json"))
}

/// The heads that a config gives under diffusers' usual keys.
pub fn heads(config: &JsonConfig, default: Heads) -> Result<Heads> {
    let count = config.count("num_attention_heads", default.queries)?;
    Ok(Heads::new(count, config.count("attention_head_dim", default.size)?))
}

/// The channels of a head that RoPE rotates by each coordinate.
pub fn axes<const N: usize>(
    config: &JsonConfig,
    key: &str,
    default: [u8; N],
) -> Result<Vec<usize>> {
    let axes: Vec<u8> = config.or(key, default.into())?;
    if axes.len() == N {
        Ok(axes.into_iter().map(usize::from).collect())
    } else {
        Err(config.unsupported(key))
    }
}

/// The width inside the feed-forward layers, which a config gives as a ratio.
pub fn inner_width(config: &JsonConfig, width: usize, default: f64) -> Result<usize> {
    let ratio = config.or("mlp_ratio", default)?;
    if (1.0..=16.0).contains(&ratio) {
        Ok((ratio * width as f64) as usize)
    } else {
        Err(config.unsupported("mlp_ratio"))
    }
}

/// Why no transformer can be built for patches of so many `channels`, if none can.
pub fn flaw(vae: &VaeConfig, channels: usize, heads: Heads, rope: &Rope) -> Option<&'static str> {
    first_broken([
        (channels == 4 * vae.channels, "its transformer and its VAE have different latents"),
        (heads.are_sound() && rope.fits(heads.size), "its heads cannot take rotary positions"),
    ])
}

/// `qwen` at a scale below the published one.
pub fn tiny_qwen(qwen: Qwen3, scale: Scale) -> Qwen3 {
    let tokens = if scale == Scale::SelfCheck { 12 } else { qwen.tokens };
    Qwen3 { config: qwen.config.tiny(), tokens, ..qwen }
}

/// Whether an adapter has a module whose name has one of these endings.
pub fn adapts(index: &Index, endings: &[&str]) -> bool {
    index.modules.keys().any(|name| endings.iter().any(|ending| name.ends_with(ending)))
}

/// What a LoRA says of its base model, with the model spec's names for it and for its code.
pub fn lora_metadata(
    preset: &Preset,
    architecture: &str,
    implementation: &str,
) -> Vec<(&'static str, String)> {
    vec![
        ("ss_base_model_version", preset.kohya_version.into()),
        ("modelspec.architecture", format!("{architecture}/lora")),
        ("modelspec.implementation", implementation.into()),
    ]
}

/// How the scheduler of a diffusers `folder` shifts its levels. A denoiser that was saved
/// alone, with no index and no scheduler, has the `usual` shift.
pub fn shift(folder: &Path, usual: Shift) -> Result<Shift> {
    if folder::index(folder).is_none() && !folder.join(SCHEDULER).exists() {
        return Ok(usual);
    }
    let config = JsonConfig::read(&folder.join(SCHEDULER))?;
    config.expect(json!({ "num_train_timesteps": Schedule::STEPS }))?;
    if !config.or("use_dynamic_shifting", false)? {
        return Ok(Shift::Fixed(config.or("shift", 1.0)?));
    }
    config.expect(json!({ "base_shift": 0.5, "max_shift": 1.15, "base_image_seq_len": 256 }))?;
    let most = "max_image_seq_len";
    match config.or(most, 4096)? {
        patches @ 257.. => Ok(Shift::BySize(patches)),
        _ => Err(config.unsupported(most)),
    }
}

/// A flow with these shifts for drawing and for training.
pub fn schedule(shift: Shift, training_shift: Shift) -> Schedule {
    Schedule { shift, training_shift, ..Schedule::flow(None) }
}

/// What the index of a diffusers folder holds, or null.
pub fn index(folder: &Path) -> Value {
    let config = folder::index(folder).and_then(|index| JsonConfig::read(&index).ok());
    config.map(|config| config.value).unwrap_or_default()
}

/// Whether that index says that the model is distilled, if it says anything.
pub fn is_listed_as_distilled(folder: &Path) -> Option<bool> {
    index(folder)["is_distilled"].as_bool()
}

/// The letters and digits of a model's name, in lower case. In Hugging Face's cache, a folder's
/// name is its repository's.
pub fn name(model: &Path) -> String {
    let whole = path::absolute(model).unwrap_or_default();
    let snapshots = whole.parent().filter(|parent| parent.ends_with("snapshots"));
    let named = snapshots.and_then(Path::parent).unwrap_or(&whole);
    let name = named.file_name().unwrap_or_default().to_string_lossy();
    name.chars().filter(char::is_ascii_alphanumeric).collect::<String>().to_lowercase()
}

/// Whether a model is called Turbo, and not De-Turbo.
pub fn is_named_turbo(model: &Path) -> bool {
    let name = name(model);
    name.contains("turbo") && !name.contains("deturbo")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_models_own_name_says_that_it_is_distilled() {
        for (path, is_turbo) in [
            ("z_image_turbo_bf16.safetensors", true),
            ("hub/models--Tongyi-MAI--Z-Image-Turbo/snapshots/0123abc", true),
            ("Z-Image-De-Turbo", false),
            ("turbo/z_image_bf16.safetensors", false),
        ] {
            assert_eq!(is_named_turbo(Path::new(path)), is_turbo, "{path}");
        }
    }
}
