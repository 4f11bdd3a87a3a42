//! Z-Image's sizes and schedule, from a single file's shapes or a diffusers folder's configs.

use std::path::Path;

use serde_json::json;

use super::Z_IMAGE;
use super::networks::ZImage;
use super::transformer::ZImageConfig;
use crate::containers::NetworkFiles;
use crate::error::Result;
use crate::families::architecture::Architecture;
use crate::families::family::Scale;
use crate::families::{detect, flow};
use crate::models::{Heads, Rope};

/// What the keys of models that resemble it start with, and their names.
const LOOKALIKES: [(&str, &str); 3] = [
    ("dec_net.", "a pixel-space Z-Image"),
    ("siglip_embedder.", "a Z-Image Omni"),
    ("control_layers.", "a Z-Image ControlNet"),
];

pub fn read_file(files: &NetworkFiles) -> Result<Architecture> {
    let lookalike = LOOKALIKES.iter().find(|(start, _)| files.has_keys_under(start));
    if let Some((_, name)) = lookalike {
        return Err(detect::unsupported(files.path(), name));
    }
    if files.shape("cap_pad_token").is_none() {
        return Err(detect::unsupported(files.path(), "a Lumina 2"));
    }
    let transformer = from_shapes(files).ok_or_else(|| detect::incomplete(files, &Z_IMAGE))?;
    let is_distilled = flow::is_named_turbo(files.path());
    Ok(ZImage::new(transformer, is_distilled).architecture(Scale::Published, ZImage::BASE_SHIFT))
}

pub fn read_folder(folder: &Path) -> Result<(Architecture, Option<usize>)> {
    let config = flow::transformer_config(folder)?;
    if !config.value["siglip_feat_dim"].is_null() {
        return Err(detect::unsupported(folder, "a Z-Image Omni"));
    }
    let published = ZImageConfig::published();
    let width = config.size("dim", published.heads.width())?;
    let heads = config.count("n_heads", published.heads.queries)?;
    config.expect(json!({
        "all_patch_size": [2], "all_f_patch_size": [1], "n_kv_heads": heads, "norm_eps": 1e-5, "qk_norm": true, "t_scale": 1000,
    }))?;
    let transformer = ZImageConfig {
        channels: 4 * config.size("in_channels", 16)?,
        heads: Heads::new(heads, width.checked_div(heads).unwrap_or(0)),
        rope: Rope::new(
            &flow::axes(&config, "axes_dims", [32, 48, 48])?,
            config.or("rope_theta", 256.0)?,
        ),
        inner_width: width * 8 / 3,
        blocks: config.count("n_layers", published.blocks)?,
        refiners: config.count("n_refiner_layers", published.refiners)?,
        context: config.size("cap_feat_dim", published.context)?,
        ..published
    };
    let is_distilled = flow::is_listed_as_distilled(folder).unwrap_or(flow::is_named_turbo(folder));
    let networks = ZImage::new(transformer, is_distilled);
    Ok((networks.architecture(Scale::Published, flow::shift(folder, ZImage::BASE_SHIFT)?), None))
}

fn from_shapes(files: &NetworkFiles) -> Option<ZImageConfig> {
    let [width, channels] = files.shape("all_x_embedder.2-1.weight")?[..] else { return None };
    let head_size = files.side("layers.0.attention.norm_k.weight", 0)?;
    let count = |list: &str| files.count(|i| format!("{list}.{i}.attention.norm_k.weight"));
    Some(ZImageConfig {
        channels,
        heads: Heads::of_widths([width; 2], head_size)?,
        rope: ZImageConfig::published().rope.resized(head_size),
        inner_width: files.side("layers.0.feed_forward.w1.weight", 0)?,
        blocks: count("layers"),
        refiners: count("noise_refiner"),
        context: files.side("cap_embedder.1.weight", 1)?,
        time_inner_width: files.side("t_embedder.mlp.0.weight", 0)?,
    })
}
