//! The GPU kernel. Shapes are arguments, so all buckets share a few compiled variants.

use cubecl::prelude::*;

use super::window::{Corners, Taps, taps};
use super::{Matrix, Product, strategy};
use crate::gpu::stage::{self, Feed, Order, View, ViewLaunch};
use crate::gpu::tile::{Stage, Sum, Tile, UNITS, cell_column, cell_row};
use crate::gpu::{Card, Forced, Path, launches, spread};
use crate::{DType, Tensor};

/// Cubes go down this many tiles before they go across, so that those that run together share
/// both factors in the card's cache.
const BAND: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Variant {
    a: Order,
    b: Order,
    windowed: bool,
    tile: Tile,
}

/// The factors of the tail, whose depth is 0 if there is none.
#[derive(CubeType, CubeLaunch)]
struct Tail {
    a: View,
    b: View,
    b_step: usize,
}

/// What becomes of a finished sum.
#[derive(CubeType, CubeLaunch)]
struct Ending {
    offset: usize,
    scale: f32,
    biased: u32,
    add: u32,
}

#[cube(launch_unchecked)]
fn multiply_tile<A: Float, NA: Size, B: Float, NB: Size, S: Float, O: Float>(
    a: &[Vector<A, NA>],
    b: &[Vector<B, NB>],
    tail_a: &[f32],
    tail_b: &[f32],
    bias: &[f32],
    earlier: &[O],
    out: &mut [O],
    a_view: View,
    b_view: View,
    taps: &Taps,
    tail: &Tail,
    ending: &Ending,
    first_cube: usize,
    #[comptime] variant: Variant,
    #[define(A, B, S, O)] _types: [ElemType; 4],
) {
    let tile = comptime!(variant.tile);
    let (height, width, deep) = comptime!((tile.rows, tile.columns, tile.depth));
    let cube = first_cube + CUBE_POS_X as usize;
    let (down, across) = (a_view.rows.div_ceil(height), b_view.rows.div_ceil(width));
    let (top, within) = (cube / (BAND * across) * BAND, cube % (BAND * across));
    let band = min(BAND, down - top);
    let (first_row, first_column) = ((top + within % band) * height, within / band * width);

    // Cubes along Y share the summed axis between them.
    let pieces = a_view.depth.div_ceil(deep);
    let main = taps.size * taps.size * pieces;
    let steps = main + tail.a.depth.div_ceil(deep);
    let (split, splits) = (CUBE_POS_Y as usize, CUBE_COUNT_Y as usize);
    let (first, end) = (steps * split / splits, steps * (split + 1) / splits);

    let mut stage = Stage::<S>::new(tile, comptime!(tile.drain_len()));
    let mut sum = Sum::new(tile);
    let mut left = Feed::<A>::new(height, comptime!(variant.a), tile);
    let mut right = Feed::<B>::new(width, comptime!(variant.b), tile);
    let corners = Corners::new(taps, first_row, a_view.rows, tile);
    // Each step's values are read while the step before is multiplied.
    for step in first..end + 1 {
        if step < min(end, main) {
            if comptime!(variant.windowed) {
                let (tap, depth) = (step / pieces, step % pieces * deep);
                corners.fetch::<A, NA>(&mut left, a, a_view, taps, tap, depth);
                let offset = b_view.offset + tap * b_view.rows * b_view.depth;
                let view =
                    View { offset, rows: b_view.rows, depth: b_view.depth, pitch: b_view.pitch };
                right.fetch::<NB>(b, view, first_column, depth);
            } else {
                left.fetch::<NA>(a, a_view, first_row, step * deep);
                right.fetch::<NB>(b, b_view, first_column, step * deep);
            }
        }
        if step > first {
            sum.add(&stage);
        }
        if step < min(end, main) {
            left.store::<S>(&mut stage.a);
            right.store::<S>(&mut stage.b);
        } else if step < end {
            let (depth, apart) = ((step - main) * deep, tail.b_step);
            stage::strided::<S>(
                tail_a,
                tail.a,
                1usize,
                first_row,
                depth,
                &mut stage.a,
                height,
                tile,
            );
            stage::strided::<S>(
                tail_b,
                tail.b,
                apart,
                first_column,
                depth,
                &mut stage.b,
                width,
                tile,
            );
        }
    }
    sum.finish(&mut stage);

    let (rows, columns) = comptime!(tile.cells());
    #[unroll]
    for i in 0..rows {
        #[unroll]
        for j in 0..columns {
            let (row, column) = (first_row + cell_row(i), first_column + cell_column(j));
            if row < a_view.rows && column < b_view.rows {
                let cell = (split * a_view.rows + row) * b_view.rows + column;
                write::<O>(sum.cells[i * columns + j], bias, earlier, out, cell, column, ending);
            }
        }
    }
}

