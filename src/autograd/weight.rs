//! How a stage declares its weights.

use std::cell::RefCell;
use std::fmt::Display;

/// Which of a checkpoint's networks a weight belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    /// A text encoder, by its place among the family's.
    Text(usize),
    Vae,
    Denoiser,
    /// A network that captions or compares pictures. No checkpoint has one.
    Vision,
}

/// A frozen weight, by its name in diffusers.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Weight {
    pub part: Part,
    pub name: String,
    pub form: Form,
}

impl Weight {
    /// The path of the layer whose matrix or kernel this is.
    pub fn layer(&self) -> &str {
        self.name.trim_end_matches(".weight")
    }

    pub fn is_bias(&self) -> bool {
        self.name.ends_with(".bias")
    }

    /// Whether an adapter can have a module for it. A bias changes with its norm, if at all.
    pub fn is_adaptable(&self) -> bool {
        !self.is_bias() && !matches!(self.form, Form::Table { .. })
    }

    /// Whether it is a norm's scale.
    pub fn is_norm(&self) -> bool {
        matches!(self.form, Form::Vector(_)) && !self.is_bias()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Form {
    /// A bias or a norm's scale. It is held in f32.
    Vector(usize),
    /// Learned rows, which no adapter changes. They are held in f32, as one vector.
    Table { rows: usize, width: usize },
    /// With `as_convolution`, files hold it, and LoRAs for it, as a 1 × 1 kernel.
    Matrix { outputs: usize, inputs: usize, as_convolution: bool },
    /// 3 × 3. Files hold it as [O, I, 3, 3], and devices as [9, O, I].
    Kernel { outputs: usize, inputs: usize },
}

impl Form {
    pub fn matrix(outputs: usize, inputs: usize) -> Self {
        Self::Matrix { outputs, inputs, as_convolution: false }
    }

    /// Whether it is held as one vector in f32, and no matmul reads it.
    pub fn is_flat(self) -> bool {
        matches!(self, Self::Vector(_) | Self::Table { .. })
    }

    pub fn outputs(self) -> usize {
        match self {
            Self::Vector(outputs) | Self::Matrix { outputs, .. } | Self::Kernel { outputs, .. } => {
                outputs
            }
            Self::Table { rows, width } => rows * width,
        }
    }

    pub fn inputs(self) -> usize {
        match self {
            Self::Vector(_) | Self::Table { .. } => 1,
            Self::Matrix { inputs, .. } | Self::Kernel { inputs, .. } => inputs,
        }
    }

    pub fn taps(self) -> usize {
        if matches!(self, Self::Kernel { .. }) { 9 } else { 1 }
    }

    pub fn count(self) -> usize {
        self.taps() * self.outputs() * self.inputs()
    }

    pub fn file_shape(self) -> Vec<usize> {
        match self {
            Self::Matrix { outputs, inputs, as_convolution: true } => vec![outputs, inputs, 1, 1],
            Self::Kernel { outputs, inputs } => vec![outputs, inputs, 3, 3],
            Self::Table { rows, width } => vec![rows, width],
            _ => self.device_shape(),
        }
    }

    pub fn device_shape(self) -> Vec<usize> {
        match self {
            Self::Vector(_) | Self::Table { .. } => vec![self.count()],
            Self::Matrix { outputs, inputs, .. } => vec![outputs, inputs],
            Self::Kernel { outputs, inputs } => vec![9, outputs, inputs],
        }
    }
}

/// A path among a model's weights, under which layers declare theirs.
pub struct Scope<'a> {
    part: Part,
    path: String,
    declared: &'a RefCell<Vec<Weight>>,
}

impl Scope<'_> {
    /// The result of `build`, and the weights that it declared under `path`.
    pub fn collect<R>(part: Part, path: &str, build: impl FnOnce(&Scope) -> R) -> (R, Vec<Weight>) {
        let declared = RefCell::default();
        let built = build(&Scope { part, path: path.into(), declared: &declared });
        (built, declared.into_inner())
    }

    pub fn at(&self, name: impl Display) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self { path: format!("{}{dot}{name}", self.path), ..*self }
    }

    /// The weight's number within its stage.
    pub fn declare(&self, name: &str, form: Form) -> usize {
        let mut declared = self.declared.borrow_mut();
        declared.push(Weight { part: self.part, name: self.at(name).path, form });
        declared.len() - 1
    }
}
