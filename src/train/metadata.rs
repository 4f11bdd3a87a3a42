//! What a LoRA file says of itself, in the keys of kohya's trainer and of Stability's model spec.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::json;

use super::Job;
use super::rate::warm_up;
use super::state::State;
use crate::config::{Shape, word};
use crate::layers::Module;
use crate::models::{Architecture, Family, Objective};

/// What even a bare LoRA says: what tools need to load it, and which run's save it is.
const BARE: [&str; 5] =
    ["lorakiln_", "ss_network_", "ss_v2", "ss_base_model_version", "ss_training_started_at"];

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
    for item in job.dataset.items.iter() {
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

    let (architecture, modules) = (&job.checkpoint.architecture, &job.adapters.modules);
    let is_velocity = architecture.schedule.objective == Objective::Velocity;
    let (version, model, implementation) = base(architecture, is_velocity);
    let is_kernel = |module: &&Module| module.form().taps() > 1;
    let choice = &modules.iter().find(|module| !is_kernel(module)).unwrap_or(&modules[0]).choice;
    let mut arguments = if choice.dora {
        json!({ "algo": "locon", "dora_wd": "True", "wd_on_output": "False" })
    } else {
        json!({})
    };
    if let Some(Module { choice, .. }) = modules.iter().find(is_kernel) {
        (arguments["conv_dim"], arguments["conv_alpha"]) =
            (choice.rank.to_string().into(), format!("{:?}", choice.alpha).into());
    }
    let network = match architecture.family {
        _ if choice.dora => "lycoris.kohya",
        Family::Flux => "networks.lora_flux",
        _ => "networks.lora",
    };
    let or_none = |value: Option<String>| value.unwrap_or("None".into());
    let (text, truth) = (&architecture.text, |holds: bool| if holds { "True" } else { "False" });

    let pairs: [(&str, &dyn ToString); _] = [
        ("lorakiln_lora_version", &1),
        ("lorakiln_version", &env!("CARGO_PKG_VERSION")),
        ("ss_network_module", &network),
        ("ss_network_dim", &choice.rank),
        ("ss_network_alpha", &format!("{:?}", choice.alpha)),
        ("ss_network_args", &arguments),
        ("ss_v2", &truth(architecture.family == Family::Sd2)),
        ("ss_zero_terminal_snr", &truth(architecture.schedule.zero_snr)),
        ("ss_base_model_version", &version),
        ("ss_output_name", &title),
        ("ss_sd_model_name", &name(&config.model)),
        ("ss_resolution", &format!("({side}, {side})")),
        ("ss_clip_skip", &or_none((text.skip > 1).then(|| text.skip.to_string()))),
        ("ss_max_token_length", &or_none((text.runs > 1).then(|| text.capacity().to_string()))),
        ("ss_seed", &config.seed),
        ("ss_steps", &step),
        ("ss_epoch", &step.div_ceil(job.epoch_steps())),
        ("ss_max_train_steps", &job.steps()),
        ("ss_num_train_images", &job.dataset.epoch_len()),
        ("ss_total_batch_size", &config.batch),
        ("ss_learning_rate", &config.learning_rate),
        ("ss_unet_lr", &config.learning_rate),
        ("ss_text_encoder_lr", &or_none(job.text_learning_rate().map(|rate| rate.to_string()))),
        (
            "ss_optimizer",
            &format!(
                "{:?}(weight_decay={})",
                config.optimizer.kind,
                config.optimizer.weight_decay()
            ),
        ),
        ("ss_max_grad_norm", &format!("{:?}", config.optimizer.largest_norm)),
        (
            "ss_lr_scheduler",
            &word(config.schedule.shape.unwrap_or(Shape::Cosine))
                .replace("restarts", "cosine_with_restarts"),
        ),
        ("ss_lr_warmup_steps", &warm_up(&config.schedule, job.steps())),
        ("ss_loss_type", &word(config.loss.kind).replace('-', "_")),
        ("ss_min_snr_gamma", &or_none(config.loss.min_snr.map(|gamma| gamma.to_string()))),
        ("ss_noise_offset", &config.loss.noise_offset),
        ("ss_training_started_at", &state.started),
        ("ss_training_finished_at", &now()),
        ("ss_dataset_dirs", &json!(folders)),
        ("ss_tag_frequency", &json!(tags)),
        ("modelspec.sai_model_spec", &"1.0.1"),
        ("modelspec.architecture", &format!("{model}/lora")),
        ("modelspec.implementation", &implementation),
        ("modelspec.title", &title),
        ("modelspec.resolution", &format!("{side}x{side}")),
    ];
    let optional = [
        ("modelspec.trigger_phrase", config.trigger.clone()),
        (
            "modelspec.prediction_type",
            (architecture.family != Family::Flux)
                .then(|| if is_velocity { "v" } else { "epsilon" }.into()),
        ),
        ("modelspec.encoder_layer", (text.skip > 1).then(|| text.skip.to_string())),
    ];
    let optional = optional.into_iter().filter_map(|(key, value)| Some((key.into(), value?)));
    let all =
        pairs.into_iter().map(|(key, value)| (key.to_owned(), value.to_string())).chain(optional);
    let is_kept = |(key, _): &(String, _)| {
        !config.saving.bare || BARE.iter().any(|start| key.starts_with(start))
    };
    all.filter(is_kept).chain(config.saving.metadata.clone()).collect()
}

/// kohya's name for the base model, and the model spec's for it and for its implementation.
fn base(
    architecture: &Architecture,
    is_velocity: bool,
) -> (&'static str, &'static str, &'static str) {
    let flux = "https://github.com/black-forest-labs/flux";
    match (architecture.family, is_velocity) {
        (Family::Sd1, false) => ("sd_v1", "stable-diffusion-v1", "diffusers"),
        (Family::Sd1, true) => ("sd_v1_v", "stable-diffusion-v1", "diffusers"),
        (Family::Sd2, false) => ("sd_v2", "stable-diffusion-v2-512", "diffusers"),
        (Family::Sd2, true) => ("sd_v2_v", "stable-diffusion-v2-768-v", "diffusers"),
        (Family::Sdxl, _) => (
            "sdxl_base_v1-0",
            "stable-diffusion-xl-v1-base",
            "https://github.com/Stability-AI/generative-models",
        ),
        (Family::Flux, _) if architecture.is_schnell() => ("flux1", "flux-1-schnell", flux),
        (Family::Flux, _) => ("flux1", "flux-1-dev", flux),
    }
}
