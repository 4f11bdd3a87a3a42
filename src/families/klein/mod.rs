//! FLUX.2 klein 4B and 9B: FLUX.1's design with Qwen3's states, which also edits pictures.

mod files;
mod keys;
mod networks;
mod transformer;

use self::networks::Klein;
use self::transformer::KleinConfig;
use super::family::{Family, Preset};
use super::{flow, vae};
use crate::adapters::Index;
use crate::containers::{Component, TensorFile};
use crate::text_encoders::qwen3;

pub static FAMILY: Family = Family {
    name: "FLUX.2 klein",
    presets: &[&KLEIN_4B, &KLEIN_9B],
    denoiser: &Component {
        marker_key: "double_stream_modulation_img.linear.weight",
        other_keys: |name, rows| vec![keys::original(name, rows)],
        ..flow::TRANSFORMER
    },
    denoiser_class: "Flux2Transformer2DModel",
    read_file: files::read_file,
    read_folder: files::read_folder,
    adapted_preset,
    editor: Some("FLUX.2 klein"),
    ..flow::FAMILY
};

pub static KLEIN_4B: Preset = Preset {
    family: &FAMILY,
    name: "FLUX.2 klein 4B",
    ids: &["klein", "klein-4b"],
    kohya_version: "flux_2_klein_4b",
    kohya_has_original_keys: true,
    vae: &Component {
        if_missing: "give `flux2-vae.safetensors`, from Comfy-Org/flux2-dev on Hugging Face, as --vae",
        ..vae::COMPONENT
    },
    text_encoders: &[&qwen3::MEDIUM],
    resolution: |_| 1024,
    guidance: 4.0,
    has_zero_negative: false,
    has_clip_skip: false,
    is_examined: true,
    build: |_, scale| Klein::at(KleinConfig::small(), scale).architecture(scale),
};

pub static KLEIN_9B: Preset = Preset {
    name: "FLUX.2 klein 9B",
    ids: &["klein-9b"],
    kohya_version: "flux_2_klein_9b",
    text_encoders: &[&Component {
        if_missing: "give `qwen_3_8b.safetensors`, or Qwen/Qwen3-8B from Hugging Face, as --text-encoder",
        ..qwen3::COMPONENT
    }],
    is_examined: false,
    build: |_, scale| Klein::at(KleinConfig::large(), scale).architecture(scale),
    ..KLEIN_4B
};

/// Its original names are FLUX.1's, so the widths of its feed-forward layers tell it.
fn adapted_preset(file: &TensorFile, index: &Index) -> Option<&'static Preset> {
    let inputs = |endings: &[&str]| {
        let mut modules = index.modules.iter();
        let (_, module) =
            modules.find(|(name, _)| endings.iter().any(|ending| name.ends_with(ending)))?;
        module.inputs(|key| file.shape(key))
    };
    let has_own_names = flow::adapts(index, &["_to_qkv_mlp_proj", "_ff_linear_in"]);
    let width = match inputs(&["_img_attn_qkv", "_linear1"]) {
        None if has_own_names => inputs(&["_to_qkv_mlp_proj", "_ff_linear_in"]),
        width => width,
    }?;
    let is_large = width == KleinConfig::large().heads.width();
    let is_klein = has_own_names
        || is_large
        || inputs(&["_img_mlp_2"]) == Some(3 * width)
        || inputs(&["_linear2"]) == Some(4 * width)
        || file.metadata("ss_base_model_version").is_some_and(|version| version.contains("klein"));
    is_klein.then_some(if is_large { &KLEIN_9B } else { &KLEIN_4B })
}
