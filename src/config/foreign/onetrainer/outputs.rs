//! What a OneTrainer run saves and draws.

use super::Model;
use crate::config::foreign::prompts;
use crate::config::foreign::settings::Settings;
use crate::config::{SamplePrompt, Sampler, SavePrecision, TrainConfig};

pub fn saves(settings: &mut Settings, config: &mut TrainConfig) {
    let out = settings.path("output_model_destination");
    config.out = out.unwrap_or("models/model.safetensors".into());
    config.saving.create_folder = true;

    let precisions = [
        ("FLOAT_32", SavePrecision::F32),
        ("FLOAT_16", SavePrecision::F16),
        ("BFLOAT_16", SavePrecision::Bf16),
    ];
    config.saving.precision =
        settings.choice("output_dtype", &precisions).or(Some(SavePrecision::F32));
    [config.save_every, config.saving.every_epochs] =
        interval(settings, "save_every", (0, "NEVER"), "--save-every");
}

pub fn samples(
    settings: &mut Settings,
    config: &mut TrainConfig,
    prefixes: &[String],
    model: Model,
) {
    if prefixes.is_empty() || settings.peek("sample_after_unit") == "NEVER" {
        return drop(settings.take_under("samples."));
    }
    config.samples.prompts =
        prefixes.iter().map(|prefix| prompt(settings, prefix, model)).collect();
    prompts::suit(settings, &mut config.samples.prompts, model.family());
    config.samples.skip_first = settings.count("sample_skip_first").is_some();
    [config.sample_every, config.samples.every_epochs] =
        interval(settings, "sample_after", (10, "MINUTE"), "--sample-every");
}

/// The number under `key`, as steps or as epochs. `flag` sets it in lorakiln.
fn interval(
    settings: &mut Settings,
    key: &str,
    (default_count, default_unit): (usize, &str),
    flag: &str,
) -> [Option<usize>; 2] {
    let count = Some(settings.count_or_zero(key).unwrap_or(default_count)).filter(|it| *it > 0);
    match settings.text(&format!("{key}_unit")).as_deref().unwrap_or(default_unit) {
        "STEP" => [count, None],
        "EPOCH" => [None, count],
        "ALWAYS" => [Some(1), None],
        "NEVER" => [None; 2],
        _ => {
            settings.remark(format!("`{key}` is a time, and is left out; {flag} takes steps"));
            [None; 2]
        }
    }
}

/// A sample never changes what is learned, so none of its settings is refused.
fn prompt(settings: &mut Settings, prefix: &str, model: Model) -> SamplePrompt {
    let key = |name: &str| format!("{prefix}{name}");
    let samplers = [
        ("DDIM", Sampler::Ddim),
        ("EULER", Sampler::Euler),
        ("EULER_A", Sampler::EulerAncestral),
        ("DPMPP", Sampler::DpmPp2M),
        ("EULER_KARRAS", Sampler::EulerKarras),
        ("DPMPP_KARRAS", Sampler::DpmPp2MKarras),
    ];
    // OneTrainer draws with a flow's own sampler, whichever is named.
    let name = settings.peek(&key("noise_scheduler"));
    let sampler = samplers.iter().find(|(known, _)| *known == name && !model.is_flow());
    if sampler.is_some() {
        settings.take(&key("noise_scheduler"));
    }

    let seed = settings.text(&key("seed")).map_or(Some(42), |seed| seed.parse().ok());
    let prompt = SamplePrompt {
        prompt: settings.text(&key("prompt")).unwrap_or_default(),
        negative: settings.text(&key("negative_prompt")),
        width: settings.count(&key("width")),
        height: settings.count(&key("height")),
        seed: seed.filter(|_| !settings.is_on(&key("random_seed"))),
        steps: settings.count(&key("diffusion_steps")).or(Some(30)),
        guidance: settings.number(&key("cfg_scale")),
        sampler: sampler.map(|(_, sampler)| *sampler),
        strength: None,
        references: Vec::new(),
    };
    settings.skip(&key("*"));
    prompt
}
