//! The steps that the forward and the backward kernels share.

use std::f32::consts::LOG2_E;

use cubecl::cmma::{Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;

use super::{PLANES, Rows, SCORES_PITCH, TILE, WEIGHTS_PITCH};
use crate::attention::gpu::problem::{Place, Problem, bias_and_mask, needs_masking};
use crate::gpu::mma::exp2;
use crate::gpu::stage::{View, Words, quad_of};
use crate::gpu::tile::{Quad, accumulators, loop_count, splat};

/// A cube's shared memory, and this lane's place in it.
#[derive(CubeType)]
pub struct Stage<T: Float> {
    tokens: Shared<[Quad<T>]>,
    /// Each plane's rows, on their way from fragments to lanes and from lanes to fragments.
    scores: Shared<[Quad<f32>]>,
    weights: Shared<[Quad<T>]>,
    /// Among the cube's rows, the plane's first, and this lane's.
    first_row: usize,
    pub row: usize,
    /// The first of this lane's quads in that row.
    pub quad: usize,
    #[cube(comptime)]
    rows: Rows,
}

#[cube]
impl<T: Float> Stage<T> {
    pub fn new(#[comptime] rows: Rows) -> Self {
        let unit = UNIT_POS as usize;
        let sharers = comptime!(rows.sharers());
        let count = comptime!(rows.tokens());
        Stage::<T> {
            tokens: Shared::new_aligned_slice(comptime!(rows.staged() * rows.pitch()), 32usize),
            scores: Shared::new_aligned_slice(comptime!(count * SCORES_PITCH), 32usize),
            weights: Shared::new_aligned_slice(comptime!(count * WEIGHTS_PITCH), 32usize),
            first_row: unit / comptime!(rows.units.width) * comptime!(rows.rows()),
            row: unit / sharers,
            quad: unit % sharers * comptime!(rows.quads()),
            rows,
        }
    }

    /// Stages a tile of each tensor, from a token of its own on, as the tiles from `slot` on. Every
    /// unit must call this.
    pub fn load(
        &mut self,
        source: &[Words],
        second: &[Words],
        view: View,
        first: usize,
        first_of_second: usize,
        #[comptime] slot: usize,
    ) {
        let rows = comptime!(self.rows);
        let lines = comptime!(rows.channels() / 8);
        let units = comptime!(PLANES * rows.units.width);
        let rounds = comptime!((TILE * lines).div_ceil(units));
        let mut fetched = Array::<Words>::new(comptime!(2 * rounds));
        #[unroll]
        for round in 0..rounds {
            let index = round * units + UNIT_POS as usize;
            let row = index / lines;
            let line = index % lines;
            let is_there = row < TILE && line < comptime!(rows.head_size / 8);
            fetched[2 * round] = read_line(source, view, first + row, line, is_there);
            fetched[2 * round + 1] = read_line(second, view, first_of_second + row, line, is_there);
        }
        sync_cube();
        #[unroll]
        for round in 0..rounds {
            let index = round * units + UNIT_POS as usize;
            if index < TILE * lines {
                #[unroll]
                for which in 0..2usize {
                    let at = ((slot + which) * TILE + index / lines) * comptime!(rows.pitch())
                        + index % lines * 2;
                    self.tokens[at] = quad_of::<T>(fetched[2 * round + which], 0usize);
                    self.tokens[at + 1] = quad_of::<T>(fetched[2 * round + which], 1usize);
                }
            }
        }
        sync_cube();
    }

    /// The plane's outer tokens as left factors, row by row. Every unit must call this.
    pub fn load_outer(&mut self, source: &[Words], place: &Place) -> Sequence<Matrix<Quad<T>>> {
        self.load(source, source, place.outer, place.first_token, place.first_token + TILE, 0usize);
        let rows = comptime!(self.rows);
        let pieces = comptime!(rows.channels() / rows.units.k);
        let mut fragments = Sequence::new();
        #[unroll]
        for index in 0..comptime!(rows.down() * pieces) {
            fragments.push(self.left(0usize, index / pieces, index % pieces));
        }
        fragments
    }

    /// Leaves the cube's outer tokens in shared memory, for [`Self::dot`] to take as the second
    /// tensor's. Every unit must call this.
    pub fn park(&mut self, source: &[Words], place: &Place) {
        self.load(source, source, place.outer, place.first_token, place.first_token + TILE, 2usize);
    }

    /// A fragment of the plane's outer tokens, which are staged from `slot` on.
    fn left(&self, #[comptime] slot: usize, i: usize, piece: usize) -> Matrix<Quad<T>> {
        let rows = comptime!(self.rows);
        let units = comptime!(self.rows.units);
        let pitch = comptime!(rows.pitch());
        let row = slot * TILE + self.first_row + i * comptime!(units.m);
        let start = row * pitch + piece * comptime!(units.k / 4);
        factor::<T>(&self.tokens, start, pitch, MatrixIdent::A, MatrixLayout::RowMajor, rows)
    }

    /// This lane's dot products of its outer token with those of the first or the second tensor.
    pub fn dot(
        &mut self,
        outer: &Sequence<Matrix<Quad<T>>>,
        #[comptime] which: usize,
    ) -> Array<Quad<f32>> {
        let rows = comptime!(self.rows);
        let units = comptime!(self.rows.units);
        let pieces = comptime!(rows.channels() / units.k);
        let pitch = comptime!(rows.pitch());
        for j in 0..loop_count(comptime!(TILE / units.n), comptime!(rows.rolled)) {
            let dots = zeros(comptime!(rows.down()), rows);
            let column = j * comptime!(units.n);
            #[unroll]
            for piece in 0..pieces {
                let start = (which * TILE + column) * pitch + piece * comptime!(units.k / 4);
                let inner = factor::<T>(
                    &self.tokens,
                    start,
                    pitch,
                    MatrixIdent::B,
                    MatrixLayout::ColMajor,
                    rows,
                );
                #[unroll]
                for i in 0..comptime!(rows.down()) {
                    if comptime!(which == 1 && rows.parks) {
                        cmma::execute(&self.left(2usize, i, piece), &inner, &dots[i], &dots[i]);
                    } else {
                        cmma::execute(&outer[i * pieces + piece], &inner, &dots[i], &dots[i]);
                    }
                }
            }
            #[unroll]
            for i in 0..comptime!(rows.down()) {
                self.put(&dots[i], i, column);
            }
        }
        self.take()
    }

    /// Adds the lanes' `weights` times the tokens of the first or the second tensor to `result`.
    pub fn add_weighted(
        &mut self,
        result: &Sequence<Matrix<f32>>,
        weights: &Array<Quad<f32>>,
        #[comptime] which: usize,
    ) {
        let rows = comptime!(self.rows);
        let units = comptime!(self.rows.units);
        let across = comptime!(rows.channels() / units.n);
        let pitch = comptime!(rows.pitch());
        #[unroll]
        for quad in 0..comptime!(rows.quads()) {
            self.weights[self.row * WEIGHTS_PITCH + self.quad + quad] =
                Vector::cast_from(weights[quad]);
        }
        sync_plane();
        for piece in 0..loop_count(comptime!(TILE / units.k), comptime!(rows.rolled)) {
            let token = piece * comptime!(units.k);
            let mut lefts = Sequence::<Matrix<Quad<T>>>::new();
            #[unroll]
            for i in 0..comptime!(rows.down()) {
                let start = (self.first_row + i * comptime!(units.m)) * WEIGHTS_PITCH + token / 4;
                lefts.push(factor::<T>(
                    &self.weights,
                    start,
                    WEIGHTS_PITCH,
                    MatrixIdent::A,
                    MatrixLayout::RowMajor,
                    rows,
                ));
            }
            #[unroll]
            for j in 0..across {
                let start = (which * TILE + token) * pitch + j * comptime!(units.n / 4);
                let inner = factor::<T>(
                    &self.tokens,
                    start,
                    pitch,
                    MatrixIdent::B,
                    MatrixLayout::RowMajor,
                    rows,
                );
                #[unroll]
                for i in 0..comptime!(rows.down()) {
                    let sum = &result[i * across + j];
                    cmma::execute(&lefts[i], &inner, sum, sum);
                }
            }
        }
        sync_plane();
    }

    /// Multiplies each row of `result` by its lanes' `factor`.
    pub fn rescale(&mut self, result: &mut Sequence<Matrix<f32>>, factor: f32) {
        let rows = comptime!(self.rows);
        let units = comptime!(self.rows.units);
        let across = comptime!(rows.channels() / units.n);
        let each = comptime!(TILE / units.n);
        #[unroll]
        for chunk in 0..comptime!(across.div_ceil(each)) {
            let values = self.drain(&*result, chunk);
            #[unroll]
            for quad in 0..comptime!(rows.quads()) {
                self.scores[self.row * SCORES_PITCH + self.quad + quad] =
                    values[quad] * splat(factor);
            }
            sync_plane();
            #[unroll]
            for j in 0..comptime!(each.min(across - chunk * each)) {
                #[unroll]
                for i in 0..comptime!(rows.down()) {
                    let start = self.corner(i, j * comptime!(units.n));
                    cmma::load_with_layout(
                        &mut result[i * across + chunk * each + j],
                        &self.scores[start..self.scores.len()],
                        comptime!(4 * SCORES_PITCH as u32),
                        MatrixLayout::RowMajor,
                    );
                }
            }
            sync_plane();
        }
    }

    /// Writes each row of `result`, times its lanes' `factor`.
    pub fn write(
        &mut self,
        out: &mut [Quad<T>],
        result: &Sequence<Matrix<f32>>,
        factor: f32,
        place: &Place,
    ) {
        let rows = comptime!(self.rows);
        let view = place.outer;
        let token = place.first_token + self.row;
        #[unroll]
        for chunk in 0..comptime!(rows.head_size.div_ceil(TILE)) {
            let values = self.drain(result, chunk);
            #[unroll]
            for quad in 0..comptime!(rows.quads()) {
                let channel = chunk * TILE + 4 * (self.quad + quad);
                if token < view.rows && channel < comptime!(rows.head_size) {
                    let at = (view.offset + token * view.pitch + channel) / 4;
                    out[at] = Vector::cast_from(values[quad] * splat(factor));
                }
            }
        }
    }

    /// This lane's dot products with the inner tokens from `first` on, made scores.
    pub fn score(
        &self,
        dots: &mut Array<Quad<f32>>,
        bias: &[f32],
        problem: &Problem,
        place: &Place,
        first: usize,
        #[comptime] owns_queries: bool,
    ) {
        let quads = comptime!(self.rows.quads());
        if needs_masking(problem, place, first + TILE) {
            #[unroll]
            for quad in 0..quads {
                let mut scores = dots[quad];
                #[unroll]
                for lane in 0..4usize {
                    let outer = place.first_token + self.row;
                    let inner = first + 4 * (self.quad + quad) + lane;
                    let (query, key) = if owns_queries { (outer, inner) } else { (inner, outer) };
                    scores.insert(
                        lane,
                        bias_and_mask(scores.extract(lane), bias, problem, place.head, query, key),
                    );
                }
                dots[quad] = scores;
            }
        } else {
            #[unroll]
            for quad in 0..quads {
                dots[quad] *= splat(problem.scale);
            }
        }
    }

    /// This lane's quads of one tile's width of `result`'s channels.
    fn drain(
        &mut self,
        result: &Sequence<Matrix<f32>>,
        #[comptime] chunk: usize,
    ) -> Array<Quad<f32>> {
        let rows = comptime!(self.rows);
        let units = comptime!(self.rows.units);
        let across = comptime!(rows.channels() / units.n);
        let each = comptime!(TILE / units.n);
        #[unroll]
        for j in 0..comptime!(each.min(across - chunk * each)) {
            #[unroll]
            for i in 0..comptime!(rows.down()) {
                self.put(&result[i * across + chunk * each + j], i, j * comptime!(units.n));
            }
        }
        self.take()
    }

    /// Where the plane's `i`th fragment down lies among the scores, at a column.
    fn corner(&self, i: usize, column: usize) -> usize {
        (self.first_row + i * comptime!(self.rows.units.m)) * SCORES_PITCH + column / 4
    }

    fn put(&mut self, fragment: &Matrix<f32>, i: usize, column: usize) {
        let start = self.corner(i, column);
        let end = self.scores.len();
        let stride = comptime!(4 * SCORES_PITCH as u32);
        cmma::store(&mut self.scores[start..end], fragment, stride, MatrixLayout::RowMajor);
    }

    /// This lane's quads of what its plane has put among the scores.
    fn take(&self) -> Array<Quad<f32>> {
        let mut quads = Array::<Quad<f32>>::new(comptime!(self.rows.quads()));
        sync_plane();
        #[unroll]
        for quad in 0..comptime!(self.rows.quads()) {
            quads[quad] = self.scores[self.row * SCORES_PITCH + self.quad + quad];
        }
        sync_plane();
        quads
    }
}

/// One line of a token's head, or zeros.
#[cube]
pub fn read_line(source: &[Words], view: View, token: usize, line: usize, is_there: bool) -> Words {
    let mut words = Words::zeroed();
    if is_there && token < view.rows {
        words = source[(view.offset + token * view.pitch) / 8 + line];
    }
    words
}

#[cube]
fn factor<T: Float>(
    stage: &Shared<[Quad<T>]>,
    start: usize,
    #[comptime] pitch: usize,
    #[comptime] ident: MatrixIdent,
    #[comptime] layout: MatrixLayout,
    #[comptime] rows: Rows,
) -> Matrix<Quad<T>> {
    let m = comptime!(rows.units.m);
    let n = comptime!(rows.units.n);
    let k = comptime!(rows.units.k);
    let stride = comptime!(4 * pitch as u32);
    Matrix::<Quad<T>>::from_slice(ident, m, n, k, layout, &stage[start..stage.len()], stride)
}

#[cube]
fn zeros(#[comptime] count: usize, #[comptime] rows: Rows) -> Sequence<Matrix<f32>> {
    accumulators(count, comptime!((rows.units.m, rows.units.n, rows.units.k)))
}

/// Sums for a plane's rows and all their channels.
#[cube]
pub fn result(#[comptime] rows: Rows) -> Sequence<Matrix<f32>> {
    zeros(comptime!(rows.down() * rows.channels() / rows.units.n), rows)
}

/// CUDA's own `exp` is the precise one, at several times the instructions.
#[cube]
pub fn power(exponent: f32, #[comptime] rows: Rows) -> f32 {
    if comptime!(rows.is_cuda) { exp2(exponent * LOG2_E) } else { exponent.exp() }
}

/// The sum over the lanes that share a row.
#[cube]
pub fn row_sum(share: f32, #[comptime] rows: Rows) -> f32 {
    let mut sum = share;
    #[unroll]
    for bit in 0..comptime!(rows.sharers().ilog2()) {
        sum += plane_shuffle_xor(sum, 1u32 << bit);
    }
    sum
}
