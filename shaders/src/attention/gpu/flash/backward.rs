//! The backward kernel.

use std::f32::consts::LOG2_E;

use cubecl::prelude::*;

use super::steps::{
    add_weighted, bias_and_mask_all, dot, fetch, load_outer, outer_token, row_sum, write_row,
};
use super::{Shape, TILE};
use crate::attention::gpu::problem::{
    Place, Problem, Side, heads_later, in_walk, locate, needs_masking, walks,
};
use crate::gpu::mma::{self, Line, Pair, Sums, bytes, exp2, lane, pair_at, wait_for_copies};

/// A cube owns queries, with the result's gradient as their `second`, and walks over keys, with
/// their values. Or it is the other way round, and its scores are transposed.
///
/// A query's statistics are its logsumexp to the base 2, and the dot product of its result and that
/// result's gradient. The queries' launch writes them, and the others read them.
#[cube(launch_unchecked)]
pub fn attention_backward_flash<T: Float>(
    outer: &[Pair<T>],
    outer_second: &[Pair<T>],
    inner: &[Line<T>],
    inner_second: &[Line<T>],
    output: &[Pair<T>],
    logsumexp: &[f32],
    bias: &[f32],
    row_stats: &mut [Pair<f32>],
    outer_grad: &mut [Pair<T>],
    value_grad: &mut [Pair<T>],
    problem: &Problem,
    #[comptime] side: Side,
    #[comptime] shape: Shape,
    #[define(T)] _type: ElemType,
) {
    let owns_queries = comptime!(side == Side::Queries);
    let rows = comptime!(2 * shape.down);
    let across = comptime!(shape.across);
    let size = comptime!(shape.tile_lines());
    let place = locate(problem, owns_queries, comptime!(shape.tokens()));
    let stage = mma::stage::<T>(comptime!(4 * size));
    fetch::<T>(inner, inner_second, place.inner, 0usize, stage, shape);
    let firsts = load_outer::<T>(outer, &place, shape);
    let seconds = load_outer::<T>(outer_second, &place, shape);
    let mut outer_stats = Array::<Pair<f32>>::new(rows);
    if owns_queries {
        let results = load_outer::<T>(output, &place, shape);
        #[unroll]
        for row in 0..rows {
            outer_stats[row] = compute_row_stats::<T>(
                &results, &seconds, logsumexp, row_stats, &place, row, shape,
            );
        }
    }
    let mut outer_sums = Sums::new(comptime!(shape.down * shape.pieces()));
    let mut value_sums = Sums::new(comptime!(shape.down * shape.pieces()));
    let rate = problem.scale * LOG2_E;

    let mut now = stage;
    for walk in 0..walks(problem, owns_queries) {
        let place = in_walk(&place, walk);
        for tile in range_stepped(0, place.inner.rows, TILE) {
            // Past this barrier, every plane has also finished with the stage that is filled next.
            wait_for_copies(0usize);
            let next = 2 * stage + bytes(2 * size) - now;
            // After a walk's last tile comes the next walk's first.
            let turns = tile + TILE >= place.inner.rows && walk + 1 < walks(problem, owns_queries);
            let coming = heads_later(place.inner, usize::cast_from(turns));
            fetch::<T>(inner, inner_second, coming, select(turns, 0, tile + TILE), next, shape);
            for first in
                range_stepped(tile, min(tile + TILE, place.inner.rows), comptime!(16 * across))
            {
                let base = now + bytes((first - tile) * comptime!(shape.pitch()));
                let mut weights = dot::<T>(&firsts, base, shape);
                let mut score_grads = if comptime!(side.has_outer_grad()) {
                    dot::<T>(&seconds, base + bytes(size), shape)
                } else {
                    Sums::new(comptime!(shape.down * across))
                };
                if needs_masking(problem, &place, first + 16 * across) {
                    bias_and_mask_all(
                        &mut weights,
                        bias,
                        problem,
                        &place,
                        first,
                        owns_queries,
                        shape,
                    );
                }
                #[unroll]
                for index in 0..comptime!(shape.down * across) {
                    #[unroll]
                    for quarter in 0..4usize {
                        let mut weight = weights.get(index, quarter);
                        let mut score_grad = score_grads.get(index, quarter);
                        #[unroll]
                        for half in 0..2usize {
                            let stats = if owns_queries {
                                outer_stats[index / across * 2 + quarter % 2]
                            } else {
                                let (_, column) = pair_at(quarter);
                                let query = first + column + (index % across * 16 + half);
                                row_stats
                                    [place.head * problem.queries + min(query, problem.queries - 1)]
                            };
                            let power = exp2(weight.extract(half) * rate - stats.extract(0usize));
                            weight.insert(half, power);
                            score_grad.insert(
                                half,
                                power * (score_grad.extract(half) - stats.extract(1usize)),
                            );
                        }
                        weights.set(index, quarter, weight);
                        score_grads.set(index, quarter, score_grad);
                    }
                }
                if comptime!(side.has_value_grad()) {
                    add_weighted::<T>(&mut value_sums, &weights, base + bytes(size), shape);
                }
                if comptime!(side.has_outer_grad()) {
                    add_weighted::<T>(&mut outer_sums, &score_grads, base, shape);
                }
            }
            now = next;
        }
    }
    // The last copies are of absent tokens, and no cube may end with any under way.
    wait_for_copies(0usize);

    #[unroll]
    for row in 0..rows {
        if comptime!(side.has_outer_grad()) {
            write_row::<T>(outer_grad, &outer_sums, row, problem.scale, &place, shape);
        }
        if comptime!(side.has_value_grad()) {
            write_row::<T>(value_grad, &value_sums, row, 1.0f32, &place, shape);
        }
    }
}

/// Writes and returns the statistics of the query in one of this lane's rows.
#[cube]
fn compute_row_stats<T: Float>(
    results: &Sequence<Array<Pair<T>>>,
    grads: &Sequence<Array<Pair<T>>>,
    logsumexp: &[f32],
    row_stats: &mut [Pair<f32>],
    place: &Place,
    #[comptime] row: usize,
    #[comptime] shape: Shape,
) -> Pair<f32> {
    let mut products = Pair::<f32>::zeroed();
    #[unroll]
    for line in 0..comptime!(shape.head_size / 8) {
        let block = comptime!(row / 2 * shape.pieces() + line / 2);
        let quarter = comptime!(line % 2 * 2 + row % 2);
        products += to_f32::<T>(&results[block], quarter) * to_f32::<T>(&grads[block], quarter);
    }
    let query = outer_token(place, row, shape);
    let queries = place.outer.rows;
    let at = place.head * queries + min(query, queries - 1);
    let mut stats = Pair::<f32>::zeroed();
    stats.insert(0usize, logsumexp[at] * LOG2_E);
    stats.insert(1usize, row_sum(products.extract(0usize) + products.extract(1usize)));
    if query < queries && lane().is_multiple_of(4) {
        row_stats[at] = stats;
    }
    stats
}

#[cube]
fn to_f32<T: Float>(block: &Array<Pair<T>>, #[comptime] quarter: usize) -> Pair<f32> {
    Vector::cast_from(block[quarter])
}
