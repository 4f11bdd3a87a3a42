//! What an ai-toolkit job saves and draws.

use serde_json::Value;

use crate::config::foreign::prompts::{self, Scale};
use crate::config::foreign::settings::{Settings, as_text};
use crate::config::{SamplePrompt, Samples, SavePrecision, TrainConfig};

pub fn saves(
    settings: &mut Settings,
    config: &mut TrainConfig,
    name: &str,
    accumulation_steps: usize,
) {
    let folder = settings.path("training_folder").unwrap_or("output".into());
    // A whole model is saved in its own layout, which is a folder unless it is a single file.
    let is_file = ["safetensors", "ckpt"].contains(&&*crate::files::extension(&config.model));
    let ending = if config.full && !is_file { "" } else { ".safetensors" };
    config.out = folder.join(name).join(format!("{name}{ending}"));
    let every = settings.count_or_zero("save.save_every").unwrap_or(1000);
    config.save_every = (every > 0).then_some(every.div_ceil(accumulation_steps));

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
    if config.full {
        settings.skip("meta.*");
    }
    saving.metadata = settings
        .take_under("meta.")
        .into_iter()
        .map(|(key, value)| (key, as_text(&value)))
        .collect();
}

pub fn samples(
    settings: &mut Settings,
    config: &mut TrainConfig,
    list: Option<Value>,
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

    let entries = list.and_then(|list| serde_json::from_value::<Vec<Value>>(list).ok());
    let entries = entries.into_iter().flatten().map(with_short_options);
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
    config.samples = Samples { every_epochs: None, skip_first, prompts, ..config.samples.clone() };
}

/// A prompt's line with kohya's names for the options that ai-toolkit also spells out.
fn with_short_options(entry: Value) -> Value {
    match entry {
        Value::String(line) => {
            line.replace(" --cfg ", " --l ").replace(" --steps ", " --s ").into()
        }
        table => table,
    }
}
