//! klein's sizes, from a single file's shapes or a diffusers folder's configs.

use std::path::Path;

use serde_json::json;

use super::KLEIN_4B;
use super::networks::Klein;
use super::transformer::KleinConfig;
use crate::containers::NetworkFiles;
use crate::error::Result;
use crate::families::architecture::Architecture;
use crate::families::family::Scale;
use crate::families::{detect, flow};
use crate::models::{Heads, Rope};

const DEV: &str = "a FLUX.2 dev";

pub fn read_file(files: &NetworkFiles) -> Result<Architecture> {
    if files.shape("time_guidance_embed.guidance_embedder.linear_1.weight").is_some() {
        return Err(detect::unsupported(files.path(), DEV));
    }
    let transformer = from_shapes(files).ok_or_else(|| detect::incomplete(files, &KLEIN_4B))?;
    // The distilled models are the ones that are just called klein.
    let name = flow::name(files.path());
    let is_distilled = name.contains("klein") && !name.contains("base");
    let caches_references = name.contains("9bkv");
    Ok(Klein::new(transformer, is_distilled, caches_references).architecture(Scale::Published))
}

pub fn read_folder(folder: &Path) -> Result<(Architecture, Option<usize>)> {
    let config = flow::transformer_config(folder)?;
    if config.or("guidance_embeds", true)? {
        return Err(detect::unsupported(folder, DEV));
    }
    let small = KleinConfig::small();
    let channels = config.size("in_channels", small.channels)?;
    config.expect(json!({ "patch_size": 1, "out_channels": channels, "eps": 1e-6, "timestep_guidance_channels": 256 }))?;
    let heads = flow::heads(&config, small.heads)?;
    let transformer = KleinConfig {
        channels,
        heads,
        rope: Rope::new(
            &flow::axes(&config, "axes_dims_rope", [32; 4])?,
            config.or("rope_theta", 2000.0)?,
        ),
        inner_width: flow::inner_width(&config, heads.width(), 3.0)?,
        double_blocks: config.count("num_layers", small.double_blocks)?,
        single_blocks: config.count("num_single_layers", small.single_blocks)?,
        context: config.size("joint_attention_dim", small.context)?,
    };
    let is_distilled = flow::is_listed_as_distilled(folder).unwrap_or(false);
    let caches_references = flow::index(folder)["_class_name"] == "Flux2KleinKVPipeline"
        || flow::name(folder).contains("9bkv");
    Ok((
        Klein::new(transformer, is_distilled, caches_references).architecture(Scale::Published),
        None,
    ))
}

fn from_shapes(files: &NetworkFiles) -> Option<KleinConfig> {
    let [width, channels] = files.shape("x_embedder.weight")?[..] else { return None };
    let head_size = files.side("transformer_blocks.0.attn.norm_k.weight", 0)?;
    let count = |list: &str| files.count(|i| format!("{list}.{i}.attn.norm_k.weight"));
    Some(KleinConfig {
        channels,
        heads: Heads::of_widths([width; 2], head_size)?,
        rope: KleinConfig::small().rope.resized(head_size),
        inner_width: files.side("transformer_blocks.0.ff.linear_out.weight", 1)?,
        double_blocks: count("transformer_blocks"),
        single_blocks: count("single_transformer_blocks"),
        context: files.side("context_embedder.weight", 1)?,
    })
}
