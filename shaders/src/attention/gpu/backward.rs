//! The backward kernels. Each gradient has a launch of its own, so no two cubes add to one element
//! and a run repeats exactly.

use cubecl::prelude::*;

use super::steps::{Problem, adjust, dot_rows, head_view, locate, mix, weight, write_row};
use super::{OWN, TOKENS, Tiles};
use crate::gpu::tile::{Stage, Sum, cell_column, cell_row};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gradient {
    Query,
    Key,
    Value,
}

/// Pairs each query's log sum with the dot product of its result and that result's gradient.
#[cube(launch)]
pub fn summarize<T: Float>(
    out: &[T],
    grad: &[T],
    log_sums: &[f32],
    summaries: &mut [f32],
    problem: &Problem,
    #[define(T)] _type: ElemType,
) {
    if ABSOLUTE_POS < log_sums.len() {
        let view = head_view(problem, ABSOLUTE_POS / problem.queries, problem.queries);
        let start = view.offset + ABSOLUTE_POS % problem.queries * view.pitch;
        let mut mean = 0.0f32;
        for channel in start..start + problem.head_size {
            mean += f32::cast_from(out[channel]) * f32::cast_from(grad[channel]);
        }
        summaries[2 * ABSOLUTE_POS] = log_sums[ABSOLUTE_POS];
        summaries[2 * ABSOLUTE_POS + 1] = mean;
    }
}

/// For the gradients of keys and values a cube owns keys, and its tiles of scores are transposed.
#[cube(launch_unchecked)]
pub fn differentiate<T: Float, N: Size, S: Float>(
    q: &[Vector<T, N>],
    k: &[Vector<T, N>],
    v: &[Vector<T, N>],
    grad: &[Vector<T, N>],
    bias: &[f32],
    summaries: &[f32],
    out: &mut [T],
    problem: &Problem,
    #[comptime] gradient: Gradient,
    #[comptime] tiles: Tiles,
    #[define(T, S)] _types: [ElemType; 2],
) {
    let of_queries = comptime!(gradient == Gradient::Query);
    let place = locate(problem, if of_queries { problem.queries } else { problem.keys }, tiles);
    let (own, others) =
        if of_queries { (place.queries, place.keys) } else { (place.keys, place.queries) };
    let mine = place.first_token;
    let mut stage = Stage::<S>::new(comptime!(tiles.widest()), comptime!(tiles.scratch_len()));
    let mut result = Sum::new(comptime!(tiles.result));

    for first in range_stepped(0, others.rows, TOKENS) {
        let mut scores = if of_queries {
            dot_rows(q, own, mine, k, others, first, &mut stage, tiles)
        } else {
            dot_rows(k, own, mine, q, others, first, &mut stage, tiles)
        };
        let slopes = if of_queries {
            dot_rows(grad, own, mine, v, others, first, &mut stage, tiles)
        } else if comptime!(gradient == Gradient::Key) {
            dot_rows(v, own, mine, grad, others, first, &mut stage, tiles)
        } else {
            Sum::new(comptime!(tiles.scores))
        };
        #[unroll]
        for i in 0..OWN {
            #[unroll]
            for j in 0..OWN {
                let (row, column) = (mine + cell_row(i), first + cell_column(j));
                let (query, key) = if of_queries { (row, column) } else { (column, row) };
                let summary = 2 * (place.head * problem.queries + min(query, problem.queries - 1));
                let score =
                    adjust(scores.cells[i * OWN + j], bias, problem, place.head, query, key);
                let mut value = weight(score, summaries[summary]);
                if comptime!(gradient != Gradient::Value) {
                    value *= slopes.cells[i * OWN + j] - summaries[summary + 1];
                }
                scores.cells[i * OWN + j] = value;
            }
        }
        if of_queries {
            mix(&mut result, &scores, k, others, first, place.first_channel, &mut stage, tiles);
        } else if comptime!(gradient == Gradient::Key) {
            mix(&mut result, &scores, q, others, first, place.first_channel, &mut stage, tiles);
        } else {
            mix(&mut result, &scores, grad, others, first, place.first_channel, &mut stage, tiles);
        }
    }

    result.finish(&mut stage);
    let factor = select(comptime!(gradient == Gradient::Value), 1.0f32, problem.scale);
    #[unroll]
    for i in 0..OWN {
        write_row::<T>(out, &result, i, factor, own, &place, comptime!(tiles.result.cells().1));
    }
}
