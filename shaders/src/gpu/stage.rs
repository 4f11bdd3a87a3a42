//! Brings part of a matrix into shared memory, with zeros past its edges.
//!
//! It passes through registers, so that the next part is on its way while one is multiplied.

use cubecl::prelude::*;

use super::tile::{Quad, SIDE, Tile, UNITS};

/// A matrix in a buffer. Its rows become rows or columns of a result; its depth is summed over.
#[derive(CubeType, CubeLaunch, Clone, Copy)]
#[expand(derive(Clone, Copy))]
pub struct View {
    pub offset: usize,
    pub rows: usize,
    pub depth: usize,
    /// The stride of whichever axis is not contiguous.
    pub pitch: usize,
}

/// How a matrix lies in its buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    /// Its depth is contiguous.
    KMajor,
    /// Its rows are. A unit reads four by four values and turns them.
    MnMajor,
    /// The same, but the lanes of a staged quad lie 16 apart, and quads follow each other by 1.
    Interleaved,
}

/// Four elements from `place` on, in the line at `start`. Vectors of 4 need both to be aligned.
#[cube]
pub fn read_quad<T: Float, N: Size>(
    source: &[Vector<T, N>],
    start: usize,
    place: usize,
    limit: usize,
) -> Quad<T> {
    let mut quad = Quad::<T>::zeroed();
    let lanes = source.vector_size();
    if comptime!(lanes == 4) {
        if place < limit {
            quad = Vector::cast_from(source[(start + place) / 4]);
        }
    } else {
        #[unroll]
        for lane in 0..4usize {
            if place + lane < limit {
                quad.insert(lane, source[start + place + lane].extract(0usize));
            }
        }
    }
    quad
}

/// The counterpart of [`read_quad`], for a `place` below the limit.
#[cube]
pub fn write_quad<T: Float, N: Size>(
    target: &mut [Vector<T, N>],
    start: usize,
    place: usize,
    limit: usize,
    quad: Quad<f32>,
) {
    let lanes = target.vector_size();
    if comptime!(lanes == 4) {
        target[(start + place) / 4] = Vector::cast_from(quad);
    } else {
        #[unroll]
        for lane in 0..4usize {
            if place + lane < limit {
                target[start + place + lane] = Vector::cast_from(quad.extract(lane));
            }
        }
    }
}

/// Sixteen bytes of half-precision values. It is typed as words, as only CUDA has vectors of eight.
pub type Words = Vector<u32, Const<4>>;

/// The first or the second half of a line.
#[cube]
pub fn quad_of<T: Float>(line: Words, #[comptime] half: usize) -> Quad<T> {
    let mut words = Vector::<u32, Const<2>>::zeroed();
    words.insert(0usize, line.extract(comptime!(2 * half)));
    words.insert(1usize, line.extract(comptime!(2 * half + 1)));
    Quad::<T>::reinterpret(words)
}

/// The lanes that [`read_quad`] may take at once, where lines start at multiples of `starts`.
pub fn lanes(starts: impl IntoIterator<Item = usize>) -> usize {
    if starts.into_iter().all(|start| start.is_multiple_of(4)) { 4 } else { 1 }
}

/// This unit's share of some rows of a factor, one tile deep.
#[derive(CubeType)]
pub struct TileLoader<T: Float> {
    pub quads: Array<Quad<T>>,
    #[cube(comptime)]
    rows: usize,
    #[cube(comptime)]
    order: Order,
    #[cube(comptime)]
    tile: Tile,
}

/// How many times each unit reads a quad, or across a block of four, to cover `rows` rows.
pub fn rounds(rows: usize, order: Order, tile: Tile) -> usize {
    (rows / if order == Order::KMajor { 1 } else { 4 } * tile.quads()).div_ceil(UNITS)
}

/// The row, or a block's first row, and the quad that this unit stages in a round. Neighbouring
/// units read neighbouring memory.
#[cube]
pub fn share(round: usize, #[comptime] order: Order, #[comptime] tile: Tile) -> (usize, usize) {
    let index = round * UNITS + UNIT_POS as usize;
    let quads = comptime!(tile.quads());
    if comptime!(order == Order::KMajor) {
        (index / quads, index % quads)
    } else {
        (index / (4 * quads) * 16 + index % 4 * 4, index / 4 % quads)
    }
}

