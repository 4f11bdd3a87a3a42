//! All that decides what a run learns, but for its length. A resumed run must share it.

use std::collections::BTreeMap;

use super::Job;
use crate::config::FlowOptions;
use crate::error::Result;
use crate::models::Objective;
use crate::weights::lora;

/// By the names that the user knows. A setting that is at its default has no entry, unless the
/// first release recorded it, so that adding a setting never disowns a stored run.
pub fn of(job: &Job) -> Result<BTreeMap<String, String>> {
    let (config, checkpoint) = (&job.config, &job.checkpoint);
    let mut pictures = blake3::Hasher::new();
    for item in &job.dataset.items {
        pictures
            .update(&item.digest)
            .update(format!("{} {} {}", item.repeats, item.caption.len(), item.caption).as_bytes());
    }
    let model = checkpoint
        .models
        .all()
        .map(|model| checkpoint.digest(model.weights(), |_| 4096).to_hex()[..16].to_owned());
    let always = [
        ("the model", model.concat()),
        ("the pictures or captions", pictures.finalize().to_string()),
        ("--resolution", job.resolution().to_string()),
        ("--batch", config.batch.to_string()),
        ("--rank", config.rank.to_string()),
        ("--alpha", config.alpha().to_string()),
        ("--lr", config.learning_rate.to_string()),
        ("--seed", config.seed.to_string()),
    ];

    let (adapter, schedule, text) =
        (&config.adapter, &checkpoint.architecture.schedule, &checkpoint.architecture.text);
    let from = adapter.from.as_deref().map(lora::open).transpose()?;
    let when = |is_set: bool, value: &dyn std::fmt::Debug| is_set.then(|| format!("{value:?}"));
    let others = [
        (
            "the objective",
            when(schedule.objective != Objective::Noise, &(schedule.objective, schedule.zero_snr)),
        ),
        ("--clip-skip", when(text.skip > 1, &text.skip)),
        ("--max-tokens", when(text.runs > 1 || text.t5.is_some(), &text.capacity())),
        ("--t5-mask", when(checkpoint.options.t5_mask, &true)),
        ("--quantize", checkpoint.options.quantize.map(|quantize| format!("{quantize:?}"))),
        ("--text-lora or --text-lr", job.text_learning_rate().map(|rate| rate.to_string())),
        (
            "--conv-rank or --conv-alpha",
            adapter
                .conv_rank
                .map(|rank| format!("{rank} {}", adapter.conv_alpha.unwrap_or(rank as f32))),
        ),
        ("--dora", when(adapter.dora, &true)),
        ("--layers", when(!adapter.layers.is_empty(), &adapter.layers)),
        ("--skip-layers", when(!adapter.skip_layers.is_empty(), &adapter.skip_layers)),
        ("--from-lora", from.map(|file| blake3::hash(file.data()).to_string())),
        (
            "the timesteps",
            when(
                config.flow != FlowOptions::default(),
                &(config.flow.timesteps, config.flow.shift, config.flow.scale, config.flow.mean),
            ),
        ),
    ];
    let others = others.into_iter().filter_map(|(name, value)| Some((name, value?)));
    Ok(always.into_iter().chain(others).map(|(name, value)| (name.to_owned(), value)).collect())
}
