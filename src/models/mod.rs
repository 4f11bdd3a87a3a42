//! The networks, each a list of stages. They are maths only, and sized by their configs.

mod architecture;
mod clip;
mod embedding;
mod flux;
mod resnet;
mod schedule;
mod stage;
mod t5;
mod text;
mod tiny;
mod transformer;
mod unet;
mod vae;

pub use architecture::{Architecture, Denoiser, Family};
pub use clip::ClipConfig;
pub use embedding::sinusoids;
pub use flux::FluxConfig;
pub use schedule::{Objective, Schedule, Spacing};
pub use stage::{Model, Role, Stage};
pub use t5::T5Config;
pub use text::{TextConfig, Tokens};
pub use unet::UnetConfig;
pub use vae::VaeConfig;

use crate::layers::{Adapters, Choice, Part, Tuned, Weight};

/// The networks of one checkpoint.
pub struct Models {
    pub text: Model,
    pub encoder: Model,
    pub decoder: Model,
    pub denoiser: Model,
    /// CLIP and then the denoiser, for a step that trains both.
    pub joint: Model,
    /// `text` with the layers that it has no use for. LoRA files adapt those too.
    whole_text: Model,
    tables: Vec<Weight>,
}

impl Models {
    pub fn new(architecture: &Architecture) -> Self {
        let Architecture { family, text, vae, .. } = architecture;
        let mut whole_text = text.model(*family);
        let (mut denoiser, from_clip) = match &architecture.denoiser {
            Denoiser::Unet(unet) => (unet.model(), &[Role::Context, Role::Pooled][..]),
            Denoiser::Flux(flux) => {
                let masked = text.t5.as_ref().is_some_and(|t5| t5.masked);
                (flux.model(text.context()[0], masked), &[Role::Pooled][..])
            }
        };
        for (number, stage) in denoiser.stages.iter_mut().chain(&mut whole_text.stages).enumerate()
        {
            stage.number = Some(number);
        }
        Self {
            text: whole_text.clone().pruned(),
            encoder: vae.encoder(),
            decoder: vae.decoder(),
            joint: denoiser.clone().after(whole_text.clone(), from_clip),
            denoiser,
            whole_text,
            tables: text.tables(),
        }
    }

    /// Between them they have each stage once.
    pub fn all(&self) -> [&Model; 4] {
        [&self.whole_text, &self.encoder, &self.decoder, &self.denoiser]
    }

    /// All that a checkpoint must hold.
    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        self.all().into_iter().flat_map(Model::weights).chain(&self.tables)
    }

    /// Trains every weight that a step uses in the networks that are wanted, the denoiser's first.
    pub fn tuned(&self, is_wanted: impl Fn(Part) -> bool, is_narrow: bool) -> Adapters {
        let parts = [Part::Denoiser, Part::Clip(0), Part::Clip(1)];
        let of_part = |part: Part| {
            self.tables.iter().chain(self.joint.weights()).filter(move |weight| weight.part == part)
        };
        let weights = parts.into_iter().filter(|part| is_wanted(*part)).flat_map(of_part);
        Tuned::new(weights.cloned(), is_narrow).into()
    }

    /// Adapts each layer of the denoiser and the text encoders for which `choose` has a choice.
    pub fn adapters(&self, choose: impl FnMut(&Weight) -> Option<Choice>) -> Adapters {
        let stages = self.denoiser.stages.iter().chain(&self.whole_text.stages);
        Adapters::new(stages.map(|stage| &stage.weights[..]), choose)
    }
}
