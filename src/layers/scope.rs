//! How a stage declares its weights.

use std::cell::RefCell;
use std::fmt::Display;

/// A frozen weight, by its name in diffusers.
#[derive(Clone, Debug)]
pub struct Weight {
    pub name: String,
    pub form: Form,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// A bias or a norm's scale. It is held in f32.
    Vector(usize),
    /// With `as_convolution`, files hold it, and LoRAs for it, as a 1 × 1 kernel.
    Matrix { outputs: usize, inputs: usize, as_convolution: bool },
    /// 3 × 3. Files hold it as [O, I, 3, 3], and devices as [9, O, I].
    Kernel { outputs: usize, inputs: usize },
}

impl Form {
    pub fn file_shape(self) -> Vec<usize> {
        match self {
            Self::Matrix { outputs, inputs, as_convolution: true } => vec![outputs, inputs, 1, 1],
            Self::Kernel { outputs, inputs } => vec![outputs, inputs, 3, 3],
            _ => self.device_shape(),
        }
    }

    pub fn device_shape(self) -> Vec<usize> {
        match self {
            Self::Vector(len) => vec![len],
            Self::Matrix { outputs, inputs, .. } => vec![outputs, inputs],
            Self::Kernel { outputs, inputs } => vec![9, outputs, inputs],
        }
    }
}

/// A path among a model's weights, under which layers declare theirs.
pub struct Scope<'a> {
    path: String,
    declared: &'a RefCell<Vec<Weight>>,
}

impl Scope<'_> {
    /// The result of `build`, and the weights that it declared under `path`.
    pub fn collect<R>(path: &str, build: impl FnOnce(&Scope) -> R) -> (R, Vec<Weight>) {
        let declared = RefCell::default();
        let built = build(&Scope { path: path.into(), declared: &declared });
        (built, declared.into_inner())
    }

    pub fn at(&self, name: impl Display) -> Self {
        let dot = if self.path.is_empty() { "" } else { "." };
        Self { path: format!("{}{dot}{name}", self.path), declared: self.declared }
    }

    /// The weight's number within its stage.
    pub(super) fn declare(&self, name: &str, form: Form) -> usize {
        let mut declared = self.declared.borrow_mut();
        declared.push(Weight { name: self.at(name).path, form });
        declared.len() - 1
    }
}
