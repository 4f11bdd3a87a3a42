//! Z-Image and Z-Image Turbo: a single-stream transformer, with Qwen3-4B's states and FLUX.1's VAE.

mod files;
mod keys;
mod networks;
mod transformer;

use self::networks::ZImage;
use super::family::{Family, Preset};
use super::{flow, vae};
use crate::adapters::Index;
use crate::containers::{Component, TensorFile};
use crate::text_encoders::qwen3;

pub static FAMILY: Family = Family {
    name: "Z-Image",
    presets: &[&Z_IMAGE],
    denoiser: &Component {
        marker_key: "cap_embedder.1.weight",
        other_keys: |name, rows| vec![keys::original(name, rows)],
        ..flow::TRANSFORMER
    },
    denoiser_class: "ZImageTransformer2DModel",
    read_file: files::read_file,
    read_folder: files::read_folder,
    adapted_preset,
    block_mark: "layers.",
    default_layers: Some(|name| name.starts_with("layers.") && !name.contains("adaLN")),
    unused_keys: &["norm_final."],
    ..flow::FAMILY
};

pub static Z_IMAGE: Preset = Preset {
    family: &FAMILY,
    name: "Z-Image",
    ids: &["z-image", "zimage"],
    kohya_version: "z_image",
    kohya_has_original_keys: false,
    vae: &vae::SIXTEEN_CHANNELS,
    text_encoders: &[&qwen3::MEDIUM],
    resolution: |_| 1024,
    guidance: 4.0,
    has_zero_negative: false,
    has_clip_skip: false,
    is_examined: true,
    build: |_, scale| ZImage::at(scale).architecture(scale, ZImage::BASE_SHIFT),
};

fn adapted_preset(_: &TensorFile, index: &Index) -> Option<&'static Preset> {
    let endings = ["_attention_to_q", "_attention_qkv", "_attention_to_out_0", "_feed_forward_w2"];
    flow::adapts(index, &endings).then_some(&Z_IMAGE)
}
