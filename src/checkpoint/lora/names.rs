//! What each tool calls the module of a layer.
//!
//! kohya's names have underscores for dots, so they cannot be parsed. Every name is brought to
//! that form, and looked for among those that the model's own layers could have.

use std::collections::HashSet;

use crate::adapters::{Parameter, Side};
use crate::autograd::{Part, Weight};
use crate::checkpoint::Checkpoint;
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
    let paths = paths(architecture, weight).map(|(path, view)| (path.replace('.', "_"), view));
    let under = |prefix: &&str| paths.clone().map(|(path, view)| (format!("{prefix}{path}"), view));
    architecture.preset.component(weight.part).lora_prefixes.iter().flat_map(under).collect()
}

/// kohya's name for a layer's module. Where the original files fuse layers and the LoRA is not
/// `fused`, it is OneTrainer's.
pub fn kohya(architecture: &Architecture, weight: &Weight, fused: bool) -> Spelling {
    let preset = architecture.preset;
    let [in_diffusers, original] = paths(architecture, weight);
    let (network, (path, view)) = match weight.part {
        Part::Text(_) if preset.text_encoders.len() == 1 => ("te".into(), in_diffusers),
        Part::Text(index) => (format!("te{}", index + 1), in_diffusers),
        _ if !fused => (preset.family.denoiser.subfolder.into(), in_diffusers),
        _ if preset.kohya_has_original_keys => ("unet".into(), original),
        _ => ("unet".into(), in_diffusers),
    };
    (format!("lora_{network}_{}", path.replace('.', "_")), view)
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
