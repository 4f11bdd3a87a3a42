//! LoRA (Hu et al., 2021): `alpha / rank * up * down` is added to a layer's weight, but never formed.

use std::ops::Range;

use lorakiln_shaders::matmul::{self, Convolution, Matmul, Matrix};
use lorakiln_shaders::{DType, Tensor, layout};

use super::adapted::Adapted;
use super::parameter::{Parameter, Side, Start, Taps};
use super::update::{Factors, LowRank, Update, through_core};
use super::{Adapter, Shapes};
use crate::autograd::{
    AdapterMaths, Affine, Backward, Bindings, LowRankBranch, Pass, Reached, Slot, Structure, Var,
};

pub static DOWN: Parameter = Parameter {
    name: "down matrix",
    side: Side::Input,
    endings: &[
        ".lora_down.weight",
        ".lora_A.weight",
        ".lora_A.default.weight",
        ".lora.down.weight",
        "_lora.down.weight",
        ".lora_linear_layer.down.weight",
    ],
    matrix: |size| [size.rank, size.inputs],
    taps: Taps::Kernel,
    start: Start::Uniform,
};

static TUCKER_DOWN: Parameter = Parameter { taps: Taps::One, ..DOWN };

static MID: Parameter = Parameter {
    name: "middle kernel",
    side: Side::Inner,
    endings: &[".lora_mid.weight"],
    matrix: |size| [size.rank; 2],
    taps: Taps::Kernel,
    start: Start::Uniform,
};

pub static UP: Parameter = Parameter {
    name: "up matrix",
    side: Side::Output,
    endings: &[
        ".lora_up.weight",
        ".lora_B.weight",
        ".lora_B.default.weight",
        ".lora.up.weight",
        "_lora.up.weight",
        ".lora_linear_layer.up.weight",
    ],
    matrix: |size| [size.outputs, size.rank],
    taps: Taps::One,
    start: Start::Zero,
};

pub struct Lora;

impl Adapter for Lora {
    fn all_parameters(&self) -> Vec<&'static Parameter> {
        vec![&DOWN, &UP, &MID]
    }

    fn parameters(&self, structure: Structure) -> Vec<&'static Parameter> {
        if structure.tucker { vec![&TUCKER_DOWN, &UP, &MID] } else { vec![&DOWN, &UP] }
    }

    fn recognize(&self, shapes: Shapes) -> Option<(usize, Structure)> {
        let rank = shapes(&DOWN).and_then(<[_]>::first).or_else(|| shapes(&UP)?.get(1))?;
        Some((*rank, Structure { tucker: shapes(&MID).is_some(), ..Structure::default() }))
    }

    fn lycoris_name(&self) -> &'static str {
        "locon"
    }

    fn update(&self) -> Option<&'static dyn Update> {
        Some(&Self)
    }
}

impl AdapterMaths for Lora {
    fn name(&self) -> &'static str {
        "LoRA"
    }

    fn shares_launches(&self, structure: Structure) -> bool {
        structure == Structure::default()
    }

    fn forward(
        &self,
        layers: &[Affine],
        pass: &Pass,
        x: Var,
        window: Option<Convolution>,
        residual: Option<Var>,
    ) -> Vec<Var> {
        let layer = layers[0];
        let structure = adapter(layer, pass.bound).1.structure;
        if structure == Structure::default() {
            return Affine::with_branch(layers, Some(&Self), pass, x, window, residual);
        }
        let branch = (!structure.tucker).then_some(&Self as &dyn LowRankBranch);
        let adapted = Adapted { factors: Factors { kind: &Self, layer }, window, branch };
        vec![adapted.forward(pass, x, residual)]
    }
}

impl Update for Lora {
    fn apply(
        &self,
        factors: Factors,
        pass: &Pass,
        x: Var,
        window: Option<Convolution>,
        dtype: DType,
    ) -> Var {
        low_rank(factors).apply(pass, x, window, dtype)
    }

    fn form_rows(&self, factors: Factors, pass: &Pass, rows: Range<usize>) -> Var {
        low_rank(factors).form_rows(pass, rows)
    }

    fn as_low_rank(&self, factors: Factors, _: &Pass) -> Option<LowRank> {
        Some(low_rank(factors))
    }
}

