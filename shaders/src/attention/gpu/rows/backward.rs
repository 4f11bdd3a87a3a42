//! The backward kernel.

use cubecl::prelude::*;

use super::steps::{Stage, power, read_line, result, row_sum};
use super::{Rows, TILE};
use crate::attention::gpu::problem::{Place, Problem, Side, in_walk, locate, walks};
use crate::gpu::mma::Pair;
use crate::gpu::stage::{Words, quad_of};
use crate::gpu::tile::{Quad, plane_width};

/// A cube owns queries, with the result's gradient as their `second`, and walks over keys, with
/// their values. Or it is the other way round, and its scores are transposed.
///
/// A query's statistics are its logsumexp, and the dot product of its result and that result's
/// gradient. The queries' launch writes them, and the others read them.
#[cube(launch_unchecked)]
pub fn attention_backward_rows<T: Float>(
    outer: &[Words],
    outer_second: &[Words],
    inner: &[Words],
    inner_second: &[Words],
    output: &[Words],
    logsumexp: &[f32],
    bias: &[f32],
    row_stats: &mut [Pair<f32>],
    outer_grad: &mut [Quad<T>],
    value_grad: &mut [Quad<T>],
    problem: &Problem,
    #[comptime] side: Side,
    #[comptime] rows: Rows,
    #[define(T)] _type: ElemType,
) {
    // Planes of another width than was planned do nothing, which the self-check sees.
    if plane_width(comptime!(rows.units)) != comptime!(rows.units.width) {
        terminate!();
    }
    let owns_queries = comptime!(side == Side::Queries);
    let quads = comptime!(rows.quads());
    let place = locate(problem, owns_queries, comptime!(rows.tokens()));
    let mut stage = Stage::<T>::new(rows);
    let mut outer_stats = Pair::<f32>::zeroed();
    if owns_queries {
        let query = place.first_token + stage.row;
        outer_stats =
            compute_row_stats::<T>(output, outer_second, logsumexp, row_stats, &place, query, rows);
    }
    let firsts = stage.load_outer(outer, &place);
    let seconds = if comptime!(side.has_outer_grad() && !rows.parks) {
        stage.load_outer(outer_second, &place)
    } else {
        Sequence::new()
    };
    if comptime!(rows.parks) {
        stage.park(outer_second, &place);
    }
    let outer_sums = result(rows);
    let value_sums = result(rows);

    for walk in 0..walks(problem, owns_queries) {
        let place = in_walk(&place, walk);
        for first in range_stepped(0, place.inner.rows, TILE) {
            stage.load(inner, inner_second, place.inner, first, first, 0usize);
            let mut weights = stage.dot(&firsts, 0usize);
            let mut score_grads = if comptime!(side.has_outer_grad()) {
                stage.dot(&seconds, 1usize)
            } else {
                Array::<Quad<f32>>::new(quads)
            };
            stage.score(&mut weights, bias, problem, &place, first, owns_queries);
            #[unroll]
            for quad in 0..quads {
                let mut weight = weights[quad];
                let mut delta = Quad::<f32>::zeroed();
                #[unroll]
                for lane in 0..4usize {
                    let mut stats = outer_stats;
                    if !owns_queries {
                        let query =
                            min(first + 4 * (stage.quad + quad) + lane, problem.queries - 1);
                        stats = row_stats[place.head * problem.queries + query];
                    }
                    weight.insert(lane, power(weight.extract(lane) - stats.extract(0usize), rows));
                    delta.insert(lane, stats.extract(1usize));
                }
                weights[quad] = weight;
                if comptime!(side.has_outer_grad()) {
                    score_grads[quad] = weight * (score_grads[quad] - delta);
                }
            }
            if comptime!(side.has_value_grad()) {
                stage.add_weighted(&value_sums, &weights, 1usize);
            }
            if comptime!(side.has_outer_grad()) {
                stage.add_weighted(&outer_sums, &score_grads, 0usize);
            }
        }
    }

    if comptime!(side.has_outer_grad()) {
        stage.write(outer_grad, &outer_sums, problem.scale, &place);
    }
    if comptime!(side.has_value_grad()) {
        stage.write(value_grad, &value_sums, 1.0f32, &place);
    }
}

/// Writes and returns the statistics of this lane's query.
#[cube]
fn compute_row_stats<T: Float>(
    results: &[Words],
    grads: &[Words],
    logsumexp: &[f32],
    row_stats: &mut [Pair<f32>],
    place: &Place,
    query: usize,
    #[comptime] rows: Rows,
) -> Pair<f32> {
    let view = place.outer;
    let sharers = comptime!(rows.sharers());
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
    let mut stats = Pair::<f32>::zeroed();
    stats.insert(0usize, logsumexp[at]);
    stats.insert(1usize, row_sum(share, rows));
    if query < view.rows && (UNIT_POS as usize).is_multiple_of(sharers) {
        row_stats[at] = stats;
    }
    stats
}
