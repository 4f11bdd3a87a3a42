//! The forward kernel, with its online softmax.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;

use super::steps::{
    add_weighted, bias_and_mask_all, dot, fetch, load_outer, outer_token, row_sum, write_row,
};
use super::{Shape, TILE};
use crate::attention::gpu::problem::{FLOOR, Problem, locate, needs_masking};
use crate::gpu::mma::{self, Line, Pair, Sums, bytes, exp2, lane, wait_for_copies};

#[cube(launch_unchecked)]
pub fn attention_forward_flash<T: Float>(
    q: &[Pair<T>],
    k: &[Line<T>],
    v: &[Line<T>],
    bias: &[f32],
    out: &mut [Pair<T>],
    logsumexp: &mut [f32],
    problem: &Problem,
    #[comptime] shape: Shape,
    #[define(T)] _type: ElemType,
) {
    let rows = comptime!(2 * shape.down);
    let across = comptime!(shape.across);
    let pieces = comptime!(shape.pieces());
    let place = locate(problem, true, comptime!(shape.tokens()));
    let size = comptime!(shape.tile_lines());
    let stage = mma::stage::<T>(comptime!(4 * size));
    fetch::<T>(k, v, place.inner, 0usize, stage, shape);
    let queries = load_outer::<T>(q, &place, shape);
    let mut result = Sums::new(comptime!(shape.down * pieces));
    // Scores stay plain dot products, and the scale is folded into the powers of two.
    let rate = problem.scale * LOG2_E;
    // Each row's greatest score, and this lane's share of its sum.
    let mut row_maxes = Array::<f32>::new(rows);
    let mut totals = Array::<f32>::new(rows);
    #[unroll]
    for row in 0..rows {
        row_maxes[row] = FLOOR / problem.scale;
        totals[row] = 0.0;
    }

    let mut now = stage;
    for first in range_stepped(0, problem.keys, TILE) {
        // Past this barrier, every plane has also finished with the stage that is filled next.
        wait_for_copies(0usize);
        let next = 2 * stage + bytes(2 * size) - now;
        fetch::<T>(k, v, place.inner, first + TILE, next, shape);
        let mut scores = dot::<T>(&queries, now, shape);
        if needs_masking(problem, &place, first + TILE) {
            bias_and_mask_all(&mut scores, bias, problem, &place, first, true, shape);
        }
        #[unroll]
        for row in 0..rows {
            let mut row_max = row_maxes[row];
            #[unroll]
            for j in 0..2 * across {
                let pair = scores.get(row / 2 * across + j / 2, j % 2 * 2 + row % 2);
                row_max = max(row_max, max(pair.extract(0usize), pair.extract(1usize)));
            }
            row_max = max(row_max, plane_shuffle_xor(row_max, 1u32));
            row_max = max(row_max, plane_shuffle_xor(row_max, 2u32));
            let correction = exp2((row_maxes[row] - row_max) * rate);
            row_maxes[row] = row_max;
            totals[row] *= correction;
            #[unroll]
            for j in 0..2 * across {
                let mut pair = scores.get(row / 2 * across + j / 2, j % 2 * 2 + row % 2);
                #[unroll]
                for side in 0..2usize {
                    // A bias may be so large that only the difference is exact enough.
                    let exponent = if comptime!(problem.biased) {
                        (pair.extract(side) - row_max) * rate
                    } else {
                        pair.extract(side) * rate - row_max * rate
                    };
                    pair.insert(side, exp2(exponent));
                    totals[row] += pair.extract(side);
                }
                scores.set(row / 2 * across + j / 2, j % 2 * 2 + row % 2, pair);
            }
            #[unroll]
            for j in 0..2 * pieces {
                let pair = result.get(row / 2 * pieces + j / 2, j % 2 * 2 + row % 2);
                let faded = pair * Pair::<f32>::cast_from(correction);
                result.set(row / 2 * pieces + j / 2, j % 2 * 2 + row % 2, faded);
            }
        }
        add_weighted::<T>(&mut result, &scores, now + bytes(size), shape);
        now = next;
    }
    // The last copies are of absent tokens, and no cube may end with any under way.
    wait_for_copies(0usize);

    #[unroll]
    for row in 0..rows {
        let total = row_sum(totals[row]);
        let total = select(total == 0.0, 1.0f32, total);
        write_row::<T>(out, &result, row, 1.0 / total, &place, shape);
        let query = outer_token(&place, row, shape);
        if query < problem.queries && lane().is_multiple_of(4) {
            logsumexp[place.head * problem.queries + query] =
                row_maxes[row] * problem.scale + total.ln();
        }
    }
}
