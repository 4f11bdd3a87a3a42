//! Reads the config of kohya's sd-scripts. What it leaves out has kohya's default, and not ours.

mod anima;
mod expressions;
mod flux_blocks;
mod layers;
mod lycoris;
mod lycoris_preset;
mod network;
#[cfg(test)]
mod newer_tests;
mod outputs;
mod rates;
mod released;
#[cfg(test)]
mod tests;
mod timesteps;
mod unet_blocks;

use std::collections::BTreeSet;

use serde_json::{Map, Value};

pub(super) use self::network::{Module, Run, argument, module, read as network};
pub(super) use self::outputs::read as saves;
pub(super) use self::rates::STOP_TEXT_SHARE;
pub(super) use self::timesteps::{levels, weighting_scheme};
use super::family::Family;
use super::flags::Flags;
use super::gui::Extras;
use super::settings::Settings;
use super::{accelerate, flags, gui, kohya_data, musubi, optimizer, resume};
use crate::config::*;
use crate::error::Result;
use crate::event::Event;

/// Memory, precision, the launcher, uploads, and what the model's own files tell.
const NEEDLESS: &str = "v2 sdxl mixed_precision full_fp16 full_bf16 no_half_vae *_dtype xformers sdpa mem_eff_*
    gradient_checkpointing cpu_offload_checkpointing *blocks_to_swap split_mode fused_backward_pass lowram lowvram
    highvram cache_* skip_cache_check vae_batch_size text_encoder_batch_size disable_mmap_load_safetensors
    *_data_loader_n_workers persistent_data_loader_workers torch_compile dynamo_* ddp_* deepspeed zero_stage zero3_*
    offload_* fp16_master_weights_and_gradients tokenizer_cache_dir console_log_* save_state* save_last_n_*_state
    resume_from_huggingface num_cpu_threads_per_process main_process_port
    extra_accelerate_launch_args huggingface_* async_upload wandb_* log_with log_config log_tracker_* save_model_as
    output_config dim_from_weights skip_until_initial_step max_validation_steps epoch noise_offset_type lr_warmup
    huber_* sample_* save_last_n_* validate_every_n_* log_prefix t5xxl_lr text_encoder_lr
    learning_rate_te* sd3_* clip_g clip_g_* metadata_thumbnail metadata_is_negative_embedding train_text_encoder
    use_safetensors diffusers_xformers fused_optimizer_groups blockwise_fused_optimizers skip_latents_validity_check
    config_file show_timesteps* base_weights_multiplier huber_c huber_scale huber_schedule sample_prompts
    sample_every_n_steps sample_every_n_epochs";
const FOR_FLUX: &str = "ae clip_l t5xxl t5xxl_max_token_length apply_t5_attn_mask guidance_scale
    model_prediction_type";
const FOR_STABLE_DIFFUSION: &str = "v_parameterization zero_terminal_snr clip_skip max_token_length min_snr_gamma
    debiased_estimation_loss scale_v_pred_loss_like_noise_pred v_pred_like_loss noise_offset* adaptive_noise_scale
    multires_noise_* min_timestep max_timestep";
const REFUSED: &str = "v_pred_like_loss initial_epoch=1 initial_step block_lr
    no_token_padding train_inpainting skip_image_resolution";
/// Settings that only SDXL's scripts take, among those for a UNet.
const FOR_SDXL: [&str; 5] = [
    "sdxl",
    "cache_text_encoder_outputs",
    "cache_text_encoder_outputs_to_disk",
    "learning_rate_te1",
    "learning_rate_te2",
];

/// Settings that only kohya's configs have. The first two are in no config of lorakiln's by mistake.
const MARKS: [&str; 14] = [
    "network_module",
    "pretrained_model_name_or_path",
    "network_dim",
    "network_alpha",
    "network_args",
    "train_data_dir",
    "dataset_config",
    "output_dir",
    "output_name",
    "max_train_steps",
    "max_train_epochs",
    "train_batch_size",
    "optimizer_type",
    "unet_lr",
];

