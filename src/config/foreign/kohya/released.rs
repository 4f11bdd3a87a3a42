//! The network as the first release read it, which its stored runs are compared with.

use super::network::{self, alpha, argument};
use super::{flux_blocks, rates};
use crate::config::TrainConfig;
use crate::config::foreign::settings::Settings;

pub fn network(settings: &mut Settings, config: &mut TrainConfig, is_flux: bool) {
    let is_lycoris = settings.peek("network_module").trim().eq_ignore_ascii_case("lycoris.kohya");
    network::rank(settings, config);
    rates::of_network(settings, config);

    let adapter = &mut config.adapter;
    adapter.second_text_learning_rate.take_if(|_| is_flux);
    let chances = [settings.number("network_dropout"), settings.number(&argument("dropout"))];
    adapter.dropout = chances.into_iter().flatten().fold(0.0, f32::max);
    adapter.rank_dropout = settings.number(&argument("rank_dropout")).unwrap_or(0.0);
    adapter.module_dropout = settings.number(&argument("module_dropout")).unwrap_or(0.0);
    adapter.from = settings.path("network_weights");
    if adapter.from.is_some() {
        return;
    }

    if !is_flux {
        let conv_rank = settings.count_or_zero(&argument("conv_dim"));
        adapter.conv_rank =
            conv_rank.or(is_lycoris.then_some(config.rank)).filter(|rank| *rank > 0);
        let default_alpha = if is_lycoris { config.alpha } else { Some(1.0) };
        let conv_alpha = settings.number(&argument("conv_alpha")).map_or(default_alpha, alpha);
        adapter.conv_alpha = adapter.conv_rank.and(conv_alpha);
    }
    adapter.dora = settings.is_on(&argument("dora_wd"));
    adapter.layers = flux_blocks::blocks(settings);
}
