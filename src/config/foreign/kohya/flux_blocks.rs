//! Reads which of FLUX's layers `networks.lora_flux` adapts, and at what ranks.

use super::network::argument;
use crate::config::foreign::settings::Settings;
use crate::config::{AdapterOptions, LayerGroup};

/// Each argument that gives a rank, and the layers that it is for.
const RANKS: [(&str, &[&str]); 8] = [
    ("img_attn_dim", &["img_attn."]),
    ("txt_attn_dim", &["txt_attn."]),
    ("img_mlp_dim", &["img_mlp."]),
    ("txt_mlp_dim", &["txt_mlp."]),
    ("img_mod_dim", &["img_mod."]),
    ("txt_mod_dim", &["txt_mod."]),
    ("single_dim", &[".linear1.", ".linear2."]),
    ("single_mod_dim", &["modulation."]),
];
const EMBEDDERS: [&str; 5] = ["img_in", "time_in", "vector_in", "guidance_in", "txt_in"];

pub fn read(settings: &mut Settings, adapter: &mut AdapterOptions) {
    adapter.layers = blocks(settings);
    adapter.separate_qkv = settings.is_on(&argument("split_qkv"));
    for (name, layers) in RANKS {
        let Some(rank) = settings.count_or_zero(&argument(name)) else { continue };
        adapter.groups.push(LayerGroup {
            layers: layers.iter().copied().map(Into::into).collect(),
            rank: Some(rank),
            optional: true,
            ..LayerGroup::default()
        });
    }

    embedders(settings, adapter);
    settings.refuse(&argument("network_reg_dims"));
}

/// `in_dims` adds the layers that come before the blocks.
fn embedders(settings: &mut Settings, adapter: &mut AdapterOptions) {
    let key = argument("in_dims");
    let ranks = settings.numbers(&key);
    if ![0, EMBEDDERS.len()].contains(&ranks.len()) {
        settings.invalid(&key, &format!("{} numbers", ranks.len()), "five ranks");
    }
    if ranks.iter().any(|rank| *rank > 0.0) && !adapter.layers.is_empty() {
        settings.refuse_as(&key, format!("`{key}` with only some of the blocks"));
    }
    for (name, rank) in EMBEDDERS.iter().zip(ranks).filter(|(_, rank)| *rank > 0.0) {
        adapter.groups.push(LayerGroup {
            layers: vec![format!("^{name}.")],
            rank: Some(rank as usize),
            adds: true,
            optional: true,
            ..LayerGroup::default()
        });
    }
}

/// The blocks, from lists such as `0,2,5-9`. It is empty for all of them.
pub fn blocks(settings: &mut Settings) -> Vec<String> {
    let kinds = ["all", "double", "single"].map(|word| (word, word));
    let only = settings.choice(&argument("train_blocks"), &kinds);
    let mut layers = Vec::new();
    for kind in ["double", "single"] {
        let key = argument(&format!("train_{kind}_block_indices"));
        let list = settings.text(&key).unwrap_or("all".into());
        if only.is_some_and(|only| ![kind, "all"].contains(&only)) || list == "none" {
            continue;
        }
        for part in list.split(',').map(str::trim) {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (first.trim().parse::<u8>(), last.trim().parse()) {
                (Ok(first), Ok(last)) => {
                    layers.extend((first..=last).map(|block| format!("{kind}_blocks.{block}.")))
                }
                _ if part == "all" => layers.push(format!("{kind}_blocks.")),
                _ => settings.invalid(&key, &list, "all, none, or numbers such as 0,2,5-9"),
            }
        }
    }

    if layers.is_empty() {
        settings.invalid("network_args", "without any block", "a block to train");
    }
    if layers == ["double_blocks.", "single_blocks."] { Vec::new() } else { layers }
}
