//! The GPU kernels, with one unit for each element written.

use cubecl::prelude::*;

use super::SHARE;
use crate::gpu::{Card, spread};
use crate::{DType, Tensor};

#[cube(launch)]
fn multiply_element<X: Float, Y: Float, O: Float>(
    x: &[X],
    y: &[Y],
    out: &mut [O],
    width: usize,
    #[define(X, Y, O)] _types: [ElemType; 3],
) {
    let i = ABSOLUTE_POS;
    if i < out.len() {
        let paired = i / width / (x.len() / y.len()) * width + i % width;
        out[i] = O::cast_from(f32::cast_from(x[i]) * f32::cast_from(y[paired]));
    }
}

#[cube(launch)]
fn sum_share<X: Float, Y: Float>(
    x: &[X],
    y: &[Y],
    out: &mut [f32],
    run: usize,
    width: usize,
    #[comptime] weighted: bool,
    #[define(X, Y)] _types: [ElemType; 2],
) {
    if ABSOLUTE_POS < out.len() {
        let (part, parts) = (ABSOLUTE_POS / width, run.div_ceil(SHARE));
        let first = part % parts * SHARE;
        let mut sum = 0.0f32;
        for row in first..min(run, first + SHARE) {
            let at = (part / parts * run + row) * width + ABSOLUTE_POS % width;
            if weighted {
                sum += f32::cast_from(x[at]) * f32::cast_from(y[at]);
            } else {
                sum += f32::cast_from(x[at]);
            }
        }
        out[ABSOLUTE_POS] = sum;
    }
}

#[cube(launch)]
fn inverse_root_element(x: &[f32], out: &mut [f32]) {
    if ABSOLUTE_POS < out.len() {
        out[ABSOLUTE_POS] = 1.0 / max(x[ABSOLUTE_POS], 1e-20f32).sqrt();
    }
}

#[cube(launch)]
fn rotate_pair<T: Float>(
    x: &[T],
    turns: &[f32],
    out: &mut [T],
    sign: f32,
    width: usize,
    head_size: usize,
    #[define(T)] _type: ElemType,
) {
    let i = 2 * ABSOLUTE_POS;
    if i < out.len() {
        let turn = i / width % (turns.len() / head_size) * head_size + i % head_size;
        let (cos, sin) = (turns[turn], sign * turns[turn + 1]);
        let (a, b) = (f32::cast_from(x[i]), f32::cast_from(x[i + 1]));
        out[i] = T::cast_from(a * cos - b * sin);
        out[i + 1] = T::cast_from(b * cos + a * sin);
    }
}

pub fn multiply(card: &Card, x: &Tensor, y: &Tensor, out: &Tensor) {
    let ((count, dim), types) =
        (spread(out.count()), [x, y, out].map(Tensor::dtype).map(DType::elem));
    multiply_element::launch(
        card.launch(),
        count,
        dim,
        x.arg(),
        y.arg(),
        out.arg(),
        x.width(),
        types,
    );
}

pub fn sum_rows(card: &Card, x: &Tensor, y: Option<&Tensor>, groups: usize, out: &Tensor) {
    let ((count, dim), weighted, y) = (spread(out.count()), y.is_some(), y.unwrap_or(x));
    let (run, types) = (x.rows() / groups, [x, y].map(Tensor::dtype).map(DType::elem));
    sum_share::launch(
        card.launch(),
        count,
        dim,
        x.arg(),
        y.arg(),
        out.arg(),
        run,
        x.width(),
        weighted,
        types,
    );
}

pub fn inverse_root(card: &Card, x: &Tensor, out: &Tensor) {
    let (count, dim) = spread(out.count());
    inverse_root_element::launch(card.launch(), count, dim, x.arg(), out.arg());
}

pub fn rotate(card: &Card, x: &Tensor, turns: &Tensor, sign: f32, out: &Tensor) {
    let ((count, dim), dtype) = (spread(out.count() / 2), x.dtype().elem());
    rotate_pair::launch(
        card.launch(),
        count,
        dim,
        x.arg(),
        turns.arg(),
        out.arg(),
        sign,
        x.width(),
        turns.width(),
        dtype,
    );
}
