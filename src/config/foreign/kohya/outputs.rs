//! Reads what kohya saves, measures and draws during a run.

use serde_json::Value;

use crate::config::foreign::prompts::{self, Scale};
use crate::config::foreign::settings::Settings;
use crate::config::{SamplePrompt, Samples, SavePrecision, TrainConfig};

pub fn read(settings: &mut Settings, config: &mut TrainConfig) {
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
    match (settings.count("save_n_epoch_ratio"), config.epochs) {
        (Some(saves), Some(epochs)) => saving.every_epochs = Some((epochs / saves).max(1)),
        (Some(_), None) => settings.remark("`save_n_epoch_ratio` needs `max_train_epochs` here"),
        (None, _) => {}
    }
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

pub fn samples(
    settings: &mut Settings,
    config: &mut TrainConfig,
    is_flux: bool,
    text: Option<Value>,
) {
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
        let skip_first = !settings.is_on("sample_at_first");
        config.samples = Samples { every_epochs, skip_first, prompts, ..config.samples };
    }
}
