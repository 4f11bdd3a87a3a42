//! Reads the ranks, alphas and rates that `networks.lora` gives to each block of a UNet.

use std::f32::consts::FRAC_PI_2;

use super::network::{alpha, argument};
use crate::config::foreign::settings::Settings;
use crate::config::{LayerGroup, TrainConfig};

const RATES: [&str; 3] = ["down_lr_weight", "mid_lr_weight", "up_lr_weight"];
const SHAPES: [&str; 4] = ["block_dims", "block_alphas", "conv_block_dims", "conv_block_alphas"];

/// How kohya counts a UNet's blocks.
#[derive(Clone, Copy)]
enum Unet {
    Sd,
    Sdxl,
}

impl Unet {
    fn models(self) -> Vec<String> {
        match self {
            Self::Sd => vec!["sd15".into(), "sd21".into()],
            Self::Sdxl => vec!["sdxl".into()],
        }
    }

    /// The names of the blocks on the way down, in the middle, and on the way up.
    fn stages(self) -> [Vec<String>; 3] {
        let numbered = |name: &str, count: usize| {
            Vec::from_iter((0..count).map(|index| format!("{name}.{index}.")))
        };
        let (side, middle) = match self {
            Self::Sd => (12, vec!["middle_block.".into()]),
            Self::Sdxl => (9, numbered("middle_block", 3)),
        };
        [numbered("input_blocks", side), middle, numbered("output_blocks", side)]
    }

    /// The UNet that a list of `count` ranks is for, and how many of them come before its blocks.
    fn with_list_of(count: usize) -> Option<(Self, usize)> {
        match count {
            25 => Some((Self::Sd, 0)),
            23 => Some((Self::Sdxl, 1)),
            _ => None,
        }
    }
}

/// Only a network that `is_new` takes ranks and alphas.
pub fn read(settings: &mut Settings, config: &mut TrainConfig, is_new: bool) {
    let rates = RATES.map(|name| settings.text(&argument(name)));
    let has_rates = rates.iter().any(Option::is_some);
    // Without either of these, kohya ignores the other lists.
    if !has_rates && !settings.is_set(&argument("block_dims")) {
        return;
    }

    if is_new {
        shapes(settings, config);
    }
    // The same weights stand for other blocks in each, and a config need not say which it is for.
    let threshold = settings.number(&argument("block_lr_zero_threshold")).unwrap_or(0.0);
    for unet in [Unet::Sd, Unet::Sdxl] {
        config.adapter.groups.extend(rate_groups(settings, &rates, threshold, unet));
    }
}

fn shapes(settings: &mut Settings, config: &mut TrainConfig) {
    let lists = SHAPES.map(|name| settings.numbers(&argument(name)));
    let Some(count) = lists.iter().map(Vec::len).find(|count| *count > 0) else { return };
    let found = Unet::with_list_of(count);
    for (name, list) in SHAPES.iter().zip(&lists).filter(|(_, list)| !list.is_empty()) {
        if found.is_none() || list.len() != count || list.iter().any(|value| *value < 0.0) {
            let given = format!("{} numbers", list.len());
            settings.invalid(&argument(name), &given, "25 numbers from 0 up, or 23 for SDXL");
        }
    }

    let Some((unet, first)) = found else { return };
    let [ranks, alphas, conv_ranks, conv_alphas] = lists;
    let adapter = &mut config.adapter;
    if adapter.conv_rank.is_none() && !conv_ranks.is_empty() {
        adapter.conv_rank = Some(1);
        adapter.conv_alpha = Some(1.0);
    }
    for (index, block) in (first..).zip(unet.stages().into_iter().flatten()) {
        let rank = ranks.get(index).map(|rank| *rank as usize);
        let conv_rank = conv_ranks.get(index).map(|rank| *rank as usize);
        let alpha_for = |alphas: &[f32], rank: usize| {
            alphas.get(index).filter(|_| rank > 0).map(|given| alpha(*given).unwrap_or(rank as f32))
        };
        adapter.groups.push(LayerGroup {
            layers: vec![block],
            rank,
            alpha: alpha_for(&alphas, rank.unwrap_or(config.rank)),
            conv_rank,
            conv_alpha: alpha_for(&conv_alphas, conv_rank.unwrap_or(0)),
            optional: true,
            ..LayerGroup::default()
        });
    }
}

fn rate_groups(
    settings: &mut Settings,
    rates: &[Option<String>; 3],
    threshold: f32,
    unet: Unet,
) -> Vec<LayerGroup> {
    let mut groups = Vec::new();
    for ((name, list), blocks) in RATES.iter().zip(rates).zip(unet.stages()) {
        let Some(list) = list else { continue };
        let Some(weights) = curve(list, blocks.len()).or_else(|| numbers(list)) else {
            let wanted = "numbers, or one of sine, cosine, linear, reverse_linear and zeros";
            settings.invalid(&argument(name), list, wanted);
            continue;
        };
        groups.extend(blocks.into_iter().zip(weights).map(|(block, weight)| LayerGroup {
            layers: vec![block],
            rate: Some(if weight > threshold { weight } else { 0.0 }),
            models: unet.models(),
            optional: true,
            ..LayerGroup::default()
        }));
    }
    groups.retain(|group| group.rate != Some(1.0));
    groups
}

/// An empty place in the list is 0.
fn numbers(list: &str) -> Option<Vec<f32>> {
    let words = list.trim_matches(['[', ']']).split(',').map(str::trim);
    words.map(|word| if word.is_empty() { Some(0.0) } else { word.parse().ok() }).collect()
}

/// The values of a named curve, such as `cosine+0.25`, at `count` blocks.
fn curve(text: &str, count: usize) -> Option<Vec<f32>> {
    let (name, base) = text.split_once('+').unwrap_or((text, "0"));
    let base: f32 = base.trim().parse().ok()?;
    let height: fn(f32) -> f32 = match name.trim() {
        "sine" => |place| (place * FRAC_PI_2).sin(),
        "cosine" => |place| ((1.0 - place) * FRAC_PI_2).sin(),
        "linear" => |place| place,
        "reverse_linear" => |place| 1.0 - place,
        "zeros" => |_| 0.0,
        _ => return None,
    };
    let last = (count - 1).max(1) as f32;
    Some((0..count).map(|index| height(index as f32 / last) + base).collect())
}
