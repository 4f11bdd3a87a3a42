//! Reads the config of kohya's sd-scripts. What it leaves out has kohya's default, and not ours.

use serde_json::{Map, Value};

use super::flags::Flags;
use super::prompts::Scale;
use super::settings::Settings;
use super::{flags, gui, kohya_data, optimizer, prompts, resume};
use crate::config::*;
use crate::error::Result;
use crate::event::Event;

/// Memory, precision, the launcher, uploads, and what the model's own files tell.
const NEEDLESS: &str = "v2 sdxl mixed_precision full_fp16 full_bf16 no_half_vae *_dtype xformers sdpa mem_eff_*
    gradient_checkpointing cpu_offload_checkpointing *blocks_to_swap split_mode fused_backward_pass lowram lowvram
    highvram cache_* skip_cache_check vae_batch_size text_encoder_batch_size disable_mmap_load_safetensors
    *_data_loader_n_workers persistent_data_loader_workers torch_compile dynamo_* ddp_* deepspeed zero_stage zero3_*
    offload_* fp16_master_weights_and_gradients tokenizer_cache_dir console_log_* save_state* save_last_n_*_state
    resume_from_huggingface num_processes num_machines num_cpu_threads_per_process multi_gpu gpu_ids main_process_port
    extra_accelerate_launch_args huggingface_* async_upload wandb_* log_with log_config log_tracker_* save_model_as
    output_config dim_from_weights skip_until_initial_step max_validation_steps epoch noise_offset_type lr_warmup
    lr_scheduler_num_cycles lr_scheduler_power lr_warmup_steps lr_decay_steps lr_scheduler_timescale
    lr_scheduler_min_lr_ratio huber_* sample_* save_last_n_* validate_every_n_* log_prefix t5xxl_lr text_encoder_lr
    learning_rate_te* sd3_* clip_g clip_g_* metadata_thumbnail";
const FOR_FLUX: &str = "ae clip_l t5xxl t5xxl_max_token_length apply_t5_attn_mask guidance_scale timestep_sampling
    sigmoid_scale discrete_flow_shift model_prediction_type weighting_scheme logit_mean logit_std mode_scale";
const FOR_STABLE_DIFFUSION: &str = "vae v_parameterization zero_terminal_snr clip_skip max_token_length min_snr_gamma
    debiased_estimation_loss scale_v_pred_loss_like_noise_pred v_pred_like_loss noise_offset* adaptive_noise_scale
    multires_noise_* min_timestep max_timestep network_args.conv_*";
const REFUSED: &str = "train_t5xxl split_qkv use_tucker use_cp use_scalar train_norm rs_lora wd_on_output *block_dims
    *block_alphas *_lr_weight loraplus_* network_args.*_dim in_dims ggpo_* network_reg_* rank_dropout_scale
    preset=full scale_weight_norms base_weights lr_scheduler_type lr_scheduler_args v_pred_like_loss
    stop_text_encoder_training initial_epoch initial_step save_n_epoch_ratio train_text_encoder
    model_type=flux block_lr no_token_padding train_inpainting";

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

pub fn read(
    table: Map<String, Value>,
    flags: Flags,
    ignore: &[String],
    report: &dyn Fn(Event),
) -> Result<TrainConfig> {
    let is_gui = gui::is_gui(&table);
    let (config, settings) = translate(table, flags, ignore);
    settings.finish(is_gui, report).map(|()| config)
}

/// The config as far as it is understood, and the settings that know what was not.
pub(super) fn translate(
    table: Map<String, Value>,
    flags: Flags,
    ignore: &[String],
) -> (TrainConfig, Settings) {
    let mut settings = Settings::ignoring(ignore);
    let is_datasets_alone = flags.is_empty() && kohya_data::lacks_recipe(&table);

    let mut prompt_text = None;
    if gui::is_gui(&table) {
        prompt_text = gui::translate(table, &mut settings);
    } else {
        // The names of sections mean nothing.
        if recognizes(&table) {
            settings.pass_over_unknown();
        }
        let has_datasets = table.get("datasets").is_some_and(Value::is_array);
        for (key, value) in table {
            match value {
                Value::Object(_) if !(has_datasets && key == "general") => {
                    settings.insert("", value)
                }
                _ => settings.insert(&key, value),
            }
        }
    }
    flags.apply(&mut settings);
    for table in ["general.", "datasets.", "optimizer_args.", "lr_scheduler_args."] {
        settings.require_known(table);
    }

    let mut config = TrainConfig::new("", "", "");
    config.batch = kohya_data::read(&mut settings, &mut config).unwrap_or(0);
    if is_datasets_alone {
        // It has no recipe, and kohya's defaults, such as a rate of 2e-6, teach nothing.
        config.batch = config.batch.max(1);
    } else {
        recipe(&mut settings, &mut config, prompt_text);
    }
    (config, settings)
}

