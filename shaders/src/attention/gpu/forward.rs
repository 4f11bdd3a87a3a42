//! The forward kernel, with its online softmax.

use cubecl::prelude::*;

use super::steps::{Problem, adjust, dot_rows, locate, mix, weight, write_row};
use super::{OWN, TOKENS, Tiles};
use crate::attention::MASKED;
use crate::gpu::tile::{SIDE, Stage, Sum, cell_column, cell_row, rolled};

#[cube(launch_unchecked)]
pub fn attend<T: Float, N: Size, S: Float>(
    q: &[Vector<T, N>],
    k: &[Vector<T, N>],
    v: &[Vector<T, N>],
    bias: &[f32],
    out: &mut [T],
    log_sums: &mut [f32],
    problem: &Problem,
    #[comptime] tiles: Tiles,
    #[define(T, S)] _types: [ElemType; 2],
) {
    let place = locate(problem, problem.queries, tiles);
    let columns = comptime!(tiles.result.cells().1);
    let mut stage = Stage::<S>::new(comptime!(tiles.widest()), comptime!(tiles.scratch_len()));
    let mut result = Sum::new(comptime!(tiles.result));
    // Each row's greatest score so far, and this unit's share of its sum.
    let mut tops = Array::<f32>::new(OWN);
    let mut sums = Array::<f32>::new(OWN);
    #[unroll]
    for i in 0..OWN {
        tops[i] = MASKED;
        sums[i] = 0.0;
    }

    for first_key in range_stepped(0, problem.keys, TOKENS) {
        let mut scores = dot_rows(
            q,
            place.queries,
            place.first_token,
            k,
            place.keys,
            first_key,
            &mut stage,
            tiles,
        );
        #[unroll]
        for i in 0..OWN {
            let mut top = tops[i];
            #[unroll]
            for j in 0..OWN {
                let (query, key) = (place.first_token + cell_row(i), first_key + cell_column(j));
                let score =
                    adjust(scores.cells[i * OWN + j], bias, problem, place.head, query, key);
                scores.cells[i * OWN + j] = score;
                top = max(top, score);
            }
            stage.scratch[cell_row(i) * SIDE + cell_column(0)] = top;
        }
        sync_cube();
        #[unroll]
        for i in 0..OWN {
            let mut top = tops[i];
            for unit in 0..rolled(SIDE) {
                top = max(top, stage.scratch[cell_row(i) * SIDE + unit]);
            }
            let fade = (tops[i] - top).exp();
            tops[i] = top;
            sums[i] *= fade;
            #[unroll]
            for j in 0..OWN {
                scores.cells[i * OWN + j] = weight(scores.cells[i * OWN + j], top);
                sums[i] += scores.cells[i * OWN + j];
            }
            #[unroll]
            for j in 0..columns {
                result.cells[i * columns + j] *= fade;
            }
        }
        mix(&mut result, &scores, v, place.keys, first_key, place.first_channel, &mut stage, tiles);
        result.finish(&mut stage);
    }

    #[unroll]
    for i in 0..OWN {
        stage.scratch[cell_row(i) * SIDE + cell_column(0)] = sums[i];
    }
    sync_cube();
    #[unroll]
    for i in 0..OWN {
        let mut sum = 0.0f32;
        for unit in 0..rolled(SIDE) {
            sum += stage.scratch[cell_row(i) * SIDE + unit];
        }
        let sum = select(sum == 0.0, 1.0f32, sum);
        write_row::<T>(out, &result, i, 1.0 / sum, place.queries, &place, columns);
        let query = place.first_token + cell_row(i);
        if query < problem.queries && place.first_channel + cell_column(0) == 0 {
            log_sums[place.head * problem.queries + query] = tops[i] + sum.ln();
        }
    }
}
