//! Krea 2's sizes and schedule, from a single file's shapes or a diffusers folder's configs.

use std::path::Path;

use serde_json::json;

use super::KREA2;
use super::networks::Krea2;
use super::transformer::{Krea2Config, Sizes};
use crate::containers::{JsonConfig, NetworkFiles, folder};
use crate::error::Result;
use crate::families::architecture::Architecture;
use crate::families::family::Scale;
use crate::families::{detect, flow};
use crate::models::{Heads, Rope};

pub fn read_file(files: &NetworkFiles) -> Result<Architecture> {
    let transformer = from_shapes(files).ok_or_else(|| detect::incomplete(files, &KREA2))?;
    let is_distilled = flow::is_named_turbo(files.path());
    Ok(Krea2::new(transformer, is_distilled).architecture(Scale::Published, Krea2::SHIFT))
}

pub fn read_folder(folder: &Path) -> Result<(Architecture, Option<usize>)> {
    if let Some(index) = folder::index(folder) {
        JsonConfig::read(&index)?
            .expect(json!({ "text_encoder_select_layers": Krea2::STATES, "patch_size": 2 }))?;
    }
    let transformer = from_config(&flow::transformer_config(folder)?)?;
    let is_distilled = flow::is_listed_as_distilled(folder).unwrap_or(flow::is_named_turbo(folder));
    let networks = Krea2::new(transformer, is_distilled);
    Ok((networks.architecture(Scale::Published, flow::shift(folder, Krea2::SHIFT)?), None))
}

fn from_config(config: &JsonConfig) -> Result<Krea2Config> {
    let Krea2Config { channels, main, blocks, text, states, text_blocks, .. } =
        Krea2Config::published();
    config.expect(json!({ "norm_eps": 1e-5, "timestep_embed_dim": Krea2Config::FEATURES, "num_text_layers": states }))?;
    let heads = Heads {
        keys: config.count("num_key_value_heads", main.heads.keys)?,
        ..flow::heads(config, main.heads)?
    };
    let queries = config.count("text_num_attention_heads", text.heads.queries)?;
    let text_heads = Heads {
        queries,
        keys: config.count("text_num_key_value_heads", text.heads.keys)?,
        size: config.size("text_hidden_dim", text.heads.width())?.checked_div(queries).unwrap_or(0),
    };
    Ok(Krea2Config {
        channels: config.size("in_channels", channels)?,
        main: Sizes { heads, inner_width: config.size("intermediate_size", main.inner_width)? },
        rope: Rope::new(
            &flow::axes(config, "axes_dims_rope", [32, 48, 48])?,
            config.or("rope_theta", 1000.0)?,
        ),
        blocks: config.count("num_layers", blocks)?,
        text: Sizes {
            heads: text_heads,
            inner_width: config.size("text_intermediate_size", text.inner_width)?,
        },
        states,
        text_blocks: [
            config.count("num_layerwise_text_blocks", text_blocks[0])?,
            config.count("num_refiner_text_blocks", text_blocks[1])?,
        ],
    })
}

fn from_shapes(files: &NetworkFiles) -> Option<Krea2Config> {
    let sizes = |list: &str| {
        let outputs = |layer: &str| files.side(&format!("{list}.0.{layer}.weight"), 0);
        let widths = [outputs("attn.to_q")?, outputs("attn.to_k")?];
        Some(Sizes {
            heads: Heads::of_widths(widths, outputs("attn.norm_k")?)?,
            inner_width: outputs("ff.gate")?,
        })
    };
    let count = |list: &str| files.count(|i| format!("{list}.{i}.attn.norm_k.weight"));
    let text_lists = ["text_fusion.layerwise_blocks", "text_fusion.refiner_blocks"];
    let main = sizes("transformer_blocks")?;
    Some(Krea2Config {
        channels: files.side("img_in.weight", 1)?,
        main,
        rope: Krea2Config::published().rope.resized(main.heads.size),
        blocks: count("transformer_blocks"),
        text: sizes(text_lists[0])?,
        states: files.shape("text_fusion.projector.weight")?.pop()?,
        text_blocks: text_lists.map(count),
    })
}
