//! The forward kernel, with its online softmax.

use cubecl::prelude::*;

use super::steps::{Stage, power, result, row_sum};
use super::{Rows, TILE};
use crate::attention::gpu::HEADROOM;
use crate::attention::gpu::problem::{FLOOR, Problem, locate};
use crate::gpu::stage::Words;
use crate::gpu::tile::{Quad, plane_width};

#[cube(launch_unchecked)]
pub fn attention_forward_rows<T: Float>(
    q: &[Words],
    k: &[Words],
    v: &[Words],
    bias: &[f32],
    out: &mut [Quad<T>],
    logsumexp: &mut [f32],
    problem: &Problem,
    #[comptime] rows: Rows,
    #[define(T)] _type: ElemType,
) {
    // Planes of another width than was planned do nothing, which the self-check sees.
    if plane_width(comptime!(rows.units)) != comptime!(rows.units.width) {
        terminate!();
    }
    let place = locate(problem, true, comptime!(rows.tokens()));
    let quads = comptime!(rows.quads());
    let mut stage = Stage::<T>::new(rows);
    let queries = stage.load_outer(q, &place);
    let mut sums = result(rows);
    // The row's reference, which is a score near its greatest, and this lane's share of its sum.
    let mut row_max = FLOOR.runtime();
    let mut total = 0.0f32;

    for first in range_stepped(0, problem.keys, TILE) {
        stage.load(k, v, place.inner, first, first, 0usize);
        let mut scores = stage.dot(&queries, 0usize);
        stage.score(&mut scores, bias, problem, &place, first, true);
        let mut peak = row_max;
        #[unroll]
        for cell in 0..4 * quads {
            peak = max(peak, scores[cell / 4].extract(cell % 4));
        }
        // Lavapipe takes a plane's barrier for the cube's, so there all planes go the same way.
        if plane_any(peak > row_max + HEADROOM) || comptime!(rows.is_emulated) {
            #[unroll]
            for bit in 0..comptime!(rows.sharers().ilog2()) {
                peak = max(peak, plane_shuffle_xor(peak, 1u32 << bit));
            }
            let correction = power(row_max - peak, rows);
            row_max = peak;
            total *= correction;
            if first > 0 {
                stage.rescale(&mut sums, correction);
            }
        }
        #[unroll]
        for quad in 0..quads {
            let mut weights = scores[quad];
            #[unroll]
            for lane in 0..4usize {
                weights.insert(lane, power(weights.extract(lane) - row_max, rows));
                total += weights.extract(lane);
            }
            scores[quad] = weights;
        }
        stage.add_weighted(&sums, &scores, 1usize);
    }

    let total = row_sum(total, rows);
    let total = select(total == 0.0, 1.0f32, total);
    stage.write(out, &sums, 1.0 / total, &place);
    let query = place.first_token + stage.row;
    if query < problem.queries && stage.quad == 0 {
        logsumexp[place.head * problem.queries + query] = row_max + total.ln();
    }
}
