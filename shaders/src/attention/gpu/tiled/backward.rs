//! The backward kernels.

use cubecl::prelude::*;

use super::steps::{Dot, WeightedSum, locate, weight, write_row};
use super::{CELLS, TOKENS, Tiles};
use crate::attention::gpu::problem::{Problem, bias_and_mask, in_walk, query_view, walks};
use crate::gpu::tile::{Stage, Sum, cell_column, cell_row};

/// Pairs each query's logsumexp with the dot product of its result and that result's gradient.
/// A copy of the bias goes before them, as WebGPU has no ninth buffer for it in the next kernel.
#[cube(launch)]
pub fn compute_row_stats<T: Float>(
    out: &[T],
    grad: &[T],
    logsumexp: &[f32],
    bias: &[f32],
    row_stats: &mut [f32],
    problem: &Problem,
    #[define(T)] _type: ElemType,
) {
    if ABSOLUTE_POS < problem.bias_len {
        row_stats[ABSOLUTE_POS] = bias[ABSOLUTE_POS];
    }
    if ABSOLUTE_POS < logsumexp.len() {
        let view = query_view(problem, ABSOLUTE_POS / problem.queries);
        let start = view.offset + ABSOLUTE_POS % problem.queries * view.pitch;
        let mut delta = 0.0f32;
        for channel in start..start + problem.head_size {
            delta += f32::cast_from(out[channel]) * f32::cast_from(grad[channel]);
        }
        let stats = problem.bias_len + 2 * ABSOLUTE_POS;
        row_stats[stats] = logsumexp[ABSOLUTE_POS];
        row_stats[stats + 1] = delta;
    }
}

/// A cube owns queries, with the result's gradient as their `second`, and walks over keys, with
/// their values. Or it is the other way round, its tiles of scores are transposed, and it also
/// writes `value_grad`.
#[cube(launch_unchecked)]
pub fn attention_backward_tiled<T: Float, N: Size, S: Float>(
    outer: &[Vector<T, N>],
    outer_second: &[Vector<T, N>],
    inner: &[Vector<T, N>],
    inner_second: &[Vector<T, N>],
    row_stats: &[f32],
    outer_grad: &mut [T],
    value_grad: &mut [T],
    problem: &Problem,
    #[comptime] owns_queries: bool,
    #[comptime] tiles: Tiles,
    #[define(T, S)] _types: [ElemType; 2],
) {
    let place = locate(problem, owns_queries, tiles);
    let mut stage = Stage::<S>::new(comptime!(tiles.widest()), comptime!(tiles.scratch_len()));
    let mut outer_sums = Sum::new(comptime!(tiles.result));
    let mut value_sums = Sum::new(comptime!(tiles.result));

    for walk in 0..walks(problem, owns_queries) {
        let place = in_walk(&place, walk);
        let mut dot = Dot::<T>::new::<N>(outer, inner, &place, tiles);
        let mut second_dot = Dot::<T>::new::<N>(outer_second, inner_second, &place, tiles);
        let mut weighted = WeightedSum::<T>::new::<N>(inner, &place, tiles);
        let mut second_weighted = WeightedSum::<T>::new::<N>(inner_second, &place, tiles);
        for first in range_stepped(0, place.inner.rows, TOKENS) {
            let mut weights = dot.next::<N, S>(outer, inner, &place, first, &mut stage);
            let mut score_grads =
                second_dot.next::<N, S>(outer_second, inner_second, &place, first, &mut stage);
            #[unroll]
            for cell in 0..CELLS * CELLS {
                let row = place.first_token + cell_row(cell / CELLS);
                let column = first + cell_column(cell % CELLS);
                let (query, key) = if owns_queries { (row, column) } else { (column, row) };
                let stats = problem.bias_len
                    + 2 * (place.head * problem.queries + min(query, problem.queries - 1));
                let score =
                    bias_and_mask(weights.cells[cell], row_stats, problem, place.head, query, key);
                weights.cells[cell] = weight(score, row_stats[stats]);
                score_grads.cells[cell] =
                    weights.cells[cell] * (score_grads.cells[cell] - row_stats[stats + 1]);
            }
            weighted.next::<N, S>(&mut outer_sums, &score_grads, inner, &place, first, &mut stage);
            if !owns_queries {
                second_weighted.next::<N, S>(
                    &mut value_sums,
                    &weights,
                    inner_second,
                    &place,
                    first,
                    &mut stage,
                );
            }
        }
    }

    let columns = comptime!(tiles.result.cells().1);
    outer_sums.finish(&mut stage);
    #[unroll]
    for i in 0..CELLS {
        write_row::<T>(outer_grad, &outer_sums, i, problem.scale, &place, columns);
    }
    if !owns_queries {
        value_sums.finish(&mut stage);
        #[unroll]
        for i in 0..CELLS {
            write_row::<T>(value_grad, &value_sums, i, 1.0f32, &place, columns);
        }
    }
}
