//! The forward kernel, with its online softmax.

use cubecl::prelude::*;

use super::steps::{Dot, Mix, locate, weight, write_row};
use super::{OWN, TOKENS, Tiles};
use crate::attention::MASKED;
use crate::attention::gpu::HEADROOM;
use crate::attention::gpu::problem::{Problem, adjust};
use crate::gpu::tile::{SIDE, Stage, Sum, cell_column, cell_row, turns};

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
    let place = locate(problem, problem.queries, problem.keys, tiles);
    let columns = comptime!(tiles.result.cells().1);
    let mut stage = Stage::<S>::new(comptime!(tiles.widest()), comptime!(tiles.scratch_len()));
    let mut result = Sum::new(comptime!(tiles.result));
    let mut dot = Dot::<T>::new::<N>(q, k, &place, tiles);
    let mut mix = Mix::<T>::new::<N>(v, &place, tiles);
    // The end of the latest tile in which a score passed its headroom.
    let mut passed = Shared::<[u32]>::new_slice(1usize);
    if UNIT_POS == 0 {
        passed[0] = 0;
    }
    // Each row's reference, which is a score near its greatest, and this unit's share of its sum.
    let mut tops = Array::<f32>::new(OWN);
    let mut sums = Array::<f32>::new(OWN);
    #[unroll]
    for i in 0..OWN {
        tops[i] = MASKED;
        sums[i] = 0.0;
    }

    for first_key in range_stepped(0, problem.keys, TOKENS) {
        let mut scores = dot.next::<N, S>(q, k, &place, first_key, &mut stage);
        let mark = (first_key + TOKENS) as u32;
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
            if top > tops[i] + HEADROOM {
                passed[0] = mark;
            }
        }
        if workgroup_uniform_load(&passed[0]) == mark {
            result.finish(&mut stage);
            #[unroll]
            for i in 0..OWN {
                let mut top = tops[i];
                #[unroll]
                for j in 0..OWN {
                    top = max(top, scores.cells[i * OWN + j]);
                }
                stage.scratch[cell_row(i) * SIDE + cell_column(0)] = top;
            }
            sync_cube();
            #[unroll]
            for i in 0..OWN {
                let mut top = tops[i];
                for unit in 0..turns(SIDE, comptime!(tiles.result.rolled)) {
                    top = max(top, stage.scratch[cell_row(i) * SIDE + unit]);
                }
                let fade = (tops[i] - top).exp();
                tops[i] = top;
                sums[i] *= fade;
                #[unroll]
                for j in 0..columns {
                    result.cells[i * columns + j] *= fade;
                }
            }
        }
        #[unroll]
        for cell in 0..OWN * OWN {
            scores.cells[cell] = weight(scores.cells[cell], tops[cell / OWN]);
            sums[cell / OWN] += scores.cells[cell];
        }
        mix.next::<N, S>(&mut result, &scores, v, &place, first_key, &mut stage);
    }

    result.finish(&mut stage);
    #[unroll]
    for i in 0..OWN {
        stage.scratch[cell_row(i) * SIDE + cell_column(0)] = sums[i];
    }
    sync_cube();
    #[unroll]
    for i in 0..OWN {
        let mut sum = 0.0f32;
        for unit in 0..turns(SIDE, comptime!(tiles.result.rolled)) {
            sum += stage.scratch[cell_row(i) * SIDE + unit];
        }
        let sum = select(sum == 0.0, 1.0f32, sum);
        write_row::<T>(out, &result, i, 1.0 / sum, &place, columns);
        let query = place.first_token + cell_row(i);
        if query < problem.queries && place.first_channel + cell_column(0) == 0 {
            log_sums[place.head * problem.queries + query] = tops[i] + sum.ln();
        }
    }
}
