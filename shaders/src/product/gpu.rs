//! The GPU kernel. Shapes are arguments, so all buckets share a few compiled variants.

use cubecl::prelude::*;

use super::{Matrix, Product, strategy};
use crate::gpu::stage::{self, View, ViewLaunch};
use crate::gpu::tile::{Quad, Stage, Sum, Tile, UNITS, cell_column, cell_row};
use crate::gpu::{Card, Family, launches, spread};
use crate::{DType, Tensor};

/// How a factor lies in its buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Order {
    Along,
    Across,
    Windowed,
}

/// [`super::Window`], as a kernel's argument.
#[derive(CubeType, CubeLaunch)]
pub struct Taps {
    pub size: usize,
    source_height: usize,
    source_width: usize,
    height: usize,
    width: usize,
    stride: i32,
    direction: i32,
    top: i32,
    left: i32,
    shift: i32,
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
    bias: &[f32],
    out: &mut [O],
    a_view: View,
    b_view: View,
    taps: &Taps,
    ending: &Ending,
    first_cube: usize,
    #[comptime] orders: (Order, Order),
    #[comptime] tile: Tile,
    #[define(A, B, S, O)] _types: [ElemType; 4],
) {
    let cube = first_cube + CUBE_POS_X as usize;
    let across = b_view.rows.div_ceil(comptime!(tile.columns));
    let first_row = cube / across * comptime!(tile.rows);
    let first_column = cube % across * comptime!(tile.columns);

    // Cubes along Y share the summed axis between them.
    let pieces = a_view.depth.div_ceil(comptime!(tile.depth()));
    let steps = taps.size * taps.size * pieces;
    let (split, splits) = (CUBE_POS_Y as usize, CUBE_COUNT_Y as usize);

    let mut stage = Stage::<S>::new(tile, comptime!(tile.drain_len()));
    let mut sum = Sum::new(tile);
    for step in steps * split / splits..steps * (split + 1) / splits {
        let (tap, depth) = (step / pieces, step % pieces * comptime!(tile.depth()));
        if comptime!(orders.0 == Order::Windowed) {
            stage_window::<A, NA, S>(a, a_view, taps, tap, first_row, depth, &mut stage.a, tile);
        } else {
            let rows = comptime!((tile.rows, orders.0));
            stage_plain::<A, NA, S>(a, a_view, first_row, depth, &mut stage.a, rows, tile);
        }
        let weights = View {
            offset: b_view.offset + tap * b_view.rows * b_view.depth,
            rows: b_view.rows,
            depth: b_view.depth,
            pitch: b_view.pitch,
        };
        let columns = comptime!((tile.columns, orders.1));
        stage_plain::<B, NB, S>(b, weights, first_column, depth, &mut stage.b, columns, tile);
        sum.add(&stage);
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
                end::<O>(sum.cells[i * columns + j], bias, out, cell, column, ending);
            }
        }
    }
}

/// Adds up the splits in a fixed order, so that a run repeats exactly.
#[cube(launch)]
fn join_splits<O: Float>(
    partial: &[f32],
    bias: &[f32],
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
        end::<O>(sum, bias, out, ABSOLUTE_POS, ABSOLUTE_POS % columns, ending);
    }
}

#[cube]
fn end<O: Float>(
    sum: f32,
    bias: &[f32],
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
        value += f32::cast_from(out[ending.offset + cell]);
    }
    out[ending.offset + cell] = O::cast_from(value);
}

#[cube]
fn stage_plain<T: Float, N: Size, S: Float>(
    source: &[Vector<T, N>],
    view: View,
    first_row: usize,
    first_depth: usize,
    target: &mut Shared<[Quad<S>]>,
    #[comptime] rows_and_order: (usize, Order),
    #[comptime] tile: Tile,
) {
    let rows = comptime!(rows_and_order.0);
    if comptime!(rows_and_order.1 == Order::Along) {
        stage::along::<T, N, S>(source, view, first_row, first_depth, target, rows, tile);
    } else {
        stage::across::<T, N, S>(source, view, first_row, first_depth, target, 1usize, rows, tile);
    }
}