/// Adds up the splits in a fixed order, so that a run repeats exactly.
#[cube(launch)]
fn join_splits<O: Float>(
    partial: &[f32],
    bias: &[f32],
    earlier: &[O],
    out: &mut [O],
    ending: &Ending,
    cells: usize,
    columns: usize,
    #[define(O)] _type: ElemType,
) {
    if ABSOLUTE_POS < cells {
        let mut sum = 0.0f32;
        for split in 0..partial.len() / cells {
            sum += partial[split * cells + ABSOLUTE_POS];
        }
        write::<O>(sum, bias, earlier, out, ABSOLUTE_POS, ABSOLUTE_POS % columns, ending);
    }
}

#[cube]
fn write<O: Float>(
    sum: f32,
    bias: &[f32],
    earlier: &[O],
    out: &mut [O],
    cell: usize,
    column: usize,
    ending: &Ending,
) {
    let mut value = sum * ending.scale;
    if ending.biased != 0 {
        value += bias[column];
    }
    if ending.add != 0 {
        value += f32::cast_from(earlier[ending.offset + cell]);
    }
    out[ending.offset + cell] = O::cast_from(value);
}

/// The product's `earlier` may be `out` itself.
pub fn multiply(
    card: &Card,
    product: &Product,
    partial: Option<&Tensor>,
    out: &Tensor,
    offset: usize,
) {
    let Product { a, b, window, scale, tail, bias, earlier } = *product;
    let dtype = a.tensor.dtype();
    let units =
        card.units_for(Path::ProductUnits, dtype).filter(|_| b.tensor.dtype() != DType::F32);
    let forced = match card.forced() {
        Some(Forced::Tile(rows, columns)) => Some([rows, columns]),
        _ => None,
    };
    let tile = strategy::tile([a.rows, b.rows], units, card.shared_bytes(), forced);

    let ending =
        || EndingLaunch::new(offset, scale, bias.is_some().into(), earlier.is_some().into());
    let optional = |own: Option<&Tensor>| b.tensor.arg_of(own);
    let order = |matrix: Matrix| if matrix.transposed { Order::Across } else { Order::Along };
    let lanes = |matrix: Matrix| stage::lanes([matrix.offset, matrix.pitch()]);
    let view = |matrix: Matrix| {
        ViewLaunch::new(matrix.offset, matrix.rows, matrix.columns, matrix.pitch())
    };

    let (target, splits) = partial.map_or((out, 1), |partial| (partial, partial.shape()[0]));
    let cubes = a.rows.div_ceil(tile.rows) * b.rows.div_ceil(tile.columns);
    for cubes in launches(cubes, 2 * tile.rows * tile.columns * product.depth()) {
        // SAFETY: the kernel checks rows and depths against the views, which `Matrix` has bounded.
        unsafe {
            multiply_tile::launch_unchecked(
                card.launch(),
                CubeCount::Static(cubes.len() as u32, splits as u32, 1),
                CubeDim::new_1d(UNITS as u32),
                lanes(a),
                lanes(b),
                a.tensor.arg(),
                b.tensor.arg(),
                optional(tail.map(|[a, _]| a.tensor)),
                optional(tail.map(|[_, b]| b.tensor)),
                optional(bias),
                optional(earlier.filter(|_| partial.is_none())),
                target.arg(),
                view(a),
                view(b),
                taps(window),
                tail_launch(tail),
                if partial.is_some() { EndingLaunch::new(0, 1.0, 0, 0) } else { ending() },
                cubes.start,
                Variant { a: order(a), b: order(b), windowed: window.is_some(), tile },
                [dtype, b.tensor.dtype(), tile.staged(dtype), target.dtype()].map(DType::elem),
            );
        }
    }
    if let Some(partial) = partial {
        let (count, dim) = spread(product.cells());
        join_splits::launch(
            card.launch(),
            count,
            dim,
            partial.arg(),
            optional(bias),
            optional(earlier),
            out.arg(),
            ending(),
            product.cells(),
            b.rows,
            out.dtype().elem(),
        );
    }
}

fn tail_launch(tail: Option<[Matrix; 2]>) -> TailLaunch {
    let Some([a, b]) = tail else {
        return TailLaunch::new(ViewLaunch::new(0, 0, 0, 0), ViewLaunch::new(0, 0, 0, 0), 0);
    };
    let (pitch, step) = if b.transposed { (1, b.pitch()) } else { (b.pitch(), 1) };
    TailLaunch::new(
        ViewLaunch::new(a.offset, a.rows, a.columns, a.pitch()),
        ViewLaunch::new(b.offset, b.rows, b.columns, pitch),
        step,
    )
}
