//! Reads ai-toolkit's YAML. What it leaves out has ai-toolkit's default, and not ours.

use std::collections::HashMap;
use std::env;
use std::ffi::OsString;

use serde_json::{Map, Value};

use super::prompts::Scale;
use super::settings::{Settings, as_text};
use super::{optimizer, prompts};
use crate::config::{extent, given, *};
use crate::error::{Error, Result};
use crate::event::Event;

const NEEDLESS: &str = "device performance_log_every sqlite_db_path logging.* model.arch is_v2 is_xl is_flux
    noise_scheduler dtype *_dtype *_device quantize_te qtype qtype_te gradient_checkpointing xformers sdp low_vram
    layer_offloading* unload_text_encoder cache_* num_workers prefetch_factor compile split_model_over_gpus push_to_hub
    hf_* save_format sample.* lokr_* diff_output_preservation_* blank_prompt_preservation_multiplier ema_decay
    switch_boundary_every shrink_video_to_frames do_i2v fps bucket_tolerance timestep_type network.conv*
    text_encoder_lr lr_scheduler_params.total_iters force_first_sample attention_backend differential_guidance_scale";
const REFUSED: &str = "lora_path assistant_lora_path inference_lora_path linear_timesteps* content_or_style=balanced
    diff_output_preservation blank_prompt_preservation snr_gamma do_cfg do_differential_guidance augmentations augments
    control_path* controls random_scale flip_y num_frames=1 network_weight=1 mask_min_value invert_mask scale=1
    bypass_guidance_embedding use_feedback start_step lr_scheduler_params.* transformer_only=true loss_multiplier=1";

pub fn read(
    mut table: Map<String, Value>,
    ignore: &[String],
    report: &dyn Fn(Event),
) -> Result<TrainConfig> {
    let mut job = table.remove("config").unwrap_or_default();
    let name = job.as_object_mut().and_then(|job| job.remove("name")).map(|name| as_text(&name));
    let process = job.as_object_mut().and_then(|job| job.remove("process")).unwrap_or_default();
    let (Some(name), Ok([mut process @ Value::Object(_)])) =
        (name, serde_json::from_value::<[Value; 1]>(process))
    else {
        return Err(Error::input(
            "`config` does not have a `name` and one `process`",
            "give each process a config of its own",
        ));
    };

    let mut settings = Settings::ignoring(ignore);
    let mut rest = Value::from(table);
    let mut placeholders =
        Placeholders { name: &name, variables: env::vars_os().collect(), added: 0 };
    placeholders.fill(&mut process)?;
    placeholders.fill(&mut rest)?;
    extent::check(&process).map_err(too_large)?;
    let lists =
        ["prompts", "samples"].map(|key| process.get_mut("sample")?.as_object_mut()?.remove(key));
    settings.insert("", rest);
    settings.insert("config", job);
    settings.insert("", process);
    settings.choice("job", &[("extension", ())]);
    settings
        .choice("type", &["sd_trainer", "ui_trainer", "diffusion_trainer"].map(|word| (word, ())));

    let mut config = TrainConfig::new("", "", "");
    let is_flux = settings.is_set("model.is_flux")
        || settings.peek("model.arch").starts_with("flux")
        || settings.peek("train.noise_scheduler") == "flowmatch";
    config.trigger = settings.text("trigger_word");
    model(&mut settings, &mut config);
    datasets(&mut settings, &mut config);
    network(&mut settings, &mut config, is_flux);
    let accumulation_steps = training(&mut settings, &mut config);
    loss(&mut settings, &mut config, is_flux);
    outputs(&mut settings, &mut config, &name, accumulation_steps);
    samples(&mut settings, &mut config, lists.into_iter().flatten().collect(), accumulation_steps);

    settings.skip(NEEDLESS);
    settings.refuse(REFUSED);
    settings.finish(false, report).map(|()| config)
}

/// What `[name]` and `${VARIABLE}` stand for.
struct Placeholders<'a> {
    name: &'a str,
    variables: HashMap<OsString, OsString>,
    /// The bytes that have been filled in.
    added: usize,
}