/// Stages the channels that one tap reads for each of the tile's pixels.
#[cube]
#[expect(clippy::too_many_arguments)]
fn stage_window<T: Float, N: Size, S: Float>(
    source: &[Vector<T, N>],
    view: View,
    taps: &Taps,
    tap: usize,
    first_row: usize,
    first_depth: usize,
    target: &mut Shared<[Quad<S>]>,
    #[comptime] tile: Tile,
) {
    let quads = comptime!(tile.depth() / 4);
    #[unroll]
    for round in 0..comptime!((tile.rows * quads).div_ceil(UNITS)) {
        let index = round * UNITS + UNIT_POS as usize;
        let (row, quad) = (index / quads, index % quads);
        if row < comptime!(tile.rows) {
            let pixel = first_row + row;
            let (read, inside) = source_pixel(taps, pixel, tap);
            let (start, inside) = (read * view.depth, inside && pixel < view.rows);
            target[row * comptime!(tile.pitch()) + quad] = stage::read_quad::<T, N, S>(
                source,
                start,
                first_depth + 4 * quad,
                select(inside, view.depth, 0),
            );
        }
    }
}

/// The pixel that `tap` reads for one of the result's, and whether there is one.
#[cube]
pub fn source_pixel(taps: &Taps, pixel: usize, tap: usize) -> (usize, bool) {
    let line = pixel / taps.width;
    let y = (line % taps.height) as i32 * taps.stride
        + (tap / taps.size) as i32 * taps.direction
        + taps.top;
    let x = (pixel % taps.width) as i32 * taps.stride
        + (tap % taps.size) as i32 * taps.direction
        + taps.left;
    let whole = y >= 0 && x >= 0 && ((y | x) & taps.shift) == 0;
    let (y, x) = ((y >> taps.shift) as usize, (x >> taps.shift) as usize);
    let inside = whole && y < taps.source_height && x < taps.source_width;
    ((line / taps.height * taps.source_height + y) * taps.source_width + x, inside)
}

pub fn taps(window: Option<super::Window>) -> TapsLaunch {
    match window {
        Some(super::Window { size, source, result, stride, direction, start, shift }) => {
            let ([top, left], [height, width]) = (start, result);
            TapsLaunch::new(
                size, source[0], source[1], height, width, stride, direction, top, left, shift,
            )
        }
        None => TapsLaunch::new(1, 0, 0, 0, 0, 0, 0, 0, 0, 0),
    }
}

pub fn multiply(
    card: &Card,
    product: &Product,
    partial: Option<&Tensor>,
    out: &Tensor,
    offset: usize,
    add: bool,
) {
    let Product { a, b, window, scale, bias } = *product;
    let dtype = a.tensor.dtype();
    let units = card.units_for(Family::Product, dtype).filter(|_| b.tensor.dtype() != DType::F32);
    let tile = strategy::tile([a.rows, b.rows], units, card.shared_bytes(), card.forced_tile());

    let ending = || EndingLaunch::new(offset, scale, bias.is_some().into(), add.into());
    let bias = || bias.map_or_else(|| b.tensor.unread_arg(), Tensor::arg);
    let order = |matrix: Matrix| if matrix.transposed { Order::Across } else { Order::Along };
    let view = |matrix: Matrix| {
        ViewLaunch::new(matrix.offset, matrix.rows, matrix.columns, matrix.pitch())
    };

    let (target, splits) = partial.map_or((out, 1), |partial| (partial, partial.shape()[0]));
    let cubes = a.rows.div_ceil(tile.rows) * b.rows.div_ceil(tile.columns);
    for cubes in launches(cubes, 2 * tile.rows * tile.columns * product.depth()) {
        // SAFETY: the kernel checks rows and depths against the views, which `Matrix` has bounded.
        unsafe {
            multiply_tile::launch_unchecked(
                &card.client,
                CubeCount::Static(cubes.len() as u32, splits as u32, 1),
                CubeDim::new_1d(UNITS as u32),
                lanes(a),
                lanes(b),
                a.tensor.arg(),
                b.tensor.arg(),
                bias(),
                target.arg(),
                view(a),
                view(b),
                taps(window),
                if partial.is_some() { EndingLaunch::new(0, 1.0, 0, 0) } else { ending() },
                cubes.start,
                (if window.is_some() { Order::Windowed } else { order(a) }, order(b)),
                tile,
                [dtype, b.tensor.dtype(), tile.staged(dtype), target.dtype()].map(DType::elem),
            );
        }
    }
    if let Some(partial) = partial {
        let (count, dim) = spread(product.cells());
        let (cells, dtype) = (product.cells(), out.dtype().elem());
        join_splits::launch(
            &card.client,
            count,
            dim,
            partial.arg(),
            bias(),
            out.arg(),
            ending(),
            cells,
            b.rows,
            dtype,
        );
    }
}

/// Whole quads can be read at once where the summed axis is contiguous and aligned.
fn lanes(matrix: Matrix) -> usize {
    let aligned = [matrix.offset, matrix.columns].iter().all(|n| n.is_multiple_of(4));
    if aligned && !matrix.transposed { 4 } else { 1 }
}
