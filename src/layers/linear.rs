//! A frozen linear layer, with its LoRA if it has one.

use lorakiln_shaders::product::{Matrix, Product};
use lorakiln_shaders::{DType, Tensor};

use super::adapters::Slot;
use super::{Form, Pass, Scope, Var};

/// With channels last, a 1 × 1 convolution is this too.
#[derive(Clone, Copy)]
pub struct Linear {
    weight: usize,
    bias: Option<usize>,
    inputs: usize,
    outputs: usize,
}

impl Linear {
    pub fn new(scope: Scope, inputs: usize, outputs: usize) -> Self {
        Self::declare(&scope, inputs, outputs, false).with_bias(&scope)
    }

    pub fn unbiased(scope: Scope, inputs: usize, outputs: usize) -> Self {
        Self::declare(&scope, inputs, outputs, false)
    }

    /// A layer that files hold as a 1 × 1 convolution.
    pub fn pointwise(scope: Scope, inputs: usize, outputs: usize) -> Self {
        Self::declare(&scope, inputs, outputs, true).with_bias(&scope)
    }

    fn declare(scope: &Scope, inputs: usize, outputs: usize, as_convolution: bool) -> Self {
        let weight = scope.declare("weight", Form::Matrix { outputs, inputs, as_convolution });
        Self { weight, bias: None, inputs, outputs }
    }

    fn with_bias(self, scope: &Scope) -> Self {
        Self { bias: Some(scope.declare("bias", Form::Vector(self.outputs))), ..self }
    }

    /// […, inputs] to […, outputs]
    pub fn forward(self, pass: &Pass, x: Var) -> Var {
        let weight = pass.bound.weights[self.weight].clone();
        let bias = self.bias.map(|bias| pass.bound.weights[bias].clone());
        let frozen = move |x: &Tensor| {
            let product =
                Product::new(Matrix::of(x), Matrix::of(&weight).t()).biased(bias.as_ref());
            product.compute(&x.shape_with_width(self.outputs), x.dtype())
        };
        let adapter = pass.bound.adapter(self.weight);
        let elements = x.shape().iter().product::<usize>() / self.inputs * self.outputs;
        if let (Some(bands), None) = (pass.bands(&x, elements), adapter) {
            return bands.map(self.outputs, move |x| frozen(&x)).into();
        }

        let (x, node) = x.into_parts();
        let mut out = frozen(&x);
        // Only an adapter needs the input for its gradient. A frozen layer keeps nothing.
        let kept = adapter.map(|(flat, slot)| {
            let (down, up) = self.factors(flat, slot);
            let hidden = Product::new(Matrix::of(&x), down.t())
                .scaled(slot.scale)
                .compute(&[x.rows(), slot.rank], DType::F32);
            Product::new(Matrix::of(&hidden), up.t()).add_to(&mut out, 0);
            (x, hidden)
        });
        pass.result(out, node.is_some() || kept.is_some(), move |grad, backward| {
            let bound = backward.bound;
            let through_adapter =
                kept.zip(bound.adapter(self.weight)).map(|((x, hidden), (flat, slot))| {
                    let (down, up) = self.factors(flat, slot);
                    let pulled = Product::new(Matrix::of(&grad), up)
                        .scaled(slot.scale)
                        .compute(hidden.shape(), DType::F32);
                    if let Some(sum) = backward.adapter_gradient.as_deref_mut() {
                        Product::new(Matrix::of(&pulled).t(), Matrix::of(&x))
                            .add_to(sum, slot.down);
                        Product::new(Matrix::of(&grad).t(), Matrix::of(&hidden))
                            .add_to(sum, slot.up);
                    }
                    (pulled, down)
                });
            backward.add(node, || {
                let product =
                    Product::new(Matrix::of(&grad), Matrix::of(&bound.weights[self.weight]));
                let mut of_x = product.compute(&grad.shape_with_width(self.inputs), grad.dtype());
                if let Some((pulled, down)) = &through_adapter {
                    Product::new(Matrix::of(pulled), *down).add_to(&mut of_x, 0);
                }
                of_x
            });
        })
    }

    fn factors(self, flat: &Tensor, slot: Slot) -> (Matrix<'_>, Matrix<'_>) {
        (
            Matrix::within(flat, slot.down, slot.rank, self.inputs),
            Matrix::within(flat, slot.up, self.outputs, slot.rank),
        )
    }
}
