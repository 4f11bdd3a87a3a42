//! The flags of a model, and what the flags of several commands share.

use std::path::PathBuf;

use clap::Args;

use super::args::word;
use crate::config::{ModelOptions, Prediction, Quantize};
use crate::error::{Error, Result};
use crate::event::Event;

#[derive(Args, Clone, Default, PartialEq)]
pub struct Model {
    /// A checkpoint (.safetensors, .ckpt or GGUF), a diffusers folder, or a Hugging Face id with any @REVISION
    #[arg(long)]
    model: Option<PathBuf>,
    /// A VAE in place of the model's own
    #[arg(long, help_heading = "Model", value_name = "FILE")]
    vae: Option<PathBuf>,
    /// FLUX's CLIP text encoder
    #[arg(long, help_heading = "Model", value_name = "FILE")]
    clip_l: Option<PathBuf>,
    /// The T5 text encoder of FLUX or Chroma
    #[arg(long, help_heading = "Model", value_name = "FILE")]
    t5: Option<PathBuf>,
    /// T5's tokenizer.json [default: the model's own, or else it is fetched once]
    #[arg(long, help_heading = "Model", value_name = "FILE")]
    t5_tokenizer: Option<PathBuf>,
    /// The Qwen3 text encoder of Z-Image, FLUX.2 klein, Krea 2 or Anima
    #[arg(long, help_heading = "Model", value_name = "FILE")]
    text_encoder: Option<PathBuf>,
    /// The folder of Qwen's tokenizer [default: the model's own, or else it is fetched once]
    #[arg(long, help_heading = "Model", value_name = "DIR")]
    tokenizer: Option<PathBuf>,
    /// Whether it is a Turbo or other distilled model [default: what its index or its name says]
    #[arg(long, help_heading = "Model", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    distilled: Option<bool>,
    /// Keep T5 and FLUX from attending to padding
    #[arg(long, help_heading = "Model")]
    t5_mask: bool,
    /// What the model predicts [default: what its files say]
    #[arg(long, help_heading = "Model", value_parser = word::<Prediction>(&["epsilon", "v"]))]
    prediction: Option<Prediction>,
    /// Whether its last timestep is pure noise [default: what its files say]
    #[arg(long, help_heading = "Model", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    zero_snr: Option<bool>,
    /// For SD1 and SD2, take CLIP's Nth layer from the end [default: 1]
    #[arg(long, help_heading = "Model", value_name = "N")]
    clip_skip: Option<usize>,
    /// The tokens of a text that count: 75, 150 or 225 for SD and SDXL, and up to 512 for the others
    #[arg(long, help_heading = "Model", value_name = "N")]
    max_tokens: Option<usize>,
    /// Pack the frozen transformers while loading; it changes the result a little
    #[arg(long, help_heading = "Model", value_parser = word::<Quantize>(&["int8", "nf4"]))]
    quantize: Option<Quantize>,
}

impl Model {
    pub fn is_named(&self) -> bool {
        self.model.is_some()
    }

    /// Overrides what a config says.
    pub fn apply(self, model: &mut PathBuf, options: &mut ModelOptions, report: &dyn Fn(Event)) {
        let parts = [
            (&mut options.vae, self.vae),
            (&mut options.clip_l, self.clip_l),
            (&mut options.t5, self.t5),
            (&mut options.text_encoder, self.text_encoder),
        ];
        for (configured, given) in parts {
            // The config may have come from another computer, with the model that --model replaces.
            let is_gone = |path: &mut PathBuf| {
                self.model.is_some()
                    && given.is_none()
                    && path.extension().is_some()
                    && !path.exists()
            };
            if let Some(path) = configured.take_if(is_gone) {
                report(Event::notice(format!(
                    "the config's `{}` does not exist, so that part comes from --model",
                    path.display()
                )));
            }
            over(configured, given);
        }

        over(model, self.model);
        over(&mut options.t5_tokenizer, self.t5_tokenizer);
        over(&mut options.tokenizer, self.tokenizer);
        over(&mut options.distilled, self.distilled);
        over(&mut options.prediction, self.prediction);
        over(&mut options.zero_snr, self.zero_snr);
        over(&mut options.clip_skip, self.clip_skip);
        over(&mut options.max_tokens, self.max_tokens);
        over(&mut options.quantize, self.quantize);
        options.t5_mask |= self.t5_mask;
    }

    /// For a command that has no config.
    pub fn into_parts(self) -> Result<(PathBuf, ModelOptions)> {
        if self.model.is_none() {
            return Err(Error::input("no model is named", "add --model"));
        }
        let mut model = PathBuf::new();
        let mut options = ModelOptions::default();
        self.apply(&mut model, &mut options, &|_| ());
        Ok((model, options))
    }
}

/// Changes a setting if its flag was given.
pub fn over<T, S: From<T>>(setting: &mut S, flag: Option<T>) {
    if let Some(value) = flag {
        *setting = value.into();
    }
}

pub fn sides(text: &str) -> Result<(usize, usize), &'static str> {
    let (width, height) = text.split_once(['x', 'X', '×', ',']).unwrap_or((text, text));
    match (width.parse(), height.parse()) {
        (Ok(width), Ok(height)) => Ok((width, height)),
        _ => Err("give width and height in pixels, such as 512x768"),
    }
}