fn low_rank(factors: Factors) -> LowRank {
    LowRank {
        factors,
        down: |factors, pass| match factors.slot(pass).structure.tucker {
            true => through_core(factors, pass, [&MID, &TUCKER_DOWN]),
            false => factors.get(pass, &DOWN),
        },
        up: |factors, pass| pass.scale(factors.slot(pass).scale, factors.get(pass, &UP)),
    }
}

impl LowRankBranch for Lora {
    /// What each down matrix makes of `x`, times its scale.
    fn hidden(
        &self,
        layers: &[Affine],
        x: &Tensor,
        window: Option<Convolution>,
        bound: Bindings,
    ) -> Vec<Tensor> {
        let slot = |layer: &Affine| adapter(*layer, bound).1;
        let first = slot(&layers[0]);
        let hiddens = match window {
            Some(window) => {
                let shape = [x.shape()[0], window.output[0], window.output[1], first.rank];
                let down = down_by_tap(layers[0], bound);
                vec![
                    Matmul::convolution(x, &down, window)
                        .scaled(first.scale)
                        .compute(&shape, DType::F32),
                ]
            }
            None => {
                let matmuls = layers.iter().map(|layer| {
                    let (down, _) = self.factors(*layer, bound);
                    Matmul::new(Matrix::of(x), down.t()).scaled(slot(layer).scale)
                });
                matmul::compute_each(
                    &Vec::from_iter(matmuls),
                    &x.shape_with_width(first.rank),
                    DType::F32,
                )
            }
        };
        hiddens
            .into_iter()
            .zip(layers)
            .map(|(hidden, layer)| bound.with_dropout(hidden, slot(layer)))
            .collect()
    }

    fn factors<'a>(&self, layer: Affine, bound: Bindings<'a>) -> (Matrix<'a>, Matrix<'a>) {
        let (flat, Slot { starts: [down, up, ..], rank, .. }) = adapter(layer, bound);
        (
            Matrix::within(flat, down, layer.form.taps() * rank, layer.form.inputs()),
            Matrix::within(flat, up, layer.form.outputs(), rank),
        )
    }

    fn backward(
        &self,
        layers: &mut [Reached],
        x: &Tensor,
        window: Option<Convolution>,
        backward: &mut Backward,
    ) -> Vec<Tensor> {
        let bound = backward.bound;
        let slot = |reached: &Reached| adapter(reached.layer, bound).1;
        let hiddens: Vec<_> =
            layers.iter_mut().filter_map(|reached| reached.hidden.take()).collect();
        let through_up = layers.iter().map(|reached| {
            let (_, up) = self.factors(reached.layer, bound);
            Matmul::new(Matrix::of(&reached.grad), up).scaled(slot(reached).scale)
        });
        let hidden_grads =
            matmul::compute_each(&Vec::from_iter(through_up), hiddens[0].shape(), DType::F32);

        let by_tap = |(grad, reached): (Tensor, &Reached)| {
            let grad = bound.with_dropout(grad, slot(reached));
            window.map_or(grad.clone(), |window| matmul::unfold(&grad, window))
        };
        let hidden_grads: Vec<_> = hidden_grads.into_iter().zip(&*layers).map(by_tap).collect();

        if let Some(sum) = backward.sums.adapters.as_deref_mut() {
            let mut matmuls = Vec::new();
            for ((reached, hidden), hidden_grad) in layers.iter().zip(&hiddens).zip(&hidden_grads) {
                let [down, up, ..] = slot(reached).starts;
                matmuls.push((Matmul::new(Matrix::of(hidden_grad).t(), Matrix::of(x)), down));
                matmuls.push((Matmul::new(Matrix::of(&reached.grad).t(), Matrix::of(hidden)), up));
            }
            matmul::add_each(&matmuls, sum);
        }
        hidden_grads
    }
}

/// The flat tensor that holds a layer's adapter, and its place there.
pub fn adapter<'a>(layer: Affine, bound: Bindings<'a>) -> (&'a Tensor, Slot) {
    bound.adapter(layer.weight).expect("only an adapted layer is given to an adapter")
}

/// A copy of the down matrix, [taps, rank, I].
pub fn down_by_tap(layer: Affine, bound: Bindings) -> Tensor {
    let (flat, Slot { starts: [down, ..], rank, .. }) = adapter(layer, bound);
    let shape = [layer.form.taps(), rank, layer.form.inputs()];
    layout::narrow(flat, 0, down..down + shape.iter().product::<usize>()).reshape(&shape)
}
