//! Reads ai-toolkit's YAML. What it leaves out has ai-toolkit's default, and not ours.

mod datasets;
mod loss;
mod model;
mod network;
mod outputs;
mod placeholders;
#[cfg(test)]
mod tests;

use serde_json::{Map, Value};

use self::placeholders::{Placeholders, too_large};
use super::family::Family;
use super::optimizer;
use super::settings::{Settings, as_text};
use crate::config::{TrainConfig, extent};
use crate::error::{Error, Result};
use crate::event::Event;

const NEEDLESS: &str = "device performance_log_every sqlite_db_path logging.* model.arch is_v2 is_xl
    is_flux noise_scheduler dtype *_dtype *_device quantize_te qtype qtype_te quantize_kwargs.*
    text_encoder_bits gradient_checkpointing xformers sdp attention_backend low_vram auto_memory
    layer_offloading* single_item_batching cache_* num_workers prefetch_factor fast_image_size debug
    compile compile_* block_compile split_model_* push_to_hub hf_* save_format sample.* first_sample.*
    force_first_sample validation_config.* lokr_* old_lokr_format network.conv* split_multistage_loras
    switch_boundary_every diff_output_preservation_* blank_prompt_preservation_multiplier ema_decay
    timestep_type text_encoder_lr differential_guidance_scale inverted_mask_prior_multiplier
    shrink_video_to_frames do_i2v fps audio_* bucket_tolerance full_size_control_images
    replay_transforms paramiter_swapping_factor train_refiner refiner_lr embedding_lr adapter_lr guidance_loss_*
    match_target_res extras_name_or_path num_controls_from_same_folder control_transparent_color";
const REFUSED: &str = "lora_path assistant_lora_path inference_lora_path accuracy_recovery_adapter
    do_paramiter_swapping refiner_name_or_path unet_path te_name_or_path attn_masking use_flux_cfg use_text_encoder_1=true
    use_text_encoder_2=true all_layers adapter.* embedding.* decorator.* slider.* snr_gamma
    learnable_snr_gos do_cfg do_random_cfg do_differential_guidance do_guidance_loss
    inverted_mask_prior loss_target=noise num_train_timesteps=1000 noise_multiplier=1 img_multiplier=1
    latent_multiplier=1 pred_scaler=1 prompt_dropout_prob max_loss use_feedback param_multiplier=1
    unconditional_lora_path start_step augmentations augmentations.* augments control_path* controls control_from_same_folder random_scale flip_y
    random_triggers replacements prior_reg num_frames=1 network_weight=1 invert_mask scale=1
    loss_multiplier=1";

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
    let mut placeholders = Placeholders::new(&name);
    placeholders.fill(&mut process)?;
    placeholders.fill(&mut rest)?;
    extent::check(&process).map_err(too_large)?;
    let [prompts, samples] =
        ["prompts", "samples"].map(|key| process.get_mut("sample")?.as_object_mut()?.remove(key));
    settings.insert("", rest);
    settings.insert("config", job);
    settings.insert("", process);
    settings.choice("job", &[("extension", ())]);
    settings
        .choice("type", &["sd_trainer", "ui_trainer", "diffusion_trainer"].map(|word| (word, ())));

    let mut config = TrainConfig::new("", "", "");
    let family = model::family(&mut settings);
    config.full = !network::is_present(&settings);
    if config.full {
        settings.remark("there is no `network`, so the model itself is trained, as with --full");
    }
    config.trigger = settings.text("trigger_word");
    model::read(&mut settings, &mut config, family);
    datasets::read(&mut settings, &mut config, family);
    let accumulation_steps = training(&mut settings, &mut config);
    freeze_text(&mut settings, &mut config, family);
    network::read(&mut settings, &mut config, family);
    loss::read(&mut settings, &mut config, family);
    outputs::saves(&mut settings, &mut config, &name, accumulation_steps);
    outputs::samples(&mut settings, &mut config, samples.or(prompts), accumulation_steps);
    super::prompts::suit(&mut settings, &mut config.samples.prompts, family);

    settings.skip(NEEDLESS);
    settings.refuse(REFUSED);
    settings.finish(false, report).map(|()| config)
}

fn freeze_text(settings: &mut Settings, config: &mut TrainConfig, family: Family) {
    if !family.has_clip() && config.adapter.text_learning_rate.is_some() {
        settings.remark("`train_text_encoder` is left out, as this model's text encoder is frozen");
        config.correct(|config| config.adapter.text_learning_rate = None);
    }
}

/// Returns how many of the config's steps make one of the optimizer's.
fn training(settings: &mut Settings, config: &mut TrainConfig) -> usize {
    let micro_batch = settings.count("train.batch_size").unwrap_or(1);
    let batches_per_step = settings.count("train.gradient_accumulation").unwrap_or(1);
    let accumulation_steps = settings.count("train.gradient_accumulation_steps").unwrap_or(1);
    config.set_batch(micro_batch, batches_per_step * accumulation_steps);
    config.steps = Some(settings.count("train.steps").unwrap_or(1000).div_ceil(accumulation_steps));
    config.seed = settings.integer("training_seed").unwrap_or(0);

    optimizer::toolkit(settings, config);
    config.optimizer.ema_decay = settings
        .is_on("train.ema_config.use_ema")
        .then(|| settings.number("train.ema_config.ema_decay").unwrap_or(0.999));
    // The schedule counts the config's steps.
    let in_our_steps = |warmup: f32| (warmup / accumulation_steps as f32).ceil();
    config.correct(|config| config.schedule.warmup = config.schedule.warmup.map(in_our_steps));

    rates(settings, config);
    accumulation_steps
}

fn rates(settings: &mut Settings, config: &mut TrainConfig) {
    // ai-toolkit takes a small rate to be a mistake, if the optimizer finds its own step.
    let finds_step_size = config.optimizer.kind.finds_step_size();
    let raised = |rate: f32| if finds_step_size && rate < 0.1 { 1.0 } else { rate };
    let rate = raised(settings.number("train.lr").unwrap_or(1e-6));
    config.learning_rate = settings.number("train.unet_lr").map_or(rate, raised);
    config.adapter.text_only = settings.boolean("train.train_unet") == Some(false);
    config.adapter.text_learning_rate = settings
        .is_on("train.train_text_encoder")
        .then(|| settings.number("train.text_encoder_lr").map_or(rate, raised));

    let text_rate = config.adapter.text_learning_rate.map(|_| rate);
    let rates = (config.learning_rate, config.adapter.text_learning_rate);
    if rates != (rate, text_rate) && !config.full {
        settings.remark(format!(
            "the whole LoRA has the rate `lr`, {rate}, as ai-toolkit reads `unet_lr` and \
             `text_encoder_lr` only in a full fine-tune"
        ));
        config.correct(|config| {
            (config.learning_rate, config.adapter.text_learning_rate) = (rate, text_rate)
        });
    }
}
