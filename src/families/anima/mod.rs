//! Anima: Cosmos-Predict2's transformer, with Qwen3-0.6B's states and Qwen-Image's VAE.

mod conditioner;
mod files;
mod keys;
mod networks;
mod transformer;

use self::networks::Anima;
use super::family::{Family, Preset};
use super::{flow, wan_vae};
use crate::adapters::Index;
use crate::containers::{Component, TensorFile};
use crate::text_encoders::qwen3;

pub static FAMILY: Family = Family {
    name: "Anima",
    presets: &[&ANIMA],
    denoiser: &Component {
        marker_key: "transformer_blocks.0.norm3.linear_2.weight",
        other_keys: |name, _| vec![keys::original(name)],
        ..flow::TRANSFORMER
    },
    denoiser_class: "CosmosTransformer3DModel",
    read_file: files::read_file,
    read_folder: files::read_folder,
    adapted_preset,
    other_files: &["t5_tokenizer/tokenizer.json", "t5_tokenizer/tokenizer_config.json"],
    flags: &["--tokenizer", "--t5-tokenizer", "--distilled"],
    default_layers: Some(|name| name.contains(".attn") || name.contains(".ff.")),
    unused_keys: &["pos_embedder.", "llm_adapter.rotary_emb.", "accum_"],
    ..flow::FAMILY
};

pub static ANIMA: Preset = Preset {
    family: &FAMILY,
    name: "Anima",
    ids: &["anima"],
    kohya_version: "anima",
    kohya_has_original_keys: true,
    vae: &wan_vae::COMPONENT,
    text_encoders: &[
        &Component {
            if_missing: "give `qwen_3_06b_base.safetensors`, from circlestone-labs/Anima on Hugging Face, as --text-encoder",
            ..qwen3::COMPONENT
        },
        &conditioner::COMPONENT,
    ],
    resolution: |_| 1024,
    guidance: 4.0,
    has_zero_negative: false,
    has_clip_skip: false,
    is_examined: true,
    build: |_, scale| Anima::at(scale).architecture(scale, Anima::SHIFT),
};

/// In diffusers' names its blocks are like a UNet's, but lie at the top of the network.
fn adapted_preset(_: &TensorFile, index: &Index) -> Option<&'static Preset> {
    let endings = [
        "_attn_output_proj",
        "_cross_attn_k_proj",
        "_mlp_layer1",
        "transformer_transformer_blocks_0_attn2_to_k",
    ];
    flow::adapts(index, &endings).then_some(&ANIMA)
}
