//! Enlarging, by broadcasting.

use burn::tensor::Tensor;

pub fn upsample_nearest(x: Tensor<4>, size: [usize; 2]) -> Tensor<4> {
    let [batch, height, width, channels] = x.dims();
    let doubled = x.reshape([batch * height, 1, width, 1, channels]).expand([
        batch * height,
        2,
        width,
        2,
        channels,
    ]);
    doubled
        .reshape([batch, 2 * height, 2 * width, channels])
        .narrow(1, 0, size[0])
        .narrow(2, 0, size[1])
}
