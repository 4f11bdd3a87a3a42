//! The backward kernels.

use cubecl::prelude::*;

use super::steps::{Dot, Mix, locate, weight, write_row};
use super::{OWN, TOKENS, Tiles};
use crate::attention::gpu::problem::{Problem, adjust, head_view};
use crate::gpu::tile::{Stage, Sum, cell_column, cell_row};

/// Pairs each query's log sum with the dot product of its result and that result's gradient.
/// A copy of the bias goes before them, as WebGPU has no ninth buffer for it in the next kernel.
#[cube(launch)]
pub fn summarize<T: Float>(
    out: &[T],
    grad: &[T],
    log_sums: &[f32],
    bias: &[f32],
    summaries: &mut [f32],
    problem: &Problem,
    #[define(T)] _type: ElemType,
) {
    if ABSOLUTE_POS < problem.bias_len {
        summaries[ABSOLUTE_POS] = bias[ABSOLUTE_POS];
    }
    if ABSOLUTE_POS < log_sums.len() {
        let view = head_view(problem, ABSOLUTE_POS / problem.queries, problem.queries);
        let start = view.offset + ABSOLUTE_POS % problem.queries * view.pitch;
        let mut mean = 0.0f32;
        for channel in start..start + problem.head_size {
            mean += f32::cast_from(out[channel]) * f32::cast_from(grad[channel]);
        }
        let summary = problem.bias_len + 2 * ABSOLUTE_POS;
        summaries[summary] = log_sums[ABSOLUTE_POS];
        summaries[summary + 1] = mean;
    }
}

/// A cube owns queries, with the result's gradient as their `second`, and walks over keys, with
/// their values. Or it is the other way round, its tiles of scores are transposed, and it also
/// writes `of_values`.
#[cube(launch_unchecked)]
pub fn differentiate_tiles<T: Float, N: Size, S: Float>(
    own: &[Vector<T, N>],
    own_second: &[Vector<T, N>],
    others: &[Vector<T, N>],
    others_second: &[Vector<T, N>],
    summaries: &[f32],
    of_own: &mut [T],
    of_values: &mut [T],
    problem: &Problem,
    #[comptime] owns_queries: bool,
    #[comptime] tiles: Tiles,
    #[define(T, S)] _types: [ElemType; 2],
) {
    let place = if owns_queries {
        locate(problem, problem.queries, problem.keys, tiles)
    } else {
        locate(problem, problem.keys, problem.queries, tiles)
    };
    let mut stage = Stage::<S>::new(comptime!(tiles.widest()), comptime!(tiles.scratch_len()));
    let mut for_own = Sum::new(comptime!(tiles.result));
    let mut for_values = Sum::new(comptime!(tiles.result));
    let mut dot = Dot::<T>::new::<N>(own, others, &place, tiles);
    let mut second_dot = Dot::<T>::new::<N>(own_second, others_second, &place, tiles);
    let mut mix = Mix::<T>::new::<N>(others, &place, tiles);
    let mut second_mix = Mix::<T>::new::<N>(others_second, &place, tiles);

    for first in range_stepped(0, place.others.rows, TOKENS) {
        let mut weights = dot.next::<N, S>(own, others, &place, first, &mut stage);
        let mut slopes =
            second_dot.next::<N, S>(own_second, others_second, &place, first, &mut stage);
        #[unroll]
        for cell in 0..OWN * OWN {
            let row = place.first_token + cell_row(cell / OWN);
            let column = first + cell_column(cell % OWN);
            let (query, key) = if owns_queries { (row, column) } else { (column, row) };
            let summary = problem.bias_len
                + 2 * (place.head * problem.queries + min(query, problem.queries - 1));
            let score = adjust(weights.cells[cell], summaries, problem, place.head, query, key);
            weights.cells[cell] = weight(score, summaries[summary]);
            slopes.cells[cell] =
                weights.cells[cell] * (slopes.cells[cell] - summaries[summary + 1]);
        }
        mix.next::<N, S>(&mut for_own, &slopes, others, &place, first, &mut stage);
        if !owns_queries {
            second_mix.next::<N, S>(
                &mut for_values,
                &weights,
                others_second,
                &place,
                first,
                &mut stage,
            );
        }
    }

    let columns = comptime!(tiles.result.cells().1);
    for_own.finish(&mut stage);
    #[unroll]
    for i in 0..OWN {
        write_row::<T>(of_own, &for_own, i, problem.scale, &place, columns);
    }
    if !owns_queries {
        for_values.finish(&mut stage);
        #[unroll]
        for i in 0..OWN {
            write_row::<T>(of_values, &for_values, i, 1.0f32, &place, columns);
        }
    }
}
