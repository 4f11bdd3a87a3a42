//! All that decides what a run learns, but for its length. A resumed run must share it.

use std::collections::BTreeMap;

use super::Job;
use crate::config::{FlowOptions, Pictures, TrainConfig, own};
use crate::error::Result;
use crate::models::Objective;
use crate::weights::lora;

/// By the names that the user knows. A setting that is at its default has no entry, unless the
/// first release recorded it, so that adding a setting never disowns a stored run.
pub fn of(job: &Job) -> Result<BTreeMap<String, String>> {
    let (config, checkpoint) = (&job.config, &job.checkpoint);
    let mut pictures = blake3::Hasher::new();
    for item in job.dataset.items.iter() {
        pictures
            .update(&item.digest)
            .update(format!("{} {} {}", item.repeats, item.caption.len(), item.caption).as_bytes())
            .update(item.mask_digest());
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
        ("--full", when(config.full, &true)),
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
        ("adapter.text_only", when(adapter.text_only, &true)),
        (
            "adapter.second_text_learning_rate",
            adapter.second_text_learning_rate.map(|rate| rate.to_string()),
        ),
        ("the LoRA's dropout", when(adapter.dropouts() != [0.0; 3], &adapter.dropouts())),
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
    let named = always.into_iter().chain(others).map(|(name, value)| (name.to_owned(), value));
    Ok(named.chain(recipe(job)).collect())
}

fn recipe(job: &Job) -> impl Iterator<Item = (String, String)> {
    let (config, usual) = (&job.config, TrainConfig::new("", "", ""));
    // Where a folder lies and how it is read count only through what was found in it.
    let folder = |(place, options): (usize, &Pictures)| {
        let Pictures {
            folder,
            subfolders,
            repeats,
            masks,
            depth,
            caption,
            caption_extension,
            metadata,
            ..
        } = Pictures::default();
        let own = Pictures {
            folder,
            subfolders,
            repeats,
            masks,
            depth,
            caption,
            caption_extension,
            metadata,
            ..options.clone()
        };
        let name =
            if place == 0 { "pictures".into() } else { format!("folder {}'s pictures", place + 1) };
        own::differences(&name, &own, &Pictures::default())
    };
    let groups = [
        own::differences("optimizer", &config.optimizer, &usual.optimizer),
        own::differences("schedule", &config.schedule, &usual.schedule),
        own::differences("loss", &config.loss, &usual.loss),
    ];
    groups.into_iter().chain(job.folders.iter().enumerate().map(folder)).flatten()
}
