//! FLUX.1 dev, schnell and Kontext: a flow-matching transformer, with T5's states and CLIP's pooled text.

mod files;
mod keys;
mod networks;
mod transformer;

pub use self::files::{blocks_from_shapes, from_config};
pub use self::keys::original as original_key;
use self::networks::Flux;
pub use self::networks::tiny_t5;
pub use self::transformer::{FluxConfig, Modulated};
use super::family::{Family, Preset};
use super::{flow, vae};
use crate::adapters::Index;
use crate::config::CaptionLines;
use crate::containers::{Component, TensorFile};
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
    other_files: &[],
    flags: &["--t5-mask", "--t5-tokenizer"],
    editor: Some("FLUX.1 Kontext"),
    caption_lines: CaptionLines::First,
    has_peft_loras: false,
    ..flow::FAMILY
};

pub static FLUX1: Preset = Preset {
    family: &FAMILY,
    name: "FLUX.1",
    ids: &["flux", "flux-dev"],
    kohya_version: "flux",
    kohya_has_original_keys: true,
    vae: &vae::SIXTEEN_CHANNELS,
    text_encoders: &[
        &Component {
            flag: Some("--clip-l"),
            if_missing: "give `clip_l.safetensors`, from comfyanonymous/flux_text_encoders, as --clip-l",
            ..clip::COMPONENT
        },
        &T5_COMPONENT,
    ],
    resolution: |_| 1024,
    guidance: 3.5,
    has_zero_negative: false,
    has_clip_skip: false,
    is_examined: true,
    build: |_, scale| Flux::at(scale).architecture(scale, Schedule::flow(None)),
};

pub const T5_COMPONENT: Component = Component {
    if_missing: "give `t5xxl_fp16.safetensors`, from comfyanonymous/flux_text_encoders, as --t5",
    ..t5::COMPONENT
};

static TRANSFORMER: Component = Component {
    marker_key: "x_embedder.weight",
    other_keys: |name, rows| {
        let dev = FluxConfig::dev();
        vec![keys::original(name, rows, [dev.width(), dev.inner_width])]
    },
    ..flow::TRANSFORMER
};

fn adapted_preset(file: &TensorFile, _: &Index) -> Option<&'static Preset> {
    let marks = ["double_blocks", "single_blocks", "single_transformer_blocks"];
    file.keys().any(|key| marks.iter().any(|mark| key.contains(mark))).then_some(&FLUX1)
}