/// Whether a file is a training config of kohya's, whatever its sections are called.
pub fn recognizes(table: &Map<String, Value>) -> bool {
    let has = |key: &&str| {
        table.contains_key(*key) || table.values().any(|section| section.get(key).is_some())
    };
    let mut outside_sections = table.clone();
    outside_sections.retain(|_, value| !value.is_object());
    MARKS[..2].iter().any(has) || MARKS.iter().any(has) && !native::recognizes(&outside_sections)
}

/// `sections` are the names of the file's tables, in its order.
pub fn read(
    table: Map<String, Value>,
    sections: &[String],
    flags: Flags,
    ignore: &[String],
    report: &dyn Fn(Event),
) -> Result<TrainConfig> {
    let is_gui = gui::is_gui(&table);
    let (config, settings) = translate(table, sections, flags, ignore);
    settings.finish(is_gui, report).map(|()| config)
}

/// The config as far as it is understood, and the settings that know what was not.
pub(super) fn translate(
    table: Map<String, Value>,
    sections: &[String],
    flags: Flags,
    ignore: &[String],
) -> (TrainConfig, Settings) {
    let mut settings = Settings::ignoring(ignore);
    let is_datasets_alone = flags.is_empty() && kohya_data::lacks_recipe(&table);

    let mut extras = Extras::default();
    if gui::is_gui(&table) {
        extras = gui::translate(table, &mut settings);
    } else {
        extras.corrections = repeated_keys(&table, sections);
        insert_sections(table, &mut settings);
    }
    for table in ["general.", "datasets.", "optimizer_args.", "lr_scheduler_args."] {
        settings.require_known(table);
    }

    let mut released = settings.clone();
    for (key, value) in std::mem::take(&mut extras.corrections) {
        settings.insert(&key, value);
    }
    for settings in [&mut released, &mut settings] {
        extras.flags.clone().apply(settings);
        flags.clone().apply(settings);
        flags::expand(settings, "network_args");
    }

    if musubi::recognizes(&settings) {
        let config = musubi::translate(&mut settings, flags.is_full);
        return (config, settings);
    }

    let family = family(&mut settings, extras.is_flux);
    let run = Run {
        family,
        is_sdxl: FOR_SDXL.iter().any(|key| settings.is_set(key)),
        is_full: flags.is_full,
    };
    let mut config = TrainConfig::new("", "", "");
    let dataset_batch = kohya_data::read(&mut settings, &mut config);
    kohya_data::round_sides(&mut settings, &mut config, if family.is_flow() { 16 } else { 8 });
    if is_datasets_alone {
        // It has no recipe, and kohya's defaults, such as a rate of 2e-6, teach nothing.
        config.batch = dataset_batch.unwrap_or(1);
        return (config, settings);
    }

    let was_flux = is_flux(&released);
    let released_family = if was_flux { Family::Flux } else { Family::StableDiffusion };
    recipe(&mut released, &mut config, released_family, dataset_batch);
    released::network(&mut released, &mut config, was_flux);
    config.correct(|config| {
        recipe(&mut settings, config, family, dataset_batch);
        if family == Family::Anima {
            anima::frozen_parts(&mut settings, run.is_full);
        }
        let module = module(&mut settings, run);
        network(&mut settings, config, module, run);
    });
    base_weights(&mut settings, &mut config);
    saves(&mut settings, &mut config);
    outputs::samples(&mut settings, &mut config, family, extras.prompts);

    resume::read(&mut settings);
    settings.skip(NEEDLESS);
    settings.refuse(REFUSED);
    (config, settings)
}

