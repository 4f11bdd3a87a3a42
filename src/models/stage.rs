//! A model as a list of stages, each a function from earlier values to a new one.

use crate::layers::{Adapters, Pass, Scope, Var, Weight};

/// Which of a checkpoint's networks a weight belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    Text,
    Vae,
    Unet,
}

/// The number of a value. A model's inputs come first, then each stage's output in turn.
pub type Value = usize;

type Forward = Box<dyn Fn(&Pass, Vec<Var>) -> Var + Send + Sync>;

pub struct Stage {
    pub inputs: Vec<Value>,
    pub weights: Vec<Weight>,
    pub forward: Forward,
}

/// The last stage's output is the model's.
pub struct Model {
    pub part: Part,
    pub inputs: usize,
    pub stages: Vec<Stage>,
    /// The attention head sizes that it uses, for the self-check.
    pub head_sizes: Vec<usize>,
}

impl Model {
    /// An empty model, and its inputs.
    pub(super) fn new<const N: usize>(
        part: Part,
        head_sizes: impl IntoIterator<Item = usize>,
    ) -> (Self, [Value; N]) {
        let model = Self {
            part,
            inputs: N,
            stages: Vec::new(),
            head_sizes: head_sizes.into_iter().collect(),
        };
        (model, std::array::from_fn(|value| value))
    }

    /// Appends a stage. `build` declares its layers under `path`, and returns its forward pass.
    pub(super) fn stage<const N: usize, L: Send + Sync + 'static>(
        &mut self,
        path: &str,
        inputs: [Value; N],
        build: impl FnOnce(&Scope) -> L,
        forward: impl Fn(&L, &Pass, [Var; N]) -> Var + Send + Sync + 'static,
    ) -> Value {
        let (layers, weights) = Scope::collect(path, build);
        let forward = Box::new(move |pass: &Pass, inputs: Vec<Var>| match inputs.try_into() {
            Ok(inputs) => forward(&layers, pass, inputs),
            Err(_) => unreachable!("a stage is given the inputs that it named"),
        });
        self.stages.push(Stage { inputs: inputs.to_vec(), weights, forward });
        self.inputs + self.stages.len() - 1
    }

    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        self.stages.iter().flat_map(|stage| &stage.weights)
    }

    /// Adapts each linear layer for which `choose`, given its path, has a rank and an alpha.
    pub fn adapters(&self, choose: impl FnMut(&str) -> Option<(usize, f32)>) -> Adapters {
        Adapters::new(self.stages.iter().map(|stage| &stage.weights[..]), choose)
    }
}
