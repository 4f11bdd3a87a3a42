//! Krea 2 Raw and Turbo: a single-stream transformer, with twelve of Qwen3-VL's states for each
//! token and Qwen-Image's VAE.

mod files;
mod keys;
mod networks;
mod transformer;

use self::networks::Krea2;
use super::family::{Family, Preset};
use super::{flow, wan_vae};
use crate::adapters::Index;
use crate::containers::{Component, TensorFile};
use crate::text_encoders::qwen3;

pub static FAMILY: Family = Family {
    name: "Krea 2",
    presets: &[&KREA2],
    denoiser: &Component {
        marker_key: "text_fusion.projector.weight",
        other_keys: |name, _| vec![keys::original(name)],
        ..flow::TRANSFORMER
    },
    denoiser_class: "Krea2Transformer2DModel",
    read_file: files::read_file,
    read_folder: files::read_folder,
    adapted_preset,
    default_layers: Some(|_| true),
    unused_keys: &["last.down.", "last.up."],
    ..flow::FAMILY
};

pub static KREA2: Preset = Preset {
    family: &FAMILY,
    name: "Krea 2",
    ids: &["krea2"],
    kohya_version: "krea2",
    kohya_has_original_keys: true,
    vae: &wan_vae::COMPONENT,
    text_encoders: &[&Component {
        title: "Qwen3-VL text encoder",
        if_missing: "give `qwen3vl_4b_bf16.safetensors`, or Qwen/Qwen3-VL-4B-Instruct from Hugging Face, as --text-encoder",
        ..qwen3::COMPONENT
    }],
    resolution: |_| 1024,
    guidance: 5.5,
    has_zero_negative: false,
    has_clip_skip: false,
    is_examined: true,
    build: |_, scale| Krea2::at(scale).architecture(scale, Krea2::SHIFT),
};

fn adapted_preset(_: &TensorFile, index: &Index) -> Option<&'static Preset> {
    flow::adapts(index, &["_attn_wq", "_attn_wo", "_attn_to_gate", "_mlp_down", "_ff_down"])
        .then_some(&KREA2)
}
