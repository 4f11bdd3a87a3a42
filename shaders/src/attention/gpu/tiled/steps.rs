//! The steps that the forward and the backward kernels share.

use cubecl::prelude::*;

use super::{CELLS, TOKENS, Tiles};
use crate::attention::MASKED;
use crate::attention::gpu::problem::{Place, Problem, place_in};
use crate::gpu::stage::{Order, TileLoader, View};
use crate::gpu::tile::{Quad, SIDE, Stage, Sum, Tile, cell_column, cell_row, loop_count};

/// Cubes count channels fastest, then tokens, then heads.
#[cube]
pub fn locate(
    problem: &Problem,
    #[comptime] owns_queries: bool,
    #[comptime] tiles: Tiles,
) -> Place {
    let cube = problem.first_cube + CUBE_POS_X as usize;
    let channels = comptime!(tiles.result.columns);
    let across = problem.head_size.div_ceil(channels);
    let outer = if owns_queries { problem.queries } else { problem.keys };
    let down = outer.div_ceil(TOKENS);
    let first_token = cube / across % down * TOKENS;
    place_in(problem, cube / across / down, first_token, cube % across * channels, owns_queries)
}

/// The dot products of the cube's tokens with each 64 of the others in turn. What the next step
/// needs is always on its way, and a head that fits one step is read only once.
#[derive(CubeType)]
pub struct Dot<T: Float> {
    outer: TileLoader<T>,
    inner: TileLoader<T>,
    #[cube(comptime)]
    tile: Tile,
}

#[cube]
impl<T: Float> Dot<T> {
    pub fn new<N: Size>(
        a: &[Vector<T, N>],
        b: &[Vector<T, N>],
        place: &Place,
        #[comptime] tiles: Tiles,
    ) -> Self {
        let tile = comptime!(tiles.scores);
        let mut outer = TileLoader::<T>::new(TOKENS, Order::KMajor, tile);
        let mut inner = TileLoader::<T>::new(TOKENS, Order::KMajor, tile);
        outer.fetch::<N>(a, place.outer, place.first_token, 0usize);
        inner.fetch::<N>(b, place.inner, 0usize, 0usize);
        Dot::<T> { outer, inner, tile }
    }

    pub fn next<N: Size, S: Float>(
        &mut self,
        a: &[Vector<T, N>],
        b: &[Vector<T, N>],
        place: &Place,
        first: usize,
        stage: &mut Stage<S>,
    ) -> Sum {
        let tile = comptime!(self.tile);
        let deep = comptime!(self.tile.depth);
        let mut sum = Sum::new(tile);
        for depth in range_stepped(0, place.outer.depth, deep) {
            self.outer.store::<S>(&mut stage.a);
            self.inner.store::<S>(&mut stage.b);
            let is_last = depth + deep >= place.outer.depth;
            let next = select(is_last, 0, depth + deep);
            if next != depth {
                self.outer.fetch::<N>(a, place.outer, place.first_token, next);
            }
            self.inner.fetch::<N>(b, place.inner, select(is_last, first + TOKENS, first), next);
            sum.add(&*stage);
        }
        sum.finish(stage);
        sum
    }
}

/// Adds weights times each 64 of the inner tokens in turn to a result.
///
/// A unit's four weights in a row belong to tokens 16 apart. It stages them as one quad, and the
/// tokens are staged interleaved to match, which a sum does not mind.
#[derive(CubeType)]
pub struct WeightedSum<T: Float> {
    loader: TileLoader<T>,
    #[cube(comptime)]
    tile: Tile,
}

#[cube]
impl<T: Float> WeightedSum<T> {
    pub fn new<N: Size>(source: &[Vector<T, N>], place: &Place, #[comptime] tiles: Tiles) -> Self {
        let tile = comptime!(tiles.result);
        let mut loader = TileLoader::<T>::new(comptime!(tile.columns), Order::Interleaved, tile);
        loader.fetch::<N>(source, transposed(place.inner), place.first_channel, 0usize);
        WeightedSum::<T> { loader, tile }
    }

    pub fn next<N: Size, S: Float>(
        &mut self,
        result: &mut Sum,
        weights: &Sum,
        source: &[Vector<T, N>],
        place: &Place,
        first: usize,
        stage: &mut Stage<S>,
    ) {
        let quads = comptime!(self.tile.quads());
        let pitch = comptime!(self.tile.pitch());
        for piece in 0..loop_count(comptime!(SIDE / quads), comptime!(self.tile.rolled)) {
            if cell_column(0) / quads == piece {
                #[unroll]
                for i in 0..CELLS {
                    let mut quad = Quad::<S>::zeroed();
                    #[unroll]
                    for j in 0..CELLS {
                        quad.insert(j, S::cast_from(weights.cells[i * CELLS + j]));
                    }
                    stage.a[cell_row(i) * pitch + cell_column(0) % quads] = quad;
                }
            }
            self.loader.store::<S>(&mut stage.b);
            let next = first + select((piece + 1) * quads < SIDE, (piece + 1) * quads, TOKENS);
            self.loader.fetch::<N>(source, transposed(place.inner), place.first_channel, next);
            result.add(&*stage);
        }
    }
}

/// With channels for rows, and tokens to sum over.
#[cube]
fn transposed(view: View) -> View {
    View { offset: view.offset, rows: view.depth, depth: view.rows, pitch: view.pitch }
}

#[cube]
pub fn weight(score: f32, row_max: f32) -> f32 {
    select(score <= MASKED, 0.0f32, (score - row_max).exp())
}

#[cube]
pub fn write_row<T: Float>(
    out: &mut [T],
    result: &Sum,
    #[comptime] i: usize,
    factor: f32,
    place: &Place,
    #[comptime] columns: usize,
) {
    let view = place.outer;
    #[unroll]
    for j in 0..columns {
        let token = place.first_token + cell_row(i);
        let channel = place.first_channel + cell_column(j);
        if token < view.rows && channel < view.depth {
            out[view.offset + token * view.pitch + channel] =
                T::cast_from(result.cells[i * columns + j] * factor);
        }
    }
}
