//! Chroma's sizes and schedule, from a single file's shapes or a diffusers folder's configs.

use std::path::Path;

use super::CHROMA;
use super::networks::Chroma;
use super::transformer::{Approximator, ChromaConfig};
use crate::containers::NetworkFiles;
use crate::error::Result;
use crate::families::architecture::Architecture;
use crate::families::family::Scale;
use crate::families::{detect, flow, flux};

pub fn read_file(files: &NetworkFiles) -> Result<Architecture> {
    if files.has_keys_under("nerf_blocks.") {
        return Err(detect::unsupported(files.path(), "a Chroma Radiance"));
    }
    let transformer = from_shapes(files).ok_or_else(|| detect::incomplete(files, &CHROMA))?;
    Ok(Chroma::new(transformer).architecture(Scale::Published, Chroma::SHIFT))
}

pub fn read_folder(folder: &Path) -> Result<(Architecture, Option<usize>)> {
    let config = flow::transformer_config(folder)?;
    let Approximator { inputs, width, layers } = ChromaConfig::published().approximator;
    let approximator = Approximator {
        inputs: config.size("approximator_num_channels", inputs)?,
        width: config.size("approximator_hidden_dim", width)?,
        layers: config.count("approximator_layers", layers)?,
    };
    let flux = flux::FluxConfig { pooled: 0, guided: false, ..flux::from_config(&config)? };
    let networks = Chroma::new(ChromaConfig { flux, approximator });
    Ok((networks.architecture(Scale::Published, flow::shift(folder, Chroma::SHIFT)?), None))
}

fn from_shapes(files: &NetworkFiles) -> Option<ChromaConfig> {
    let [width, inputs] = files.shape("distilled_guidance_layer.in_proj.weight")?[..] else {
        return None;
    };
    let layers = files.count(|i| format!("distilled_guidance_layer.layers.{i}.linear_1.weight"));
    Some(ChromaConfig {
        flux: flux::blocks_from_shapes(files)?,
        approximator: Approximator { inputs, width, layers },
    })
}
