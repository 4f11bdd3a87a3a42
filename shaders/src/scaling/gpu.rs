//! The GPU kernels, with one unit for each element or vector written.

use cubecl::prelude::*;

use super::SHARE;
use crate::gpu::{Card, elementwise_grid};
use crate::pointwise::gpu::{Broadcast, broadcast, to_f32};
use crate::{DType, Tensor};

#[cube(launch)]
fn multiply_vector<X: Float, Y: Float, O: Float, N: Size>(
    x: &[Vector<X, N>],
    y: &[Vector<Y, N>],
    out: &mut [Vector<O, N>],
    rows: &Broadcast,
    count: usize,
    #[define(X, Y, O)] _types: [ElemType; 3],
) {
    let i = ABSOLUTE_POS;
    if i < count {
        out[i] = Vector::cast_from(to_f32::<X, N>(x[i]) * to_f32::<Y, N>(y[rows.partner(i)]));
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
        let part = ABSOLUTE_POS / width;
        let parts = run.div_ceil(SHARE);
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
fn rsqrt_element(x: &[f32], out: &mut [f32]) {
    if ABSOLUTE_POS < out.len() {
        out[ABSOLUTE_POS] = 1.0 / max(x[ABSOLUTE_POS], 1e-20f32).sqrt();
    }
}

#[cube(launch)]
fn rope_vector<T: Float, N: Size>(
    x: &[Vector<T, N>],
    cos_sin: &[Vector<f32, N>],
    out: &mut [Vector<T, N>],
    sign: f32,
    width: usize,
    head_size: usize,
    #[define(T)] _type: ElemType,
) {
    let i = ABSOLUTE_POS;
    if i < out.len() {
        let cos_sin = cos_sin[i / width % (cos_sin.len() / head_size) * head_size + i % head_size];
        let mut values = to_f32::<T, N>(x[i]);
        let lanes = values.vector_size();
        #[unroll]
        for pair in 0..comptime!(lanes / 2) {
            let cos = cos_sin.extract(2 * pair);
            let sin = sign * cos_sin.extract(2 * pair + 1);
            let a = values.extract(2 * pair);
            let b = values.extract(2 * pair + 1);
            values.insert(2 * pair, a * cos - b * sin);
            values.insert(2 * pair + 1, b * cos + a * sin);
        }
        out[i] = Vector::cast_from(values);
    }
}

/// A unit takes a vector from each half of a head. `width` and `half` count such pairs of vectors.
#[cube(launch)]
fn rope_halves_vector<T: Float, N: Size>(
    x: &[Vector<T, N>],
    cos_sin: &[Vector<f32, N>],
    out: &mut [Vector<T, N>],
    sign: f32,
    width: usize,
    half: usize,
    #[define(T)] _type: ElemType,
) {
    let i = ABSOLUTE_POS;
    if i < out.len() / 2 {
        let angles = 2 * (i / width % (cos_sin.len() / (2 * half)) * half + i % half);
        let at = i + i / half * half;
        let mut firsts = to_f32::<T, N>(x[at]);
        let mut seconds = to_f32::<T, N>(x[at + half]);
        let lanes = firsts.vector_size();
        #[unroll]
        for pair in 0..lanes {
            let cos = element::<N>(cos_sin, angles, comptime!(2 * pair));
            let sin = sign * element::<N>(cos_sin, angles, comptime!(2 * pair + 1));
            let a = firsts.extract(pair);
            let b = seconds.extract(pair);
            firsts.insert(pair, a * cos - b * sin);
            seconds.insert(pair, b * cos + a * sin);
        }
        out[at] = Vector::cast_from(firsts);
        out[at + half] = Vector::cast_from(seconds);
    }
}

/// The element that lies `index` elements after the start of the vector `start`.
#[cube]
fn element<N: Size>(vectors: &[Vector<f32, N>], start: usize, #[comptime] index: usize) -> f32 {
    let lanes = vectors.vector_size();
    vectors[start + comptime!(index / lanes)].extract(comptime!(index % lanes))
}

pub fn multiply(card: &Card, x: &Tensor, y: &Tensor, out: &Tensor, lanes: usize) {
    let (count, dim) = elementwise_grid(out.count() / lanes);
    multiply_vector::launch(
        card.launch(),
        count,
        dim,
        lanes,
        x.arg(),
        y.arg(),
        out.arg(),
        broadcast(x, y, lanes),
        out.count() / lanes,
        [x, y, out].map(Tensor::dtype).map(DType::elem),
    );
}

pub fn sum_rows(card: &Card, x: &Tensor, y: Option<&Tensor>, groups: usize, out: &Tensor) {
    let (count, dim) = elementwise_grid(out.count());
    let weighted = y.is_some();
    let y = y.unwrap_or(x);
    let run = x.rows() / groups;
    let types = [x, y].map(Tensor::dtype).map(DType::elem);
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

pub fn rsqrt(card: &Card, x: &Tensor, out: &Tensor) {
    let (count, dim) = elementwise_grid(out.count());
    rsqrt_element::launch(card.launch(), count, dim, x.arg(), out.arg());
}

pub fn rotate_adjacent(
    card: &Card,
    x: &Tensor,
    cos_sin: &Tensor,
    sign: f32,
    out: &Tensor,
    lanes: usize,
) {
    let (count, dim) = elementwise_grid(out.count() / lanes);
    rope_vector::launch(
        card.launch(),
        count,
        dim,
        lanes,
        x.arg(),
        cos_sin.arg(),
        out.arg(),
        sign,
        x.width() / lanes,
        cos_sin.width() / lanes,
        x.dtype().elem(),
    );
}

pub fn rotate_halves(
    card: &Card,
    x: &Tensor,
    cos_sin: &Tensor,
    sign: f32,
    out: &Tensor,
    lanes: usize,
) {
    let (count, dim) = elementwise_grid(out.count() / 2 / lanes);
    rope_halves_vector::launch(
        card.launch(),
        count,
        dim,
        lanes,
        x.arg(),
        cos_sin.arg(),
        out.arg(),
        sign,
        x.width() / 2 / lanes,
        cos_sin.width() / 2 / lanes,
        x.dtype().elem(),
    );
}
