//! The entries of the fingerprint that stored runs already hold. Their names and their texts are
//! part of the run state's format, so nothing here may change, and new settings need nothing here.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::Fingerprint;
use crate::checkpoint::{Checkpoint, lora};
use crate::config::TrainConfig;
use crate::config::{FlowOptions, Timesteps, aliases, word};
use crate::data::Dataset;
use crate::diffusion::{Objective, Schedule};
use crate::error::Result;
use crate::job::Job;
use crate::models::Model;

/// The settings that count through [`entries`], and not under their own keys. Where a file lies and
/// how a folder is read count only through what is found there.
const COVERED: &str = "\
    model data resolution batch rank alpha learning_rate seed caption full folders flow.timesteps
    flow.shift flow.scale flow.mean prior.class_prompts prior.pictures prior.folder
    held_out.fraction held_out.seed model_options.vae model_options.clip_l model_options.t5
    model_options.t5_tokenizer model_options.t5_mask model_options.prediction
    model_options.text_encoder model_options.tokenizer
    model_options.zero_snr model_options.clip_skip model_options.max_tokens model_options.quantize
    adapter.text adapter.text_learning_rate adapter.conv_rank adapter.conv_alpha adapter.dora
    adapter.layers adapter.skip_layers adapter.from adapter.text_only
    adapter.second_text_learning_rate adapter.dropout adapter.rank_dropout adapter.module_dropout
    pictures.folder pictures.subfolders pictures.repeats pictures.masks pictures.depth
    pictures.caption pictures.caption_extension pictures.metadata";

/// The settings that the first stored runs recorded under their keys, as those were then, and only
/// where they were not at their default.
const DEFAULT_IF_ABSENT: &str = "\
    optimizer.kind optimizer.beta1 optimizer.beta2 optimizer.epsilon optimizer.weight_decay
    optimizer.largest_norm optimizer.average optimizer.bf16_weights
    optimizer.adafactor.relative_step optimizer.adafactor.scale_parameter
    optimizer.adafactor.warmup_init optimizer.adafactor.clip_threshold
    optimizer.adafactor.decay_rate optimizer.adafactor.least_scale optimizer.prodigy.beta3
    optimizer.prodigy.decouple optimizer.prodigy.use_bias_correction
    optimizer.prodigy.safeguard_warmup optimizer.prodigy.d0 optimizer.prodigy.d_coef
    optimizer.prodigy.growth_rate schedule.shape schedule.warm_up schedule.cycles schedule.power
    schedule.decay_steps schedule.final_share loss.kind loss.knee loss.knee_scale
    loss.knee_schedule loss.prior_weight loss.input_noise loss.random_input_noise loss.min_snr
    loss.debiased loss.v_like_noise loss.noise_offset loss.random_offset loss.adaptive_offset
    loss.multires_levels loss.multires_discount loss.annealed_noise loss.timesteps loss.weighting
    loss.guidance pictures.regularization pictures.resolution pictures.buckets pictures.least_side
    pictures.most_side pictures.side_step pictures.upscale pictures.flip pictures.random_crop
    pictures.alpha_mask pictures.depth_unit pictures.depth_range pictures.prefix pictures.suffix
    pictures.caption_dropout pictures.caption_dropout_epochs pictures.shuffle_tags
    pictures.tag_dropout pictures.keep_tags pictures.keep_mark pictures.separator
    pictures.inner_separator";

/// The entries that are likewise left out at their default.
const OPTIONAL: [&str; 16] = [
    "the objective",
    "--full",
    "--t5-mask",
    "--quantize",
    "--text-lora or --text-lr",
    "--conv-rank or --conv-alpha",
    "adapter.text_only",
    "adapter.second_text_learning_rate",
    "the LoRA's dropout",
    "--dora",
    "--layers",
    "--skip-layers",
    "--from-lora",
    "the timesteps",
    "--clip-skip",
    "--max-tokens",
];

pub const PICTURES: &str = "the pictures or captions";

/// The entries that decide which numbers a LoRA has, and what each of them means.
pub const LAYOUT: [&str; 19] = [
    "--rank",
    "--alpha",
    "--conv-rank or --conv-alpha",
    "adapter.text_only",
    "--dora",
    "--layers",
    "--skip-layers",
    "--from-lora",
    "adapter.kind",
    "adapter.dora_axis",
    "adapter.lokr.factor",
    "adapter.lokr.full_matrix",
    "adapter.lokr.decompose_both",
    "adapter.lokr.unbalanced_factorization",
    "adapter.tucker",
    "adapter.preset",
    "adapter.separate_qkv",
    "adapter.groups",
    "adapter.norms",
];

pub fn covers(key: &str) -> bool {
    COVERED.split_whitespace().any(|covered| covered == key)
}

/// Whether the first stored runs could have anything for this entry, and did not record what.
pub fn was_not_recorded(name: &str) -> bool {
    ["trigger", "--t5-tokenizer"].contains(&name)
}

/// Whether this entry is left out at its default.
pub fn is_default_if_absent(name: &str) -> bool {
    OPTIONAL.contains(&name)
        || DEFAULT_IF_ABSENT.split_whitespace().any(|key| key == aliases::earliest(name))
}

