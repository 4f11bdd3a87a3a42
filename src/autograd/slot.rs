//! What the tape knows of an adapter: where its parameters lie, and the trait for its maths.

use lorakiln_shaders::Tensor;
use lorakiln_shaders::matmul::{Convolution, Matrix};
use serde::{Deserialize, Serialize};

use super::affine::Affine;
use super::pass::{Bindings, Pass, Var};
use super::tape::Backward;
use crate::config::DoraAxis;

/// How a kind of adapter changes the result of its layer.
pub trait AdapterMaths: Sync {
    /// What people call this kind.
    fn name(&self) -> &'static str;

    /// Whether layers that share their input may be given to [`Self::forward`] together.
    fn shares_launches(&self, _: Structure) -> bool {
        false
    }

    /// The result of each adapted layer. Only a single layer may have a window or a residual.
    fn forward(
        &self,
        layers: &[Affine],
        pass: &Pass,
        x: Var,
        window: Option<Convolution>,
        residual: Option<Var>,
    ) -> Vec<Var>;
}

/// Which parameters a module has, beyond what its kind and its rank say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Structure {
    /// The axis of its magnitudes, if it has any.
    pub dora: Option<DoraAxis>,
    /// Whether a kernel's taps are in a core between two matrices.
    pub tucker: bool,
    /// For a LoKr.
    pub kronecker: Kronecker,
    /// For a norm: whether its bias changes too.
    pub has_bias: bool,
}

/// The two matrices of a Kronecker product.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Kronecker {
    /// The rows and columns of the first. The second's follow from the layer's.
    pub first: [usize; 2],
    /// For each, whether it is a low-rank product.
    pub is_product: [bool; 2],
}

/// An adapter's place in its stage's part of the flat list of trained values.
#[derive(Clone, Copy)]
pub struct Slot {
    pub maths: &'static dyn AdapterMaths,
    /// The number of its module.
    pub module: usize,
    /// Where each parameter starts, in the order in which its kind lists them.
    pub starts: [usize; Self::MAX_PARAMETERS],
    pub rank: usize,
    pub structure: Structure,
    /// The outputs of all the module's layers, and where this layer's start among them.
    pub outputs: usize,
    pub first_output: usize,
    /// Alpha divided by the rank.
    pub scale: f32,
    /// How much of its change is applied, for a DoRA, which cannot put this in `scale`.
    pub strength: f32,
    /// Whether training drops parts of it. Every pass then takes the same memory and the same
    /// kernels, whether it drops anything or not, as a dry run does not.
    pub may_drop: bool,
}

impl Slot {
    pub const MAX_PARAMETERS: usize = 7;

    /// Its place in a list where its stage's part begins at `offset`.
    pub fn offset_by(self, offset: usize) -> Self {
        Self { starts: self.starts.map(|start| offset + start), ..self }
    }

    /// With its change to the weight multiplied.
    pub fn at_strength(self, strength: f32) -> Self {
        match self.structure.dora {
            Some(_) => Self { strength: self.strength * strength, ..self },
            None => Self { scale: self.scale * strength, ..self },
        }
    }
}

/// A low-rank branch beside a frozen weight. The weight's own matmul computes its second half, in
/// both passes, so that it costs no further sweep over the result.
pub trait LowRankBranch {
    /// The hidden values of each layer, [..., rank], in f32.
    fn hidden(
        &self,
        layers: &[Affine],
        x: &Tensor,
        window: Option<Convolution>,
        bound: Bindings,
    ) -> Vec<Tensor>;

    /// The matrix that makes the hidden values, [taps × rank, I], and that which takes them to the
    /// result, [O, rank].
    fn factors<'a>(&self, layer: Affine, bound: Bindings<'a>) -> (Matrix<'a>, Matrix<'a>);

    /// Adds to the gradients of the factors. Returns those of the hidden values, laid out by tap.
    fn backward(
        &self,
        layers: &mut [Reached],
        x: &Tensor,
        window: Option<Convolution>,
        backward: &mut Backward,
    ) -> Vec<Tensor>;
}

/// A layer whose result has a gradient.
pub struct Reached {
    pub layer: Affine,
    pub grad: Tensor,
    /// Its branch's hidden values, which the branch frees once it has used them.
    pub hidden: Option<Tensor>,
}
