//! Starting points for three kinds of LoRA. `docs/training.md` gives the reasons.

use serde::Serialize;

use super::train::{DEFAULT_LORA_LEARNING_RATE, TrainConfig};

/// What `train --preset` and the page start from.
#[derive(Serialize)]
pub struct RunPreset {
    pub name: &'static str,
    /// What it is for, in a few words.
    pub purpose: &'static str,
    /// The fields below have the names of their flags on the page.
    rank: usize,
    #[serde(rename = "lr")]
    learning_rate: f32,
    flip: bool,
    #[serde(rename = "caption-dropout")]
    caption_dropout: f32,
    caption: &'static str,
    #[serde(rename = "sample-prompt")]
    prompts: [&'static str; 3],
}

pub const PRESETS: [RunPreset; 3] = [
    RunPreset {
        name: "person",
        purpose: "A face, never mirrored",
        rank: 16,
        learning_rate: 2e-4,
        flip: false,
        caption_dropout: 0.0,
        caption: "a photo of a person",
        prompts: [
            "a portrait photo of [trigger]",
            "[trigger] walking on a beach at sunset",
            "an oil painting of [trigger]",
        ],
    },
    RunPreset {
        name: "style",
        purpose: "A look, for any subject",
        rank: 32,
        learning_rate: 1e-4,
        flip: true,
        caption_dropout: 0.05,
        caption: "a picture",
        prompts: [
            "[trigger], a lighthouse on a cliff",
            "[trigger], a woman reading in a cafe",
            "[trigger], a bowl of fruit",
        ],
    },
    RunPreset {
        name: "object",
        purpose: "One thing, or a pet",
        rank: 8,
        learning_rate: 3e-4,
        flip: false,
        caption_dropout: 0.0,
        caption: "a photo of an object",
        prompts: [
            "a photo of [trigger] on a wooden table",
            "[trigger] in the snow",
            "a pencil drawing of [trigger]",
        ],
    },
];

impl RunPreset {
    /// Overrides a config's numbers, once its kind of run and its optimizer are settled. A run that
    /// `continues` a LoRA has that LoRA's rank.
    pub fn apply_numbers(&self, config: &mut TrainConfig, continues: bool) {
        if !config.full && !continues && config.adapter.from.is_none() {
            config.rank = self.rank;
        }
        // A full fine-tune and Prodigy have rates of another order.
        if config.default_learning_rate() == DEFAULT_LORA_LEARNING_RATE {
            config.learning_rate = self.learning_rate;
        }
        for pictures in config.folders.iter_mut().chain([&mut config.pictures]) {
            pictures.flip = self.flip;
            pictures.caption_dropout = self.caption_dropout;
        }
    }

    /// Gives a caption and sample prompts to a run that has none, and that reads text.
    pub fn apply_texts(&self, config: &mut TrainConfig) {
        if config.is_depth() {
            return;
        }
        config.caption.get_or_insert_with(|| self.caption.into());
        if !config.has_sample_prompts() {
            let without_trigger = |prompt: &str| {
                let subject = format!("the {}", self.name);
                prompt.trim_start_matches("[trigger], ").replace("[trigger]", &subject)
            };
            let spell = |prompt: &str| match config.trigger {
                Some(_) => prompt.to_owned(),
                None => without_trigger(prompt),
            };
            config.sample_prompts = self.prompts.map(spell).into();
        }
    }
}