fn recipe(settings: &mut Settings, config: &mut TrainConfig, prompt_text: Option<Value>) {
    flags::expand(settings, "network_args");
    flags::expand(settings, "optimizer_args");
    let is_flux = match settings.peek("network_module").as_str() {
        "networks.lora" => false,
        module => module.ends_with("_flux") || settings.is_set("t5xxl") || settings.is_set("ae"),
    };
    settings.skip(if is_flux { FOR_STABLE_DIFFUSION } else { FOR_FLUX });

    model(settings, config, is_flux);
    length(settings, config);
    network(settings, config, is_flux);
    optimization(settings, config);
    loss(settings, config);
    if is_flux {
        flow(settings, config);
    }
    outputs(settings, config);
    samples(settings, config, is_flux, prompt_text);

    resume::read(settings);
    settings.skip(NEEDLESS);
    settings.skip("base_weights_multiplier block_lr_zero_threshold network_args.verbose network_args.bypass_mode");
    settings.refuse(REFUSED);
}

fn model(settings: &mut Settings, config: &mut TrainConfig, is_flux: bool) {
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
    if settings.is_on("fp8_base") | settings.is_on("fp8_base_unet") {
        options.quantize = Some(Quantize::Int8);
        settings.remark("`fp8_base` becomes --quantize int8");
    }
}

fn length(settings: &mut Settings, config: &mut TrainConfig) {
    let steps = settings.count("max_train_steps");
    let train_batch = settings.count("train_batch_size");
    config.epochs = settings.count("max_train_epochs");
    config.steps = config.epochs.is_none().then_some(steps.unwrap_or(1600));
    config.seed = settings.integer("seed").unwrap_or(0);

    // The datasets' batch size wins, and is 0 if they have none.
    let micro_batch = if config.batch > 0 { config.batch } else { train_batch.unwrap_or(1) };
    config.set_batch(micro_batch, settings.count("gradient_accumulation_steps").unwrap_or(1));
    if settings.peek("num_processes").parse().is_ok_and(|count: usize| count > 1) {
        settings.remark(
            "lorakiln uses one GPU; multiply --batch by `num_processes` for the same steps",
        );
    }
}

fn network(settings: &mut Settings, config: &mut TrainConfig, is_flux: bool) {
    let modules =
        [("networks.lora", false), ("networks.lora_flux", false), ("lycoris.kohya", true)];
    if !settings.is_set("network_module") {
        settings.remark("no `network_module` is named; a LoRA is trained, unless --full is given");
    }
    let is_lycoris = settings.choice("network_module", &modules).unwrap_or(false);
    settings.choice("network_args.algo", &[("lora", ()), ("locon", ())]);

    let rank = settings.count("network_dim").unwrap_or(4);
    let alpha = settings.number("network_alpha").unwrap_or(1.0);
    // An alpha of 0 stands for the rank.
    config.rank = rank;
    config.alpha = (alpha != 0.0).then_some(alpha);

    let default_rate = settings.number("learning_rate").unwrap_or(2e-6);
    let text_rates = settings.numbers("text_encoder_lr");
    let denoiser_rate = settings.number("unet_lr").unwrap_or(default_rate);
    let text_rate = text_rates.first().copied().unwrap_or(default_rate);
    let adapter = &mut config.adapter;
    adapter.text_only = settings.is_on("network_train_text_encoder_only") || denoiser_rate == 0.0;
    adapter.text_learning_rate =
        (!settings.is_on("network_train_unet_only") && text_rate != 0.0).then_some(text_rate);
    // FLUX's second rate is T5's.
    adapter.second_text_learning_rate = text_rates
        .get(1)
        .copied()
        .filter(|rate| *rate != text_rate && !is_flux && adapter.text_learning_rate.is_some());
    config.learning_rate = if adapter.text_only { text_rate } else { denoiser_rate };

    adapter.dropout = [settings.number("network_dropout"), settings.number("network_args.dropout")]
        .into_iter()
        .flatten()
        .fold(0.0, f32::max);
    adapter.rank_dropout = settings.number("network_args.rank_dropout").unwrap_or(0.0);
    adapter.module_dropout = settings.number("network_args.module_dropout").unwrap_or(0.0);
    adapter.from = settings.path("network_weights");
    if adapter.from.is_some() {
        settings.remark(
            "the LoRA of `network_weights` decides the layers, their ranks and their alphas",
        );
        return settings.skip("network_args.conv_* dora_wd train_blocks train_*_block_indices");
    }

    let conv_rank = settings.count_or_zero("network_args.conv_dim");
    adapter.conv_rank =
        conv_rank.or((is_lycoris && !is_flux).then_some(rank)).filter(|rank| *rank > 0);
    let conv_alpha =
        settings.number("network_args.conv_alpha").unwrap_or(if is_lycoris { alpha } else { 1.0 });
    adapter.conv_alpha = adapter.conv_rank.and((conv_alpha != 0.0).then_some(conv_alpha));
    adapter.dora = settings.is_on("network_args.dora_wd");
    if adapter.dora {
        settings.remark("`dora_wd` is a DoRA along the input axis, as with `wd_on_output=False`");
    }
    adapter.layers = blocks(settings);
}