/// By the names that the user knows. The text encoders add theirs.
pub fn entries(job: &Job) -> Result<Vec<(&'static str, String)>> {
    let Job { config, checkpoint, .. } = job;
    let adapter = &config.adapter;
    let from = adapter.from.as_deref().map(lora_hash).transpose()?;
    let switch = |is_on: bool| is_on.then(|| "true".to_owned());
    let entries = [
        ("the model", Some(model(checkpoint))),
        (PICTURES, Some(pictures(&job.dataset))),
        ("--resolution", Some(job.resolution().to_string())),
        ("--batch", Some(config.batch.to_string())),
        ("--rank", Some(config.rank.to_string())),
        ("--alpha", Some(config.alpha().to_string())),
        ("--lr", Some(config.learning_rate.to_string())),
        ("--seed", Some(config.seed.to_string())),
        ("the objective", objective(&checkpoint.architecture.schedule)),
        ("--full", switch(config.full)),
        ("--t5-mask", switch(checkpoint.options.t5_mask)),
        ("--quantize", checkpoint.options.quantize.map(capitalized)),
        ("--text-lora or --text-lr", job.peak_rates().text().map(|rate| rate.to_string())),
        (
            "--conv-rank or --conv-alpha",
            adapter
                .conv_rank
                .map(|rank| format!("{rank} {}", adapter.conv_alpha.unwrap_or(rank as f32))),
        ),
        ("adapter.text_only", switch(adapter.text_only)),
        (
            "adapter.second_text_learning_rate",
            adapter.second_text_learning_rate.map(|rate| rate.to_string()),
        ),
        (
            "the LoRA's dropout",
            (adapter.dropouts() != [0.0; 3]).then(|| list(adapter.dropouts().map(number))),
        ),
        ("--dora", switch(adapter.dora)),
        ("--layers", quoted(&adapter.layers)),
        ("--skip-layers", quoted(&adapter.skip_layers)),
        ("--from-lora", from),
        ("the timesteps", timesteps(&config.flow)),
    ];
    Ok(entries.into_iter().filter_map(|(name, text)| Some((name, text?))).collect())
}

/// A config with the settings that a stored run's layers follow from. Its `adapter.from` only says
/// whether there was one.
pub fn shape(stored: &Fingerprint) -> TrainConfig {
    let has = |name: &str| stored.get(name).is_some_and(|text| !text.is_empty());
    let word = |name: &str, place: usize| stored.get(name)?.split(' ').nth(place);
    let texts = |name: &str| stored.get(name).and_then(|text| serde_json::from_str(text).ok());
    let mut config = TrainConfig::new("", "", "");
    config.full = has("--full");
    config.optimizer.bf16_weights = has("optimizer.bf16_weights");
    config.rank = word("--rank", 0).and_then(|rank| rank.parse().ok()).unwrap_or(config.rank);
    config.alpha = word("--alpha", 0).and_then(|alpha| alpha.parse().ok());
    let adapter = &mut config.adapter;
    adapter.text = has("--text-lora or --text-lr");
    adapter.text_only = has("adapter.text_only");
    adapter.dora = has("--dora");
    adapter.conv_rank = word("--conv-rank or --conv-alpha", 0).and_then(|rank| rank.parse().ok());
    adapter.conv_alpha =
        word("--conv-rank or --conv-alpha", 1).and_then(|alpha| alpha.parse().ok());
    adapter.layers = texts("--layers").unwrap_or_default();
    adapter.skip_layers = texts("--skip-layers").unwrap_or_default();
    adapter.from = has("--from-lora").then(PathBuf::new);
    config
}

/// Whether a stored run started from the LoRA at `path`.
pub fn started_from(stored: &Fingerprint, path: &Path) -> bool {
    lora_hash(path).is_ok_and(|hash| stored.get("--from-lora") == Some(&hash))
}

fn lora_hash(path: &Path) -> Result<String> {
    let mut hasher = blake3::Hasher::new();
    lora::open(path)?.data().for_each(|piece| _ = hasher.update(piece));
    Ok(hasher.finalize().to_string())
}

fn model(checkpoint: &Checkpoint) -> String {
    let digest =
        |model: &Model| checkpoint.digest(model.weights(), |_| 4096).to_hex()[..16].to_owned();
    checkpoint.models.all().map(digest).concat()
}

pub fn pictures(dataset: &Dataset) -> String {
    let mut hasher = blake3::Hasher::new();
    for item in dataset.items.iter() {
        hasher.update(&item.digest);
        hasher
            .update(format!("{} {} {}", item.repeats, item.caption.len(), item.caption).as_bytes());
        hasher.update(item.mask_digest());
    }
    hasher.finalize().to_string()
}

fn objective(schedule: &Schedule) -> Option<String> {
    let name = match schedule.objective {
        Objective::Epsilon => return None,
        Objective::Velocity => "Velocity",
        Objective::Flow => "Flow",
    };
    Some(format!("({name}, {})", schedule.zero_snr))
}

fn timesteps(flow: &FlowOptions) -> Option<String> {
    let optional = |value: Option<f32>| {
        value.map_or("None".into(), |value| format!("Some({})", number(value)))
    };
    let parts = [
        capitalized(flow.timesteps),
        optional(flow.shift),
        optional(flow.scale),
        number(flow.mean),
    ];
    let is_default = matches!(
        flow,
        FlowOptions { timesteps: Timesteps::Sigmoid, shift: None, scale: None, mean: 0.0, .. }
    );
    (!is_default).then(|| format!("({})", parts.join(", ")))
}

/// A setting's word, which users rely on too, as `LogitNormal` for `logit-normal`.
fn capitalized(value: impl Serialize) -> String {
    word(value).split('-').map(|part| part[..1].to_uppercase() + &part[1..]).collect()
}

/// As a literal of Rust's, with a point or an exponent.
fn number(value: f32) -> String {
    format!("{value:?}")
}

/// As literals of Rust's.
fn quoted(texts: &[String]) -> Option<String> {
    (!texts.is_empty()).then(|| list(texts.iter().map(|text| format!("{text:?}"))))
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    format!("[{}]", Vec::from_iter(items).join(", "))
}
