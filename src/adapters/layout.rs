//! Which layers of a model have an adapter, and where its numbers lie in one flat list.

use std::ops::Range;

use super::full::FullWeights;
use super::parameter::{LayerSize, Parameter, Side};
use super::{Adapter, ColumnNorms};
use crate::autograd::{Form, Part, Slot, Weight};

/// The adapter that a layer is to have.
#[derive(Clone)]
pub struct AdapterSpec {
    /// Layers of one stage with the same name share a module, as fused projections do.
    pub name: String,
    pub kind: &'static dyn Adapter,
    pub rank: usize,
    pub alpha: f32,
}

/// How a picture's pass drops parts of the LoRA: see [`lorakiln_shaders::dropout`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Dropout {
    /// A batch has one set of these.
    pub rates: [f32; 3],
    pub seed: u32,
}

/// One adapter, of one layer or of several that files fuse.
#[derive(Clone)]
pub struct Module {
    pub spec: AdapterSpec,
    pub layers: Vec<Weight>,
    /// Where each parameter lies in the flat list.
    ranges: Vec<Range<usize>>,
}

impl Module {
    /// Lays its parameters out one after another, from `start`.
    fn new(spec: AdapterSpec, layers: Vec<Weight>, mut start: usize) -> Self {
        let mut module = Self { spec, layers, ranges: Vec::new() };
        for parameter in module.spec.kind.parameters() {
            let end = start + module.shape(parameter).iter().product::<usize>();
            module.ranges.push(start..end);
            start = end;
        }
        module
    }

    pub fn part(&self) -> Part {
        self.layers[0].part
    }

    pub fn form(&self) -> Form {
        self.layers[0].form
    }

    pub fn outputs(&self) -> usize {
        self.layers.iter().map(|layer| layer.form.outputs()).sum()
    }

    /// Each parameter, and where it lies in the flat list.
    pub fn parameters(&self) -> impl Iterator<Item = (&'static Parameter, Range<usize>)> {
        self.spec.kind.parameters().iter().copied().zip(self.ranges.iter().cloned())
    }

    pub fn range(&self, wanted: &Parameter) -> Range<usize> {
        self.parameters()
            .find(|(parameter, _)| *parameter == wanted)
            .expect("its kind has this parameter")
            .1
    }

    /// A parameter's shape in files.
    pub fn shape(&self, parameter: &Parameter) -> Vec<usize> {
        let size = LayerSize {
            inputs: self.form().inputs(),
            outputs: self.outputs(),
            rank: self.spec.rank,
        };
        parameter.shape(self.form(), size)
    }

    /// A module for each of its layers, with the same numbers in the same places.
    pub fn split(&self) -> impl Iterator<Item = Self> {
        let mut first_row = 0;
        self.layers.iter().map(move |layer| {
            let rows = first_row..first_row + layer.form.outputs();
            first_row = rows.end;
            let share = |(parameter, range): (&Parameter, Range<usize>)| {
                let width = range.len() / self.outputs();
                match parameter.side {
                    Side::Output => {
                        range.start + rows.start * width..range.start + rows.end * width
                    }
                    Side::Input | Side::Gain => range,
                }
            };
            Self {
                spec: self.spec.clone(),
                layers: vec![layer.clone()],
                ranges: self.parameters().map(share).collect(),
            }
        })
    }

    /// Its place in a stage's part of the flat list, which begins at `offset`.
    fn slot(&self, number: usize, offset: usize) -> Slot {
        let AdapterSpec { kind, rank, alpha, .. } = self.spec;
        let mut starts = [0; Slot::MAX_PARAMETERS];
        for (place, range) in self.ranges.iter().enumerate() {
            starts[place] = range.start - offset;
        }
        Slot {
            maths: kind,
            module: number,
            starts,
            rank,
            scale: alpha / rank as f32,
            strength: 1.0,
        }
    }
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
    /// Adapts each linear layer and convolution for which `choose` has a spec.
    pub fn new<'a>(
        stages: impl IntoIterator<Item = &'a [Weight]>,
        mut choose: impl FnMut(&Weight) -> Option<AdapterSpec>,
    ) -> Self {
        let mut adapters = Self::default();
        for weights in stages {
            let mut groups: Vec<(AdapterSpec, Vec<Weight>)> = Vec::new();
            for weight in weights.iter().filter(|weight| !matches!(weight.form, Form::Vector(_))) {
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
                for share in module.split() {
                    let index = weights.iter().position(|weight| *weight == share.layers[0]);
                    slots[index.expect("a module's layers are its stage's")] =
                        Some(share.slot(adapters.modules.len(), start));
                }
                adapters.modules.push(module);
            }
            adapters.stages.push((start..adapters.len(), slots));
        }
        adapters
    }

    /// The values with which it changes nothing.
    pub fn first_values(&self, seed: u64, base: ColumnNorms) -> Vec<f32> {
        let mut values = vec![0.0; self.len()];
        for module in &self.modules {
            module.spec.kind.initialize(module, &mut values, seed, base);
        }
        values
    }

    /// The kind by which it is known as a whole.
    pub fn kind(&self) -> &'static dyn Adapter {
        super::overall(self.modules.iter().map(|module| module.spec.kind))
    }

    /// Whether it changes nothing, once its `values` are rounded as `stored` does.
    pub fn is_unmoved(&self, values: &[f32], stored: impl Fn(f32) -> f32) -> bool {
        let parameters = self.modules.iter().flat_map(Module::parameters);
        let outputs = parameters.filter(|(parameter, _)| parameter.side == Side::Output);
        outputs.flat_map(|(_, range)| &values[range]).all(|value| stored(*value) == 0.0)
    }

    /// The same LoRA with its change to each weight multiplied, for drawing.
    pub fn at_strength(mut self, strength: f32) -> Self {
        for slot in self.stages.iter_mut().flat_map(|(_, slots)| slots).flatten() {
            self.modules[slot.module].spec.kind.scale_change(slot, strength);
        }
        self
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
