//! The settings of one picture.

use std::path::PathBuf;

use super::Hardware;

/// A picture to draw. Start from [`SampleConfig::new`] and change what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SampleConfig {
    /// A single-file checkpoint, a diffusers folder or a Hugging Face id.
    pub model: PathBuf,
    /// A LoRA in kohya's format.
    pub lora: Option<PathBuf>,
    /// What to draw.
    pub prompt: String,
    /// The PNG file to write.
    pub out: PathBuf,
    /// Width and height. `None` is the model's own square.
    pub size: Option<(usize, usize)>,
    /// Denoising steps.
    pub steps: usize,
    /// How hard the picture is pushed towards the prompt. `None` suits the model.
    pub guidance: Option<f32>,
    /// Decides the starting noise.
    pub seed: u64,
    /// Where to run.
    pub hardware: Hardware,
}

impl SampleConfig {
    pub(crate) const STEPS: usize = 20;

    /// A picture with the default settings.
    pub fn new(
        model: impl Into<PathBuf>,
        prompt: impl Into<String>,
        out: impl Into<PathBuf>,
    ) -> Self {
        let (model, prompt, out) = (model.into(), prompt.into(), out.into());
        Self {
            model,
            lora: None,
            prompt,
            out,
            size: None,
            steps: Self::STEPS,
            guidance: None,
            seed: 0,
            hardware: Hardware::default(),
        }
    }
}
