//! Which layers of a model have a LoRA, and where its numbers lie in one flat list.

use std::ops::Range;

use super::{Form, Part, Tuned, Weight};

/// The LoRA that a layer is to have.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    /// Layers of one stage with the same name share a module, as FLUX's fused projections do.
    pub name: String,
    pub rank: usize,
    pub alpha: f32,
    pub dora: bool,
}

/// How a picture's pass drops parts of the LoRA: see [`lorakiln_shaders::dropout`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Dropout {
    /// A batch has one set of these.
    pub rates: [f32; 3],
    pub seed: u32,
}

/// One LoRA: `alpha / rank * up * down` is added to its layers' weights, but never formed.
#[derive(Clone, Debug, PartialEq)]
pub struct Module {
    pub choice: Choice,
    /// They share `down`, and each has its run of `up`'s rows.
    pub layers: Vec<Weight>,
    /// [taps, rank, inputs], in the flat list.
    pub down: Range<usize>,
    /// [outputs, rank]
    pub up: Range<usize>,
    /// DoRA's length for each input's column of the adapted weight. It is empty without DoRA.
    pub magnitudes: Range<usize>,
}

impl Module {
    pub fn part(&self) -> Part {
        self.layers[0].part
    }

    pub fn form(&self) -> Form {
        self.layers[0].form
    }

    pub fn outputs(&self) -> usize {
        self.up.len() / self.choice.rank
    }

    /// Each layer, with its part of `up`.
    pub fn shares(&self) -> impl Iterator<Item = (&Weight, Range<usize>)> {
        self.layers.iter().scan(self.up.start, |next, layer| {
            let start = std::mem::replace(next, *next + layer.form.outputs() * self.choice.rank);
            Some((layer, start..*next))
        })
    }
}

/// A layer's place in its stage's part of the flat list.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    /// The number of its module.
    pub module: usize,
    pub down: usize,
    pub up: usize,
    pub magnitudes: Option<usize>,
    pub rank: usize,
    pub scale: f32,
    /// How much of a DoRA's change is applied. A plain LoRA has this in its `scale`.
    pub strength: f32,
}

impl Slot {
    /// Its place in a list where its stage's part begins at `start`.
    pub(super) fn from(self, start: usize) -> Self {
        let magnitudes = self.magnitudes.map(|at| start + at);
        Self { down: start + self.down, up: start + self.up, magnitudes, ..self }
    }
}

/// The layout of what is trained: a LoRA, or else whole weights. A stage's part of a LoRA is
/// together, so it travels as one tensor.
#[derive(Clone, Debug, Default)]
pub struct Adapters {
    pub modules: Vec<Module>,
    pub tuned: Tuned,
    stages: Vec<(Range<usize>, Vec<Option<Slot>>)>,
}

impl From<Tuned> for Adapters {
    fn from(tuned: Tuned) -> Self {
        Self { tuned, ..Self::default() }
    }
}

impl Adapters {
    /// Adapts each linear layer and convolution for which `choose` has a choice.
    pub fn new<'a>(
        stages: impl IntoIterator<Item = &'a [Weight]>,
        mut choose: impl FnMut(&Weight) -> Option<Choice>,
    ) -> Self {
        let mut adapters = Self::default();
        for weights in stages {
            let mut groups: Vec<(Choice, Vec<Weight>)> = Vec::new();
            for weight in weights.iter().filter(|weight| !matches!(weight.form, Form::Vector(_))) {
                let Some(choice) = choose(weight) else { continue };
                match groups.iter_mut().find(|(earlier, _)| *earlier == choice) {
                    Some((_, layers)) => layers.push(weight.clone()),
                    None => groups.push((choice, vec![weight.clone()])),
                }
            }
            let (start, mut slots) = (adapters.len(), vec![None; weights.len()]);
            for (choice, layers) in groups {
                let number = adapters.modules.len();
                let module = adapters.append(choice, layers);
                let Choice { rank, alpha, dora, .. } = module.choice;
                for (layer, up) in module.shares() {
                    let index = weights.iter().position(|weight| weight == layer);
                    slots[index.expect("a module's layers are its stage's")] = Some(Slot {
                        module: number,
                        down: module.down.start - start,
                        up: up.start - start,
                        magnitudes: dora.then_some(module.magnitudes.start - start),
                        rank,
                        scale: alpha / rank as f32,
                        strength: 1.0,
                    });
                }
            }
            adapters.stages.push((start..adapters.len(), slots));
        }
        adapters
    }

    fn append(&mut self, choice: Choice, layers: Vec<Weight>) -> &Module {
        let (form, outputs) = (layers[0].form, layers.iter().map(|layer| layer.form.outputs()));
        let down = self.len()..self.len() + form.taps() * choice.rank * form.inputs();
        let up = down.end..down.end + outputs.sum::<usize>() * choice.rank;
        let magnitudes = up.end..up.end + if choice.dora { form.inputs() } else { 0 };
        self.modules.push_mut(Module { choice, layers, down, up, magnitudes })
    }

    /// The same LoRA with its change to each weight multiplied, for drawing.
    pub fn at_strength(mut self, strength: f32) -> Self {
        for slot in self.stages.iter_mut().flat_map(|(_, slots)| slots).flatten() {
            *(if slot.magnitudes.is_some() { &mut slot.strength } else { &mut slot.scale }) *=
                strength;
        }
        self
    }

    /// How many numbers are trained.
    pub fn len(&self) -> usize {
        self.modules.last().map_or(self.tuned.len(), |module| module.magnitudes.end)
    }

    /// Where the text encoders' numbers start, if they have any. They follow the denoiser's.
    pub fn text_start(&self) -> Option<usize> {
        self.start_of(|part| part != Part::Denoiser)
    }

    pub fn start_of(&self, is_wanted: impl Fn(Part) -> bool) -> Option<usize> {
        let modules = self.modules.iter().map(|module| (module.part(), module.down.start));
        let whole = self.tuned.weights.iter().map(|(weight, range)| (weight.part, range.start));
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
