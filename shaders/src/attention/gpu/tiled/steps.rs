//! The steps that the forward and the backward kernels share.

use cubecl::prelude::*;

use super::{OWN, TOKENS, Tiles};
use crate::attention::MASKED;
use crate::attention::gpu::problem::{Place, Problem, head_view};
use crate::gpu::stage::{Feed, Order, View};
use crate::gpu::tile::{Quad, SIDE, Stage, Sum, Tile, cell_column, cell_row, turns};

/// Cubes count channels fastest, then tokens, then heads.
#[cube]
pub fn locate(problem: &Problem, own: usize, others: usize, #[comptime] tiles: Tiles) -> Place {
    let cube = problem.first_cube + CUBE_POS_X as usize;
    let channels = comptime!(tiles.result.columns);
    let (across, down) = (problem.head_size.div_ceil(channels), own.div_ceil(TOKENS));
    let head = cube / across / down;
    Place {
        head,
        first_token: cube / across % down * TOKENS,
        first_channel: cube % across * channels,
        own: head_view(problem, head, own),
        others: head_view(problem, head, others),
    }
}

/// The dot products of the cube's tokens with each 64 of the others in turn. What the next step
/// needs is always on its way, and a head that fits one step is read only once.
#[derive(CubeType)]
pub struct Dot<T: Float> {
    own: Feed<T>,
    others: Feed<T>,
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
        let mut own = Feed::<T>::new(TOKENS, Order::Along, tile);
        let mut others = Feed::<T>::new(TOKENS, Order::Along, tile);
        own.fetch::<N>(a, place.own, place.first_token, 0usize);
        others.fetch::<N>(b, place.others, 0usize, 0usize);
        Dot::<T> { own, others, tile }
    }

    pub fn next<N: Size, S: Float>(
        &mut self,
        a: &[Vector<T, N>],
        b: &[Vector<T, N>],
        place: &Place,
        first: usize,
        stage: &mut Stage<S>,
    ) -> Sum {
        let (tile, deep) = comptime!((self.tile, self.tile.depth));
        let mut sum = Sum::new(tile);
        for depth in range_stepped(0, place.own.depth, deep) {
            self.own.store::<S>(&mut stage.a);
            self.others.store::<S>(&mut stage.b);
            let is_last = depth + deep >= place.own.depth;
            let next = select(is_last, 0, depth + deep);
            if next != depth {
                self.own.fetch::<N>(a, place.own, place.first_token, next);
            }
            self.others.fetch::<N>(b, place.others, select(is_last, first + TOKENS, first), next);
            sum.add(&*stage);
        }
        sum.finish(stage);
        sum
    }
}

/// Adds weights times each 64 of the other tokens in turn to a result.
///
/// A unit's four weights in a row belong to tokens 16 apart. It stages them as one quad, and the
/// tokens are staged interleaved to match, which a sum does not mind.
#[derive(CubeType)]
pub struct Mix<T: Float> {
    feed: Feed<T>,
    #[cube(comptime)]
    tile: Tile,
}

#[cube]
impl<T: Float> Mix<T> {
    pub fn new<N: Size>(source: &[Vector<T, N>], place: &Place, #[comptime] tiles: Tiles) -> Self {
        let tile = comptime!(tiles.result);
        let mut feed = Feed::<T>::new(comptime!(tile.columns), Order::Interleaved, tile);
        feed.fetch::<N>(source, turned(place.others), place.first_channel, 0usize);
        Mix::<T> { feed, tile }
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
        let (quads, pitch) = comptime!((self.tile.quads(), self.tile.pitch()));
        for piece in 0..turns(comptime!(SIDE / quads), comptime!(self.tile.rolled)) {
            if cell_column(0) / quads == piece {
                #[unroll]
                for i in 0..OWN {
                    let mut quad = Quad::<S>::zeroed();
                    #[unroll]
                    for j in 0..OWN {
                        quad.insert(j, S::cast_from(weights.cells[i * OWN + j]));
                    }
                    stage.a[cell_row(i) * pitch + cell_column(0) % quads] = quad;
                }
            }
            self.feed.store::<S>(&mut stage.b);
            let next = first + select((piece + 1) * quads < SIDE, (piece + 1) * quads, TOKENS);
            self.feed.fetch::<N>(source, turned(place.others), place.first_channel, next);
            result.add(&*stage);
        }
    }
}

/// With channels for rows, and tokens to sum over.
#[cube]
fn turned(view: View) -> View {
    View { offset: view.offset, rows: view.depth, depth: view.rows, pitch: view.pitch }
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
    place: &Place,
    #[comptime] columns: usize,
) {
    let view = place.own;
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
