//! The backward kernel.

use cubecl::prelude::*;

use super::steps::{Stage, power, read_line, result, row_sum};
use super::{Rows, TILE};
use crate::attention::gpu::problem::{Place, Problem, Side, locate};
use crate::gpu::mma::Pair;
use crate::gpu::stage::{Words, quad_of};
use crate::gpu::tile::{Quad, plane_width};

/// A cube owns queries, with the result's gradient as their `second`, and walks over keys, with
/// their values. Or it is the other way round, and its scores are transposed.
///
/// A query's summary is its log sum, and the dot product of its result and that result's gradient.
/// The queries' launch writes them, and the others read them.
#[cube(launch_unchecked)]
pub fn differentiate_rows<T: Float>(
    own: &[Words],
    own_second: &[Words],
    others: &[Words],
    others_second: &[Words],
    attended: &[Words],
    log_sums: &[f32],
    bias: &[f32],
    summaries: &mut [Pair<f32>],
    of_own: &mut [Quad<T>],
    of_values: &mut [Quad<T>],
    problem: &Problem,
    #[comptime] side: Side,
    #[comptime] rows: Rows,
    #[define(T)] _type: ElemType,
) {
    // Planes of another width than was planned do nothing, which the self-check sees.
    if plane_width(comptime!(rows.units)) != comptime!(rows.units.width) {
        terminate!();
    }
    let (owns_queries, quads) = comptime!((side == Side::Queries, rows.quads()));
    let place = locate(problem, owns_queries, comptime!(rows.tokens()));
    let mut stage = Stage::<T>::new(rows);
    let mut own_summary = Pair::<f32>::zeroed();
    if owns_queries {
        let query = place.first_token + stage.row;
        own_summary =
            summarize::<T>(attended, own_second, log_sums, summaries, &place, query, rows);
    }
    let firsts = stage.own(own, &place);
    let seconds = if comptime!(side.has_own() && !rows.parks) {
        stage.own(own_second, &place)
    } else {
        Sequence::new()
    };
    if comptime!(rows.parks) {
        stage.park(own_second, &place);
    }
    let (for_own, for_values) = (result(rows), result(rows));

    for first in range_stepped(0, place.others.rows, TILE) {
        stage.load(others, others_second, place.others, first, first, 0usize);
        let mut weights = stage.dot(&firsts, 0usize);
        let mut slopes = if comptime!(side.has_own()) {
            stage.dot(&seconds, 1usize)
        } else {
            Array::<Quad<f32>>::new(quads)
        };
        stage.score(&mut weights, bias, problem, &place, first, owns_queries);
        #[unroll]
        for quad in 0..quads {
            let mut weight = weights[quad];
            let mut mean = Quad::<f32>::zeroed();
            #[unroll]
            for lane in 0..4usize {
                let mut summary = own_summary;
                if !owns_queries {
                    let query = min(first + 4 * (stage.quad + quad) + lane, problem.queries - 1);
                    summary = summaries[place.head * problem.queries + query];
                }
                weight.insert(lane, power(weight.extract(lane) - summary.extract(0usize), rows));
                mean.insert(lane, summary.extract(1usize));
            }
            weights[quad] = weight;
            if comptime!(side.has_own()) {
                slopes[quad] = weight * (slopes[quad] - mean);
            }
        }
        if comptime!(side.has_values()) {
            stage.mix(&for_values, &weights, 1usize);
        }
        if comptime!(side.has_own()) {
            stage.mix(&for_own, &slopes, 0usize);
        }
    }

    if comptime!(side.has_own()) {
        stage.write(of_own, &for_own, problem.scale, &place);
    }
    if comptime!(side.has_values()) {
        stage.write(of_values, &for_values, 1.0f32, &place);
    }
}

/// Writes and returns the summary of this lane's query.
#[cube]
fn summarize<T: Float>(
    results: &[Words],
    grads: &[Words],
    log_sums: &[f32],
    summaries: &mut [Pair<f32>],
    place: &Place,
    query: usize,
    #[comptime] rows: Rows,
) -> Pair<f32> {
    let (view, sharers) = (place.own, comptime!(rows.sharers()));
    let mut products = Quad::<f32>::zeroed();
    for line in range_stepped(UNIT_POS as usize % sharers, comptime!(rows.head_size / 8), sharers) {
        let result = read_line(results, view, query, line, true);
        let grad = read_line(grads, view, query, line, true);
        #[unroll]
        for half in 0..2usize {
            products += Quad::<f32>::cast_from(quad_of::<T>(result, half))
                * Quad::<f32>::cast_from(quad_of::<T>(grad, half));
        }
    }
    let share = products.extract(0usize)
        + products.extract(1usize)
        + products.extract(2usize)
        + products.extract(3usize);
    let at = place.head * view.rows + min(query, view.rows - 1);
    let mut summary = Pair::<f32>::zeroed();
    summary.insert(0usize, log_sums[at]);
    summary.insert(1usize, row_sum(share, rows));
    if query < view.rows && (UNIT_POS as usize).is_multiple_of(sharers) {
        summaries[at] = summary;
    }
    summary
}
