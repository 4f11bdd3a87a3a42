//! What a LoRA file says of itself, in the keys of kohya's trainer and of Stability's model spec.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::json;

use super::Job;
use super::optimizer::{LARGEST_NORM, WEIGHT_DECAY, warm_up};
use super::state::State;

/// In Unix seconds.
pub fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

/// Only the last part of each path is recorded, as people share these files.
pub fn describe(job: &Job, state: &State) -> HashMap<String, String> {
    let (config, side, step) = (&job.config, job.resolution(), state.optimizer.step);
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let mut folders = BTreeMap::<String, (usize, usize)>::new();
    let mut tags = BTreeMap::<String, BTreeMap<&str, usize>>::new();
    for item in &job.dataset.items {
        let folder = item.path.parent().map(name).unwrap_or_default();
        folders.entry(folder.clone()).or_insert((item.repeats, 0)).1 += 1;
        let counts = tags.entry(folder).or_default();
        item.caption
            .split(',')
            .map(str::trim)
            .filter(|tag| !tag.is_empty())
            .for_each(|tag| *counts.entry(tag).or_default() += 1);
    }
    let folders: BTreeMap<_, _> = folders
        .into_iter()
        .map(|(folder, (repeats, count))| {
            (folder, json!({ "n_repeats": repeats, "img_count": count }))
        })
        .collect();
    let title = config.out.file_stem().unwrap_or_default().to_string_lossy();

    let pairs: [(&str, &dyn ToString); _] = [
        ("lorakiln_lora_version", &1),
        ("lorakiln_version", &env!("CARGO_PKG_VERSION")),
        ("ss_network_module", &"networks.lora"),
        ("ss_network_dim", &config.rank),
        ("ss_network_alpha", &format!("{:?}", config.alpha())),
        ("ss_network_args", &"{}"),
        ("ss_v2", &"False"),
        ("ss_base_model_version", &"sd_v1"),
        ("ss_output_name", &title),
        ("ss_sd_model_name", &name(&config.model)),
        ("ss_resolution", &format!("({side}, {side})")),
        ("ss_clip_skip", &"None"),
        ("ss_seed", &config.seed),
        ("ss_steps", &step),
        ("ss_epoch", &step.div_ceil(job.dataset.epoch_len().div_ceil(config.batch))),
        ("ss_max_train_steps", &job.steps()),
        ("ss_num_train_images", &job.dataset.epoch_len()),
        ("ss_total_batch_size", &config.batch),
        ("ss_learning_rate", &config.learning_rate),
        ("ss_unet_lr", &config.learning_rate),
        ("ss_text_encoder_lr", &"None"),
        ("ss_optimizer", &format!("AdamW(weight_decay={WEIGHT_DECAY})")),
        ("ss_max_grad_norm", &format!("{LARGEST_NORM:?}")),
        ("ss_lr_scheduler", &"cosine"),
        ("ss_lr_warmup_steps", &warm_up(job.steps())),
        ("ss_training_started_at", &state.started),
        ("ss_training_finished_at", &now()),
        ("ss_dataset_dirs", &json!(folders)),
        ("ss_tag_frequency", &json!(tags)),
        ("modelspec.sai_model_spec", &"1.0.1"),
        ("modelspec.architecture", &"stable-diffusion-v1/lora"),
        ("modelspec.implementation", &"diffusers"),
        ("modelspec.title", &title),
        ("modelspec.resolution", &format!("{side}x{side}")),
        ("modelspec.prediction_type", &"epsilon"),
    ];
    let trigger =
        config.trigger.clone().map(|trigger| ("modelspec.trigger_phrase".into(), trigger));
    pairs.into_iter().map(|(key, value)| (key.into(), value.to_string())).chain(trigger).collect()
}
