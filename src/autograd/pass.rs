//! One run through one stage, and the values that flow in it.

use std::cell::RefCell;

use lorakiln_shaders::dropout::LoraDropout;
use lorakiln_shaders::{DType, Device, Tensor};

use super::bands::Bands;
use super::base::Base;
use super::slot::Slot;
use super::storage::Storage;
use super::tape::{Backward, Node, Recording, Step};

/// The size in bytes above which layers cut up their work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Limit {
    #[default]
    None,
    /// Row-wise work runs in chunks of rows.
    Chunks(usize),
    /// Larger pictures stay on the host and pass through the device in bands. For one picture at
    /// a time, without gradients or adapters.
    Bands(usize),
}

/// All that a stage is given to run with.
#[derive(Clone, Copy)]
pub struct Bindings<'a> {
    pub device: &'a Device,
    /// The type of the activations.
    pub dtype: DType,
    /// A tensor for each weight, and then the further runs of any that no one buffer holds.
    pub weights: &'a [Tensor],
    pub storage: &'a [Storage],
    /// The weight that each of those further runs belongs to.
    pub further_runs: &'a [usize],
    /// The flat tensor that holds the stage's adapters, where they start in it, and where each
    /// weight's lies from there.
    pub adapters: Option<(&'a Tensor, usize, &'a [Option<Slot>])>,
    /// Whether those adapters need no gradient.
    pub freezes_adapters: bool,
    /// The stage's share of any base LoRAs, and the tensor that holds it.
    pub base: Option<(&'a Tensor, &'a Base)>,
    /// Whether the weights themselves are trained.
    pub trains_weights: bool,
    pub limit: Limit,
    /// Each picture's seed, and the rates at which parts of the adapters are dropped.
    pub dropout: Option<(&'a Tensor, [f32; 3])>,
    /// In a chunk, its first row and the rows of the whole.
    pub chunk: Option<(usize, usize)>,
    /// The tokens that key-value caches hold already.
    pub cached_tokens: usize,
}

impl<'a> Bindings<'a> {
    /// In f32, with no weights and no adapters.
    pub fn empty(device: &'a Device) -> Self {
        Self {
            device,
            dtype: DType::F32,
            weights: &[],
            storage: &[],
            further_runs: &[],
            adapters: None,
            freezes_adapters: false,
            base: None,
            trains_weights: false,
            limit: Limit::None,
            dropout: None,
            chunk: None,
            cached_tokens: 0,
        }
    }

    /// The tensors that hold a weight, in the order of its rows.
    pub fn tensors_of(&self, weight: usize) -> Vec<Tensor> {
        let further = self.weights[self.storage.len()..].iter().zip(self.further_runs);
        let own = further.filter(|(_, owner)| **owner == weight).map(|(tensor, _)| tensor);
        [&self.weights[weight]].into_iter().chain(own).cloned().collect()
    }

    pub fn adapter(&self, weight: usize) -> Option<(&'a Tensor, Slot)> {
        self.adapters.and_then(|(flat, start, slots)| Some((flat, slots[weight]?.offset_by(start))))
    }

    /// An adapter's hidden values or their gradient, without what is dropped.
    pub fn with_dropout(&self, mut hidden: Tensor, slot: Slot) -> Tensor {
        if let Some((seeds, rates)) = self.dropout {
            let (first_row, rows) = self.chunk.unwrap_or((0, hidden.rows()));
            LoraDropout { seeds, module: slot.module as u32, rates, first_row, rows }
                .apply(&mut hidden);
        }
        hidden
    }

