//! RoPE, as a product of complex numbers.

use burn::tensor::Tensor;

use super::Pairing;

pub fn rotate(x: Tensor<3>, cos_sin: Tensor<2>, pairing: Pairing) -> Tensor<3> {
    let [batch, tokens, width] = x.dims();
    let pairs = cos_sin.dims()[1] / 2;
    let heads = width / (2 * pairs);
    // The last axis but one tells the two channels of a pair apart.
    let [before, after] = match pairing {
        Pairing::Adjacent => [pairs, 1],
        Pairing::Halves => [1, pairs],
    };
    let x = x.reshape([batch, tokens, heads, before, 2, after]);
    let [a, b] = [0, 1].map(|part| x.clone().narrow(4, part, 1));
    let cos_sin = cos_sin.reshape([tokens, pairs, 2]);
    let [cos, sin] = [0, 1]
        .map(|part| cos_sin.clone().narrow(2, part, 1).reshape([1, tokens, 1, before, 1, after]));
    let real = a.clone() * cos.clone() - b.clone() * sin.clone();
    Tensor::cat(vec![real, b * cos + a * sin], 4).reshape([batch, tokens, width])
}
