//! Reads the arguments of `lycoris.kohya`.

use super::lycoris_preset;
use super::network::{alpha, argument};
use crate::config::foreign::settings::Settings;
use crate::config::{AdapterKind, AdapterOptions, DoraAxis, LayerPreset, TrainConfig};

pub fn kind(settings: &mut Settings) -> AdapterKind {
    use AdapterKind::*;
    let kinds = [("lora", Lora), ("locon", Lora), ("loha", Loha), ("lokr", Lokr)];
    settings.choice(&argument("algo"), &kinds).unwrap_or(Lora)
}

/// LyCORIS merges each change into its weight, and drops values only in `bypass_mode`.
pub fn dropout(
    settings: &mut Settings,
    adapter: &AdapterOptions,
    network_dropout: Option<f32>,
) -> Option<f32> {
    let chance = settings.number(&argument("dropout")).or(network_dropout);
    let is_bypass = settings.is_on(&argument("bypass_mode"));
    if adapter.rank_dropout > 0.0 && !is_bypass {
        settings.remark("`rank_dropout` drops ranks as kohya does, where LyCORIS drops outputs");
    }
    let is_plain = adapter.kind == AdapterKind::Lora && !settings.is_set(&argument("dora_wd"));
    let applies = is_bypass && is_plain;
    if !applies && chance.is_some_and(|chance| chance > 0.0) {
        settings.remark("the network's dropout is left out, as LyCORIS has it only in `bypass_mode`, for a plain LoRA");
    }
    chance.filter(|_| applies)
}

pub fn shape(settings: &mut Settings, config: &mut TrainConfig, is_flux: bool) {
    let (preset, has_text) = lycoris_preset::read(settings, is_flux);
    config.adapter.preset = Some(preset);
    if !has_text {
        config.adapter.text_learning_rate = None;
        config.optimizer.text_lora_plus = None;
    }
    if preset.has_kernels() && !is_flux {
        kernels(settings, config);
    }

    let adapter = &mut config.adapter;
    adapter.norms = settings.is_on(&argument("train_norm"));
    adapter.dora = settings.is_on(&argument("dora_wd"));
    if adapter.dora && settings.boolean(&argument("wd_on_output")).unwrap_or(true) {
        adapter.dora_axis = DoraAxis::Output;
    }
    if adapter.kind == AdapterKind::Lokr {
        let lokr = &mut adapter.lokr;
        lokr.factor = factor(settings);
        lokr.full_matrix = settings.is_on(&argument("full_matrix"));
        lokr.decompose_both = settings.is_on(&argument("decompose_both"));
        lokr.unbalanced_factorization = settings.is_on(&argument("unbalanced_factorization"));
        // It would scale whole matrices too, which no alpha does.
        settings.refuse(&argument("rs_lora"));
    }
    if settings.is_on(&argument("rs_lora")) {
        stabilize_ranks(config);
    }
    settings.refuse(&argument("use_scalar"));
}

/// Any factor below 1 splits each size evenly.
pub fn factor(settings: &mut Settings) -> Option<usize> {
    let factor = settings.number(&argument("factor"))?;
    (factor >= 1.0).then_some(factor as usize)
}

fn kernels(settings: &mut Settings, config: &mut TrainConfig) {
    let adapter = &mut config.adapter;
    let rank = settings.count_or_zero(&argument("conv_dim")).unwrap_or(config.rank);
    if rank > 0 {
        adapter.conv_rank = Some(rank);
        adapter.conv_alpha = settings.number(&argument("conv_alpha")).map_or(config.alpha, alpha);
        adapter.tucker = is_tucker(settings);
    } else if adapter.preset == Some(LayerPreset::UnetConvblockOnly) {
        settings.invalid(&argument("conv_dim"), "0", "a rank, as this preset is for convolutions");
    } else {
        adapter.preset = Some(LayerPreset::FullLin);
    }
}

/// The switch has had four names, of which the first that is given decides.
fn is_tucker(settings: &mut Settings) -> bool {
    let given = ["use_conv_cp", "use_cp", "use_tucker", "disable_conv_cp"];
    let [conv_cp, cp, tucker, disabled] = given.map(|name| settings.boolean(&argument(name)));
    conv_cp.or(cp).or(tucker).or(disabled.map(|disabled| !disabled)).unwrap_or(false)
}

/// A scale of alpha ÷ √rank is the usual one with another alpha, which is what LyCORIS saves.
fn stabilize_ranks(config: &mut TrainConfig) {
    let scaled =
        |alpha: Option<f32>, rank: usize| alpha.unwrap_or(rank as f32) * (rank as f32).sqrt();
    let adapter = &mut config.adapter;
    config.alpha = Some(scaled(config.alpha, config.rank));
    adapter.conv_alpha = adapter.conv_rank.map(|rank| scaled(adapter.conv_alpha, rank));
}
