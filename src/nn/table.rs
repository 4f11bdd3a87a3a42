//! Learned rows, such as a padding token or a block's own modulation.

use lorakiln_shaders::pointwise;

use crate::autograd::{Form, Pass, Scope, Var};

#[derive(Clone, Copy)]
pub struct Table(usize);

impl Table {
    pub fn new(scope: &Scope, name: &str, rows: usize, width: usize) -> Self {
        Self(scope.declare(name, Form::Table { rows, width }))
    }

    /// Adds its rows, one after another, to each token of `x`.
    pub fn added_to(self, pass: &Pass, x: Var) -> Var {
        let (x, node) = x.into_parts();
        let shape = x.shape().to_vec();
        let (tokens, width) = (x.rows(), x.width());
        let table = pass.bound.weights[self.0].clone().reshape(&[1, width]);
        let out = pointwise::add(&x.reshape(&[1, tokens, width]), &table).reshape(&shape);
        pass.result(out, node.is_some() || pass.bound.trains_weights, move |grad, backward| {
            if backward.bound.trains_weights {
                backward.sums.add_rows(self.0, &grad, None);
            }
            backward.add(node, || grad);
        })
    }

    /// `tokens` copies of it for each picture of `x`, which is [B, any, C], in `x`'s type.
    pub fn repeated(self, pass: &Pass, x: &Var, tokens: usize) -> Var {
        let (x, _) = x.clone().into_parts();
        let zeros = pointwise::zeros(x.device(), &[x.shape()[0], tokens, x.width()], x.dtype());
        self.added_to(pass, pass.result(zeros, false, |_, _| ()))
    }
}