/// FLUX's blocks, from lists such as `0,2,5-9`.
fn blocks(settings: &mut Settings) -> Vec<String> {
    let only = settings.choice(
        "network_args.train_blocks",
        &[("all", "all"), ("double", "double"), ("single", "single")],
    );
    let mut layers = Vec::new();
    for kind in ["double", "single"] {
        let key = format!("network_args.train_{kind}_block_indices");
        let list = settings.text(&key).unwrap_or("all".into());
        if only.is_some_and(|only| ![kind, "all"].contains(&only)) || list == "none" {
            continue;
        }
        for part in list.split(',').map(str::trim) {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (first.parse::<u8>(), last.parse()) {
                (Ok(first), Ok(last)) => {
                    layers.extend((first..=last).map(|block| format!("{kind}_blocks.{block}.")))
                }
                _ if part == "all" => layers.push(format!("{kind}_blocks.")),
                _ => settings.invalid(&key, &list, "all, none, or numbers such as 0,2,5-9"),
            }
        }
    }

    if layers.is_empty() {
        settings.invalid("network_args", "without any block", "a block to train");
    }
    if layers == ["double_blocks.", "single_blocks."] { Vec::new() } else { layers }
}

fn optimization(settings: &mut Settings, config: &mut TrainConfig) {
    let old_flags =
        [("use_8bit_adam", OptimizerKind::AdamW8bit), ("use_lion_optimizer", OptimizerKind::Lion)];
    let from_old_flags =
        old_flags.into_iter().filter(|(key, _)| settings.is_on(key)).last().map(|(_, kind)| kind);
    let options = &mut config.optimizer;
    options.kind = settings
        .choice("optimizer_type", &optimizer::KINDS)
        .or(from_old_flags)
        .unwrap_or(OptimizerKind::AdamW);
    if options.kind == OptimizerKind::Adafactor {
        options.adafactor.relative_step = true;
        options.adafactor.scale_parameter = true;
    }
    optimizer::read(settings, "optimizer_args", options);
    options.max_grad_norm = settings.number("max_grad_norm").unwrap_or(1.0);

    let shapes = [
        ("constant", (LrSchedule::Constant, false)),
        ("adafactor", (LrSchedule::Constant, false)),
        ("constant_with_warmup", (LrSchedule::Constant, true)),
        ("linear", (LrSchedule::Linear, true)),
        ("cosine", (LrSchedule::Cosine, true)),
        ("cosine_with_restarts", (LrSchedule::Restarts, true)),
        ("polynomial", (LrSchedule::Polynomial, true)),
    ];
    let (shape, warms_up) = settings.choice("lr_scheduler", &shapes).unwrap_or(shapes[0].1);
    config.schedule = ScheduleOptions {
        shape: Some(shape),
        warmup: warms_up.then(|| settings.nonzero_number("lr_warmup_steps")).flatten(),
        cycles: (shape == LrSchedule::Restarts)
            .then(|| settings.count("lr_scheduler_num_cycles"))
            .flatten(),
        power: (shape == LrSchedule::Polynomial)
            .then(|| settings.nonzero_number("lr_scheduler_power"))
            .flatten(),
        ..ScheduleOptions::default()
    };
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
}

