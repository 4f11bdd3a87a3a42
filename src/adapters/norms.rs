//! What is added to a norm's weight and bias, as with LyCORIS's `train_norm`. `nn/norm.rs` adds it.

use lorakiln_shaders::matmul::Convolution;

use super::parameter::{Parameter, Side, Start, Taps};
use super::update::Update;
use super::{Adapter, Shapes};
use crate::autograd::{AdapterMaths, Affine, Pass, Structure, Var};

/// The second ending is that of tools which extract a LoRA from two models.
static WEIGHT: Parameter = Parameter {
    name: "change of the weight",
    side: Side::Gain,
    endings: &[".w_norm", ".diff"],
    matrix: |size| [size.outputs, 1],
    taps: Taps::None,
    start: Start::Zero,
};

static BIAS: Parameter =
    Parameter { name: "change of the bias", endings: &[".b_norm", ".diff_b"], ..WEIGHT };

pub struct Norms;

impl Adapter for Norms {
    fn all_parameters(&self) -> Vec<&'static Parameter> {
        vec![&WEIGHT, &BIAS]
    }

    fn parameters(&self, structure: Structure) -> Vec<&'static Parameter> {
        if structure.has_bias { vec![&WEIGHT, &BIAS] } else { vec![&WEIGHT] }
    }

    fn recognize(&self, shapes: Shapes) -> Option<(usize, Structure)> {
        let structure = Structure { has_bias: shapes(&BIAS).is_some(), ..Structure::default() };
        shapes(&WEIGHT).map(|_| (1, structure))
    }

    fn has_rank(&self, _: Structure) -> bool {
        false
    }

    fn lycoris_name(&self) -> &'static str {
        "norm"
    }

    fn update(&self) -> Option<&'static dyn Update> {
        None
    }
}

impl AdapterMaths for Norms {
    fn name(&self) -> &'static str {
        "change of norms"
    }

    fn forward(
        &self,
        _: &[Affine],
        _: &Pass,
        _: Var,
        _: Option<Convolution>,
        _: Option<Var>,
    ) -> Vec<Var> {
        unreachable!("only norms have this kind")
    }
}