#[cube]
impl<T: Float> TileLoader<T> {
    pub fn new(#[comptime] rows: usize, #[comptime] order: Order, #[comptime] tile: Tile) -> Self {
        let each = comptime!(if order == Order::KMajor { 1usize } else { 4usize });
        let count = comptime!(each * rounds(rows, order, tile));
        let mut quads = Array::<Quad<T>>::new(count);
        #[unroll]
        for i in 0..count {
            quads[i] = Quad::<T>::zeroed();
        }
        TileLoader::<T> { quads, rows, order, tile }
    }

    /// Starts reading.
    pub fn fetch<N: Size>(
        &mut self,
        source: &[Vector<T, N>],
        view: View,
        first_row: usize,
        first_depth: usize,
    ) {
        let rows = comptime!(self.rows);
        let order = comptime!(self.order);
        let tile = comptime!(self.tile);
        #[unroll]
        for round in 0..comptime!(rounds(rows, order, tile)) {
            let (tile_row, quad) = share(round, order, tile);
            let row = first_row + tile_row;
            if comptime!(order == Order::KMajor) {
                let limit = select(tile_row < rows && row < view.rows, view.depth, 0);
                let start = view.offset + row * view.pitch;
                self.quads[round] = read_quad::<T, N>(source, start, first_depth + 4 * quad, limit);
            } else {
                let (step, spacing) = comptime!(if order == Order::MnMajor {
                    (4usize, 1usize)
                } else {
                    (1usize, SIDE)
                });
                #[unroll]
                for lane in 0..4usize {
                    let depth = first_depth + quad * step + lane * spacing;
                    let limit = select(tile_row < rows && depth < view.depth, view.rows, 0);
                    self.quads[4 * round + lane] =
                        read_quad::<T, N>(source, view.offset + depth * view.pitch, row, limit);
                }
            }
        }
    }

    /// Stages what was fetched last.
    pub fn store<S: Float>(&self, target: &mut Shared<[Quad<S>]>) {
        let rows = comptime!(self.rows);
        let order = comptime!(self.order);
        let tile = comptime!(self.tile);
        let pitch = comptime!(tile.pitch());
        #[unroll]
        for round in 0..comptime!(rounds(rows, order, tile)) {
            let (row, quad) = share(round, order, tile);
            if row < rows {
                if comptime!(order == Order::KMajor) {
                    target[row * pitch + quad] = Vector::cast_from(self.quads[round]);
                } else {
                    #[unroll]
                    for next in 0..4usize {
                        let mut transposed = Quad::<T>::zeroed();
                        #[unroll]
                        for lane in 0..4usize {
                            transposed.insert(lane, self.quads[4 * round + lane].extract(next));
                        }
                        target[(row + next) * pitch + quad] = Vector::cast_from(transposed);
                    }
                }
            }
        }
    }
}

/// Stages `rows` rows of an f32 matrix at once, element by element. Its rows are `view.pitch` apart
/// and its depths `step`.
#[cube]
#[expect(clippy::too_many_arguments)]
pub fn strided<S: Float>(
    source: &[f32],
    view: View,
    step: usize,
    first_row: usize,
    first_depth: usize,
    target: &mut Shared<[Quad<S>]>,
    #[comptime] rows: usize,
    #[comptime] tile: Tile,
) {
    let quads = comptime!(tile.quads());
    for index in range_stepped(UNIT_POS as usize, rows * quads, UNITS) {
        let row = first_row + index / quads;
        let depth = first_depth + index % quads * 4;
        let mut quad = Quad::<f32>::zeroed();
        #[unroll]
        for lane in 0..4usize {
            if row < view.rows && depth + lane < view.depth {
                quad.insert(lane, source[view.offset + row * view.pitch + (depth + lane) * step]);
            }
        }
        target[index / quads * comptime!(tile.pitch()) + index % quads] = Vector::cast_from(quad);
    }
}
