//! Reads OneTrainer's JSON. What it leaves out has OneTrainer's default, and not ours.

mod concepts;
mod lists;
mod loss;
mod network;
mod optimizer;
mod outputs;
#[cfg(test)]
mod tests;

use std::path::Path;

use serde_json::{Map, Value};

use super::family::Family;
use super::settings::Settings;
use crate::config::{Prediction, Quantize, TrainConfig, spelling, word};
use crate::error::{Error, Result};
use crate::event::Event;

/// Keys that only OneTrainer has. Each of its presets has one of them.
const OWN_KEYS: [&str; 4] =
    ["training_method", "base_model_name", "output_model_destination", "concept_file_name"];
/// Its passwords, what its window remembers, and the parts of models that lorakiln does not have.
const UNREAD: &str = "secrets cloud optimizer_defaults embedding embeddings prior effnet_encoder
    decoder decoder_text_encoder decoder_vqgan text_encoder_3 text_encoder_4 unconditional_transformer";
const NEEDLESS: &str = "debug_* workspace_dir cache_dir huggingface_cache_dir offline_mode
    tensorboard* validation validate_* continue_last_backup prevent_overwrites include_train_config
    device_indexes gradient_reduce_precision *_gradient_reduce *_reduce_buffer *_offloading
    *offload_fraction gradient_checkpointing compile *_dtype *_device clear_cache_before_training
    dataloader_threads enable_autocast_cache only_cache frames attention_mechanism
    custom_conditioning_image unmasked_probability vb_loss_strength non_ema_sampling sample_*
    samples_to_tensorboard backup_* rolling_backup* save_skip_first save_filename_prefix embedding_*
    train_embedding preserve_embedding_norm bundle_additional_embeddings lora_decompose_norm_epsilon
    lokr_vec_trick oft_* align_prop_* vae.*";
/// What is still there only if this model, or this kind of run, has no use for it.
const UNUSED: &str = "huber_delta loss_weight_strength noising_weight noising_bias
    generalized_offset_noise dynamic_timestep_shifting unmasked_weight normalize_masked_area_loss
    masked_prior_preservation_weight ema_decay ema_update_step_interval peft_type lora_model_name
    lora_rank lora_alpha lora_decompose* lokr_* layer_filter layer_filter_preset layer_filter_regex
    dropout_probability output_model_format learning_rate_scheduler learning_rate_cycles
    learning_rate_min_factor custom_learning_rate_scheduler scheduler_params.* *_layer_skip
    *_sequence_length model_name include train learning_rate stop_training_after
    stop_training_after_unit attention_mask guidance_scale";
const REFUSED: &str = "multi_gpu force_circular_padding ema=OFF loss_scaler=NONE align_prop
    perturbation_noise_weight";

/// The oldest version whose keys mean what they mean today.
const MIN_VERSION: u64 = 4;
/// Keys of earlier versions, and what they have become.
const RENAMED: [(&str, &str); 5] = [
    ("save_after", "save_every"),
    ("save_after_unit", "save_every_unit"),
    ("lora_layers", "layer_filter"),
    ("lora_layer_preset", "layer_filter_preset"),
    ("lora_layers_regex", "layer_filter_regex"),
];

/// A `model_type`.
#[derive(Clone, Copy, PartialEq)]
enum Model {
    Sd1,
    Sd2,
    Sdxl,
    Flow(Family),
}

const MODELS: [(&str, Model); 12] = [
    ("STABLE_DIFFUSION_15", Model::Sd1),
    ("STABLE_DIFFUSION_20", Model::Sd2),
    ("STABLE_DIFFUSION_20_BASE", Model::Sd2),
    ("STABLE_DIFFUSION_21", Model::Sd2),
    ("STABLE_DIFFUSION_21_BASE", Model::Sd2),
    ("STABLE_DIFFUSION_XL_10_BASE", Model::Sdxl),
    ("FLUX_DEV_1", Model::FLUX),
    ("CHROMA_1", Model::Flow(Family::Chroma)),
    ("Z_IMAGE", Model::Flow(Family::ZImage)),
    // Its files tell which size of klein it is, or that it is FLUX.2 dev.
    ("FLUX_2", Model::Flow(Family::Klein9b)),
    ("KREA_2", Model::Flow(Family::Krea2)),
    ("ANIMA", Model::Flow(Family::Anima)),
];

impl Model {
    const FLUX: Self = Self::Flow(Family::Flux);

    fn family(self) -> Family {
        if let Self::Flow(family) = self { family } else { Family::StableDiffusion }
    }

    fn is_flow(self) -> bool {
        self.family().is_flow()
    }

    /// The table of its denoiser's settings.
    fn denoiser(self) -> &'static str {
        if self.is_flow() { "transformer" } else { "unet" }
    }
}

pub fn recognizes(table: &Map<String, Value>) -> bool {
    OWN_KEYS.iter().any(|key| table.contains_key(*key))
}

