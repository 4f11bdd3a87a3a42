//! The result of a layer with any kind of adapter: its update, its magnitudes and its dropout.

use lorakiln_shaders::DType::{self, F32};
use lorakiln_shaders::matmul::Convolution;
use lorakiln_shaders::{Tensor, pointwise};

use super::algebra::{combine, constant};
use super::dora;
use super::update::Factors;
use crate::autograd::{Affine, Bindings, LowRankBranch, Pass, Var};
use crate::config::DoraAxis;

/// One use of an adapted layer.
#[derive(Clone, Copy)]
pub struct Adapted {
    pub factors: Factors,
    pub window: Option<Convolution>,
    /// The same update in a form that the frozen weight's matmul can add, if it has one.
    pub branch: Option<&'static dyn LowRankBranch>,
}

impl Adapted {
    pub fn forward(self, pass: &Pass, x: Var, residual: Option<Var>) -> Var {
        let layer = self.factors.layer;
        let slot = self.factors.slot(pass);
        let dtype = layer.dtype(pass.bound);
        let Some(axis) = slot.structure.dora else {
            let change = self.factors.kind.apply(self.factors, pass, x.clone(), self.window, dtype);
            let change = pass.add_any(self.dropped(pass, change), residual);
            return self.frozen(layer, pass, x, Some(change));
        };
        if slot.strength == 1.0 && !slot.may_drop {
            return self.with_magnitudes(axis, pass, x, residual);
        }

        // The change is not linear in the update, so it is taken between the two results.
        let adapted = Self { branch: None, ..self }.with_magnitudes(axis, pass, x.clone(), None);
        let plain = self.frozen(layer, pass, x, None);
        let change = combine(pass, (1.0, adapted), (-1.0, plain.clone()), F32);
        let mixed = combine(pass, (1.0, plain), (slot.strength, self.dropped(pass, change)), dtype);
        pass.add_any(mixed, residual)
    }

    fn with_magnitudes(self, axis: DoraAxis, pass: &Pass, x: Var, residual: Option<Var>) -> Var {
        let layer = self.factors.layer;
        if axis == DoraAxis::Input {
            return self.updated(layer, pass, dora::rescale_input(self, pass, x), residual);
        }
        let unbiased = self.updated(Affine { bias: None, ..layer }, pass, x, None);
        let scaled = pass.multiply(unbiased, dora::output_gains(self.factors, pass));
        pass.add_any(with_bias(layer, pass, scaled), residual)
    }

    /// The result of `layer` with W + ΔW.
    fn updated(self, layer: Affine, pass: &Pass, x: Var, residual: Option<Var>) -> Var {
        let Self { factors, window, branch } = self;
        if branch.is_some() {
            return Affine::with_branch(&[layer], branch, pass, x, window, residual).remove(0);
        }
        let change = factors.kind.apply(factors, pass, x.clone(), window, layer.dtype(pass.bound));
        self.frozen(layer, pass, x, Some(pass.add_any(change, residual)))
    }

    fn frozen(self, layer: Affine, pass: &Pass, x: Var, residual: Option<Var>) -> Var {
        Affine::with_branch(&[layer], None, pass, x, self.window, residual).remove(0)
    }

    /// `change` without the outputs, or the whole pictures, that are dropped. As in LyCORIS, the
    /// outputs that stay do not grow to make up for them.
    fn dropped(self, pass: &Pass, change: Var) -> Var {
        if !self.factors.slot(pass).may_drop {
            return change;
        }
        let weight = self.factors.layer.weight;
        let (change, node) = change.into_parts();
        let dtype = change.dtype();
        pass.result(
            drop_outputs(pass.bound, weight, &change, dtype),
            true,
            move |grad, backward| {
                let bound = backward.bound;
                backward.add(node, || drop_outputs(bound, weight, &grad, dtype));
            },
        )
    }
}

fn drop_outputs(bound: Bindings, weight: usize, x: &Tensor, dtype: DType) -> Tensor {
    let (_, slot) = bound.adapter(weight).expect("the layer is adapted");
    // A copy, which takes back the gain that the kernel gives to the outputs that stay.
    let half = 0.5 * bound.dropout.map_or(1.0, |(_, [_, of_outputs, _])| 1.0 - of_outputs);
    let kept = bound.with_dropout(pointwise::combine(half, x, half, x, F32), slot);
    pointwise::convert(1.0, &kept, dtype)
}

fn with_bias(layer: Affine, pass: &Pass, x: Var) -> Var {
    let Some(bias) = layer.bias else { return x };
    let shape = x.shape().to_vec();
    let outputs = layer.form.outputs();
    let bias = constant(pass, pass.bound.weights[bias].clone().reshape(&[1, outputs]));
    let rows = pass.reshape(x, &[1, shape.iter().product::<usize>() / outputs, outputs]);
    pass.reshape(pass.shift(rows, bias), &shape)
}
