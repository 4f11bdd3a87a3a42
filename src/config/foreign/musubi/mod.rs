//! Reads the config of musubi-tuner, which has kohya's format and many of its settings.

pub mod datasets;
mod samples;
#[cfg(test)]
mod tests;
mod timesteps;

use super::family::Family;
use super::kohya::{self, Module, Run};
use super::settings::Settings;
use super::{accelerate, kohya_data, optimizer, resume};
use crate::config::{Quantize, SavePrecision, TrainConfig};
use crate::error::Error;

/// Attention, compiling, memory, precision, the launcher and uploads.
const NEEDLESS: &str = "sdpa flash_attn flash3 sage_attn xformers split_attn use_32bit_attention
    compile compile_* cuda_* dynamo_* ddp_* max_data_loader_n_workers persistent_data_loader_workers
    gradient_checkpointing* mixed_precision full_bf16 vae_dtype fp8_scaled fp8_llm fp8_t5
    fp8_text_encoder blocks_to_swap *block_swap block_swap_* img_in_txt_in_offloading
    disable_numpy_memmap fused_backward_pass mem_eff_save turbo_dit_cache guidance_scale
    num_timestep_buckets show_timesteps dim_from_weights log_with log_config log_tracker_* log_prefix
    wandb_* huggingface_* async_upload resume_from_huggingface save_state* save_last_n_*
    metadata_reso metadata_arch sample_* config_file base_weights_multiplier
    num_cpu_threads_per_process machine_rank main_training_function";
/// The settings of kohya's that its shared readers would follow, and that musubi does not have.
const KOHYA_ONLY: &str = "train_batch_size unet_lr text_encoder_lr network_train_* use_8bit_adam
    use_lion_optimizer save_n_epoch_ratio loraplus_unet_lr_ratio loraplus_text_encoder_lr_ratio
    use_tucker";

/// The modules that are each for one model. FLUX.2's size is in `model_version`.
const LORAS: [(&str, Family); 4] = [
    ("networks.lora_zimage", Family::ZImage),
    ("networks.lora_flux_2", Family::Klein4b),
    ("networks.lora_krea2", Family::Krea2),
    ("networks.lora_flux", Family::Kontext),
];
/// Each `model_version` of FLUX.2 klein, and whether it is distilled.
const KLEINS: [(&str, (Family, bool)); 4] = [
    ("klein-4b", (Family::Klein4b, true)),
    ("klein-base-4b", (Family::Klein4b, false)),
    ("klein-9b", (Family::Klein9b, true)),
    ("klein-base-9b", (Family::Klein9b, false)),
];
/// A key, its value if only that one counts, and the model that it shows.
const OTHER_MODELS: [(&str, &str, &str); 17] = [
    ("network_module", "networks.lora_wan", "Wan"),
    ("network_module", "networks.lora_framepack", "FramePack"),
    ("network_module", "networks.lora_hv_1_5", "HunyuanVideo 1.5"),
    ("network_module", "networks.lora_kandinsky", "Kandinsky 5"),
    ("network_module", "networks.lora_qwen_image", "Qwen-Image"),
    ("network_module", "networks.lora_hidream_o1", "HiDream-O1"),
    ("network_module", "networks.lora_ideogram4", "Ideogram 4"),
    ("network_module", "networks.lora", "HunyuanVideo"),
    ("model_version", "dev", "FLUX.2 dev"),
    ("model_version", "original", "Qwen-Image"),
    ("model_version", "layered", "Qwen-Image"),
    ("model_version", "edit", "Qwen-Image Edit"),
    ("model_version", "edit-2509", "Qwen-Image Edit"),
    ("model_version", "edit-2511", "Qwen-Image Edit"),
    ("byt5", "", "HunyuanVideo 1.5"),
    ("image_encoder", "", "FramePack"),
    ("task", "", "a video model, such as Wan"),
];

/// `networks.lora` and `networks.lora_flux` are kohya's names too.
pub fn recognizes(settings: &Settings) -> bool {
    let module = module_name(settings);
    let modules = LORAS.iter().map(|(name, _)| *name);
    let mut modules = modules.chain(OTHER_MODELS.iter().map(|(_, value, _)| *value));
    let is_own = module.starts_with("networks.lora_") && module != "networks.lora_flux";
    settings.is_set("dit") || is_own && modules.any(|name| name == module)
}

