//! The Burn engine's form: the references, a piece at a time.

use burn::tensor::activation::silu;

use super::token::TokenNorm;
use super::{GroupNorm, Moments, Sets, reference};
use crate::Tensor;
use crate::plain::{Cut, Operand, Piecewise, Plain, differentiate, each};

pub fn measure(x: &Tensor, sets: Sets, moments: &mut Tensor) {
    let inputs = vec![Operand::in_runs(x, sets.pictures)];
    let work = Piecewise { cut: Cut::Channels(sets.groups), copies: 4, inputs };
    work.fill(moments, [sets.pictures, 1, 3 * sets.groups], &|mut inputs| {
        let x = inputs.remove(0);
        let count = (sets.pixels * sets.channels) as f32;
        let mean = reference::group_means(x.clone(), sets.channels);
        let variance = reference::group_means((x - mean.clone()).square(), sets.channels);
        let [mean, variance] = [mean, variance].map(|all| {
            let [pictures, _, width] = all.dims();
            all.reshape([pictures, width / sets.channels, sets.channels]).narrow(2, 0, 1)
        });
        Plain::cat(vec![mean.zeros_like() + count, mean, variance * count], 2)
    });
}

/// The moments may be those of a whole picture, of which `x` is a band.
pub fn apply(norm: &GroupNorm, x: &Tensor, sets: Sets, moments: &Moments, out: &mut Tensor) {
    let moments = Operand { tensor: &moments.0, dims: [sets.pictures, 1, 3 * sets.groups] };
    let [weight, bias] = vectors(norm);
    let inputs = vec![Operand::in_runs(x, sets.pictures), moments, weight, bias];
    Piecewise { cut: Cut::Tokens, copies: 8, inputs }.forward(out, &|inputs| {
        let [x, moments, weight, bias] = each(inputs);
        let [pictures, _, width] = x.dims();
        let moments = moments.reshape([pictures, sets.groups, 3]);
        let [count, mean, squares] = [0, 1, 2].map(|part| moments.clone().narrow(2, part, 1));
        let deviation = (squares / count + norm.epsilon).sqrt();
        let [mean, deviation] = [mean, deviation].map(|of_groups| {
            of_groups.expand([pictures, sets.groups, sets.channels]).reshape([pictures, 1, width])
        });
        let out = (x - mean) * (weight / deviation) + bias;
        if norm.silu { silu(out) } else { out }
    });
}

pub fn backward(norm: &GroupNorm, x: &Tensor, sets: Sets, grad: &Tensor, out: &mut Tensor) {
    let [weight, bias] = vectors(norm);
    let inputs = vec![Operand::in_runs(x, sets.pictures), weight, bias];
    let work = Piecewise { cut: Cut::Channels(sets.groups), copies: 8, inputs };
    work.either_way(Some(grad), out, &|inputs| {
        let [x, weight, bias] = each(inputs);
        reference::groups(x, weight, bias, sets.channels, norm)
    });
}

fn vectors(norm: &GroupNorm) -> [Operand<'_>; 2] {
    [&norm.weight, &norm.bias].map(|tensor| Operand { tensor, dims: [1, 1, tensor.count()] })
}

/// The norm of `x`, or with `grad` the gradient of `x` plus any `addend`.
pub fn tokens(
    norm: &TokenNorm,
    x: &Tensor,
    [grad, addend]: [Option<&Tensor>; 2],
    out: &mut Tensor,
) {
    let vectors = || norm.weight.iter().chain(&norm.bias);
    let runs = vectors().next().map_or(1, |vector| vector.count() / x.width());
    let dims = |tensor: &Tensor| [runs, tensor.count() / (runs * x.width()), x.width()];
    let all = [x].into_iter().chain(vectors()).chain(grad).chain(addend);
    let inputs = all.map(|tensor| Operand { tensor, dims: dims(tensor) }).collect();
    let layer = |inputs: Vec<Plain<3>>| {
        let mut inputs = inputs.into_iter();
        let x = inputs.next().expect("the tokens are first");
        let [weight, bias] =
            [&norm.weight, &norm.bias].map(|own| own.as_ref().and_then(|_| inputs.next()));
        reference::tokens(x, weight, bias, norm)
    };
    let copies = if grad.is_some() { 16 } else { 8 };
    Piecewise { cut: Cut::Tokens, copies, inputs }.forward(out, &|mut inputs| {
        let mut later = inputs.split_off(1 + vectors().count()).into_iter();
        let Some(grad) = later.next() else { return layer(inputs) };
        let gradient = differentiate(x.device(), inputs, &[true, false, false], grad, &layer);
        later.fold(gradient[0].clone(), |sum, addend| sum + addend)
    });
}
