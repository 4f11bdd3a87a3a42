//! The forward kernel, with its online softmax.

use cubecl::prelude::*;

use super::steps::{Dot, WeightedSum, locate, weight, write_row};
use super::{CELLS, TOKENS, Tiles};
use crate::attention::MASKED;
use crate::attention::gpu::HEADROOM;
use crate::attention::gpu::problem::{Problem, bias_and_mask};
use crate::gpu::tile::{SIDE, Stage, Sum, cell_column, cell_row, loop_count};

#[cube(launch_unchecked)]
pub fn attention_forward_tiled<T: Float, N: Size, S: Float>(
    q: &[Vector<T, N>],
    k: &[Vector<T, N>],
    v: &[Vector<T, N>],
    bias: &[f32],
    out: &mut [T],
    logsumexp: &mut [f32],
    problem: &Problem,
    #[comptime] tiles: Tiles,
    #[define(T, S)] _types: [ElemType; 2],
) {
    let place = locate(problem, true, tiles);
    let columns = comptime!(tiles.result.cells().1);
    let mut stage = Stage::<S>::new(comptime!(tiles.widest()), comptime!(tiles.scratch_len()));
    let mut result = Sum::new(comptime!(tiles.result));
    let mut dot = Dot::<T>::new::<N>(q, k, &place, tiles);
    let mut weighted = WeightedSum::<T>::new::<N>(v, &place, tiles);
    // The end of the latest tile in which a score passed its headroom.
    let mut passed = Shared::<[u32]>::new_slice(1usize);
    if UNIT_POS == 0 {
        passed[0] = 0;
    }
    // Each row's reference, which is a score near its greatest, and this unit's share of its sum.
    let mut row_maxes = Array::<f32>::new(CELLS);
    let mut sums = Array::<f32>::new(CELLS);
    #[unroll]
    for i in 0..CELLS {
        row_maxes[i] = MASKED;
        sums[i] = 0.0;
    }

    for first_key in range_stepped(0, problem.keys, TOKENS) {
        let mut scores = dot.next::<N, S>(q, k, &place, first_key, &mut stage);
        let mark = (first_key + TOKENS) as u32;
        #[unroll]
        for i in 0..CELLS {
            let mut row_max = row_maxes[i];
            #[unroll]
            for j in 0..CELLS {
                let query = place.first_token + cell_row(i);
                let key = first_key + cell_column(j);
                let score = bias_and_mask(
                    scores.cells[i * CELLS + j],
                    bias,
                    problem,
                    place.head,
                    query,
                    key,
                );
                scores.cells[i * CELLS + j] = score;
                row_max = max(row_max, score);
            }
            if row_max > row_maxes[i] + HEADROOM {
                passed[0] = mark;
            }
        }
        if workgroup_uniform_load(&passed[0]) == mark {
            result.finish(&mut stage);
            #[unroll]
            for i in 0..CELLS {
                let mut row_max = row_maxes[i];
                #[unroll]
                for j in 0..CELLS {
                    row_max = max(row_max, scores.cells[i * CELLS + j]);
                }
                stage.scratch[cell_row(i) * SIDE + cell_column(0)] = row_max;
            }
            sync_cube();
            #[unroll]
            for i in 0..CELLS {
                let mut row_max = row_maxes[i];
                for unit in 0..loop_count(SIDE, comptime!(tiles.result.rolled)) {
                    row_max = max(row_max, stage.scratch[cell_row(i) * SIDE + unit]);
                }
                let correction = (row_maxes[i] - row_max).exp();
                row_maxes[i] = row_max;
                sums[i] *= correction;
                #[unroll]
                for j in 0..columns {
                    result.cells[i * columns + j] *= correction;
                }
            }
        }
        #[unroll]
        for cell in 0..CELLS * CELLS {
            scores.cells[cell] = weight(scores.cells[cell], row_maxes[cell / CELLS]);
            sums[cell / CELLS] += scores.cells[cell];
        }
        weighted.next::<N, S>(&mut result, &scores, v, &place, first_key, &mut stage);
    }

    result.finish(&mut stage);
    #[unroll]
    for i in 0..CELLS {
        stage.scratch[cell_row(i) * SIDE + cell_column(0)] = sums[i];
    }
    sync_cube();
    #[unroll]
    for i in 0..CELLS {
        let mut sum = 0.0f32;
        for unit in 0..loop_count(SIDE, comptime!(tiles.result.rolled)) {
            sum += stage.scratch[cell_row(i) * SIDE + unit];
        }
        let sum = select(sum == 0.0, 1.0f32, sum);
        write_row::<T>(out, &result, i, 1.0 / sum, &place, columns);
        let query = place.first_token + cell_row(i);
        if query < problem.queries && place.first_channel + cell_column(0) == 0 {
            logsumexp[place.head * problem.queries + query] = row_maxes[i] + sum.ln();
        }
    }
}
