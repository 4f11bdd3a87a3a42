//! What a LoRA file says of itself, in the keys of kohya's trainer and of Stability's model spec.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, SystemTime};

use serde_json::json;

use crate::adapters::{LORA, Module};
use crate::checkpoint::hub;
use crate::config::{
    AdapterOptions, BaseLora, DoraAxis, LrSchedule, OptimizerKind, TrainConfig, native, word,
};
use crate::job::Job;
use crate::job::clock;
use crate::job::state::State;
use crate::train::warmup;

/// What a LoRA says even with minimal metadata: what tools need to load it, and which run's save it is.
const MINIMAL: [&str; 8] = [
    "lorakiln_lora_version",
    "lorakiln_version",
    "ss_steps",
    "ss_max_train_steps",
    "ss_network_",
    "ss_v2",
    "ss_base_model_version",
    "ss_training_started_at",
];

/// Only the last part of each path is recorded, as people share these files.
pub fn describe(job: &Job, state: &State) -> BTreeMap<String, String> {
    let config = &job.config;
    let [width, height] = job.sides();
    let step = state.optimizer.step;
    let max_weight_norm = config.optimizer.max_weight_norm.map(|norm| format!("{norm:?}"));
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    // The revision in an id may have slashes of its own.
    let without_owner = hub::id(&config.model).and_then(|id| id.split_once('/'));
    let model_name = without_owner.map_or_else(|| name(&config.model), |(_, rest)| rest.into());
    let mut folders = BTreeMap::<String, (usize, usize)>::new();
    let mut tags = BTreeMap::<String, BTreeMap<&str, usize>>::new();
    for item in job.dataset.items.iter() {
        let folder = item.path.parent().map(name).unwrap_or_default();
        folders.entry(folder.clone()).or_insert((item.repeats, 0)).1 += 1;
        let counts = tags.entry(folder).or_default();
        for tag in item.caption.split(',').map(str::trim).filter(|tag| !tag.is_empty()) {
            *counts.entry(tag).or_default() += 1;
        }
    }
    let folders: BTreeMap<_, _> = folders
        .into_iter()
        .map(|(folder, (repeats, count))| {
            (folder, json!({ "n_repeats": repeats, "img_count": count }))
        })
        .collect();
    let title = config.out.file_stem().unwrap_or_default().to_string_lossy();

    let architecture = &job.checkpoint.architecture;
    let now = clock::seconds();
    let or_none = |value: Option<String>| value.unwrap_or("None".into());
    let python_bool = |value: bool| if value { "True" } else { "False" };

    let pairs: [(&str, &dyn ToString); _] = [
        ("lorakiln_lora_version", &1),
        ("lorakiln_version", &env!("CARGO_PKG_VERSION")),
        ("ss_v2", &python_bool(false)),
        ("ss_zero_terminal_snr", &python_bool(architecture.schedule.zero_snr)),
        ("ss_output_name", &title),
        ("ss_sd_model_name", &model_name),
        ("ss_resolution", &format!("({width}, {height})")),
        ("ss_clip_skip", &or_none(None)),
        ("ss_max_token_length", &or_none(None)),
        ("ss_seed", &config.seed),
        ("ss_steps", &step),
        ("ss_epoch", &job.calendar().epoch(step)),
        ("ss_max_train_steps", &job.steps()),
        ("ss_num_train_images", &job.dataset.epoch_len()),
        ("ss_total_batch_size", &config.batch),
        ("ss_learning_rate", &config.learning_rate),
        ("ss_unet_lr", &config.learning_rate),
        ("ss_text_encoder_lr", &or_none(job.peak_rates().text().map(|rate| rate.to_string()))),
        (
            "ss_optimizer",
            &format!(
                "{}(weight_decay={})",
                optimizer_name(config.optimizer.kind),
                config.optimizer.weight_decay()
            ),
        ),
        ("ss_max_grad_norm", &format!("{:?}", config.optimizer.max_grad_norm)),
        ("ss_scale_weight_norms", &or_none(max_weight_norm)),
        ("ss_lr_scheduler", &schedule_name(job.peak_rates().shape())),
        ("ss_lr_warmup_steps", &warmup(&config.schedule, job.steps())),
        ("ss_loss_type", &word(config.loss.kind).replace('-', "_")),
        ("ss_min_snr_gamma", &or_none(config.loss.min_snr.map(|gamma| gamma.to_string()))),
        ("ss_noise_offset", &config.loss.noise_offset),
        ("ss_training_started_at", &state.started),
        ("ss_training_finished_at", &now),
        ("ss_dataset_dirs", &json!(folders)),
        ("ss_tag_frequency", &json!(tags)),
        ("modelspec.sai_model_spec", &"1.0.1"),
        ("modelspec.title", &title),
        ("modelspec.resolution", &format!("{width}x{height}")),
        ("modelspec.date", &date(now)),
    ];
    // Of two values for one key, the later stays.
    let all = pairs
        .into_iter()
        .map(|(key, value)| (key, value.to_string()))
        .chain(architecture.networks.lora_metadata(architecture.schedule.objective))
        .chain(kohya_network(&job.adapters.modules, &config.adapter))
        .chain(config.trigger.clone().map(|trigger| ("modelspec.trigger_phrase", trigger)))
        .chain(base_loras(config))
        .chain(changes(state))
        .map(|(key, value)| (key.to_owned(), value));
    let is_kept = |(key, _): &(String, _)| {
        !config.saving.minimal_metadata || MINIMAL.iter().any(|start| key.starts_with(start))
    };
    all.filter(is_kept).chain(config.saving.metadata.clone()).collect()
}

