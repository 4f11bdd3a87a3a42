//! Which layers of a model have a LoRA, and where its numbers lie in one flat list.

use std::ops::Range;

use super::{Form, Weight};

/// The LoRA of one linear layer: `scale * up * down` is added to its weight, but never formed.
#[derive(Clone, Debug, PartialEq)]
pub struct Module {
    /// The layer's path in diffusers.
    pub layer: String,
    pub inputs: usize,
    pub outputs: usize,
    pub as_convolution: bool,
    pub rank: usize,
    pub alpha: f32,
    /// [rank, inputs], in the flat list.
    pub down: Range<usize>,
    /// [outputs, rank]
    pub up: Range<usize>,
}

/// A module's place in its stage's part of the flat list.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub down: usize,
    pub up: usize,
    pub rank: usize,
    pub scale: f32,
}

/// The layout of a model's LoRA. Each stage's numbers are together, so they travel as one tensor.
#[derive(Clone, Debug, Default)]
pub struct Adapters {
    pub modules: Vec<Module>,
    stages: Vec<(Range<usize>, Vec<Option<Slot>>)>,
}

impl Adapters {
    /// Adapts each linear layer for which `choose`, given its path, has a rank and an alpha.
    pub fn new<'a>(
        stages: impl IntoIterator<Item = &'a [Weight]>,
        mut choose: impl FnMut(&str) -> Option<(usize, f32)>,
    ) -> Self {
        let mut adapters = Self::default();
        for weights in stages {
            let start = adapters.len();
            let slots = weights.iter().map(|weight| {
                let Form::Matrix { outputs, inputs, as_convolution } = weight.form else {
                    return None;
                };
                let layer = weight.name.strip_suffix(".weight")?.to_owned();
                let (rank, alpha) = choose(&layer)?;
                let down = adapters.len()..adapters.len() + rank * inputs;
                let up = down.end..down.end + outputs * rank;
                let slot = Slot {
                    down: down.start - start,
                    up: up.start - start,
                    rank,
                    scale: alpha / rank as f32,
                };
                adapters.modules.push(Module {
                    layer,
                    inputs,
                    outputs,
                    as_convolution,
                    rank,
                    alpha,
                    down,
                    up,
                });
                Some(slot)
            });
            let slots = slots.collect();
            adapters.stages.push((start..adapters.len(), slots));
        }
        adapters
    }

    /// How many numbers the LoRA has.
    pub fn len(&self) -> usize {
        self.modules.last().map_or(0, |module| module.up.end)
    }

    /// A stage's part of the flat list and the slot of each of its weights, if it has adapters.
    pub fn of_stage(&self, stage: usize) -> Option<(Range<usize>, &[Option<Slot>])> {
        let (range, slots) = self.stages.get(stage).filter(|(range, _)| !range.is_empty())?;
        Some((range.clone(), slots))
    }
}
