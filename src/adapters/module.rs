//! One module of an adapter: its layers, and where its parameters lie in the flat list.

use std::ops::Range;

use lorakiln_shaders::{DType, Device, Tensor};

use super::parameter::{LayerSize, Parameter, Side, Start};
use super::update::Factors;
use super::{Adapter, FrozenNorms};
use crate::autograd::{Affine, Bindings, Form, Part, Pass, Slot, Structure, Weight};
use crate::config::DoraAxis;
use crate::random;

/// The adapter that a layer is to have.
#[derive(Clone)]
pub struct AdapterSpec {
    /// Layers of one stage with the same name share a module, as fused projections do.
    pub name: String,
    pub kind: &'static dyn Adapter,
    pub structure: Structure,
    pub rank: usize,
    pub alpha: f32,
}

/// One adapter, of one layer or of several that files fuse.
#[derive(Clone)]
pub struct Module {
    pub spec: AdapterSpec,
    pub layers: Vec<Weight>,
    /// What its learning rate is multiplied by.
    pub rate: f32,
    /// Where each parameter lies in the flat list.
    pub(super) ranges: Vec<Range<usize>>,
}

impl Module {
    /// Lays its parameters out one after another, from `start`.
    pub fn new(spec: AdapterSpec, layers: Vec<Weight>, mut start: usize) -> Self {
        let mut module = Self { spec, layers, rate: 1.0, ranges: Vec::new() };
        for parameter in super::parameters(module.spec.kind, module.spec.structure) {
            let end = start + module.shape(parameter).iter().product::<usize>();
            module.ranges.push(start..end);
            start = end;
        }
        module
    }

    /// The same module in a list of only its own numbers.
    pub fn alone(&self) -> Self {
        Self::new(self.spec.clone(), self.layers.clone(), 0)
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

    /// Where all its numbers lie in the flat list.
    pub fn range(&self) -> Range<usize> {
        self.ranges[0].start..self.ranges[self.ranges.len() - 1].end
    }

    /// Each parameter, and where it lies in the flat list.
    pub fn parameters(&self) -> impl Iterator<Item = (&'static Parameter, Range<usize>)> {
        super::parameters(self.spec.kind, self.spec.structure)
            .into_iter()
            .zip(self.ranges.iter().cloned())
    }

    pub fn size(&self) -> LayerSize {
        let AdapterSpec { rank, structure, .. } = self.spec;
        LayerSize { inputs: self.form().inputs(), outputs: self.outputs(), rank, structure }
    }

    /// A parameter's shape in files.
    pub fn shape(&self, parameter: &Parameter) -> Vec<usize> {
        parameter.shape(self.form(), self.size())
    }

    /// Whether its rank and its alpha mean anything. Whole matrices and norms have neither.
    pub fn has_rank(&self) -> bool {
        self.spec.kind.has_rank(self.spec.structure)
    }

    /// A module for each of its layers, with the same numbers in the same places. Each is a module
    /// in its own right only if the kind [splits](Adapter::splits).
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
                    Side::Input | Side::Inner | Side::Gain => range,
                }
            };
            Self {
                spec: self.spec.clone(),
                layers: vec![layer.clone()],
                rate: self.rate,
                ranges: self.parameters().map(share).collect(),
            }
        })
    }

    /// Multiplies ΔW by `ratio`, by scaling each of its factors in the flat list alike.
    pub fn scale_change(&self, values: &mut [f32], ratio: f32) {
        let factors = || self.parameters().filter(|(parameter, _)| !parameter.is_magnitudes());
        let ratio = ratio.powf(1.0 / factors().count() as f32);
        for (_, range) in factors() {
            values[range].iter_mut().for_each(|value| *value *= ratio);
        }
    }

    /// Gives it another positive alpha, with numbers that keep its change as it is.
    pub fn set_alpha(&mut self, values: &mut [f32], alpha: f32) {
        if self.has_rank() && alpha > 0.0 && self.spec.alpha > 0.0 {
            self.scale_change(values, self.spec.alpha / alpha);
            self.spec.alpha = alpha;
        }
    }

    /// The Frobenius norm of ΔW, if it changes a matrix or a kernel.
    pub fn norm(&self, values: &[f32]) -> Option<f32> {
        let of = |factors: Factors, pass: &Pass| factors.kind.squared_norm(factors, pass);
        Some(self.with_factors(&values[self.range()], of)?.max(0.0).sqrt())
    }

    /// The axis and the numbers of its magnitudes, among its own `values`.
    pub fn magnitudes<'a>(&self, values: &'a [f32]) -> Option<(DoraAxis, &'a [f32])> {
        Some((self.spec.structure.dora?, &values[values.len() - self.ranges.last()?.len()..]))
    }

    /// Runs `read` on the CPU, on its own `values` as those of one layer with all its outputs.
    pub(super) fn with_factors<R>(
        &self,
        values: &[f32],
        read: impl FnOnce(Factors, &Pass) -> R,
    ) -> Option<R> {
        let kind = self.spec.kind.update()?;
        let form = match self.form() {
            Form::Matrix { inputs, .. } => Form::matrix(self.outputs(), inputs),
            kernel => kernel,
        };
        let factors = Factors { kind, layer: Affine { weight: 0, bias: None, form, wide: false } };
        let range = self.range();
        let device = Device::cpu();
        let flat = Tensor::from_values(&device, &[range.len()], DType::F32, values);
        let bound = Bindings {
            adapters: Some((&flat, 0, &[Some(self.slot(0, range.start))])),
            ..Bindings::empty(&device)
        };
        Some(read(factors, &bound.unrecorded()))
    }

    /// Gives it, in a flat list of zeros, the values with which it changes nothing.
    pub(super) fn initialize(&self, values: &mut [f32], seed: u64, base: FrozenNorms) {
        for (place, (parameter, range)) in self.parameters().enumerate() {
            let place = if place == 0 { &[][..] } else { &[place] };
            let generator = &mut random::generator(seed, self.layers[0].layer(), place);
            let fan_in = range.len() / self.shape(parameter)[0];
            let first = match parameter.start {
                Start::Zero => continue,
                Start::Uniform => {
                    random::uniform(generator, range.len(), (fan_in as f32).sqrt().recip())
                }
                Start::Normal(deviation) => {
                    random::normal(generator, range.len()).iter().map(|x| deviation * x).collect()
                }
                Start::Norms(axis) => {
                    self.layers.iter().flat_map(|layer| base(layer, axis)).collect()
                }
            };
            values[range].copy_from_slice(&first);
        }
    }

    /// Each layer's place in a part of the flat list that begins at `offset`.
    pub fn slots(&self, number: usize, offset: usize) -> impl Iterator<Item = Slot> {
        let mut next_output = 0;
        self.split().map(move |share| {
            let first_output = next_output;
            next_output += share.outputs();
            Slot { outputs: self.outputs(), first_output, ..share.slot(number, offset) }
        })
    }

    fn slot(&self, number: usize, offset: usize) -> Slot {
        let AdapterSpec { kind, structure, rank, alpha, .. } = self.spec;
        let mut starts = [0; Slot::MAX_PARAMETERS];
        for (place, range) in self.ranges.iter().enumerate() {
            starts[place] = range.start - offset;
        }
        Slot {
            maths: kind,
            module: number,
            starts,
            rank,
            structure,
            outputs: self.outputs(),
            first_output: 0,
            scale: if self.has_rank() { alpha / rank as f32 } else { 1.0 },
            strength: 1.0,
            may_drop: false,
        }
    }
}
