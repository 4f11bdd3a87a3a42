//! Reads what kohya saves, measures and draws during a run.

use serde_json::Value;

use crate::config::foreign::family::Family;
use crate::config::foreign::prompts::{self, Scale};
use crate::config::foreign::settings::Settings;
use crate::config::{SamplePrompt, SavePrecision, TrainConfig};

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
    family: Family,
    text: Option<Value>,
) {
    let is_due = ["sample_every_n_steps", "sample_every_n_epochs", "sample_at_first"]
        .iter()
        .any(|key| settings.is_set(key));
    if !is_due || text.is_none() && !settings.is_set("sample_prompts") {
        return;
    }

    let (steps, guidance, scale) = match family {
        Family::Flux => (20, 3.5, Scale::Embedded),
        Family::Chroma => (20, 1.0, Scale::ClassifierFree),
        Family::Anima => (30, 7.5, Scale::ClassifierFree),
        _ => (30, 7.5, Scale::Either),
    };
    let has_samplers = !family.is_flow();
    let default = SamplePrompt {
        width: Some(512),
        height: Some(512),
        steps: Some(steps),
        guidance: Some(guidance),
        sampler: has_samplers.then(|| prompts::sampler(settings, "sample_sampler")).flatten(),
        ..SamplePrompt::default()
    };
    let mut prompts = match settings.path("sample_prompts") {
        Some(path) => prompts::file(settings, &path, &default, scale),
        None => prompts::list(settings, "prompts", text.unwrap_or_default(), &default, scale),
    };
    prompts::suit(settings, &mut prompts, family);

    if !prompts.is_empty() {
        let every_epochs = settings.count("sample_every_n_epochs");
        config.sample_every =
            every_epochs.is_none().then(|| settings.count("sample_every_n_steps")).flatten();
        config.samples.every_epochs = every_epochs;
        config.samples.skip_first = !settings.is_on("sample_at_first");
        config.samples.prompts = prompts;
    }
}
