//! The steps that the forward and the backward kernels share.

use cubecl::prelude::*;

use super::{Shape, TILE};
use crate::attention::MASKED;
use crate::attention::gpu::problem::{Place, Problem, bias_and_mask};
use crate::gpu::mma::{
    LANES, Layout, Line, Pair, Sums, block, bytes, commit, copy_line, lane, pair_at,
};
use crate::gpu::stage::{Order, View};

/// The token in one of this lane's rows, of which it has two in each of its plane's blocks.
#[cube]
pub fn outer_token(place: &Place, row: usize, #[comptime] shape: Shape) -> usize {
    let plane = UNIT_POS as usize / LANES;
    place.first_token + plane * comptime!(16 * shape.down) + 8 * row + lane() / 4
}

/// The plane's tokens as left factors, block by block and piece by piece. Those past the end
/// repeat the last.
#[cube]
pub fn load_outer<T: Float>(
    source: &[Pair<T>],
    place: &Place,
    #[comptime] shape: Shape,
) -> Sequence<Array<Pair<T>>> {
    let view = place.outer;
    let pieces = comptime!(shape.pieces());
    let mut blocks = Sequence::new();
    #[unroll]
    for index in 0..comptime!(shape.down * pieces) {
        let mut block = Array::<Pair<T>>::new(4usize);
        #[unroll]
        for quarter in 0..4usize {
            let token =
                min(outer_token(place, index / pieces * 2 + quarter % 2, shape), view.rows - 1);
            let (_, channel) = pair_at(quarter);
            if comptime!(index % pieces * 16 + quarter / 2 * 8 < shape.head_size) {
                let start = (view.offset + token * view.pitch + channel) / 2;
                block[quarter] = source[start + index % pieces * 8];
            } else {
                block[quarter] = Pair::<T>::zeroed();
            }
        }
        blocks.push(block);
    }
    blocks
}

/// Starts copying a tile of both tensors' tokens, from `first` on, to the address `base`.
#[cube]
pub fn fetch<T: Float>(
    source: &[Line<T>],
    second: &[Line<T>],
    view: View,
    first: usize,
    base: u32,
    #[comptime] shape: Shape,
) {
    // Four neighbouring units take 64 bytes of one token.
    let row = UNIT_POS as usize / 4;
    let line = UNIT_POS as usize % 4;
    let rows = comptime!(shape.planes * LANES / 4);
    let lines = comptime!(2 * shape.pieces());
    let to = base + bytes(row * comptime!(shape.pitch()) + line);
    #[unroll]
    for round in 0..comptime!(TILE / rows) {
        let token = first + row + round * rows;
        let from = view.offset / 8 + token * (view.pitch / 8) + line;
        #[unroll]
        for group in 0..comptime!(lines.div_ceil(4)) {
            if line + 4 * group < lines {
                let present =
                    token < view.rows && line + 4 * group < comptime!(shape.head_size / 8);
                let further = comptime!(round * rows * shape.pitch() + 4 * group);
                copy_line::<T>(source, from + 4 * group, present, to, further);
                copy_line::<T>(
                    second,
                    from + 4 * group,
                    present,
                    to,
                    comptime!(further + shape.tile_lines()),
                );
            }
        }
    }
    commit();
}

fn layout(shape: Shape, order: Order) -> Layout {
    Layout { pitch: shape.pitch(), order, is_left: false }
}

/// The dot products of the plane's tokens with those that are staged at the address `base`.
#[cube]
pub fn dot<T: Float>(
    outer: &Sequence<Array<Pair<T>>>,
    base: u32,
    #[comptime] shape: Shape,
) -> Sums {
    let down = comptime!(shape.down);
    let across = comptime!(shape.across);
    let pieces = comptime!(shape.pieces());
    let mut dots = Sums::new(comptime!(down * across));
    #[unroll]
    for piece in 0..pieces {
        #[unroll]
        for j in 0..across {
            let inner = block::<T>(
                base,
                0usize,
                16 * j,
                16 * piece,
                comptime!(layout(shape, Order::KMajor)),
            );
            #[unroll]
            for i in 0..down {
                dots.add::<T>(i * across + j, &outer[i * pieces + piece], &inner);
            }
        }
    }
    dots
}

