//! FLUX's sizes and schedule, from a single file's shapes or a diffusers folder's configs.

use crate::error::Result;
use std::path::Path;

use serde_json::json;

use super::networks::Flux;
use super::transformer::FluxConfig;
use super::{FAMILY, FLUX1};
use crate::containers::{JsonConfig, NetworkFiles, USE_SUPPORTED};
use crate::diffusion::{Schedule, Shift};
use crate::error::Error;
use crate::families::architecture::Architecture;
use crate::families::family::Scale;
use crate::families::{detect, flow};

pub fn read_file(files: &NetworkFiles) -> Result<Architecture> {
    let channels = files.side("x_embedder.weight", 1);
    check_channels(channels, files.side("proj_out.weight", 0))
        .map_err(|cause| Error::file(files.path(), cause, detect::USE_BASE))?;
    let transformer = from_shapes(files).ok_or_else(|| detect::incomplete(files, &FLUX1))?;
    let schedule = Schedule::flow((!transformer.guided).then_some(1.0));
    Ok(Flux::new(transformer).architecture(Scale::Published, schedule))
}

pub fn read_folder(folder: &Path) -> Result<(Architecture, Option<usize>)> {
    let config = flow::transformer_config(folder)?;
    config.expect(json!({ "_class_name": FAMILY.denoiser_class, "patch_size": 1 }))?;
    let transformer = from_config(&config)?;
    let outputs = config.or("out_channels", transformer.channels)?;
    check_channels(Some(transformer.channels), Some(outputs))
        .map_err(|cause| Error::file(folder, cause, USE_SUPPORTED))?;
    let usual = if transformer.guided { Shift::BY_SIZE } else { Shift::Fixed(1.0) };
    let schedule = flow::schedule(flow::shift(folder, usual)?, Shift::BY_SIZE);
    Ok((Flux::new(transformer).architecture(Scale::Published, schedule), None))
}

/// A model that takes more than it predicts is also given a picture.
fn check_channels(inputs: Option<usize>, outputs: Option<usize>) -> Result<(), &'static str> {
    match inputs {
        Some(384) => Err(detect::INPAINTING),
        _ if inputs != outputs => Err(detect::CONDITIONED),
        _ => Ok(()),
    }
}

fn from_shapes(files: &NetworkFiles) -> Option<FluxConfig> {
    Some(FluxConfig {
        pooled: files.side("time_text_embed.text_embedder.linear_1.weight", 1)?,
        guided: files.shape("time_text_embed.guidance_embedder.linear_1.weight").is_some(),
        ..blocks_from_shapes(files)?
    })
}

/// All but the conditioning. How a head's channels are shared among the axes is as in the
/// published models.
pub fn blocks_from_shapes(files: &NetworkFiles) -> Option<FluxConfig> {
    let width = files.side("x_embedder.weight", 0)?;
    let head_size = files.side("transformer_blocks.0.attn.norm_k.weight", 0)?;
    Some(FluxConfig {
        channels: files.side("x_embedder.weight", 1)?,
        heads: width.checked_div(head_size)?,
        axes: [2, 7, 7].map(|sixteenths| head_size * sixteenths / 16),
        inner_width: files.side("transformer_blocks.0.ff.net.0.proj.weight", 0)?,
        double_blocks: files.count(|i| format!("transformer_blocks.{i}.attn.norm_k.weight")),
        single_blocks: files.count(|i| format!("single_transformer_blocks.{i}.attn.norm_k.weight")),
        context: files.side("context_embedder.weight", 1)?,
        pooled: 0,
        guided: false,
    })
}

pub fn from_config(config: &JsonConfig) -> Result<FluxConfig> {
    let dev = FluxConfig::dev();
    let flux = FluxConfig {
        channels: config.or("in_channels", dev.channels)?,
        heads: config.count("num_attention_heads", dev.heads)?,
        axes: config.or("axes_dims_rope", dev.axes)?,
        double_blocks: config.count("num_layers", dev.double_blocks)?,
        single_blocks: config.count("num_single_layers", dev.single_blocks)?,
        context: config.or("joint_attention_dim", dev.context)?,
        pooled: config.or("pooled_projection_dim", dev.pooled)?,
        guided: config.or("guidance_embeds", false)?,
        ..dev
    };
    config.expect(json!({ "attention_head_dim": flux.head_size() }))?;
    Ok(FluxConfig { inner_width: 4 * flux.width(), ..flux })
}
