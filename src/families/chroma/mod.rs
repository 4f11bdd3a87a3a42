//! Chroma: FLUX.1 schnell, pruned of CLIP and its modulation layers, and trained to take guidance again.

mod files;
mod networks;
mod transformer;

use self::networks::Chroma;
use super::family::{Family, Preset};
use super::flux::{self, FluxConfig};
use super::{flow, vae};
use crate::adapters::Index;
use crate::autograd::Part;
use crate::containers::{Component, Spelling, TensorFile, View};

pub static FAMILY: Family = Family {
    name: "Chroma",
    presets: &[&CHROMA],
    denoiser: &Component {
        marker_key: "distilled_guidance_layer.in_proj.weight",
        other_keys: |name, rows| vec![original_key(name, rows, &FluxConfig::dev())],
        ..flow::TRANSFORMER
    },
    denoiser_class: "ChromaTransformer2DModel",
    read_file: files::read_file,
    read_folder: files::read_folder,
    adapted_preset,
    other_files: &["tokenizer/spiece.model"],
    // It always masks, so that flag changes nothing.
    flags: &["--t5-mask", "--t5-tokenizer"],
    has_peft_loras: false,
    ..flow::FAMILY
};

pub static CHROMA: Preset = Preset {
    family: &FAMILY,
    name: "Chroma",
    ids: &["chroma"],
    kohya_version: "chroma",
    kohya_has_original_keys: true,
    vae: &vae::SIXTEEN_CHANNELS,
    text_encoders: &[&Component {
        part: Part::Text(0),
        subfolder: "text_encoder",
        lora_prefixes: &["lora_te3_", "lora_te2_", "lora_te_", "text_encoder_"],
        ..flux::T5_COMPONENT
    }],
    resolution: |_| 1024,
    guidance: 5.0,
    has_zero_negative: false,
    has_clip_skip: false,
    is_examined: false,
    build: |_, scale| Chroma::at(scale).architecture(scale, Chroma::SHIFT),
};

/// The key of the weight that diffusers calls `name`, which has so many `rows`.
fn original_key(name: &str, rows: usize, config: &FluxConfig) -> Spelling {
    match name.contains(".norms.") {
        true => (name.replace(".weight", ".scale"), View::Whole),
        false => flux::original_key(name, rows, [config.width(), config.inner_width]),
    }
}

/// Its layers are FLUX.1's, so only the metadata tells.
fn adapted_preset(file: &TensorFile, _: &Index) -> Option<&'static Preset> {
    let mut names = ["ss_base_model_version", "modelspec.architecture"]
        .into_iter()
        .filter_map(|key| file.metadata(key));
    names.any(|name| name.to_lowercase().starts_with(CHROMA.kohya_version)).then_some(&CHROMA)
}
