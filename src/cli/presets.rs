//! `--preset`, which names one of lorakiln's recipes or one of LyCORIS's choices of layers.

use clap::builder::{PossibleValuesParser, TypedValueParser};

use crate::config::{LayerPreset, PRESETS, RunPreset};
use crate::error::{Error, Result};

const LAYERS: [&str; 7] = [
    "full",
    "full-lin",
    "attn-mlp",
    "attn-only",
    "unet-only",
    "unet-transformer-only",
    "unet-convblock-only",
];

#[derive(Clone, Copy)]
pub enum Chosen {
    Recipe(&'static RunPreset),
    Layers(LayerPreset),
}

pub fn parser() -> impl TypedValueParser<Value = Chosen> {
    let names = PRESETS.iter().map(|preset| preset.name).chain(LAYERS);
    PossibleValuesParser::new(names).try_map(|word| {
        match PRESETS.iter().find(|preset| preset.name == word) {
            Some(preset) => Ok(Chosen::Recipe(preset)),
            None => serde_json::from_value(word.into()).map(Chosen::Layers),
        }
    })
}

/// The recipe and the layers among `chosen`.
pub fn sort(chosen: &[Chosen]) -> Result<(Option<&'static RunPreset>, Option<LayerPreset>)> {
    let mut recipe = None;
    let mut layers = None;
    for choice in chosen {
        let is_second = match *choice {
            Chosen::Recipe(preset) => recipe.replace(preset).is_some(),
            Chosen::Layers(preset) => layers.replace(preset).is_some(),
        };
        if is_second {
            return Err(Error::input(
                "--preset names two recipes, or two choices of layers",
                "give at most one of person, style and object, and one of the others",
            ));
        }
    }
    Ok((recipe, layers))
}