fn flow(settings: &mut Settings, config: &mut TrainConfig) {
    if !settings.is_set("model_prediction_type") {
        settings.remark(
            "`model_prediction_type` is unset, and is taken as `raw`, as kohya's guide advises",
        );
    }
    settings.refuse("model_prediction_type=raw");
    config.loss.guidance = settings.number("guidance_scale").unwrap_or(3.5);
    let schemes = ["sigma_sqrt", "cosmap", "logit_normal", "mode", "none", "uniform"]
        .map(|word| (word, word));
    let scheme = settings.choice("weighting_scheme", &schemes).unwrap_or("none");
    config.loss.weighting = match scheme {
        "sigma_sqrt" => Some(Weighting::SigmaSqrt),
        "cosmap" => Some(Weighting::Cosmap),
        _ => None,
    };

    let samplings = ["sigma", "uniform", "sigmoid", "shift", "flux_shift"].map(|word| (word, word));
    let sampling = settings.choice("timestep_sampling", &samplings).unwrap_or("sigma");
    let flow = &mut config.flow;
    flow.shift = match sampling {
        "sigma" | "shift" => Some(settings.nonzero_number("discrete_flow_shift").unwrap_or(3.0)),
        "flux_shift" => None,
        _ => Some(1.0),
    };
    (flow.timesteps, flow.scale) = match (sampling, scheme) {
        ("sigma", "logit_normal") => {
            flow.mean = settings.number("logit_mean").unwrap_or(0.0);
            (Timesteps::LogitNormal, settings.nonzero_number("logit_std"))
        }
        ("sigma", "mode") => (Timesteps::Mode, settings.nonzero_number("mode_scale")),
        ("sigma", _) => (Timesteps::Discrete, None),
        ("uniform", _) => (Timesteps::Uniform, None),
        _ => (Timesteps::Sigmoid, settings.nonzero_number("sigmoid_scale")),
    };
    settings.skip(FOR_FLUX);
}

fn outputs(settings: &mut Settings, config: &mut TrainConfig) {
    let name = format!("{}.safetensors", settings.text("output_name").unwrap_or("last".into()));
    config.out = settings.path("output_dir").unwrap_or_default().join(name);
    config.save_every = settings.count("save_every_n_steps");

    let saving = &mut config.saving;
    let precisions = [
        ("float", SavePrecision::F32),
        ("fp16", SavePrecision::F16),
        ("bf16", SavePrecision::Bf16),
    ];
    saving.precision = settings.choice("save_precision", &precisions).or(Some(SavePrecision::F32));
    saving.every_epochs = settings.count("save_every_n_epochs");
    // `save_last_n_epochs` counts saves, but `save_last_n_steps` counts steps.
    saving.keep_epochs = saving.every_epochs.and_then(|_| settings.count("save_last_n_epochs"));
    saving.keep =
        config.save_every.and_then(|every| Some(settings.count("save_last_n_steps")? / every + 1));
    saving.create_folder = true;
    saving.minimal_metadata = settings.is_on("no_metadata");
    saving.log = settings.path("logging_dir");
    saving.log_prefix = saving.log.as_ref().and_then(|_| settings.text("log_prefix"));

    let names = [
        "title",
        "author",
        "description",
        "license",
        "tags",
        "usage_hint",
        "trigger_phrase",
        "merged_from",
        "preprocessor",
    ];
    for name in names {
        if let Some(text) = settings.text(&format!("metadata_{name}")) {
            saving.metadata.insert(format!("modelspec.{name}"), text);
        }
    }
    if let Some(comment) = settings.text("training_comment") {
        saving.metadata.insert("ss_training_comment".into(), comment);
    }

    if config.held_out.fraction > 0.0 {
        config.held_out.every = settings.count("validate_every_n_steps");
        let epochs = settings.count("validate_every_n_epochs");
        config.held_out.every_epochs = epochs.or(config.held_out.every.is_none().then_some(1));
    }
}

fn samples(settings: &mut Settings, config: &mut TrainConfig, is_flux: bool, text: Option<Value>) {
    let is_due = ["sample_every_n_steps", "sample_every_n_epochs", "sample_at_first"]
        .iter()
        .any(|key| settings.is_set(key));
    if !is_due || text.is_none() && !settings.is_set("sample_prompts") {
        return;
    }

    let default = SamplePrompt {
        width: Some(512),
        height: Some(512),
        steps: Some(if is_flux { 20 } else { 30 }),
        guidance: Some(if is_flux { 3.5 } else { 7.5 }),
        sampler: (!is_flux).then(|| prompts::sampler(settings, "sample_sampler")).flatten(),
        ..SamplePrompt::default()
    };
    let scale = if is_flux { Scale::Embedded } else { Scale::Either };
    let prompts = match settings.path("sample_prompts") {
        Some(path) => prompts::file(settings, &path, &default, scale),
        None => prompts::list(settings, "prompts", text.unwrap_or_default(), &default, scale),
    };

    if !prompts.is_empty() {
        let every_epochs = settings.count("sample_every_n_epochs");
        config.sample_every =
            every_epochs.is_none().then(|| settings.count("sample_every_n_steps")).flatten();
        config.samples =
            Samples { every_epochs, skip_first: !settings.is_on("sample_at_first"), prompts };
    }
}