impl Placeholders<'_> {
    fn fill(&mut self, tree: &mut Value) -> Result {
        match tree {
            Value::Array(list) => list.iter_mut().try_for_each(|item| self.fill(item)),
            Value::Object(table) => table.values_mut().try_for_each(|value| self.fill(value)),
            Value::String(text) => self.filled(text).map(|filled| *text = filled),
            _ => Ok(()),
        }
    }

    fn filled(&mut self, text: &str) -> Result<String> {
        let mut parts = text.split("${");
        let mut expanded = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let (variable, rest) = part.split_once('}').unwrap_or((part, ""));
            let value = self.variables.get(&OsString::from(variable)).ok_or_else(|| {
                Error::input(
                    format!("the variable `{variable}` is not set"),
                    "set it, or write its value in the config",
                )
            })?;
            expanded += &(value.to_string_lossy() + rest);
            given::add(value.as_encoded_bytes());
            self.count(value.len())?;
        }
        self.count(expanded.matches("[name]").count().saturating_mul(self.name.len()))?;
        Ok(expanded.replace("[name]", self.name))
    }

    fn count(&mut self, bytes: usize) -> Result {
        self.added = self.added.saturating_add(bytes);
        if self.added > extent::MAX_UNFOLDED_BYTES {
            return Err(too_large(extent::too_much_text()));
        }
        Ok(())
    }
}

fn too_large(excess: extent::Excess) -> Error {
    Error::input(
        format!("with its `[name]` and variables filled in, it {excess}"),
        "shorten the name, or use it less often",
    )
}

fn model(settings: &mut Settings, config: &mut TrainConfig) {
    config.model = settings.path("model.name_or_path").unwrap_or_default();
    let options = &mut config.model_options;
    options.vae = settings.path("model.vae_path");
    let unflagged = settings.is_set("model.is_v2").then_some(Prediction::Epsilon);
    options.prediction = settings.is_on("model.is_v_pred").then_some(Prediction::V).or(unflagged);
    if settings.is_on("model.quantize") {
        let has_over_4_bits =
            settings.text("model.qtype").is_none_or(|kind| kind.contains(['8', '7', '6', '5']));
        options.quantize = Some(if has_over_4_bits { Quantize::Int8 } else { Quantize::Nf4 });
        settings.remark(format!("`quantize` becomes --quantize {}", word(options.quantize)));
    }
}

fn datasets(settings: &mut Settings, config: &mut TrainConfig) {
    for prefix in settings.entries("datasets") {
        let key = |name: &str| format!("{prefix}{name}");
        let folder =
            settings.path(&key("folder_path")).or_else(|| settings.path(&key("dataset_path")));
        let pictures = Pictures {
            folder: folder.unwrap_or_default(),
            subfolders: Subfolders::Plain,
            repeats: settings.count(&key("num_repeats")).unwrap_or(1),
            regularization: settings.is_on(&key("is_reg")),
            buckets: settings.boolean(&key("buckets")).unwrap_or(true),
            upscale: false,
            flip: settings.is_on(&key("flip_x")),
            random_crop: settings.is_on(&key("random_crop")),
            masks: settings.path(&key("mask_path")),
            alpha_mask: settings.is_on(&key("alpha_mask")),
            caption: settings.text(&key("default_caption")),
            caption_extension: settings.text(&key("caption_ext")),
            caption_dropout: settings.number(&key("caption_dropout_rate")).unwrap_or(0.0),
            shuffle_tags: settings.is_on(&key("shuffle_tokens")),
            tag_dropout: settings.number(&key("token_dropout_rate")).unwrap_or(0.0),
            keep_tags: settings.count(&key("keep_tokens")).unwrap_or(0),
            ..Pictures::default()
        };
        if !pictures.has_masks() {
            settings.skip(&key("mask_min_value"));
        }

        let mut sides = settings.numbers(&key("resolution"));
        if sides.is_empty() {
            sides.push(512.0);
        }
        for side in sides {
            config
                .folders
                .push(Pictures { resolution: Some([side as usize; 2]), ..pictures.clone() });
        }
    }
}

