//! What the tape knows of base LoRAs, which are part of the frozen model.

use lorakiln_shaders::matmul::Convolution;

use super::affine::Affine;
use super::pass::{Bindings, Pass, Var};
use super::slot::Slot;

/// A stage's share of the base LoRAs. Its numbers are one tensor in f32, which waits and travels
/// with the stage's weights.
pub struct Base {
    pub len: usize,
    /// For each LoRA in turn, where each weight's module lies in that tensor.
    pub slots: Vec<Vec<Option<Slot>>>,
    /// What they all add to a layer's result.
    pub change: fn(Affine, &Pass, Var, Option<Convolution>) -> Var,
}

impl Base {
    pub fn bytes(&self) -> usize {
        self.len * size_of::<f32>()
    }
}

impl<'a> Bindings<'a> {
    /// For each base LoRA that changes a weight, bindings that have it as their frozen adapter.
    pub fn base_loras(self, weight: usize) -> impl Iterator<Item = Self> {
        let all = self
            .base
            .into_iter()
            .flat_map(|(flat, base)| base.slots.iter().map(move |slots| (flat, 0, &slots[..])));
        all.filter(move |(_, _, slots)| slots[weight].is_some()).map(move |adapters| Self {
            adapters: Some(adapters),
            freezes_adapters: true,
            trains_weights: false,
            dropout: None,
            ..self
        })
    }

    pub fn has_base_lora(self, weight: usize) -> bool {
        self.base_loras(weight).next().is_some()
    }
}