/// In ISO 8601, from the seconds since 1970.
pub fn date(seconds: u64) -> String {
    humantime::format_rfc3339(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)).to_string()
}

/// The entries that say how kohya's trainer would make an adapter of these modules. They name no
/// network module where it is the usual one for the family.
pub fn kohya_network(modules: &[Module], options: &AdapterOptions) -> Vec<(&'static str, String)> {
    let layers = || modules.iter().filter(|module| !module.layers[0].is_norm());
    let is_convolution = |module: &&Module| module.form().taps() > 1;
    let usual = layers().find(|module| !is_convolution(module)).or(layers().next());
    let spec = &usual.unwrap_or(&modules[0]).spec;

    let is_on = |holds: bool| holds.then(|| "True".to_owned());
    let of_lycoris = [
        ("dora_wd", is_on(spec.structure.dora.is_some())),
        ("wd_on_output", (spec.structure.dora == Some(DoraAxis::Input)).then(|| "False".into())),
        ("use_tucker", is_on(layers().any(|module| module.spec.structure.tucker))),
        ("train_norm", is_on(layers().count() < modules.len())),
        ("preset", options.preset.map(word)),
        ("factor", options.lokr.factor.map(|factor| factor.to_string())),
        ("full_matrix", is_on(options.lokr.full_matrix)),
        ("decompose_both", is_on(options.lokr.decompose_both)),
        ("unbalanced_factorization", is_on(options.lokr.unbalanced_factorization)),
    ];
    let mut arguments: BTreeMap<_, _> =
        of_lycoris.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
    let is_lycoris = !arguments.is_empty() || spec.kind.name() != LORA.name();
    if is_lycoris {
        arguments.insert("algo", spec.kind.lycoris_name().into());
    }
    if let Some(Module { spec, .. }) = layers().find(is_convolution) {
        arguments.insert("conv_dim", spec.rank.to_string());
        arguments.insert("conv_alpha", format!("{:?}", spec.alpha));
    }
    let mut entries = vec![
        ("ss_network_dim", spec.rank.to_string()),
        ("ss_network_alpha", format!("{:?}", spec.alpha)),
        ("ss_network_args", json!(arguments).to_string()),
    ];
    entries.extend(is_lycoris.then(|| ("ss_network_module", "lycoris.kohya".into())));
    entries
}

/// The entry that lists the file's name and the strength of each base LoRA.
fn base_loras(config: &TrainConfig) -> Option<(&'static str, String)> {
    let describe = |BaseLora { file, strength }: &BaseLora| {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        json!({ "name": name, "strength": native::tree(strength) })
    };
    let all = Vec::from_iter(config.base_loras.iter().map(describe));
    (!all.is_empty()).then(|| ("lorakiln_base_loras", json!(all).to_string()))
}

/// The entry that lists what was changed each time that the run was continued.
pub fn changes(state: &State) -> Option<(&'static str, String)> {
    let changes = &state.record.changes;
    (!changes.is_empty()).then(|| ("lorakiln_changes", json!(changes).to_string()))
}

/// As kohya's trainer spells it.
fn optimizer_name(kind: OptimizerKind) -> &'static str {
    match kind {
        OptimizerKind::AdamW => "AdamW",
        OptimizerKind::AdamW8bit => "AdamW8bit",
        OptimizerKind::Adafactor => "Adafactor",
        OptimizerKind::Lion => "Lion",
        OptimizerKind::Prodigy => "Prodigy",
        OptimizerKind::AdamWScheduleFree => "AdamWScheduleFree",
        OptimizerKind::ProdigyScheduleFree => "ProdigyPlusScheduleFree",
        OptimizerKind::Came => "CAME",
        OptimizerKind::DAdaptAdam => "DAdaptAdam",
    }
}

/// As kohya's trainer spells it.
fn schedule_name(shape: LrSchedule) -> String {
    match shape {
        LrSchedule::Restarts => "cosine_with_restarts".into(),
        LrSchedule::Annealing => "CosineAnnealingLR".into(),
        LrSchedule::WarmRestarts => "CosineAnnealingWarmRestarts".into(),
        LrSchedule::CosineFloor => "cosine_with_min_lr".into(),
        LrSchedule::StableDecay => "warmup_stable_decay".into(),
        shape => word(shape).replace('-', "_"),
    }
}
