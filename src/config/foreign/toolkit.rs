//! ai-toolkit's YAML. What it leaves out has ai-toolkit's default, and not ours.

use std::env;

use serde_json::{Map, Value};

use super::prompts::Scale;
use super::settings::{Settings, spell};
use super::{optimizer, prompts};
use crate::config::*;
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
    let name = job.as_object_mut().and_then(|job| job.remove("name")).map(|name| spell(&name));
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
    [&mut process, &mut rest].into_iter().try_for_each(|tree| substitute(tree, &name))?;
    let lists =
        ["prompts", "samples"].map(|key| process.get_mut("sample")?.as_object_mut()?.remove(key));
    [("", rest), ("config", job), ("", process)]
        .into_iter()
        .for_each(|(key, tree)| settings.insert(key, tree));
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
    let passes = training(&mut settings, &mut config);
    loss(&mut settings, &mut config, is_flux);
    outputs(&mut settings, &mut config, &name, passes);
    samples(&mut settings, &mut config, lists.into_iter().flatten().collect(), passes);
    settings.pass(NEEDLESS);
    settings.refuse(REFUSED);
    settings.finish(false, report).map(|()| config)
}

/// Fills in `[name]` and `${VARIABLE}`.
fn substitute(tree: &mut Value, name: &str) -> Result {
    match tree {
        Value::Array(list) => list.iter_mut().try_for_each(|own| substitute(own, name)),
        Value::Object(table) => table.values_mut().try_for_each(|own| substitute(own, name)),
        Value::String(text) => {
            let mut parts = text.split("${");
            let mut whole = parts.next().unwrap_or_default().to_owned();
            for part in parts {
                let (variable, rest) = part.split_once('}').unwrap_or((part, ""));
                let value = env::vars_os().find(|(own, _)| own == variable).ok_or_else(|| {
                    Error::input(
                        format!("the variable `{variable}` is not set"),
                        "set it, or write its value in the config",
                    )
                })?;
                whole += &(value.1.to_string_lossy() + rest);
            }
            *text = whole.replace("[name]", name);
            Ok(())
        }
        _ => Ok(()),
    }
}

fn model(settings: &mut Settings, config: &mut TrainConfig) {
    config.model = settings.path("model.name_or_path").unwrap_or_default();
    let own = &mut config.model_options;
    own.vae = settings.path("model.vae_path");
    let unflagged = settings.is_set("model.is_v2").then_some(Prediction::Epsilon);
    own.prediction = settings.is_on("model.is_v_pred").then_some(Prediction::V).or(unflagged);
    if settings.is_on("model.quantize") {
        let is_wide =
            settings.text("model.qtype").is_none_or(|kind| kind.contains(['8', '7', '6', '5']));
        own.quantize = Some(if is_wide { Quantize::Int8 } else { Quantize::Nf4 });
        settings.remark(format!("`quantize` becomes --quantize {}", word(own.quantize)));
    }
}