    /// A pass that keeps nothing.
    pub fn unrecorded(self) -> Pass<'a> {
        Pass { bound: self, steps: None }
    }

    /// Runs `forward` and keeps nothing.
    pub fn run(self, inputs: Vec<Tensor>, forward: impl FnOnce(&Pass, Vec<Var>) -> Var) -> Tensor {
        let pass = self.unrecorded();
        let inputs = inputs.into_iter().map(|input| pass.receive(input, None)).collect();
        match forward(&pass, inputs).value {
            Value::Whole(tensor) => tensor,
            Value::Bands(bands) => bands.settle(|_| ()),
        }
    }

    /// Runs `forward` so that it can be differentiated, by what is trained and by the inputs marked true.
    pub fn record(
        self,
        inputs: Vec<(Tensor, bool)>,
        forward: impl FnOnce(&Pass, Vec<Var>) -> Var,
    ) -> (Tensor, Recording) {
        let nodes: Vec<_> =
            inputs.iter().enumerate().map(|(node, (_, tracked))| tracked.then_some(node)).collect();
        let pass =
            Pass { bound: self, steps: Some(RefCell::new(inputs.iter().map(|_| None).collect())) };
        let inputs =
            inputs.into_iter().zip(&nodes).map(|((input, _), node)| pass.receive(input, *node));
        let (out, output) = forward(&pass, inputs.collect()).into_parts();
        let steps = pass.steps.unwrap_or_default().into_inner();
        (out, Recording { steps, inputs: nodes, output })
    }
}

/// A tensor within a stage.
#[derive(Clone)]
pub struct Var {
    value: Value,
    node: Option<Node>,
}

#[derive(Clone)]
enum Value {
    Whole(Tensor),
    Bands(Bands),
}

impl Var {
    pub fn shape(&self) -> &[usize] {
        match &self.value {
            Value::Whole(tensor) => tensor.shape(),
            Value::Bands(bands) => &bands.shape,
        }
    }

    /// The whole tensor on the device, and its place on the tape.
    pub fn into_parts(self) -> (Tensor, Option<Node>) {
        match self.value {
            Value::Whole(tensor) => (tensor, self.node),
            Value::Bands(bands) => (bands.gather(|_| ()), None),
        }
    }
}

impl From<Bands> for Var {
    fn from(bands: Bands) -> Self {
        Self { value: Value::Bands(bands), node: None }
    }
}

/// A forward pass through a stage.
pub struct Pass<'a> {
    pub bound: Bindings<'a>,
    steps: Option<RefCell<Vec<Option<Step>>>>,
}

impl Pass<'_> {
    /// Wraps a layer's result. Where it is `tracked` and the pass is recorded, `step` is kept.
    pub fn result(
        &self,
        out: Tensor,
        tracked: bool,
        step: impl FnOnce(Tensor, &mut Backward) + 'static,
    ) -> Var {
        let step = |mut grads: Vec<Option<Tensor>>, backward: &mut Backward| {
            step(grads.remove(0).expect("the one result has the gradient"), backward)
        };
        self.results(vec![out], tracked, step).remove(0)
    }

    /// The same for several results. `step` is taken if any of them has a gradient.
    pub fn results(
        &self,
        outs: Vec<Tensor>,
        tracked: bool,
        step: impl FnOnce(Vec<Option<Tensor>>, &mut Backward) + 'static,
    ) -> Vec<Var> {
        let mut nodes = self.steps.as_ref().filter(|_| tracked).map(|steps| {
            let mut steps = steps.borrow_mut();
            let nodes = steps.len()..steps.len() + outs.len();
            steps.resize_with(nodes.end - 1, || None);
            let results = nodes.clone();
            steps.push(Some(Box::new(move |backward| {
                let grads: Vec<_> = results.map(|node| backward.take(node)).collect();
                if grads.iter().any(Option::is_some) {
                    step(grads, backward)
                }
            })));
            nodes
        });
        let wrap =
            |out| Var { value: Value::Whole(out), node: nodes.as_mut().and_then(Iterator::next) };
        outs.into_iter().map(wrap).collect()
    }

    /// `x` as bands, if it is too large already or a result of `elements` elements would be.
    pub fn bands(&self, x: &Var, elements: usize) -> Option<Bands> {
        match (&x.value, self.bound.limit) {
            (Value::Bands(bands), _) => Some(bands.clone()),
            (Value::Whole(x), Limit::Bands(limit)) if elements * x.dtype().size() > limit => {
                Some(Bands::of(x.clone(), self.bound.device, limit))
            }
            _ => None,
        }
    }

    fn receive(&self, input: Tensor, node: Option<Node>) -> Var {
        match self.bound.limit {
            Limit::Bands(limit) if input.byte_size() > limit => {
                Bands::of(input, self.bound.device, limit).into()
            }
            _ => Var { value: Value::Whole(input.to(self.bound.device)), node },
        }
    }
}
