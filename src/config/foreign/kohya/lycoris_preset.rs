//! Reads LyCORIS's `preset`: a name, or a file that chooses the same layers as one of the names.

use std::collections::BTreeSet;

use serde_json::Value;

use super::network::argument;
use crate::config::LayerPreset::{self, *};
use crate::config::foreign::settings::{Settings, as_text};
use crate::config::spelling;

const NAMED: [(&str, LayerPreset); 7] = [
    ("full", Full),
    ("full-lin", FullLin),
    ("attn-mlp", AttnMlp),
    ("attn-only", AttnOnly),
    ("unet-only", UnetOnly),
    ("unet-transformer-only", UnetTransformerOnly),
    ("unet-convblock-only", UnetConvblockOnly),
];

/// The classes of modules in each kind of network. A file lists those of other models too.
const IN_UNET: &str = "Transformer2DModel ResnetBlock2D Downsample2D Upsample2D CrossAttention
    FeedForward GEGLU BasicTransformerBlock TimestepEmbedding Linear Conv2d";
const IN_FLUX: &str =
    "DoubleStreamBlock SingleStreamBlock SelfAttention Modulation MLPEmbedder LastLayer Linear";
const IN_CLIP: &str = "CLIPAttention CLIPMLP CLIPEncoderLayer";

/// What a file has for a list that it leaves out.
const FULL_CLASSES: &str =
    "Transformer2DModel ResnetBlock2D Downsample2D Upsample2D DoubleStreamBlock SingleStreamBlock";
const FULL_NAMES: &str = "conv_in conv_out time_embedding.linear_1 time_embedding.linear_2";
const FULL_TEXT: &str = "CLIPAttention CLIPMLP";

/// Each preset, with its classes and its names of layers.
const UNET_CHOICES: [(LayerPreset, &str, &str); 5] = [
    (Full, "Transformer2DModel ResnetBlock2D Downsample2D Upsample2D", FULL_NAMES),
    (
        FullLin,
        "Transformer2DModel ResnetBlock2D",
        "time_embedding.linear_1 time_embedding.linear_2",
    ),
    (AttnMlp, "Transformer2DModel", ""),
    (AttnOnly, "CrossAttention", ""),
    (UnetConvblockOnly, "ResnetBlock2D Downsample2D Upsample2D", "conv_in conv_out"),
];
const FLUX_CHOICES: [(LayerPreset, &str, &str); 2] =
    [(AttnMlp, "DoubleStreamBlock SingleStreamBlock", ""), (AttnOnly, "SelfAttention", "")];

/// The preset, and whether the text encoders are adapted.
pub fn read(settings: &mut Settings, is_flux: bool) -> (LayerPreset, bool) {
    let key = argument("preset");
    let given = settings.peek(&key);
    if !given.contains(['.', '/', '\\']) {
        let preset = settings.choice(&key, &NAMED).unwrap_or(Full);
        return (preset, preset.has_text());
    }

    settings.take(&key);
    let file = settings.read_file(&spelling::path(&given));
    let found = file.map_or(Ok((Full, true)), |file| named_like(&file, is_flux));
    found.unwrap_or_else(|list| {
        settings.refuse_as(&key, format!("the `{list}` of `{given}` (it has the named presets)"));
        (Full, true)
    })
}

/// The error is the list by which the file differs from every named preset.
fn named_like(file: &Value, is_flux: bool) -> Result<(LayerPreset, bool), &'static str> {
    for key in ["module_algo_map", "name_algo_map", "text_encoder_target_name", "exclude_name"] {
        let entries = file[key].as_object().map(|table| table.len());
        if entries.or(file[key].as_array().map(Vec::len)).is_some_and(|count| count > 0) {
            return Err(key);
        }
    }
    let listed = |key: &str, default: &str| match file[key].as_array() {
        Some(list) => list.iter().map(|name| as_text(name).replace("Sdpa", "")).collect(),
        None => words(default),
    };

    let classes = listed("unet_target_module", FULL_CLASSES);
    let classes = &classes & &words(if is_flux { IN_FLUX } else { IN_UNET });
    let mut names = listed("unet_target_name", FULL_NAMES);
    if is_flux {
        names = &names - &words(FULL_NAMES);
    }
    let choices = if is_flux { &FLUX_CHOICES[..] } else { &UNET_CHOICES };
    let choice = choices.iter().find(|(_, its_classes, _)| classes == words(its_classes));
    let (preset, _, its_names) = choice.ok_or("unet_target_module")?;
    if names != words(its_names) {
        return Err("unet_target_name");
    }

    let preset = match (*preset, file["enable_conv"].as_bool().unwrap_or(true)) {
        (Full, false) => FullLin,
        (FullLin, true) | (UnetConvblockOnly, false) => return Err("enable_conv"),
        (preset, _) => preset,
    };
    let text = &listed("text_encoder_target_module", FULL_TEXT) & &words(IN_CLIP);
    let its_text = words(if preset == AttnOnly { "CLIPAttention" } else { FULL_TEXT });
    match text.is_empty() || text == its_text && preset.has_text() {
        true => Ok((preset, !text.is_empty())),
        false => Err("text_encoder_target_module"),
    }
}

fn words(text: &str) -> BTreeSet<String> {
    text.split_whitespace().map(Into::into).collect()
}