fn network(settings: &mut Settings, config: &mut TrainConfig, is_flux: bool) {
    if !["network.type", "network.linear", "network.rank"].iter().any(|key| settings.is_set(key)) {
        settings.fail(Error::input(
            "there is no `network`, so the whole model would be trained",
            "add a `network` of type lora",
        ));
    }

    let dora =
        settings.choice("network.type", &[("lora", false), ("locon", false), ("dora", true)]);
    let linear = settings.count("network.linear");
    let rank = settings.count("network.rank");
    config.rank = linear.or(rank).unwrap_or(4);
    let linear_alpha = settings.nonzero_number("network.linear_alpha");
    let alpha = settings.nonzero_number("network.alpha");
    config.alpha = linear_alpha.or(alpha).or(Some(1.0));

    let adapter = &mut config.adapter;
    adapter.dropout = settings.number("network.dropout").unwrap_or(0.0);
    adapter.from = settings.path("network.pretrained_lora_path");
    if adapter.from.is_some() {
        settings.remark(
            "the LoRA of `pretrained_lora_path` decides the layers, their ranks and their alphas",
        );
        return settings.skip("*_if_contains");
    }

    adapter.dora = dora.unwrap_or(false);
    adapter.conv_rank = (!is_flux).then(|| settings.count("network.conv")).flatten();
    adapter.conv_alpha =
        adapter.conv_rank.and_then(|_| settings.nonzero_number("network.conv_alpha"));
    adapter.layers = layer_names(settings, "network.network_kwargs.only_if_contains");
    adapter.skip_layers = layer_names(settings, "network.network_kwargs.ignore_if_contains");
}

/// The names under `key`, without the prefix that names the denoiser.
fn layer_names(settings: &mut Settings, key: &str) -> Vec<String> {
    let without_prefix = |name: &String| {
        let rest = name.strip_prefix("transformer.").or(name.strip_prefix("unet."));
        rest.unwrap_or(name).into()
    };
    settings.texts(key).iter().map(without_prefix).collect()
}

/// Returns how many of the config's steps make one of the optimizer's.
fn training(settings: &mut Settings, config: &mut TrainConfig) -> usize {
    let micro_batch = settings.count("train.batch_size").unwrap_or(1);
    let batches_per_step = settings.count("train.gradient_accumulation").unwrap_or(1);
    let accumulation_steps = settings.count("train.gradient_accumulation_steps").unwrap_or(1);
    config.set_batch(micro_batch, batches_per_step * accumulation_steps);
    config.steps = Some(settings.count("train.steps").unwrap_or(1000).div_ceil(accumulation_steps));
    config.seed = settings.integer("training_seed").unwrap_or(0);

    let options = &mut config.optimizer;
    options.kind =
        settings.choice("train.optimizer", &optimizer::KINDS).unwrap_or(OptimizerKind::AdamW);
    options.epsilon =
        (![OptimizerKind::Adafactor, OptimizerKind::Lion].contains(&options.kind)).then_some(1e-6);
    optimizer::read(settings, "train.optimizer_params", options);
    options.max_grad_norm = settings.number("train.max_grad_norm").unwrap_or(1.0);
    options.ema_decay = settings
        .is_on("train.ema_config.use_ema")
        .then(|| settings.number("train.ema_config.ema_decay").unwrap_or(0.999));

    // ai-toolkit takes a small rate for Prodigy to be a mistake.
    let corrected =
        |rate: f32| if options.kind == OptimizerKind::Prodigy && rate < 0.1 { 1.0 } else { rate };
    let default_rate = settings.number("train.lr").unwrap_or(1e-6);
    config.learning_rate = corrected(settings.number("train.unet_lr").unwrap_or(default_rate));
    config.adapter.text_only = settings.boolean("train.train_unet") == Some(false);
    config.adapter.text_learning_rate = settings
        .is_on("train.train_text_encoder")
        .then(|| corrected(settings.number("train.text_encoder_lr").unwrap_or(default_rate)));

    let shapes = [
        ("constant", (LrSchedule::Constant, false)),
        ("constant_with_warmup", (LrSchedule::Constant, true)),
        ("cosine", (LrSchedule::Cosine, false)),
    ];
    let (shape, warms_up) = settings.choice("train.lr_scheduler", &shapes).unwrap_or(shapes[0].1);
    config.schedule.shape = Some(shape);
    config.schedule.warmup = warms_up
        .then(|| settings.number("train.lr_scheduler_params.num_warmup_steps").unwrap_or(1000.0));
    accumulation_steps
}

