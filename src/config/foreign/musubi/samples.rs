//! musubi's sample prompts, whose guidance each model reads in its own way.

use crate::config::foreign::family::Family;
use crate::config::foreign::prompts::{self, Scale};
use crate::config::foreign::settings::Settings;
use crate::config::{SamplePrompt, TrainConfig};

pub fn read(settings: &mut Settings, config: &mut TrainConfig, family: Family) {
    let is_due = ["sample_every_n_steps", "sample_every_n_epochs", "sample_at_first"]
        .iter()
        .any(|key| settings.is_set(key));
    let Some(path) = is_due.then(|| settings.path("sample_prompts")).flatten() else {
        return settings.skip("turbo_dit");
    };
    if settings.text("turbo_dit").is_some() {
        settings
            .remark("samples are drawn with the model that is trained, and not with `turbo_dit`");
    }

    let default = SamplePrompt {
        width: Some(256),
        height: Some(256),
        steps: Some(20),
        ..SamplePrompt::default()
    };
    let scale = if family.takes_references() { Scale::Embedded } else { Scale::ClassifierFree };
    let mut prompts = prompts::file(settings, &path, &default, scale);
    for prompt in &mut prompts {
        prompt.guidance = Some(guidance(prompt, family, config.model_options.distilled));
    }
    prompts::suit(settings, &mut prompts, family);

    if !prompts.is_empty() {
        config.sample_every = settings.count("sample_every_n_steps");
        config.samples.every_epochs = settings.count("sample_every_n_epochs");
        config.samples.skip_first = !settings.is_on("sample_at_first");
        config.samples.prompts = prompts;
    }
}

fn guidance(prompt: &SamplePrompt, family: Family, distilled: Option<bool>) -> f32 {
    let or = |default| prompt.guidance.unwrap_or(default);
    match family {
        Family::Kontext => or(2.5),
        // It adds the scaled difference to the prompt's own prediction, and not to the negative's.
        Family::ZImage if or(4.0) > 1.0 => or(4.0) + 1.0,
        Family::Krea2 if prompt.negative.is_some() => or(5.5),
        _ if family.is_klein() && distilled != Some(true) => or(4.0),
        _ => 1.0,
    }
}
