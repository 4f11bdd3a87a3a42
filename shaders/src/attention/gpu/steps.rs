//! The steps that the forward and the backward kernels share.

use cubecl::prelude::*;

use super::{OWN, TOKENS, Tiles};
use crate::attention::MASKED;
use crate::gpu::stage::{self, View};
use crate::gpu::tile::{Quad, SIDE, Stage, Sum, cell_column, cell_row, rolled};

#[derive(CubeType, CubeLaunch)]
pub struct Problem {
    pub heads: usize,
    pub queries: usize,
    pub keys: usize,
    pub head_size: usize,
    pub scale: f32,
    pub causal: u32,
    #[cube(comptime)]
    pub biased: bool,
    pub bias_picture: usize,
    pub bias_head: usize,
    pub bias_query: usize,
    pub bias_key: usize,
    pub first_cube: usize,
}

/// What one cube works on.
#[derive(CubeType)]
pub struct Place {
    /// Numbered through the whole batch.
    pub head: usize,
    pub first_token: usize,
    pub first_channel: usize,
    pub queries: View,
    pub keys: View,
}

/// Cubes count channels fastest, then tokens, then heads.
#[cube]
pub fn locate(problem: &Problem, tokens: usize, #[comptime] tiles: Tiles) -> Place {
    let cube = problem.first_cube + CUBE_POS_X as usize;
    let channels = comptime!(tiles.result.columns);
    let (across, down) = (problem.head_size.div_ceil(channels), tokens.div_ceil(TOKENS));
    let head = cube / across / down;
    Place {
        head,
        first_token: cube / across % down * TOKENS,
        first_channel: cube % across * channels,
        queries: head_view(problem, head, problem.queries),
        keys: head_view(problem, head, problem.keys),
    }
}

#[cube]
pub fn head_view(problem: &Problem, head: usize, tokens: usize) -> View {
    let pitch = problem.heads * problem.head_size;
    let offset = head / problem.heads * tokens * pitch + head % problem.heads * problem.head_size;
    View { offset, rows: tokens, depth: problem.head_size, pitch }
}

/// The dot products of 64 tokens of `a` with 64 of `b`.
#[cube]
#[expect(clippy::too_many_arguments)]
pub fn dot_rows<T: Float, N: Size, S: Float>(
    a: &[Vector<T, N>],
    a_view: View,
    a_first: usize,
    b: &[Vector<T, N>],
    b_view: View,
    b_first: usize,
    stage: &mut Stage<S>,
    #[comptime] tiles: Tiles,
) -> Sum {
    let tile = comptime!(tiles.scores);
    let mut sum = Sum::new(tile);
    for depth in range_stepped(0, a_view.depth, comptime!(tile.depth())) {
        stage::along::<T, N, S>(a, a_view, a_first, depth, &mut stage.a, TOKENS, tile);
        stage::along::<T, N, S>(b, b_view, b_first, depth, &mut stage.b, TOKENS, tile);
        sum.add(&*stage);
    }
    sum.finish(stage);
    sum
}

/// Adds `weights` times 64 tokens of `source` to `result`.
///
/// A unit's four weights in a row belong to tokens 16 apart. It stages them as one quad, and the
/// tokens are staged interleaved to match, which a sum does not mind.
#[cube]
#[expect(clippy::too_many_arguments)]
pub fn mix<T: Float, N: Size, S: Float>(
    result: &mut Sum,
    weights: &Sum,
    source: &[Vector<T, N>],
    view: View,
    first_token: usize,
    first_channel: usize,
    stage: &mut Stage<S>,
    #[comptime] tiles: Tiles,
) {
    let tile = comptime!(tiles.result);
    let quads = comptime!(tile.depth() / 4);
    let channels =
        View { offset: view.offset, rows: view.depth, depth: view.rows, pitch: view.pitch };
    for piece in 0..rolled(comptime!(SIDE / quads)) {
        if cell_column(0) / quads == piece {
            #[unroll]
            for i in 0..OWN {
                let mut quad = Quad::<S>::zeroed();
                #[unroll]
                for j in 0..OWN {
                    quad.insert(j, S::cast_from(weights.cells[i * OWN + j]));
                }
                stage.a[cell_row(i) * comptime!(tile.pitch()) + cell_column(0) % quads] = quad;
            }
        }
        let (first, columns) = (first_token + piece * quads, comptime!(tile.columns));
        stage::across::<T, N, S>(
            source,
            channels,
            first_channel,
            first,
            &mut stage.b,
            SIDE,
            columns,
            tile,
        );
        result.add(&*stage);
    }
}

/// A dot product made a score: scaled, biased and masked.
#[cube]
pub fn adjust(
    dot: f32,
    bias: &[f32],
    problem: &Problem,
    head: usize,
    query: usize,
    key: usize,
) -> f32 {
    let seen =
        query < problem.queries && key < problem.keys && (problem.causal == 0 || key <= query);
    let mut score = select(seen, dot * problem.scale, MASKED);
    if comptime!(problem.biased) {
        let start =
            head / problem.heads * problem.bias_picture + head % problem.heads * problem.bias_head;
        let at = select(seen, start + query * problem.bias_query + key * problem.bias_key, 0);
        score += select(seen, max(bias[at], 2.0 * MASKED), 0.0f32);
    }
    score
}

#[cube]
pub fn weight(score: f32, top: f32) -> f32 {
    select(score <= MASKED, 0.0f32, (score - top).exp())
}

#[cube]
pub fn write_row<T: Float>(
    out: &mut [T],
    result: &Sum,
    #[comptime] i: usize,
    factor: f32,
    view: View,
    place: &Place,
    #[comptime] columns: usize,
) {
    #[unroll]
    for j in 0..columns {
        let (token, channel) =
            (place.first_token + cell_row(i), place.first_channel + cell_column(j));
        if token < view.rows && channel < view.depth {
            out[view.offset + token * view.pitch + channel] =
                T::cast_from(result.cells[i * columns + j] * factor);
        }
    }
}
