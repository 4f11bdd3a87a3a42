//! Convolution by Burn's own, which has channels first.

use burn::tensor::Tensor;
use burn::tensor::module::conv2d;
use burn::tensor::ops::ConvOptions;

use super::Convolution;

/// `x` is [B, H, W, I] and `weight` [size², O, I].
pub fn convolution(
    x: Tensor<4>,
    weight: Tensor<3>,
    bias: Tensor<1>,
    shape: Convolution,
) -> Tensor<4> {
    let Convolution { size, stride, padding, output, .. } = shape;
    let [_, outputs, inputs] = weight.dims();
    let weight = weight.reshape([size, size, outputs, inputs]).permute([2, 3, 0, 1]);
    let mut x = x.permute([0, 3, 1, 2]);
    for (axis, before) in [(2, padding[0]), (3, padding[1])] {
        let zeros = |len| {
            let mut dims = x.dims();
            dims[axis] = len;
            Tensor::zeros(dims, &x.device())
        };
        let padded = Tensor::cat(vec![zeros(size), x.clone(), zeros(size)], axis);
        x = padded.narrow(axis, size - before, (output[axis - 2] - 1) * stride + size);
    }
    let options = ConvOptions::new([stride; 2], [0; 2], [1; 2], 1);
    conv2d(x, weight, Some(bias), options).permute([0, 2, 3, 1])
}