/// Adds `weights` times the tokens that are staged at the address `base` to `result`.
#[cube]
pub fn add_weighted<T: Float>(
    result: &mut Sums,
    weights: &Sums,
    base: u32,
    #[comptime] shape: Shape,
) {
    let down = comptime!(shape.down);
    let across = comptime!(shape.across);
    let pieces = comptime!(shape.pieces());
    #[unroll]
    for j in 0..across {
        let mut factors = Sequence::<Array<Pair<T>>>::new();
        #[unroll]
        for i in 0..down {
            factors.push(weights.factor::<T>(i * across + j));
        }
        #[unroll]
        for piece in 0..pieces {
            let inner = block::<T>(
                base,
                0usize,
                16 * piece,
                16 * j,
                comptime!(layout(shape, Order::MnMajor)),
            );
            #[unroll]
            for i in 0..down {
                result.add::<T>(i * pieces + piece, &factors[i], &inner);
            }
        }
    }
}

/// Biases and masks the dot products with the inner tokens from `first` on. They stay unscaled.
#[cube]
pub fn bias_and_mask_all(
    dots: &mut Sums,
    bias: &[f32],
    problem: &Problem,
    place: &Place,
    first: usize,
    #[comptime] owns_queries: bool,
    #[comptime] shape: Shape,
) {
    let across = comptime!(shape.across);
    let inverse = 1.0 / problem.scale;
    #[unroll]
    for index in 0..comptime!(shape.down * across) {
        #[unroll]
        for quarter in 0..4usize {
            let outer = outer_token(place, index / across * 2 + quarter % 2, shape);
            let (_, column) = pair_at(quarter);
            let mut pair = dots.get(index, quarter);
            #[unroll]
            for side in 0..2usize {
                let inner = first + column + (index % across * 16 + side);
                let (query, key) = if owns_queries { (outer, inner) } else { (inner, outer) };
                let dot = pair.extract(side);
                if comptime!(problem.biased) {
                    pair.insert(
                        side,
                        bias_and_mask(dot, bias, problem, place.head, query, key) * inverse,
                    );
                } else {
                    // The results of the cube's outer tokens past the end are dropped anyway.
                    let mut is_seen = inner < place.inner.rows;
                    if comptime!(problem.causal) {
                        is_seen = is_seen && key <= query;
                    }
                    pair.insert(side, select(is_seen, dot, MASKED * inverse));
                }
            }
            dots.set(index, quarter, pair);
        }
    }
}

/// The sum over the four lanes that share a row.
#[cube]
pub fn row_sum(share: f32) -> f32 {
    let half = share + plane_shuffle_xor(share, 1u32);
    half + plane_shuffle_xor(half, 2u32)
}

/// Writes one of this lane's rows of `result`, times `factor`.
#[cube]
pub fn write_row<T: Float>(
    out: &mut [Pair<T>],
    result: &Sums,
    #[comptime] row: usize,
    factor: f32,
    place: &Place,
    #[comptime] shape: Shape,
) {
    let view = place.outer;
    let token = outer_token(place, row, shape);
    if token < view.rows {
        let start = (view.offset + token * view.pitch) / 2 + lane() % 4;
        #[unroll]
        for line in 0..comptime!(shape.head_size / 8) {
            let block = comptime!(row / 2 * shape.pieces() + line / 2);
            let pair = result.get(block, comptime!(line % 2 * 2 + row % 2));
            out[start + 4 * line] = Vector::cast_from(pair * Pair::<f32>::cast_from(factor));
        }
    }
}
