//! Copies part of a matrix into shared memory, with zeros past its edges.

use cubecl::prelude::*;

use super::tile::{Quad, Tile, UNITS};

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

/// Four elements from `depth` on, in the row at `start`. Vectors of 4 need both to be aligned.
#[cube]
pub fn read_quad<T: Float, N: Size, S: Float>(
    source: &[Vector<T, N>],
    start: usize,
    depth: usize,
    limit: usize,
) -> Quad<S> {
    let mut quad = Quad::<S>::zeroed();
    let lanes = source.vector_size();
    if comptime!(lanes == 4) {
        if depth < limit {
            quad = Vector::cast_from(source[(start + depth) / 4]);
        }
    } else {
        #[unroll]
        for lane in 0..4usize {
            if depth + lane < limit {
                quad.insert(lane, S::cast_from(source[start + depth + lane].extract(0usize)));
            }
        }
    }
    quad
}

/// Stages `rows` rows of a matrix whose depth is contiguous.
#[cube]
pub fn along<T: Float, N: Size, S: Float>(
    source: &[Vector<T, N>],
    view: View,
    first_row: usize,
    first_depth: usize,
    target: &mut Shared<[Quad<S>]>,
    #[comptime] rows: usize,
    #[comptime] tile: Tile,
) {
    let quads = comptime!(tile.depth() / 4);
    #[unroll]
    for round in 0..comptime!((rows * quads).div_ceil(UNITS)) {
        let index = round * UNITS + UNIT_POS as usize;
        let (row, quad) = (index / quads, index % quads);
        if row < rows {
            let start = view.offset + (first_row + row) * view.pitch;
            let limit = select(first_row + row < view.rows, view.depth, 0);
            target[row * comptime!(tile.pitch()) + quad] =
                read_quad::<T, N, S>(source, start, first_depth + 4 * quad, limit);
        }
    }
}

/// Stages `rows` rows of a matrix whose rows are contiguous.
///
/// A quad's lanes lie `spacing` apart. With a spacing above 1, quads interleave.
#[cube]
#[expect(clippy::too_many_arguments)]
pub fn across<T: Float, N: Size, S: Float>(
    source: &[Vector<T, N>],
    view: View,
    first_row: usize,
    first_depth: usize,
    target: &mut Shared<[Quad<S>]>,
    #[comptime] spacing: usize,
    #[comptime] rows: usize,
    #[comptime] tile: Tile,
) {
    let quads = comptime!(tile.depth() / 4);
    let lanes = source.vector_size();
    #[unroll]
    for round in 0..comptime!((rows * quads).div_ceil(UNITS)) {
        let index = round * UNITS + UNIT_POS as usize;
        let (row, quad) = (index % rows, index / rows);
        if quad < quads {
            let mut values = Quad::<S>::zeroed();
            #[unroll]
            for lane in 0..4usize {
                let step = comptime!(if spacing == 1 { 4usize } else { 1usize });
                let depth = first_depth + quad * step + lane * spacing;
                if first_row + row < view.rows && depth < view.depth {
                    let at = view.offset + depth * view.pitch + first_row + row;
                    let value = if comptime!(lanes == 1) {
                        source[at].extract(0usize)
                    } else {
                        source[at / lanes].extract_dynamic(at % lanes)
                    };
                    values.insert(lane, S::cast_from(value));
                }
            }
            target[row * comptime!(tile.pitch()) + quad] = values;
        }
    }
}