/// Each key that a file has in more than one place, with its last value.
fn repeated_keys(table: &Map<String, Value>, sections: &[String]) -> Vec<(String, Value)> {
    let has_datasets = table.get("datasets").is_some_and(Value::is_array);
    let mut seen = BTreeSet::new();
    let names = sections.iter().filter(|name| seen.insert(*name));
    let names = names.filter(|name| !(has_datasets && *name == "general"));
    let inside = names.filter_map(|name| table.get(name)?.as_object()).flatten();

    let mut keys = BTreeSet::new();
    let values = table.iter().chain(inside).filter(|(_, value)| !value.is_object());
    let repeated = values.filter(|(key, _)| !keys.insert(*key));
    repeated.map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// The names of sections mean nothing, but for a dataset TOML's `general`.
fn insert_sections(table: Map<String, Value>, settings: &mut Settings) {
    if recognizes(&table) {
        settings.pass_over_unknown();
    }
    let has_datasets = table.get("datasets").is_some_and(Value::is_array);
    for (key, value) in table {
        match value {
            Value::Object(_) if !(has_datasets && key == "general") => settings.insert("", value),
            _ => settings.insert(&key, value),
        }
    }
}

/// `is_ticked` says whether the GUI's box for FLUX is.
fn family(settings: &mut Settings, is_ticked: bool) -> Family {
    let types = [("flux", Family::Flux), ("chroma", Family::Chroma)];
    match settings.choice("model_type", &types) {
        Some(Family::Chroma) => Family::Chroma,
        _ if anima::recognizes(settings) => Family::Anima,
        _ if is_ticked || is_flux(settings) => Family::Flux,
        _ => Family::StableDiffusion,
    }
}

fn is_flux(settings: &Settings) -> bool {
    match settings.peek("network_module").as_str() {
        "networks.lora" => false,
        module => module.ends_with("_flux") || settings.is_set("t5xxl") || settings.is_set("ae"),
    }
}

/// All that decides what is learned, but for the pictures and the network.
fn recipe(
    settings: &mut Settings,
    config: &mut TrainConfig,
    family: Family,
    dataset_batch: Option<usize>,
) {
    let unread: &[&str] = match family {
        Family::StableDiffusion => &[FOR_FLUX, timesteps::KEYS],
        Family::Anima => &[FOR_STABLE_DIFFUSION, FOR_FLUX],
        // Chroma has no CLIP and no input for guidance, and always masks T5's padding.
        Family::Chroma => &[FOR_STABLE_DIFFUSION, "vae clip_l guidance_scale apply_t5_attn_mask"],
        _ => &[FOR_STABLE_DIFFUSION, "vae"],
    };
    settings.skip(&unread.join(" "));
    model(settings, config, family);
    length(settings, config, dataset_batch);
    optimizer::kohya(settings, config);
    accelerate::read(settings, config);
    loss(settings, config);
    if family.is_flow() {
        timesteps::read(settings, config, family);
    }
}

fn model(settings: &mut Settings, config: &mut TrainConfig, family: Family) {
    let is_flux = matches!(family, Family::Flux | Family::Chroma);
    config.model = settings.path("pretrained_model_name_or_path").unwrap_or_default();
    let options = &mut config.model_options;
    options.vae = settings.path(if is_flux { "ae" } else { "vae" });
    options.clip_l = settings.path("clip_l");
    options.t5 = settings.path("t5xxl");
    options.t5_mask = settings.is_on("apply_t5_attn_mask");
    options.max_tokens =
        settings.count(if is_flux { "t5xxl_max_token_length" } else { "max_token_length" });
    options.clip_skip = settings.count("clip_skip").filter(|skip| *skip > 1);
    // SD2's file does not tell its objective, so there the flag's absence counts too.
    let unflagged = settings.is_set("v2").then_some(Prediction::Epsilon);
    options.prediction =
        settings.is_on("v_parameterization").then_some(Prediction::V).or(unflagged);
    options.zero_snr = settings.is_on("zero_terminal_snr").then_some(true);
    if family == Family::Anima {
        options.quantize = None;
        return anima::model(settings, config);
    }

    let is_quantized = settings.is_on("fp8_base") | settings.is_on("fp8_base_unet");
    options.quantize = is_quantized.then_some(Quantize::Int8);
    if is_quantized {
        settings.remark("`fp8_base` becomes --quantize int8");
    }
}

/// kohya merges them into the model, so its samples have them too.
pub(super) fn base_weights(settings: &mut Settings, config: &mut TrainConfig) {
    let files = settings.texts("base_weights");
    if files.is_empty() {
        return;
    }
    let strengths = settings.numbers("base_weights_multiplier");
    let strengths = strengths.into_iter().chain(std::iter::repeat(1.0));
    let lora = |(file, strength): (&String, f32)| BaseLora::new(spelling::path(file), strength);
    config.base_loras = files.iter().zip(strengths).map(lora).collect();
    config.samples.with_base_loras = true;
}

pub(super) fn length(
    settings: &mut Settings,
    config: &mut TrainConfig,
    dataset_batch: Option<usize>,
) {
    let steps = settings.count("max_train_steps");
    config.epochs = settings.count("max_train_epochs");
    config.steps = config.epochs.is_none().then_some(steps.unwrap_or(1600));
    config.seed = settings.integer("seed").unwrap_or(0);

    let micro_batch = dataset_batch.or(settings.count("train_batch_size")).unwrap_or(1);
    config.set_batch(micro_batch, settings.count("gradient_accumulation_steps").unwrap_or(1));
}

fn loss(settings: &mut Settings, config: &mut TrainConfig) {
    use {HuberSchedule::*, LossKind::*};
    let loss = &mut config.loss;
    let kinds = [("l2", L2), ("l1", L1), ("huber", Huber), ("smooth_l1", SmoothL1)];
    loss.kind = settings.choice("loss_type", &kinds).unwrap_or(L2);
    if matches!(loss.kind, Huber | SmoothL1) {
        loss.huber_c = settings.nonzero_number("huber_c").unwrap_or(loss.huber_c);
        loss.huber_scale = settings.nonzero_number("huber_scale").unwrap_or(1.0);
        let schedules = [("constant", Constant), ("exponential", Exponential), ("snr", Snr)];
        loss.huber_schedule = settings.choice("huber_schedule", &schedules).unwrap_or(Snr);
    }

    loss.prior_loss_weight = settings.number("prior_loss_weight").unwrap_or(1.0);
    loss.input_perturbation = settings.number("ip_noise_gamma").unwrap_or(0.0);
    loss.random_input_perturbation = settings.is_on("ip_noise_gamma_random_strength");
    loss.min_snr = settings.nonzero_number("min_snr_gamma");
    loss.debiased = settings.is_on("debiased_estimation_loss");
    loss.scale_v_pred_loss = settings.is_on("scale_v_pred_loss_like_noise_pred");
    loss.noise_offset = settings.number("noise_offset").unwrap_or(0.0);
    loss.random_noise_offset = settings.is_on("noise_offset_random_strength");
    loss.adaptive_noise_scale = settings.number("adaptive_noise_scale").unwrap_or(0.0);
    loss.multires_iterations = settings.count("multires_noise_iterations").unwrap_or(0);
    loss.multires_discount =
        settings.number("multires_noise_discount").unwrap_or(loss.multires_discount);
    loss.timesteps[0] = settings.count("min_timestep").unwrap_or(0);
    loss.timesteps[1] = settings.count("max_timestep").unwrap_or(1000);
    // With no range, kohya trains at `max_timestep` alone.
    if loss.timesteps[0] == loss.timesteps[1] && loss.timesteps[1] < 1000 {
        loss.timesteps[1] += 1;
    }

    if loss.noise_offset == 0.0 && loss.adaptive_noise_scale != 0.0 {
        config.correct(|config| config.loss.adaptive_noise_scale = 0.0);
        settings.remark("`adaptive_noise_scale` is left out, as kohya needs `noise_offset` for it");
    }
}
