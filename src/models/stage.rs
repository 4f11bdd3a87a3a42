//! A model as a list of stages, each a function from earlier values to a new one.

use std::sync::Arc;

use crate::autograd::{Part, Pass, Scope, Var, Weight};
use crate::nn::Linear;

/// What a model's input or output is. B counts pictures.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// [1, H, W, 3]
    Pixels,
    /// [B, h, w, C], or [B, patches, values of a patch].
    Latents,
    /// The sinusoids of the timestep, [B, n].
    Time,
    /// The text's states, [B, tokens, C].
    Context,
    /// The pooled text embedding, [B, C].
    Pooled,
    /// A text encoder's embeddings, [texts, tokens, C].
    Embeddings(Part),
    /// An input that only one network has. That network says what it holds.
    Named(Part, &'static str),
}

impl Role {
    /// The text encoder whose input this is, if it is one's.
    pub fn text_encoder(self) -> Option<usize> {
        match self {
            Self::Embeddings(Part::Text(index)) | Self::Named(Part::Text(index), _) => Some(index),
            _ => None,
        }
    }
}

/// The number of a value. A model's inputs come first, then each stage's output in turn.
pub type Value = usize;

type Forward = Arc<dyn Fn(&Pass, Vec<Var>) -> Var + Send + Sync>;

#[derive(Clone)]
pub struct Stage {
    /// The path that its layers are under, if they share one.
    pub path: String,
    /// Its place among the stages that a LoRA may adapt, in whichever model it is.
    pub number: Option<usize>,
    pub inputs: Vec<Value>,
    pub weights: Vec<Weight>,
    pub forward: Forward,
}

#[derive(Clone)]
pub struct Model {
    /// Whose weights the next stage declares.
    pub part: Part,
    pub inputs: Vec<Role>,
    pub stages: Vec<Stage>,
    /// A model that is trained has one.
    pub outputs: Vec<(Role, Value)>,
}

impl Model {
    /// An empty model, and its inputs.
    pub fn new<const N: usize>(part: Part, inputs: [Role; N]) -> (Self, [Value; N]) {
        let model = Self { part, inputs: inputs.into(), stages: Vec::new(), outputs: Vec::new() };
        (model, std::array::from_fn(|value| value))
    }

    /// Appends a stage. `build` declares its layers under `path`, and `forward` runs them.
    pub fn stage<const N: usize, L: Send + Sync + 'static>(
        &mut self,
        path: &str,
        inputs: [Value; N],
        build: impl FnOnce(&Scope) -> L,
        forward: impl Fn(&L, &Pass, [Var; N]) -> Var + Send + Sync + 'static,
    ) -> Value {
        let (layers, weights) = Scope::collect(self.part, path, build);
        let forward = Arc::new(move |pass: &Pass, inputs: Vec<Var>| match inputs.try_into() {
            Ok(inputs) => forward(&layers, pass, inputs),
            Err(_) => unreachable!("a stage is given the inputs that it named"),
        });
        let path = path.into();
        let inputs = inputs.to_vec();
        self.stages.push(Stage { path, number: None, inputs, weights, forward });
        self.inputs.len() + self.stages.len() - 1
    }

    /// Appends a stage that is one linear layer, at `path`.
    pub fn linear(&mut self, path: &str, x: Value, build: impl FnOnce(Scope) -> Linear) -> Value {
        let (parent, name) = path.rsplit_once('.').unwrap_or(("", path));
        self.stage(parent, [x], |w| build(w.at(name)), |linear, pass, [x]| linear.forward(pass, x))
    }

    /// Appends a stage that puts the tokens of one value after those of another.
    pub fn chain(&mut self, parts: [Value; 2]) -> Value {
        self.stage("", parts, |_| (), |(), pass, parts| pass.chain(parts, 1))
    }

    /// Makes the last stage's value the output.
    pub fn giving(self, role: Role) -> Self {
        Self { outputs: vec![(role, self.inputs.len() + self.stages.len() - 1)], ..self }.pruned()
    }

    /// Without the inputs and stages that lead to no output.
    pub fn pruned(mut self) -> Self {
        let first = self.inputs.len();
        let mut needed = vec![false; first + self.stages.len()];
        for (_, value) in &self.outputs {
            needed[*value] = true;
        }
        for (index, stage) in self.stages.iter().enumerate().rev() {
            if needed[first + index] {
                for value in &stage.inputs {
                    needed[*value] = true;
                }
            }
        }

        let mut marks = needed.iter();
        self.inputs.retain(|_| marks.next() == Some(&true));
        self.stages.retain(|_| marks.next() == Some(&true));
        self.renumber(|value| needed[..value].iter().filter(|needed| **needed).count());
        self
    }

    /// `first` and then this model, whose inputs of `roles` are `first`'s outputs.
    pub fn after(mut self, mut first: Self, roles: &[Role]) -> Self {
        let inputs = self.inputs.clone();
        let before = first.inputs.len() + first.stages.len();
        first.renumber(|value| inputs.len() + value);
        self.renumber(|value| match inputs.get(value) {
            Some(role) => {
                let given =
                    first.outputs.iter().find(|(given, _)| given == role && roles.contains(role));
                given.map_or(value, |(_, given)| *given)
            }
            None => value + before,
        });
        self.inputs.extend(first.inputs);
        self.stages.splice(0..0, first.stages);
        self.pruned()
    }

    fn renumber(&mut self, new: impl Fn(Value) -> Value) {
        let uses = self.stages.iter_mut().flat_map(|stage| &mut stage.inputs);
        uses.chain(self.outputs.iter_mut().map(|(_, value)| value))
            .for_each(|value| *value = new(*value));
    }

    pub fn weights(&self) -> impl Iterator<Item = &Weight> {
        self.stages.iter().flat_map(|stage| &stage.weights)
    }
}
