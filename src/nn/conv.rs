//! A 3 × 3 convolution.

use lorakiln_shaders::matmul::Convolution;

use crate::autograd::{Affine, Form, Pass, Scope, Var};

#[derive(Clone, Copy)]
pub struct Conv {
    affine: Affine,
    stride: usize,
    /// Above and to the left. Below and to the right it is always 1.
    padding: usize,
}

impl Conv {
    /// A convolution that keeps the picture's size.
    pub fn new(scope: Scope, inputs: usize, outputs: usize) -> Self {
        Self {
            affine: Affine::new(&scope, Form::Kernel { outputs, inputs }, true),
            stride: 1,
            padding: 1,
        }
    }

    /// A convolution that halves the picture. The UNet pads all round; the VAE, with 0, does not.
    pub fn halving(scope: Scope, channels: usize, padding: usize) -> Self {
        Self { stride: 2, padding, ..Self::new(scope, channels, channels) }
    }

    /// [B, H, W, inputs] to [B, H′, W′, outputs]
    pub fn forward(self, pass: &Pass, x: Var) -> Var {
        self.run(pass, x, None)
    }

    /// The result plus `residual`, in one kernel.
    pub fn onto(self, pass: &Pass, x: Var, residual: Var) -> Var {
        self.run(pass, x, Some(residual))
    }

    fn run(self, pass: &Pass, x: Var, residual: Option<Var>) -> Var {
        let batch = x.shape()[0];
        let input = [x.shape()[1], x.shape()[2]];
        let output = input.map(|side| (side + self.padding - 2) / self.stride + 1);
        let window =
            Convolution { size: 3, stride: self.stride, padding: [self.padding; 2], input, output };
        let result = [batch, output[0], output[1], self.affine.form.outputs()];
        let Some(bands) = pass.bands(&x, result.iter().product()) else {
            return self.affine.forward(pass, x, Some(window), residual);
        };

        let plain = self.affine.plain(pass.bound);
        let bands = bands.derive(result, move |source, rows| {
            let top = rows.start * self.stride;
            let read = top.saturating_sub(self.padding)
                ..input[0].min((rows.end - 1) * self.stride + 3 - self.padding);
            let padding = [read.start + self.padding - top, self.padding];
            let band = Convolution {
                padding,
                input: [read.len(), input[1]],
                output: [rows.len(), output[1]],
                ..window
            };
            plain(&source.rows(read), Some(band))
        });
        pass.add_any(bands.into(), residual)
    }
}
