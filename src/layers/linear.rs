//! A linear layer.

use super::affine::Affine;
use super::{Form, Pass, Scope, Var};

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

    /// The result plus `residual`, in one kernel.
    pub fn onto(self, pass: &Pass, x: Var, residual: Var) -> Var {
        self.run(pass, x, Some(residual))
    }

    fn run(self, pass: &Pass, x: Var, residual: Option<Var>) -> Var {
        let (inputs, outputs) = (self.0.form.inputs(), self.0.form.outputs());
        match pass.bands(&x, x.shape().iter().product::<usize>() / inputs * outputs) {
            Some(bands) => {
                let plain = self.0.plain(pass.bound);
                pass.add_any(bands.map(outputs, move |x| plain(&x, None)).into(), residual)
            }
            None => self.0.forward(pass, x, None, residual),
        }
    }
}
