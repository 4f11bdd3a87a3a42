//! Which layers of a model have an adapter, and where its numbers lie in one flat list.

use std::ops::Range;

use super::full::FullWeights;
use super::module::{AdapterSpec, Module};
use super::parameter::Start;
use super::{FrozenNorms, LORA};
use crate::autograd::{Part, Slot, Structure, Weight};
use crate::config::{AdapterOptions, DoraAxis, Naming};
use crate::error::{Error, Result};

/// How a picture's pass drops parts of the LoRA: see [`lorakiln_shaders::dropout`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Dropout {
    /// A batch has one set of these.
    pub rates: [f32; 3],
    pub seed: u32,
}

/// The layout of what is trained: a LoRA, or else whole weights. A stage's part of a LoRA is
/// together, so it travels as one tensor.
#[derive(Clone, Default)]
pub struct Adapters {
    pub modules: Vec<Module>,
    pub full: FullWeights,
    stages: Vec<(Range<usize>, Vec<Option<Slot>>)>,
}

impl From<FullWeights> for Adapters {
    fn from(full: FullWeights) -> Self {
        Self { full, ..Self::default() }
    }
}

impl Adapters {
    /// Adapts each linear layer, convolution and norm for which `choose` has a spec.
    pub fn new<'a>(
        stages: impl IntoIterator<Item = &'a [Weight]>,
        mut choose: impl FnMut(&Weight) -> Option<AdapterSpec>,
    ) -> Self {
        let mut adapters = Self::default();
        for weights in stages {
            let mut groups: Vec<(AdapterSpec, Vec<Weight>)> = Vec::new();
            for weight in weights.iter().filter(|weight| weight.is_adaptable()) {
                let Some(spec) = choose(weight) else { continue };
                match groups.iter_mut().find(|(earlier, _)| {
                    (&earlier.name, earlier.rank, earlier.alpha)
                        == (&spec.name, spec.rank, spec.alpha)
                }) {
                    Some((_, layers)) => layers.push(weight.clone()),
                    None => groups.push((spec, vec![weight.clone()])),
                }
            }
            let start = adapters.len();
            let mut slots = vec![None; weights.len()];
            for (spec, layers) in groups {
                let module = Module::new(spec, layers, adapters.len());
                let number = adapters.modules.len();
                for (layer, slot) in module.layers.iter().zip(module.slots(number, start)) {
                    let index = weights.iter().position(|weight| weight == layer);
                    slots[index.expect("a module's layers are its stage's")] = Some(slot);
                }
                adapters.modules.push(module);
            }
            adapters.stages.push((start..adapters.len(), slots));
        }
        adapters
    }

    /// The values with which it changes nothing.
    pub fn first_values(&self, seed: u64, base: FrozenNorms) -> Vec<f32> {
        let mut values = vec![0.0; self.len()];
        for module in &self.modules {
            module.initialize(&mut values, seed, base);
        }
        values
    }

    /// The highest rank among its modules.
    pub fn max_rank(&self) -> usize {
        let ranked = self.modules.iter().filter(|module| module.has_rank());
        ranked.map(|module| module.spec.rank).max().unwrap_or(1)
    }

    /// Whether it has only LoRA's modules, with or without magnitudes, and changes of norms.
    pub fn is_lora(&self) -> bool {
        let mut kinds = self.modules.iter().map(|module| module.spec.kind);
        kinds.all(|kind| kind.update().is_none() || kind.name() == LORA.name())
    }

    /// Whether any of its modules is a DoRA's.
    pub fn has_magnitudes(&self) -> bool {
        self.modules.iter().any(|module| module.spec.structure.dora.is_some())
    }

    /// What people call it as a whole.
    pub fn name(&self) -> &'static str {
        super::name(self.modules.iter().map(|module| (module.spec.kind, module.spec.structure)))
    }

    /// Refuses the settings that its modules cannot honour.
    pub fn check(&self, options: &AdapterOptions) -> Result {
        let specs = || self.modules.iter().map(|module| &module.spec);
        let is_lora = |spec: &AdapterSpec| spec.kind.name() == LORA.name();
        let name = self.name();
        if options.naming == Naming::Diffusers
            && let Some(spec) =
                specs().find(|spec| !is_lora(spec) || spec.structure != Structure::default())
        {
            let what = match spec.structure {
                Structure { dora: Some(DoraAxis::Input), .. } => "DoRA along the input axis",
                Structure { tucker: true, .. } => "Tucker form",
                Structure { dora: Some(_), .. } => name,
                _ => spec.kind.name(),
            };
            return Err(Error::input(
                format!("diffusers' naming has no place for a {what}"),
                "leave --naming out",
            ));
        }
        let has_hidden_values = |spec: &AdapterSpec| is_lora(spec) && spec.structure.dora.is_none();
        let mut updates = specs().filter(|spec| spec.kind.update().is_some());
        if options.dropout > 0.0 && !updates.all(has_hidden_values) {
            return Err(Error::input(
                format!("a {name} has no dropout of hidden values"),
                "leave `adapter.dropout` out; `rank_dropout` and `module_dropout` work for it",
            ));
        }
        Ok(())
    }

    /// Whether it changes nothing, once its `values` are rounded as `stored` does.
    pub fn is_unmoved(&self, values: &[f32], stored: impl Fn(f32) -> f32) -> bool {
        let parameters = self.modules.iter().flat_map(Module::parameters);
        let zeros = parameters.filter(|(parameter, _)| parameter.start == Start::Zero);
        zeros.flat_map(|(_, range)| &values[range]).all(|value| stored(*value) == 0.0)
    }

    /// The same LoRA with its change to each weight multiplied, for drawing.
    pub fn at_strength(mut self, strength: f32) -> Self {
        for slot in self.stages.iter_mut().flat_map(|(_, slots)| slots).flatten() {
            *slot = slot.at_strength(strength);
        }
        self
    }

    /// Readies it for passes that drop parts of it.
    pub fn allow_dropout(&mut self) {
        let slots = self.stages.iter_mut().flat_map(|(_, slots)| slots).flatten();
        slots.for_each(|slot| slot.may_drop = true);
    }

    /// How many numbers are trained.
    pub fn len(&self) -> usize {
        self.modules
            .last()
            .and_then(|module| module.ranges.last())
            .map_or(self.full.len(), |range| range.end)
    }

    /// Where the text encoders' numbers start, if they have any. They follow the denoiser's.
    pub fn text_start(&self) -> Option<usize> {
        self.start_of(|part| part != Part::Denoiser)
    }

    pub fn start_of(&self, is_wanted: impl Fn(Part) -> bool) -> Option<usize> {
        let modules = self.modules.iter().map(|module| (module.part(), module.ranges[0].start));
        let whole = self.full.weights.iter().map(|(weight, range)| (weight.part, range.start));
        modules.chain(whole).find(|(part, _)| is_wanted(*part)).map(|(_, start)| start)
    }

    /// How many stages it was laid out for.
    pub fn stages(&self) -> usize {
        self.stages.len()
    }

    /// A stage's part of the flat list and the slot of each of its weights, if it has adapters.
    pub fn of_stage(&self, stage: usize) -> Option<(Range<usize>, &[Option<Slot>])> {
        let (range, slots) = self.stages.get(stage).filter(|(range, _)| !range.is_empty())?;
        Some((range.clone(), slots))
    }
}

/// A LoRA on the host, or a full fine-tune's master weights.
#[derive(Clone, Copy)]
pub struct Trainable<'a> {
    pub adapters: &'a Adapters,
    /// A dry run never looks at these.
    pub values: &'a [f32],
}