fn loss(settings: &mut Settings, config: &mut TrainConfig, is_flux: bool) {
    let loss = &mut config.loss;
    loss.kind = settings
        .choice("train.loss_type", &[("mse", LossKind::L2), ("mae", LossKind::L1)])
        .unwrap_or(LossKind::L2);
    loss.prior_loss_weight = settings.number("train.reg_weight").unwrap_or(1.0);

    if !is_flux {
        loss.min_snr = settings.nonzero_number("train.min_snr_gamma");
        loss.noise_offset = settings.number("train.noise_offset").unwrap_or(0.0);
        loss.timesteps[0] = settings.count("train.min_denoising_steps").unwrap_or(0);
        loss.timesteps[1] = settings.count("train.max_denoising_steps").unwrap_or(1000);
        return;
    }

    settings.skip("min_snr_gamma");
    settings.refuse("noise_offset min_denoising_steps max_denoising_steps=1000");
    let kinds = [
        ("sigmoid", (Timesteps::Sigmoid, Some(1.0))),
        ("linear", (Timesteps::Uniform, Some(1.0))),
        ("shift", (Timesteps::Uniform, None)),
        ("flux_shift", (Timesteps::Uniform, None)),
    ];
    (config.flow.timesteps, config.flow.shift) =
        settings.choice("train.timestep_type", &kinds).unwrap_or(kinds[0].1);
}

fn outputs(
    settings: &mut Settings,
    config: &mut TrainConfig,
    name: &str,
    accumulation_steps: usize,
) {
    let folder = settings.path("training_folder").unwrap_or("output".into());
    config.out = folder.join(name).join(format!("{name}.safetensors"));
    config.save_every =
        settings.count("save.save_every").map(|every| every.div_ceil(accumulation_steps));

    let saving = &mut config.saving;
    let precisions = [
        ("float16", SavePrecision::F16),
        ("fp16", SavePrecision::F16),
        ("bf16", SavePrecision::Bf16),
        ("bfloat16", SavePrecision::Bf16),
        ("float32", SavePrecision::F32),
        ("fp32", SavePrecision::F32),
        ("float", SavePrecision::F32),
    ];
    saving.precision = settings.choice("save.dtype", &precisions);
    saving.keep = settings
        .count("save.max_step_saves_to_keep")
        .or(Some(5))
        .filter(|_| config.save_every.is_some());
    saving.create_folder = true;
    saving.log = settings.path("log_dir");
    saving.metadata = settings
        .take_under("meta.")
        .into_iter()
        .map(|(key, value)| (key, as_text(&value)))
        .collect();
}

fn samples(
    settings: &mut Settings,
    config: &mut TrainConfig,
    lists: Vec<Value>,
    accumulation_steps: usize,
) {
    let skip_first = settings.is_on("train.skip_first_sample");
    if settings.is_on("train.disable_sampling") {
        return;
    }

    let every = settings.count("sample.sample_every").unwrap_or(100);
    let walks_seed = settings.is_on("sample.walk_seed");
    let sampler = prompts::sampler(settings, "sample.sampler");
    let toolkit_defaults = SamplePrompt {
        width: Some(512),
        height: Some(512),
        seed: Some(0),
        steps: Some(20),
        guidance: Some(7.0),
        sampler,
        ..SamplePrompt::default()
    };
    let default = prompts::one(settings, "sample.", &toolkit_defaults, Scale::Either);

    let entries = lists
        .into_iter()
        .filter_map(|list| serde_json::from_value::<Vec<Value>>(list).ok())
        .flatten();
    let mut prompts = prompts::list(
        settings,
        "prompts",
        entries.collect(),
        &SamplePrompt { seed: None, ..default },
        Scale::Either,
    );
    for (index, prompt) in (0..).zip(&mut prompts) {
        let offset = if walks_seed { index } else { 0 };
        prompt.seed = prompt.seed.or(default.seed.map(|seed| seed.wrapping_add(offset)));
    }

    config.sample_every = (!prompts.is_empty()).then_some(every.div_ceil(accumulation_steps));
    config.samples = Samples { every_epochs: None, skip_first, prompts };
}
