//! Stable Diffusion 1, 2 and XL: three sizes of one UNet, with one CLIP or two.

mod diffusers;
mod keys;
mod networks;
pub mod presets;
mod single_file;

use super::detect;
use super::family::{Family, Preset};
use crate::adapters::Index;
use crate::autograd::Part;
use crate::config::{CaptionLines, Sampler};
use crate::containers::{Component, Library, TensorFile, USE_SUPPORTED};

pub static FAMILY: Family = Family {
    name: "Stable Diffusion",
    presets: &[&presets::SD1, &presets::SD2, &presets::SDXL],
    denoiser: &UNET,
    denoiser_class: "UNet2DConditionModel",
    read_file: single_file::read,
    read_folder: diffusers::read,
    adapted_preset,
    other_files: &[],
    flags: &["--prediction", "--zero-snr"],
    editor: None,
    is_flow: false,
    patch: 1,
    prefers_bf16: false,
    caption_lines: CaptionLines::First,
    samplers: &[
        Sampler::Ddim,
        Sampler::Euler,
        Sampler::EulerAncestral,
        Sampler::DpmPp2M,
        Sampler::EulerKarras,
        Sampler::EulerAncestralKarras,
        Sampler::DpmPp2MKarras,
    ],
    block_mark: ".attentions.",
    convolution_marks: &[".resnets.", "samplers."],
    default_layers: None,
    has_peft_loras: false,
    unused_keys: &[],
};

static UNET: Component = Component {
    part: Part::Denoiser,
    title: "denoiser",
    subfolder: "unet",
    library: Library::Diffusers,
    prefixes: detect::DENOISER_PREFIXES,
    marker_key: "time_embed.0.weight",
    other_keys: |_, _| Vec::new(),
    is_renamed_in_files: true,
    lora_prefixes: detect::DENOISER_LORA_PREFIXES,
    flag: None,
    if_missing: USE_SUPPORTED,
};

const REFINER: &str = "is an SDXL refiner, which is not supported";

/// By the width of the text that it attends to.
fn adapted_preset(file: &TensorFile, index: &Index) -> Option<&'static Preset> {
    let (_, module) = index.modules.iter().find(|(name, _)| name.ends_with("attn2_to_k"))?;
    match module.inputs(|key| file.shape(key))? {
        768 => Some(&presets::SD1),
        1024 => Some(&presets::SD2),
        2048 => Some(&presets::SDXL),
        _ => None,
    }
}