/// `is_full` says whether `--full` is given.
pub fn translate(settings: &mut Settings, is_full: bool) -> TrainConfig {
    let mut config = TrainConfig::new("", "", "");
    let name = module_name(settings);
    settings.insert("network_module", name.into());
    if let Some(model) = other_model(settings) {
        settings.take_under("");
        settings.fail(Error::input(
            format!("this config of musubi-tuner's is for {model}, which lorakiln cannot train"),
            "give one for Z-Image, FLUX.2 klein, Krea 2 or FLUX.1 Kontext",
        ));
        return config;
    }

    settings.skip(KOHYA_ONLY);
    let shapes = ["network_module", "network_dim", "network_weights"];
    config.full =
        settings.is_set("dataset_config") && !shapes.iter().any(|key| settings.is_set(key));
    let (family, module) = model(settings, &mut config);
    kohya_data::insert_datasets(settings);
    let batch = datasets::read(settings, &mut config);
    kohya::length(settings, &mut config, batch);
    optimizer::kohya(settings, &mut config);
    accelerate::read(settings, &mut config);
    timesteps::read(settings, &mut config, family);
    kohya::base_weights(settings, &mut config);
    network(settings, &mut config, module, Run { family, is_sdxl: false, is_full });

    saves(settings, &mut config);
    samples::read(settings, &mut config, family);
    resume::read(settings);
    settings.skip(NEEDLESS);
    settings.refuse("self_flow");
    config
}

fn module_name(settings: &Settings) -> String {
    settings.peek("network_module").trim().trim_start_matches("musubi_tuner.").into()
}

fn other_model(settings: &Settings) -> Option<&'static str> {
    let holds = |key, value: &str| match value {
        "" => settings.is_set(key),
        _ => settings.peek(key) == value,
    };
    OTHER_MODELS.iter().find(|(key, value, _)| holds(key, value)).map(|(.., model)| *model)
}

/// A config does not name its script. Z-Image's is the one that needs no setting of its own.
fn model(settings: &mut Settings, config: &mut TrainConfig) -> (Family, Option<Module>) {
    let name = settings.peek("network_module");
    let named = LORAS.iter().find(|(known, _)| *known == name).map(|(_, family)| *family);
    let (klein, distilled) = settings.choice("model_version", &KLEINS).unzip();
    let has_two_encoders = settings.is_set("text_encoder1") || settings.is_set("text_encoder2");
    let guessed = if has_two_encoders { Family::Kontext } else { Family::ZImage };
    let family = klein.or(named).unwrap_or(guessed);
    // Without its version, FLUX.2's text encoder is not known.
    if let Some(family) = klein.or(named.filter(|family| !family.is_klein())) {
        config.parts = family.usual_parts();
    }

    config.model = settings.path("dit").unwrap_or_default();
    let options = &mut config.model_options;
    options.distilled = distilled;
    options.vae = settings.path("vae");
    options.text_encoder = settings.path("text_encoder");
    options.t5 = settings.path("text_encoder1");
    options.clip_l = settings.path("text_encoder2");
    if settings.is_on("fp8_base") {
        options.quantize = Some(Quantize::Int8);
        settings.remark("`fp8_base` becomes --quantize int8");
    }

    let module = named.map(|_| Module::ByExpressions);
    if module.is_some() {
        settings.take("network_module");
    }
    (family, module)
}

/// `module` is `None` for those that kohya has too.
fn network(settings: &mut Settings, config: &mut TrainConfig, module: Option<Module>, run: Run) {
    if config.full {
        settings.remark("there is no network, so the model itself is trained, as with --full");
        config.learning_rate = settings.number("learning_rate").unwrap_or(2e-6);
        return settings.skip("network_* network_args.* scale_weight_norms");
    }
    let module = module.unwrap_or_else(|| kohya::module(settings, run));
    if module == Module::Lycoris {
        settings.skip("network_dropout");
    }
    settings.insert("network_train_unet_only", true.into());
    kohya::network(settings, config, module, run);
}

fn saves(settings: &mut Settings, config: &mut TrainConfig) {
    if settings.peek("save_precision") == "fp32" {
        settings.insert("save_precision", "float".into());
    }
    if config.full {
        settings.skip("save_precision");
    }
    kohya::saves(settings, config);
    if config.full {
        config.saving.precision = Some(SavePrecision::Bf16);
    }
}