/// `path` is the config's own, near which the files of its concepts and samples are looked for.
pub fn read(
    mut table: Map<String, Value>,
    path: &Path,
    ignore: &[String],
    report: &dyn Fn(Event),
) -> Result<TrainConfig> {
    let version = table.remove("__version").and_then(|version| version.as_u64());
    migrate(&mut table, version)?;
    table.retain(|key, _| !UNREAD.split_whitespace().any(|unread| unread == key));

    let mut settings = Settings::ignoring(ignore);
    settings.pass_over_unknown();
    let has_embeddings =
        table.remove("additional_embeddings").is_some_and(|list| list[0].is_object());
    let inline = ["concepts", "samples"].map(|key| table.remove(key));
    settings.insert("", without_versions(table.into()));
    settings.insert("additional_embeddings", has_embeddings.into());
    settings.refuse("additional_embeddings");
    let [concepts, samples] = inline;
    let concepts = lists::insert(&mut settings, &lists::CONCEPTS, concepts, path);
    let samples = lists::insert(&mut settings, &lists::SAMPLES, samples, path);

    let mut config = TrainConfig::new("", "", "");
    let model = settings.choice("model_type", &MODELS).unwrap_or(Model::Sd1);
    let methods = [("LORA", false), ("FINE_TUNE", true)];
    config.full = settings.choice("training_method", &methods).unwrap_or(true);
    config.epochs = settings.count("epochs").or(Some(100));
    let micro_batch = settings.count("batch_size").unwrap_or(1);
    config.set_batch(micro_batch, settings.count("gradient_accumulation_steps").unwrap_or(1));

    base_model(&mut settings, &mut config, model);
    network::read(&mut settings, &mut config, model);
    optimizer::read(&mut settings, &mut config);
    loss::read(&mut settings, &mut config, model);
    outputs::saves(&mut settings, &mut config);
    outputs::samples(&mut settings, &mut config, &samples, model);
    concepts::read(&mut settings, &mut config, &concepts);

    settings.refuse(REFUSED);
    settings.skip(NEEDLESS);
    settings.skip(UNUSED);
    settings.finish(version.is_some(), report).map(|()| config)
}

/// Brings the keys of an earlier version to today's. A preset has no version, and today's keys.
fn migrate(table: &mut Map<String, Value>, version: Option<u64>) -> Result {
    if version.is_some_and(|version| version < MIN_VERSION) || table.contains_key("train_unet") {
        return Err(Error::input(
            "the keys are those of an early OneTrainer",
            "open the config in OneTrainer, and save it again",
        ));
    }
    for (earlier, present) in RENAMED {
        if let Some(value) = table.remove(earlier) {
            table.entry(present).or_insert(value);
        }
    }
    if let Some(prior) = table.remove("prior") {
        table.entry("transformer").or_insert(prior);
    }
    Ok(())
}

/// Each of OneTrainer's tables has a version, and each concept its statistics.
fn without_versions(tree: Value) -> Value {
    let Value::Object(table) = tree else { return tree };
    let settings =
        table.into_iter().filter(|(key, _)| key != "__version" && key != "concept_stats");
    settings.map(|(key, value)| (key, without_versions(value))).collect()
}

/// A file or its address on Hugging Face, which takes the place of the base model's transformer.
fn denoiser_file(settings: &mut Settings, config: &mut TrainConfig, family: Family) {
    let Some(name) = settings.text("transformer.model_name") else { return };
    config.parts = family.parts_of(&config.model);
    config.model = match name.trim().strip_prefix("https://huggingface.co/") {
        Some(path) => {
            path.replacen("/blob/main/", "/", 1).replacen("/resolve/main/", "/", 1).into()
        }
        None => spelling::path(&name),
    };
}

fn base_model(settings: &mut Settings, config: &mut TrainConfig, model: Model) {
    let default = "stable-diffusion-v1-5/stable-diffusion-v1-5";
    config.model = settings.path("base_model_name").unwrap_or(default.into());
    if model.is_flow() {
        denoiser_file(settings, config, model.family());
    }
    let options = &mut config.model_options;
    options.vae = settings.path("vae.model_name");
    settings.refuse("text_encoder.include=true");

    if model == Model::FLUX {
        options.max_tokens = settings.count("text_encoder_2_sequence_length").or(Some(77));
        options.t5_mask = settings.is_on("transformer.attention_mask");
        settings.refuse("text_encoder_2.include=true");
    }
    if model.family().is_klein() {
        let tokens = settings.count("text_encoder_sequence_length");
        options.max_tokens = tokens.filter(|tokens| *tokens != 512);
    }
    if model.is_flow() {
        settings.skip("rescale_noise_* force_*_prediction");
    } else {
        options.zero_snr =
            settings.is_on("rescale_noise_scheduler_to_zero_terminal_snr").then_some(true);
        let is_velocity = settings.is_on("force_v_prediction") || options.zero_snr.is_some();
        let epsilon = settings.is_on("force_epsilon_prediction").then_some(Prediction::Epsilon);
        options.prediction = is_velocity.then_some(Prediction::V).or(epsilon);
    }
    if model == Model::Sd1 {
        options.clip_skip = settings.count("text_encoder_layer_skip").map(|skipped| skipped + 1);
    }
    settings.refuse("text_encoder_layer_skip");
    if matches!(model, Model::Sdxl | Model::FLUX) {
        settings.refuse("text_encoder_2_layer_skip");
    }

    let key = format!("{}.weight_dtype", model.denoiser());
    let own = settings.text(&key).filter(|own| own != "NONE");
    let dtype = own.or_else(|| settings.text("weight_dtype")).unwrap_or_default();
    options.quantize = match dtype.as_str() {
        _ if config.full => None,
        "NFLOAT_4" => Some(Quantize::Nf4),
        _ if dtype.contains("_8") || dtype.contains("W8") => Some(Quantize::Int8),
        _ => None,
    };
    if options.quantize.is_some() {
        settings.remark(format!("`{key}` becomes --quantize {}", word(options.quantize)));
    }
}
