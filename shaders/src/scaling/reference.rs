//! RoPE, as a product of complex numbers.

use burn::tensor::Tensor;

pub fn apply_rope(x: Tensor<3>, cos_sin: Tensor<2>) -> Tensor<3> {
    let [batch, tokens, width] = x.dims();
    let pairs = cos_sin.dims()[1] / 2;
    let x = x.reshape([batch, tokens, width / (2 * pairs), pairs, 2]);
    let cos_sin = cos_sin.reshape([1, tokens, 1, pairs, 2]);
    let [a, b] = [0, 1].map(|part| x.clone().narrow(4, part, 1));
    let [cos, sin] = [0, 1].map(|part| cos_sin.clone().narrow(4, part, 1));
    let real = a.clone() * cos.clone() - b.clone() * sin.clone();
    Tensor::cat(vec![real, b * cos + a * sin], 4).reshape([batch, tokens, width])
}
