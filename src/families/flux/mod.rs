//! FLUX.1 dev and schnell: a flow-matching transformer, with T5's states and CLIP's pooled text.

mod files;
mod keys;
mod networks;
mod transformer;

use self::networks::Flux;
use self::transformer::FluxConfig;
use super::family::{Family, Preset};
use super::{detect, vae};
use crate::adapters::Index;
use crate::autograd::Part;
use crate::config::{CaptionLines, Sampler};
use crate::containers::{Component, TensorFile, USE_SUPPORTED};
use crate::diffusion::Schedule;
use crate::text_encoders::{clip, t5};

pub static FAMILY: Family = Family {
    name: "FLUX",
    presets: &[&FLUX1],
    denoiser: &TRANSFORMER,
    denoiser_class: "FluxTransformer2DModel",
    read_file: files::read_file,
    read_folder: files::read_folder,
    adapted_preset,
    flags: &["--t5-mask", "--t5-tokenizer"],
    is_flow: true,
    patch: 2,
    prefers_bf16: true,
    caption_lines: CaptionLines::First,
    samplers: &[Sampler::Euler],
    block_mark: "transformer_blocks.",
    convolution_marks: &[],
    default_layers: None,
    has_peft_loras: false,
    unused_keys: &[],
};

pub static FLUX1: Preset = Preset {
    family: &FAMILY,
    name: "FLUX.1",
    ids: &["flux", "flux-dev"],
    kohya_version: "flux",
    kohya_has_original_keys: true,
    vae: &Component {
        if_missing: "give `ae.safetensors`, from black-forest-labs/FLUX.1-schnell on Hugging Face, as --vae",
        ..vae::COMPONENT
    },
    text_encoders: &[
        &Component {
            flag: Some("--clip-l"),
            if_missing: "give `clip_l.safetensors`, from comfyanonymous/flux_text_encoders, as --clip-l",
            ..clip::COMPONENT
        },
        &Component {
            if_missing: "give `t5xxl_fp16.safetensors`, from comfyanonymous/flux_text_encoders, as --t5",
            ..t5::COMPONENT
        },
    ],
    resolution: |_| 1024,
    guidance: 3.5,
    has_zero_negative: false,
    has_clip_skip: false,
    is_examined: true,
    build: |_, scale| Flux::at(scale).architecture(scale, Schedule::flow(None)),
};

static TRANSFORMER: Component = Component {
    part: Part::Denoiser,
    title: "denoiser",
    subfolder: "transformer",
    prefixes: detect::DENOISER_PREFIXES,
    marker_key: "x_embedder.weight",
    other_keys: |name, rows| vec![keys::original(name, rows, &FluxConfig::dev())],
    is_renamed_in_files: true,
    lora_prefixes: detect::DENOISER_LORA_PREFIXES,
    flag: None,
    if_missing: USE_SUPPORTED,
};

fn adapted_preset(file: &TensorFile, _: &Index) -> Option<&'static Preset> {
    let marks = ["double_blocks", "single_blocks", "single_transformer_blocks"];
    file.keys().any(|key| marks.iter().any(|mark| key.contains(mark))).then_some(&FLUX1)
}
