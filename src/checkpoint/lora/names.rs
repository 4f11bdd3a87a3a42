//! What each tool calls the module of a layer.
//!
//! kohya's names have underscores for dots, so they cannot be parsed. Every name is brought to
//! that form, and looked for among those that the model's own layers could have.

use std::collections::HashSet;

use crate::adapters::{Parameter, Side};
use crate::autograd::{Part, Weight};
use crate::checkpoint::Checkpoint;
use crate::config::Naming;
use crate::containers::{Spelling, View};
use crate::families::Architecture;

/// A layer's path in diffusers, and in the original files with the part of that layer that it is.
pub fn paths(architecture: &Architecture, weight: &Weight) -> [Spelling; 2] {
    let (original, view) = match weight.part {
        Part::Denoiser => architecture.networks.original_key(weight),
        _ => (weight.name.trim_start_matches("text_model.").into(), View::Whole),
    };
    let original = original.trim_end_matches(".weight").trim_end_matches(".scale");
    [(weight.layer().into(), View::Whole), (original.into(), view)]
}

/// Every module name under which a file may adapt a layer.
pub fn modules(architecture: &Architecture, weight: &Weight) -> Vec<Spelling> {
    let component = architecture.preset.component(weight.part);
    // Some trainers keep the prefix that the denoiser has in its own file.
    let of_model = if weight.part == Part::Denoiser { component.prefixes } else { &[] };
    let paths = paths(architecture, weight).into_iter().chain(whole_key(architecture, weight));
    let under = |prefix: &&'static str| {
        let prefix = *prefix;
        paths.clone().map(move |(path, view)| (format!("{prefix}{path}").replace('.', "_"), view))
    };
    component.lora_prefixes.iter().chain(of_model).flat_map(under).collect()
}

/// A norm's original key, if ComfyUI knows its module only by all of that. It drops the ending
/// `.weight`, but the ending `.scale` only where that follows `_norm`.
fn whole_key(architecture: &Architecture, weight: &Weight) -> Option<Spelling> {
    let is_norm = weight.part == Part::Denoiser && weight.is_norm();
    let original = is_norm.then(|| architecture.networks.original_key(weight));
    original.filter(|(key, _)| key.ends_with(".scale") && !key.ends_with("_norm.scale"))
}

/// How a file that lorakiln writes names its modules.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Style {
    Kohya,
    Diffusers,
    /// ai-toolkit's: diffusers' endings, under the prefix that ComfyUI gives a denoiser.
    Toolkit,
}

impl Style {
    pub fn of(naming: Naming, architecture: &Architecture) -> Self {
        match naming {
            Naming::Diffusers => Self::Diffusers,
            Naming::Auto if architecture.family().has_peft_loras => Self::Toolkit,
            Naming::Auto | Naming::Kohya => Self::Kohya,
        }
    }

    /// The name of a layer's module, by the layer's `original` path or else by diffusers'. Where
    /// LoRAs usually have the original paths, those of diffusers go under its name for the network.
    pub fn name(self, architecture: &Architecture, weight: &Weight, original: bool) -> Spelling {
        let preset = architecture.preset;
        let is_original = original && weight.part == Part::Denoiser;
        let (path, view) = whole_key(architecture, weight)
            .filter(|_| is_original && self == Self::Toolkit)
            .unwrap_or_else(|| paths(architecture, weight)[usize::from(is_original)].clone());
        let is_usual = is_original || !preset.kohya_has_original_keys;
        let network = match (self, weight.part) {
            (Self::Kohya, Part::Text(_)) if preset.text_encoders.len() == 1 => "te".into(),
            (Self::Kohya, Part::Text(index)) => format!("te{}", index + 1),
            (Self::Kohya, _) if is_usual => "unet".into(),
            (Self::Toolkit, Part::Denoiser) if is_usual => "diffusion_model".into(),
            _ => preset.component(weight.part).subfolder.to_owned(),
        };
        match self {
            Self::Kohya => (format!("lora_{network}_{}", path.replace('.', "_")), view),
            Self::Diffusers | Self::Toolkit => (format!("{network}.{path}"), view),
        }
    }
}

/// The layers that have a bias.
pub fn biased_layers(checkpoint: &Checkpoint) -> HashSet<(Part, &str)> {
    let weights = checkpoint.models.weights();
    weights.filter_map(|weight| Some((weight.part, weight.name.strip_suffix(".bias")?))).collect()
}

/// Takes a parameter between our order and that of a file which has this `view` of its layer.
pub fn reorder(values: &mut [f32], parameter: &Parameter, view: View) {
    if view == View::Swapped && parameter.side == Side::Output {
        values.rotate_left(values.len() / 2);
    }
}
