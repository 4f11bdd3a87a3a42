//! The GPU kernels. A cube owns 64 tokens of one head and walks over the others 64 at a time.
//!
//! Each gradient has a launch of its own, so no two cubes add to one element and a run repeats
//! exactly. A head wider than one tile is shared between cubes, which each compute the scores.

use cubecl::prelude::*;

use super::{Attended, Attention, MASKED};
use crate::gpu::stage::{self, View};
use crate::gpu::tile::{Quad, SIDE, Stage, Sum, Tile, UNITS, cell_column, cell_row, rolled};
use crate::gpu::{Card, Family, launches, spread};
use crate::{DType, Tensor};

/// Tokens along each side of a tile of scores.
const TOKENS: usize = 64;
/// The rows, and the columns, of scores that each unit owns.
const OWN: usize = TOKENS / SIDE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Tiles {
    scores: Tile,
    result: Tile,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Gradient {
    Query,
    Key,
    Value,
}

#[derive(CubeType, CubeLaunch)]
struct Problem {
    heads: usize,
    queries: usize,
    keys: usize,
    head_size: usize,
    scale: f32,
    causal: u32,
    #[cube(comptime)]
    biased: bool,
    bias_picture: usize,
    bias_head: usize,
    bias_query: usize,
    bias_key: usize,
    first_cube: usize,
}

/// What one cube works on.
#[derive(CubeType)]
struct Place {
    /// Numbered through the whole batch.
    head: usize,
    first_token: usize,
    first_channel: usize,
    queries: View,
    keys: View,
}

#[cube(launch_unchecked)]
fn attend<T: Float, N: Size, S: Float>(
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

/// Pairs each query's log sum with the dot product of its result and that result's gradient.
#[cube(launch)]
fn summarize<T: Float>(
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
fn differentiate<T: Float, N: Size, S: Float>(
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

/// Cubes count channels fastest, then tokens, then heads.
#[cube]
fn locate(problem: &Problem, tokens: usize, #[comptime] tiles: Tiles) -> Place {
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
fn head_view(problem: &Problem, head: usize, tokens: usize) -> View {
    let pitch = problem.heads * problem.head_size;
    let offset = head / problem.heads * tokens * pitch + head % problem.heads * problem.head_size;
    View { offset, rows: tokens, depth: problem.head_size, pitch }
}

/// The dot products of 64 tokens of `a` with 64 of `b`.
#[cube]
#[expect(clippy::too_many_arguments)]
fn dot_rows<T: Float, N: Size, S: Float>(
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
fn mix<T: Float, N: Size, S: Float>(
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
fn adjust(dot: f32, bias: &[f32], problem: &Problem, head: usize, query: usize, key: usize) -> f32 {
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
fn weight(score: f32, top: f32) -> f32 {
    select(score <= MASKED, 0.0f32, (score - top).exp())
}

#[cube]
fn write_row<T: Float>(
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

impl Tiles {
    /// The widest tiles that fit, cut so that a head's last one is not mostly padding.
    fn choose(card: &Card, head_size: usize, dtype: DType) -> Self {
        let tiles = |columns: usize, units| {
            Some(Self {
                scores: Tile::new(TOKENS, TOKENS, units)?,
                result: Tile::new(TOKENS, columns, units)?,
            })
        };
        let widths = (head_size.div_ceil(128)..=head_size)
            .map(|parts| head_size.div_ceil(parts).next_multiple_of(SIDE));
        [card.units_for(Family::Attention, dtype), None]
            .into_iter()
            .flat_map(|units| widths.clone().filter_map(move |columns| tiles(columns, units)))
            .find(|tiles| {
                tiles.widest().stage_bytes() + 4 * tiles.scratch_len() <= card.shared_bytes()
            })
            .expect("64 portable columns fit the 16 KiB that every API guarantees")
    }

    fn widest(self) -> Tile {
        if self.result.columns > TOKENS { self.result } else { self.scores }
    }

    fn scratch_len(self) -> usize {
        (TOKENS * SIDE).max(self.scores.drain_len()).max(self.result.drain_len())
    }
}

/// What the launches of one attention share.
struct Launcher<'a> {
    attention: &'a Attention,
    tiles: Tiles,
    lanes: usize,
    types: [ElemType; 2],
    scale: f32,
}

impl<'a> Launcher<'a> {
    fn new(card: &Card, attention: &'a Attention) -> Self {
        let (sizes, dtype) = (attention.sizes(), attention.q.dtype());
        let tiles = Tiles::choose(card, sizes.head_size, dtype);
        let scale = sizes.scale();
        #[cfg(test)]
        let scale =
            if card.sabotaged && tiles.scores.units.is_some() { 2.0 * scale } else { scale };
        let lanes = if sizes.head_size.is_multiple_of(4) { 4 } else { 1 };
        Self {
            attention,
            tiles,
            lanes,
            types: [dtype, tiles.scores.staged(dtype)].map(DType::elem),
            scale,
        }
    }

    /// The launches in which cubes own `own` tokens and walk over `others`.
    fn launches(
        &self,
        own: usize,
        others: usize,
    ) -> impl Iterator<Item = (CubeCount, ProblemLaunch)> {
        let sizes = self.attention.sizes();
        let across = sizes.head_size.div_ceil(self.tiles.result.columns);
        let cubes = sizes.batch * sizes.heads * own.div_ceil(TOKENS) * across;
        launches(cubes, 6 * TOKENS * others * sizes.head_size)
            .map(|cubes| (CubeCount::Static(cubes.len() as u32, 1, 1), self.problem(cubes.start)))
    }

    fn problem(&self, first_cube: usize) -> ProblemLaunch {
        let Attention { causal, bias, .. } = self.attention;
        let (sizes, [picture, head, query, key]) =
            (self.attention.sizes(), self.attention.bias_strides());
        ProblemLaunch::new(
            sizes.heads,
            sizes.queries,
            sizes.keys,
            sizes.head_size,
            self.scale,
            (*causal).into(),
            bias.is_some(),
            picture,
            head,
            query,
            key,
            first_cube,
        )
    }

    fn bias(&self) -> BufferArg {
        self.attention.bias.as_ref().map_or_else(|| self.attention.q.unread_arg(), Tensor::arg)
    }
}

pub fn forward(card: &Card, attention: &Attention, out: &Tensor, log_sums: &Tensor) {
    let (launcher, sizes) = (Launcher::new(card, attention), attention.sizes());
    for (count, problem) in launcher.launches(sizes.queries, sizes.keys) {
        // SAFETY: the kernel checks tokens and channels against sizes taken from these tensors.
        unsafe {
            attend::launch_unchecked(
                &card.client,
                count,
                CubeDim::new_1d(UNITS as u32),
                launcher.lanes,
                attention.q.arg(),
                attention.k.arg(),
                attention.v.arg(),
                launcher.bias(),
                out.arg(),
                log_sums.arg(),
                problem,
                launcher.tiles,
                launcher.types,
            );
        }
    }
}

pub fn backward(
    card: &Card,
    attention: &Attention,
    attended: &Attended,
    grad: &Tensor,
    summaries: &Tensor,
    [dq, dk, dv]: &[Tensor; 3],
) {
    let (launcher, sizes) = (Launcher::new(card, attention), attention.sizes());
    let (count, dim) = spread(attended.log_sums.count());
    summarize::launch(
        &card.client,
        count,
        dim,
        attended.out.arg(),
        grad.arg(),
        attended.log_sums.arg(),
        summaries.arg(),
        launcher.problem(0),
        launcher.types[0],
    );
    for (gradient, out, own, others) in [
        (Gradient::Query, dq, sizes.queries, sizes.keys),
        (Gradient::Key, dk, sizes.keys, sizes.queries),
        (Gradient::Value, dv, sizes.keys, sizes.queries),
    ] {
        for (count, problem) in launcher.launches(own, others) {
            // SAFETY: as in `forward`.
            unsafe {
                differentiate::launch_unchecked(
                    &card.client,
                    count,
                    CubeDim::new_1d(UNITS as u32),
                    launcher.lanes,
                    attention.q.arg(),
                    attention.k.arg(),
                    attention.v.arg(),
                    grad.arg(),
                    launcher.bias(),
                    summaries.arg(),
                    out.arg(),
                    problem,
                    gradient,
                    launcher.tiles,
                    launcher.types,
                );
            }
        }
    }
}
