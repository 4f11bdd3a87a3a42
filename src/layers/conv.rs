//! A frozen 3 × 3 convolution.

use lorakiln_shaders::Tensor;
use lorakiln_shaders::product::{Convolution, Product};

use super::{Form, Pass, Scope, Var};

#[derive(Clone, Copy)]
pub struct Conv {
    weight: usize,
    bias: usize,
    inputs: usize,
    outputs: usize,
    stride: usize,
    /// Above and to the left. Below and to the right it is always 1.
    padding: usize,
}

impl Conv {
    /// A convolution that keeps the picture's size.
    pub fn new(scope: Scope, inputs: usize, outputs: usize) -> Self {
        let weight = scope.declare("weight", Form::Kernel { outputs, inputs });
        let bias = scope.declare("bias", Form::Vector(outputs));
        Self { weight, bias, inputs, outputs, stride: 1, padding: 1 }
    }

    /// A convolution that halves the picture. The UNet pads all round; the VAE, with 0, does not.
    pub fn halving(scope: Scope, channels: usize, padding: usize) -> Self {
        Self { stride: 2, padding, ..Self::new(scope, channels, channels) }
    }

    /// [B, H, W, inputs] to [B, H′, W′, outputs]
    pub fn forward(self, pass: &Pass, x: Var) -> Var {
        let (batch, input) = (x.shape()[0], [x.shape()[1], x.shape()[2]]);
        let output = input.map(|side| (side + self.padding - 2) / self.stride + 1);
        let shape =
            Convolution { size: 3, stride: self.stride, padding: [self.padding; 2], input, output };
        let [weight, bias] =
            [self.weight, self.bias].map(|index| pass.bound.weights[index].clone());
        let convolve = move |x: &Tensor, shape: Convolution| {
            let product = Product::convolution(x, &weight, shape).biased(Some(&bias));
            product.compute(&[batch, shape.output[0], shape.output[1], self.outputs], x.dtype())
        };

        let result = [batch, output[0], output[1], self.outputs];
        if let Some(bands) = pass.bands(&x, result.iter().product()) {
            let bands = bands.derive(result, move |source, rows| {
                let top = rows.start * self.stride;
                let read = top.saturating_sub(self.padding)
                    ..input[0].min((rows.end - 1) * self.stride + 3 - self.padding);
                let padding = [read.start + self.padding - top, self.padding];
                let band = Convolution {
                    padding,
                    input: [read.len(), input[1]],
                    output: [rows.len(), output[1]],
                    ..shape
                };
                convolve(&source.rows(read), band)
            });
            return bands.into();
        }

        let (x, node) = x.into_parts();
        pass.result(convolve(&x, shape), node.is_some(), move |grad, backward| {
            let product =
                Product::input_gradient(&grad, &backward.bound.weights[self.weight], shape);
            backward.add(node, || {
                product.compute(&[batch, input[0], input[1], self.inputs], grad.dtype())
            });
        })
    }
}