fn datasets(settings: &mut Settings, config: &mut TrainConfig) {
    for prefix in settings.entries("datasets") {
        let key = |name: &str| format!("{prefix}{name}");
        let folder =
            settings.path(&key("folder_path")).or_else(|| settings.path(&key("dataset_path")));
        let own = Pictures {
            folder: folder.unwrap_or_default(),
            subfolders: Subfolders::Plain,
            repeats: settings.count(&key("num_repeats")).unwrap_or(1),
            regularization: settings.is_on(&key("is_reg")),
            buckets: settings.truth(&key("buckets")).unwrap_or(true),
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
        if own.masks.is_none() && !own.alpha_mask {
            settings.pass(&key("mask_min_value"));
        }
        let sides = Some(settings.numbers(&key("resolution"))).filter(|sides| !sides.is_empty());
        let at = |side: f32| Pictures { resolution: Some([side as usize; 2]), ..own.clone() };
        config.folders.extend(sides.unwrap_or(vec![512.0]).into_iter().map(at));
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
    config.rank = ["network.linear", "network.rank"]
        .map(|key| settings.count(key))
        .into_iter()
        .flatten()
        .next()
        .unwrap_or(4);
    config.alpha = ["network.linear_alpha", "network.alpha"]
        .map(|key| settings.amount(key))
        .into_iter()
        .flatten()
        .next()
        .or(Some(1.0));
    let own = &mut config.adapter;
    own.dropout = settings.number("network.dropout").unwrap_or(0.0);
    own.from = settings.path("network.pretrained_lora_path");
    if own.from.is_some() {
        settings.remark(
            "the LoRA of `pretrained_lora_path` decides the layers, their ranks and their alphas",
        );
        return settings.pass("*_if_contains");
    }
    own.dora = dora.unwrap_or(false);
    own.conv_rank = (!is_flux).then(|| settings.count("network.conv")).flatten();
    own.conv_alpha = own.conv_rank.and_then(|_| settings.amount("network.conv_alpha"));
    [own.layers, own.skip_layers] = ["only", "ignore"].map(|which| {
        let names = settings.texts(&format!("network.network_kwargs.{which}_if_contains"));
        let bare = |name: &String| {
            ["transformer.", "unet."]
                .iter()
                .find_map(|part| name.strip_prefix(part))
                .unwrap_or(name)
                .into()
        };
        names.iter().map(bare).collect()
    });
}

/// Returns how many of the config's steps make one of the optimizer's.
fn training(settings: &mut Settings, config: &mut TrainConfig) -> usize {
    let [each, inner, passes] =
        ["batch_size", "gradient_accumulation", "gradient_accumulation_steps"]
            .map(|name| settings.count(&format!("train.{name}")).unwrap_or(1));
    config.set_batch(each, inner * passes);
    config.steps = Some(settings.count("train.steps").unwrap_or(1000).div_ceil(passes));
    config.seed = settings.whole("training_seed").unwrap_or(0);

    let own = &mut config.optimizer;
    own.kind =
        settings.choice("train.optimizer", &optimizer::KINDS).unwrap_or(OptimizerKind::AdamW);
    own.epsilon =
        (![OptimizerKind::Adafactor, OptimizerKind::Lion].contains(&own.kind)).then_some(1e-6);
    optimizer::read(settings, "train.optimizer_params", own);
    own.max_grad_norm = settings.number("train.max_grad_norm").unwrap_or(1.0);
    own.ema_decay = settings
        .is_on("train.ema_config.use_ema")
        .then(|| settings.number("train.ema_config.ema_decay").unwrap_or(0.999));

    // ai-toolkit takes a small rate for Prodigy to be a mistake.
    let suited =
        |rate: f32| if own.kind == OptimizerKind::Prodigy && rate < 0.1 { 1.0 } else { rate };
    let usual = settings.number("train.lr").unwrap_or(1e-6);
    config.learning_rate = suited(settings.number("train.unet_lr").unwrap_or(usual));
    config.adapter.text_only = settings.truth("train.train_unet") == Some(false);
    config.adapter.text_learning_rate = settings
        .is_on("train.train_text_encoder")
        .then(|| suited(settings.number("train.text_encoder_lr").unwrap_or(usual)));

    let shapes = [
        ("constant", (LrSchedule::Constant, false)),
        ("constant_with_warmup", (LrSchedule::Constant, true)),
        ("cosine", (LrSchedule::Cosine, false)),
    ];
    let (shape, warms_up) = settings.choice("train.lr_scheduler", &shapes).unwrap_or(shapes[0].1);
    config.schedule.shape = Some(shape);
    config.schedule.warmup = warms_up
        .then(|| settings.number("train.lr_scheduler_params.num_warmup_steps").unwrap_or(1000.0));
    passes
}

fn loss(settings: &mut Settings, config: &mut TrainConfig, is_flux: bool) {
    let own = &mut config.loss;
    own.kind = settings
        .choice("train.loss_type", &[("mse", LossKind::L2), ("mae", LossKind::L1)])
        .unwrap_or(LossKind::L2);
    own.prior_loss_weight = settings.number("train.reg_weight").unwrap_or(1.0);
    let ends = [("train.min_denoising_steps", 0), ("train.max_denoising_steps", 1000)];
    if !is_flux {
        own.min_snr = settings.amount("train.min_snr_gamma");
        own.noise_offset = settings.number("train.noise_offset").unwrap_or(0.0);
        own.timesteps = ends.map(|(key, usual)| settings.count(key).unwrap_or(usual));
        return;
    }
    settings.pass("min_snr_gamma");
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

fn outputs(settings: &mut Settings, config: &mut TrainConfig, name: &str, passes: usize) {
    let folder = settings.path("training_folder").unwrap_or("output".into());
    config.out = folder.join(name).join(format!("{name}.safetensors"));
    config.save_every = settings.count("save.save_every").map(|every| every.div_ceil(passes));
    let own = &mut config.saving;
    let precisions = [
        ("float16", SavePrecision::F16),
        ("fp16", SavePrecision::F16),
        ("bf16", SavePrecision::Bf16),
        ("bfloat16", SavePrecision::Bf16),
        ("float32", SavePrecision::F32),
        ("fp32", SavePrecision::F32),
        ("float", SavePrecision::F32),
    ];
    own.precision = settings.choice("save.dtype", &precisions);
    own.keep = settings
        .count("save.max_step_saves_to_keep")
        .or(Some(5))
        .filter(|_| config.save_every.is_some());
    own.create_folder = true;
    own.log = settings.path("log_dir");
    own.metadata =
        settings.take_under("meta.").into_iter().map(|(key, value)| (key, spell(&value))).collect();
}

fn samples(settings: &mut Settings, config: &mut TrainConfig, lists: Vec<Value>, passes: usize) {
    let skip_first = settings.is_on("train.skip_first_sample");
    if settings.is_on("train.disable_sampling") {
        return;
    }
    let every = settings.count("sample.sample_every").unwrap_or(100);
    let walks = settings.is_on("sample.walk_seed");
    let sampler = prompts::sampler(settings, "sample.sampler");
    let theirs = SamplePrompt {
        width: Some(512),
        height: Some(512),
        seed: Some(0),
        steps: Some(20),
        guidance: Some(7.0),
        sampler,
        ..SamplePrompt::default()
    };
    let usual = prompts::one(settings, "sample.", &theirs, Scale::Either);
    let entries = lists
        .into_iter()
        .filter_map(|list| serde_json::from_value::<Vec<Value>>(list).ok())
        .flatten();
    let mut prompts = prompts::list(
        settings,
        "prompts",
        entries.collect(),
        &SamplePrompt { seed: None, ..usual },
        Scale::Either,
    );
    for (place, prompt) in (0..).zip(&mut prompts) {
        prompt.seed =
            prompt.seed.or(usual.seed.map(|seed| seed.wrapping_add(if walks { place } else { 0 })));
    }
    config.sample_every = (!prompts.is_empty()).then_some(every.div_ceil(passes));
    config.samples = Samples { every_epochs: None, skip_first, prompts };
}
