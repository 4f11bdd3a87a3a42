//! A checkpoint's networks as lists of stages, and the layouts of what can be trained in them.

use super::architecture::Architecture;
use crate::adapters::{AdapterSpec, Adapters, FullWeights};
use crate::autograd::{Part, Weight};
use crate::models::{Model, Role};

pub struct Models {
    pub text: Model,
    pub encoder: Model,
    pub decoder: Model,
    pub denoiser: Model,
    /// The trainable text encoders and then the denoiser, for a step that trains both.
    pub joint: Model,
    /// `text` with the layers that it has no use for. LoRA files adapt those too.
    whole_text: Model,
    /// The text encoders' weights that no stage holds.
    pub tables: Vec<Weight>,
    /// The networks that a step can train, the denoiser first.
    trainable: Vec<Part>,
}

impl Models {
    pub fn new(Architecture { networks, vae, .. }: &Architecture) -> Self {
        let mut whole_text = networks.text_model();
        let mut denoiser = networks.denoiser();
        for (number, stage) in denoiser.stages.iter_mut().chain(&mut whole_text.stages).enumerate()
        {
            stage.number = Some(number);
        }
        let joined: &[_] = match networks.context_encoder().is_trainable() {
            true => &[Role::Context, Role::Pooled],
            false => &[Role::Pooled],
        };
        let encoders = networks.text_encoders();
        let trainable = (0..encoders.len()).filter(|index| encoders[*index].is_trainable());
        Self {
            text: whole_text.clone().pruned(),
            encoder: vae.encoder(),
            decoder: vae.decoder(),
            joint: denoiser.clone().after(whole_text.clone(), joined),
            denoiser,
            whole_text,
            tables: encoders.iter().flat_map(|encoder| encoder.tables()).collect(),
            trainable: [Part::Denoiser].into_iter().chain(trainable.map(Part::Text)).collect(),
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

    pub fn is_trainable(&self, part: Part) -> bool {
        self.trainable.contains(&part)
    }

    /// Trains every weight that a step uses in the networks that are wanted, the denoiser's first.
    pub fn full(&self, is_wanted: impl Fn(Part) -> bool, is_bf16: bool) -> Adapters {
        let of_part = |part: Part| {
            self.tables.iter().chain(self.joint.weights()).filter(move |weight| weight.part == part)
        };
        let weights =
            self.trainable.iter().copied().filter(|part| is_wanted(*part)).flat_map(of_part);
        FullWeights::new(weights.cloned(), is_bf16).into()
    }

    /// Adapts each layer of the denoiser and the text encoders for which `choose` has a spec.
    pub fn adapters(&self, choose: impl FnMut(&Weight) -> Option<AdapterSpec>) -> Adapters {
        Adapters::new(self.adaptable(), choose)
    }

    /// The weights of each of their stages.
    pub fn adaptable(&self) -> impl Iterator<Item = &[Weight]> {
        let stages = self.denoiser.stages.iter().chain(&self.whole_text.stages);
        stages.map(|stage| &stage.weights[..])
    }
}
