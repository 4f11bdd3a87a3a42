//! A linear layer.

use crate::autograd::{Affine, Form, Pass, Scope, Var};

/// With channels last, a 1 × 1 convolution is this too.
#[derive(Clone, Copy)]
pub struct Linear(Affine);

impl Linear {
    pub fn new(scope: Scope, inputs: usize, outputs: usize) -> Self {
        Self(Affine::new(&scope, Form::matrix(outputs, inputs), true))
    }

    pub fn unbiased(scope: Scope, inputs: usize, outputs: usize) -> Self {
        Self(Affine::new(&scope, Form::matrix(outputs, inputs), false))
    }

    /// A layer that files hold as a 1 × 1 convolution.
    pub fn pointwise(scope: Scope, inputs: usize, outputs: usize) -> Self {
        Self(Affine::new(&scope, Form::Matrix { outputs, inputs, as_convolution: true }, true))
    }

    /// For a result that may pass f16's range: in such a pass it is f32.
    pub fn wide(self) -> Self {
        Self(Affine { wide: true, ..self.0 })
    }

    /// […, inputs] to […, outputs]
    pub fn forward(self, pass: &Pass, x: Var) -> Var {
        self.run(pass, x, None)
    }

    /// The results of layers that share their input, as queries, keys and values do. Where the
    /// layers are alike, each of their matmuls is one launch for them all.
    pub fn each<const N: usize>(layers: [Self; N], pass: &Pass, x: Var) -> [Var; N] {
        let are_alike = layers.iter().all(|layer| layer.0.is_like(layers[0].0, pass.bound));
        if are_alike && pass.bands(&x, layers[0].result_len(&x)).is_none() {
            let outs = Affine::forward_each(&layers.map(|layer| layer.0), pass, x, None, None);
            return outs.try_into().unwrap_or_else(|_| unreachable!("each layer has a result"));
        }
        layers.map(|layer| layer.forward(pass, x.clone()))
    }

    /// The result plus `residual`, in one kernel.
    pub fn onto(self, pass: &Pass, x: Var, residual: Var) -> Var {
        self.run(pass, x, Some(residual))
    }

    fn result_len(self, x: &Var) -> usize {
        x.shape().iter().product::<usize>() / self.0.form.inputs() * self.0.form.outputs()
    }

    fn run(self, pass: &Pass, x: Var, residual: Option<Var>) -> Var {
        match pass.bands(&x, self.result_len(&x)) {
            Some(bands) => {
                let plain = self.0.plain(pass.bound);
                let outputs = self.0.form.outputs();
                pass.add_any(bands.map(outputs, move |x| plain(&x, None)).into(), residual)
            }
            None => self.0.forward(pass, x, None, residual),
        }
    }
}
