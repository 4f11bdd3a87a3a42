//! Anima's sizes and schedule, from a single file's shapes or a diffusers folder's configs.

use std::path::Path;

use serde_json::json;

use super::networks::Anima;
use super::transformer::CosmosConfig;
use super::{ANIMA, conditioner};
use crate::containers::NetworkFiles;
use crate::error::Result;
use crate::families::architecture::Architecture;
use crate::families::family::Scale;
use crate::families::{detect, flow};
use crate::models::Heads;

/// The same denoiser without the conditioner.
const COSMOS: &str = "a Cosmos";

pub fn read_file(files: &NetworkFiles) -> Result<Architecture> {
    if NetworkFiles::within(&conditioner::COMPONENT, &files.files[0]).is_none() {
        return Err(detect::unsupported(files.path(), COSMOS));
    }
    let transformer = from_shapes(files).ok_or_else(|| detect::incomplete(files, &ANIMA))?;
    let is_distilled = flow::is_named_turbo(files.path());
    Ok(Anima::new(transformer, is_distilled).architecture(Scale::Published, Anima::SHIFT))
}

pub fn read_folder(folder: &Path) -> Result<(Architecture, Option<usize>)> {
    if flow::index(folder)["_class_name"].as_str().is_some_and(|class| class.starts_with("Cosmos"))
    {
        return Err(detect::unsupported(folder, COSMOS));
    }
    let config = flow::transformer_config(folder)?;
    let published = CosmosConfig::published();
    let channels = config.size("in_channels", 16)?;
    config.expect(json!({
        "out_channels": channels, "patch_size": [1, 2, 2], "concat_padding_mask": true, "extra_pos_embed_type": null,
        "use_crossattn_projection": false, "img_context_dim_in": null,
    }))?;
    let heads = flow::heads(&config, published.heads)?;
    let transformer = CosmosConfig {
        channels: 4 * channels,
        heads,
        rope_scale: config.or("rope_scale", published.rope_scale)?,
        inner_width: flow::inner_width(&config, heads.width(), 4.0)?,
        blocks: config.count("num_layers", published.blocks)?,
        modulation_rank: config.size("adaln_lora_dim", published.modulation_rank)?,
        context: config.size("text_embed_dim", published.context)?,
    };
    let networks = Anima::new(transformer, flow::is_named_turbo(folder));
    Ok((networks.architecture(Scale::Published, flow::shift(folder, Anima::SHIFT)?), None))
}

fn from_shapes(files: &NetworkFiles) -> Option<CosmosConfig> {
    let side =
        |layer: &str, axis| files.side(&format!("transformer_blocks.0.{layer}.weight"), axis);
    let [channels, width] = files.shape("proj_out.weight")?[..] else { return None };
    Some(CosmosConfig {
        channels,
        heads: Heads::of_widths([width; 2], side("attn1.norm_k", 0)?)?,
        inner_width: side("ff.net.2", 1)?,
        blocks: files.count(|i| format!("transformer_blocks.{i}.attn1.norm_k.weight")),
        modulation_rank: side("norm1.linear_1", 0)?,
        context: side("attn2.to_k", 1)?,
        ..CosmosConfig::published()
    })
}
