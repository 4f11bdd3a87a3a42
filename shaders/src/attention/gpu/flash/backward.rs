//! The backward kernel.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;

use super::steps::{adjust_all, dot, fetch, load_own, mix, own_token, row_sum, write_row};
use super::{Shape, TILE};
use crate::attention::gpu::problem::{Place, Problem, Side, locate, needs_adjusting};
use crate::gpu::mma::{self, Line, Pair, Sums, arrive, bytes, exp2, lane, pair_at};

/// A cube owns queries, with the result's gradient as their `second`, and walks over keys, with
/// their values. Or it is the other way round, and its scores are transposed.
///
/// A query's summary is its log sum to the base 2, and the dot product of its result and that
/// result's gradient. The queries' launch writes them, and the others read them.
#[cube(launch_unchecked)]
pub fn differentiate_flash<T: Float>(
    own: &[Pair<T>],
    own_second: &[Pair<T>],
    others: &[Line<T>],
    others_second: &[Line<T>],
    attended: &[Pair<T>],
    log_sums: &[f32],
    bias: &[f32],
    summaries: &mut [Pair<f32>],
    of_own: &mut [Pair<T>],
    of_values: &mut [Pair<T>],
    problem: &Problem,
    #[comptime] side: Side,
    #[comptime] shape: Shape,
    #[define(T)] _type: ElemType,
) {
    let (owns_queries, rows) = comptime!((side == Side::Queries, 2 * shape.down));
    let (across, size) = comptime!((shape.across, shape.tile_lines()));
    let place = locate(problem, owns_queries, comptime!(shape.tokens()));
    let stage = mma::stage::<T>(comptime!(4 * size));
    fetch::<T>(others, others_second, place.others, 0usize, stage, shape);
    let firsts = load_own::<T>(own, &place, shape);
    let seconds = load_own::<T>(own_second, &place, shape);
    let mut own_summaries = Array::<Pair<f32>>::new(rows);
    if owns_queries {
        let results = load_own::<T>(attended, &place, shape);
        #[unroll]
        for row in 0..rows {
            own_summaries[row] =
                summarize::<T>(&results, &seconds, log_sums, summaries, &place, row, shape);
        }
    }
    let mut for_own = Sums::new(comptime!(shape.down * shape.pieces()));
    let mut for_values = Sums::new(comptime!(shape.down * shape.pieces()));
    let rate = problem.scale * LOG2_E;

    let mut now = stage;
    for tile in range_stepped(0, place.others.rows, TILE) {
        // Past this barrier, every plane has also finished with the stage that is filled next.
        arrive(0usize);
        let next = 2 * stage + bytes(2 * size) - now;
        fetch::<T>(others, others_second, place.others, tile + TILE, next, shape);
        for first in
            range_stepped(tile, min(tile + TILE, place.others.rows), comptime!(16 * across))
        {
            let base = now + bytes((first - tile) * comptime!(shape.pitch()));
            let mut weights = dot::<T>(&firsts, base, shape);
            let mut slopes = if comptime!(side.has_own()) {
                dot::<T>(&seconds, base + bytes(size), shape)
            } else {
                Sums::new(comptime!(shape.down * across))
            };
            if needs_adjusting(problem, &place, first + 16 * across) {
                adjust_all(&mut weights, bias, problem, &place, first, owns_queries, shape);
            }
            #[unroll]
            for index in 0..comptime!(shape.down * across) {
                #[unroll]
                for quarter in 0..4usize {
                    let mut weight = weights.get(index, quarter);
                    let mut slope = slopes.get(index, quarter);
                    #[unroll]
                    for half in 0..2usize {
                        let summary = if owns_queries {
                            own_summaries[index / across * 2 + quarter % 2]
                        } else {
                            let (_, column) = pair_at(quarter);
                            let query = first + column + (index % across * 16 + half);
                            summaries
                                [place.head * problem.queries + min(query, problem.queries - 1)]
                        };
                        let power = exp2(weight.extract(half) * rate - summary.extract(0usize));
                        weight.insert(half, power);
                        slope.insert(half, power * (slope.extract(half) - summary.extract(1usize)));
                    }
                    weights.set(index, quarter, weight);
                    slopes.set(index, quarter, slope);
                }
            }
            if comptime!(side.has_values()) {
                mix::<T>(&mut for_values, &weights, base + bytes(size), shape);
            }
            if comptime!(side.has_own()) {
                mix::<T>(&mut for_own, &slopes, base, shape);
            }
        }
        now = next;
    }
    // The last copies are of absent tokens, and no cube may end with any under way.
    arrive(0usize);

    #[unroll]
    for row in 0..rows {
        if comptime!(side.has_own()) {
            write_row::<T>(of_own, &for_own, row, problem.scale, &place, shape);
        }
        if comptime!(side.has_values()) {
            write_row::<T>(of_values, &for_values, row, 1.0f32, &place, shape);
        }
    }
}

/// Writes and returns the summary of the query in one of this lane's rows.
#[cube]
fn summarize<T: Float>(
    results: &Sequence<Array<Pair<T>>>,
    grads: &Sequence<Array<Pair<T>>>,
    log_sums: &[f32],
    summaries: &mut [Pair<f32>],
    place: &Place,
    #[comptime] row: usize,
    #[comptime] shape: Shape,
) -> Pair<f32> {
    let mut products = Pair::<f32>::zeroed();
    #[unroll]
    for line in 0..comptime!(shape.head_size / 8) {
        let (block, quarter) =
            comptime!((row / 2 * shape.pieces() + line / 2, line % 2 * 2 + row % 2));
        products += wide::<T>(&results[block], quarter) * wide::<T>(&grads[block], quarter);
    }
    let (query, queries) = (own_token(place, row, shape), place.own.rows);
    let at = place.head * queries + min(query, queries - 1);
    let mut summary = Pair::<f32>::zeroed();
    summary.insert(0usize, log_sums[at] * LOG2_E);
    summary.insert(1usize, row_sum(products.extract(0usize) + products.extract(1usize)));
    if query < queries && lane().is_multiple_of(4) {
        summaries[at] = summary;
    }
    summary
}

#[cube]
fn wide<T: Float>(block: &Array<Pair<T>>, #[comptime] quarter: usize) -> Pair<f32> {
    Vector::cast_from(block[quarter])
}
