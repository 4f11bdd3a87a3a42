//! What each tool calls a LoRA's tensors.
//!
//! kohya's names have underscores for dots, so they cannot be parsed. Every name is brought to
//! that form, and looked for among those that the model's own layers could have.

use crate::layers::{Part, Weight};
use crate::models::{Architecture, Family};
use crate::weights::file::{TensorFile, View};
use crate::weights::names;

/// One of a module's tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Piece {
    Down,
    Up,
    Alpha,
    Magnitudes,
}

const ENDINGS: [(&str, Piece); 16] = [
    (".lora_down.weight", Piece::Down),
    (".lora_up.weight", Piece::Up),
    (".alpha", Piece::Alpha),
    (".dora_scale", Piece::Magnitudes),
    (".lora_A.weight", Piece::Down),
    (".lora_B.weight", Piece::Up),
    (".lora_A.default.weight", Piece::Down),
    (".lora_B.default.weight", Piece::Up),
    (".lora_magnitude_vector", Piece::Magnitudes),
    (".lora_magnitude_vector.weight", Piece::Magnitudes),
    (".lora.down.weight", Piece::Down),
    (".lora.up.weight", Piece::Up),
    ("_lora.down.weight", Piece::Down),
    ("_lora.up.weight", Piece::Up),
    (".lora_linear_layer.down.weight", Piece::Down),
    (".lora_linear_layer.up.weight", Piece::Up),
];

/// Whether the file holds a LoRA, or an adapter of LyCORIS's other kinds.
pub fn is_adapter(file: &TensorFile) -> bool {
    let marks = ["lora_", "lora.", "hada_", "lokr_", "oft_"];
    file.keys().any(|key| marks.iter().any(|mark| key.contains(mark)))
}

/// A key's module, with underscores for dots, and which of its tensors it is.
pub fn parse(key: &str) -> Option<(String, Piece)> {
    let (module, piece) =
        ENDINGS.iter().find_map(|(ending, piece)| Some((key.strip_suffix(ending)?, *piece)))?;
    // The oldest diffusers kept LoRAs in attention processors.
    let module = module.replace(".processor.to_out", ".to_out.0").replace(".processor.", ".");
    Some((module.replace('.', "_"), piece))
}

/// A layer's path in diffusers, and in the original files with the part of that layer that it is.
pub fn paths(architecture: &Architecture, weight: &Weight) -> [(String, View); 2] {
    let (other, view) = match weight.part {
        Part::Denoiser => names::original(architecture, weight),
        _ => (weight.name.trim_start_matches("text_model.").into(), View::Whole),
    };
    [(weight.layer().into(), View::Whole), (other.trim_end_matches(".weight").into(), view)]
}

/// Every module name under which a file may adapt a layer.
pub fn modules(architecture: &Architecture, weight: &Weight) -> Vec<(String, View)> {
    let prefixes: &[&str] = match weight.part {
        Part::Denoiser => &[
            "lora_unet_",
            "lora_transformer_",
            "unet_",
            "transformer_",
            "diffusion_model_",
            "base_model_model_",
            "",
        ],
        Part::Clip(0) => &["lora_te_", "lora_te1_", "text_encoder_"],
        Part::Clip(_) => &["lora_te2_", "text_encoder_2_"],
        Part::T5 => &["lora_te3_", "lora_te2_", "text_encoder_2_"],
        Part::Vae => &[],
    };
    let paths = paths(architecture, weight).map(|(path, view)| (path.replace('.', "_"), view));
    let under = |prefix: &&str| paths.clone().map(|(path, view)| (format!("{prefix}{path}"), view));
    prefixes.iter().flat_map(under).collect()
}

/// kohya's name for a layer's module. FLUX's layers are `fused`, or else named as by OneTrainer.
pub fn kohya(architecture: &Architecture, weight: &Weight, fused: bool) -> (String, View) {
    let [own, original] = paths(architecture, weight);
    let (prefix, (path, view)) = match (weight.part, architecture.family) {
        (Part::Denoiser, Family::Sd1 | Family::Sd2) => ("unet", own),
        (Part::Denoiser, Family::Flux) if !fused => ("transformer", own),
        (Part::Denoiser, _) => ("unet", original),
        (_, Family::Sd1 | Family::Sd2) => ("te", own),
        (Part::Clip(0), _) => ("te1", own),
        _ => ("te2", own),
    };
    (format!("lora_{prefix}_{}", path.replace('.', "_")), view)
}

/// What diffusers' pipelines call a network.
pub fn component(family: Family, part: Part) -> &'static str {
    crate::weights::folder::subfolder(family, part)
}
