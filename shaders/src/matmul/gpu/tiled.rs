//! The kernel that takes any matmul: at any size, in any types, with or without matrix units.

use cubecl::prelude::*;

use super::epilogue::{Epilogue, write};
use super::window::{Corners, Taps, taps};
use super::{Job, Launch, corner};
use crate::gpu::stage::{self, Order, TileLoader, View, ViewLaunch};
use crate::gpu::tile::{Stage, Sum, Tile, UNITS, cell_column, cell_row};
use crate::matmul::{Matmul, Matrix};
use crate::{DType, Tensor};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Variant {
    a: Order,
    b: Order,
    windowed: bool,
    tile: Tile,
}

/// The factors of the LoRA, whose depth is 0 if there is none.
#[derive(CubeType, CubeLaunch)]
struct Lora {
    a: View,
    b: View,
    b_step: usize,
}

#[cube(launch_unchecked)]
fn matmul_tiled<A: Float, NA: Size, B: Float, NB: Size, S: Float, O: Float>(
    a: &[Vector<A, NA>],
    b: &[Vector<B, NB>],
    lora_a: &[f32],
    lora_b: &[f32],
    bias: &[f32],
    addend: &[O],
    out: &mut [O],
    a_view: View,
    b_view: View,
    taps: &Taps,
    lora: &Lora,
    epilogue: &Epilogue,
    offset: usize,
    first_cube: usize,
    #[comptime] variant: Variant,
    #[define(A, B, S, O)] _types: [ElemType; 4],
) {
    let tile = comptime!(variant.tile);
    let height = comptime!(tile.rows);
    let width = comptime!(tile.columns);
    let deep = comptime!(tile.depth);
    let down = a_view.rows.div_ceil(height);
    let across = b_view.rows.div_ceil(width);
    let (tile_row, tile_column) = corner(first_cube + CUBE_POS_X as usize, down, across);
    let first_row = tile_row * height;
    let first_column = tile_column * width;

    // Cubes along Y share the summed axis between them.
    let pieces = a_view.depth.div_ceil(deep);
    let main = taps.size * taps.size * pieces;
    let steps = main + lora.a.depth.div_ceil(deep);
    let split = CUBE_POS_Y as usize;
    let splits = CUBE_COUNT_Y as usize;
    let first = steps * split / splits;
    let end = steps * (split + 1) / splits;

    let mut stage = Stage::<S>::new(tile, comptime!(tile.drain_len()));
    let mut sum = Sum::new(tile);
    let mut left = TileLoader::<A>::new(height, comptime!(variant.a), tile);
    let mut right = TileLoader::<B>::new(width, comptime!(variant.b), tile);
    let corners = Corners::new(taps, first_row, a_view.rows, tile);
    // Each step's values are read while the step before is multiplied.
    for step in first..end + 1 {
        if step < min(end, main) {
            if comptime!(variant.windowed) {
                let tap = step / pieces;
                let depth = step % pieces * deep;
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
            let depth = (step - main) * deep;
            let apart = lora.b_step;
            stage::strided::<S>(
                lora_a,
                lora.a,
                1usize,
                first_row,
                depth,
                &mut stage.a,
                height,
                tile,
            );
            stage::strided::<S>(
                lora_b,
                lora.b,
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
            let row = first_row + cell_row(i);
            let column = first_column + cell_column(j);
            if row < a_view.rows && column < b_view.rows {
                let cell = offset + (split * a_view.rows + row) * b_view.rows + column;
                write::<O>(sum.cells[i * columns + j], bias, addend, out, cell, column, epilogue);
            }
        }
    }
}

pub fn multiply(launch: &Launch, job: &Job, tile: Tile) {
    let card = launch.card;
    let Matmul { a, b, window, lora, .. } = job.matmul;
    let dtype = a.tensor.dtype();
    let optional = |tensor: Option<&Tensor>| b.tensor.arg_of(tensor);
    let lanes = |matrix: Matrix| stage::lanes([matrix.offset, matrix.pitch()]);
    let view = |matrix: Matrix| {
        ViewLaunch::new(matrix.offset, matrix.rows, matrix.columns, matrix.pitch())
    };
    let target = launch.target(job);
    let speed = if tile.units.is_some() { card.speeds().matmul } else { card.speeds().portable };
    let cubes = a.rows.div_ceil(tile.rows) * b.rows.div_ceil(tile.columns);
    let flops = 2 * tile.rows * tile.columns * job.matmul.depth();
    for (client, cubes) in card.launches(cubes, flops, speed) {
        // SAFETY: the kernel checks rows and depths against the views, which `Matrix` has bounded.
        unsafe {
            matmul_tiled::launch_unchecked(
                client,
                CubeCount::Static(cubes.len() as u32, launch.splits as u32, 1),
                CubeDim::new_1d(UNITS as u32),
                lanes(a),
                lanes(b),
                a.tensor.arg(),
                b.tensor.arg(),
                optional(lora.map(|[a, _]| a.tensor)),
                optional(lora.map(|[_, b]| b.tensor)),
                optional(target.matmul.bias),
                optional(target.matmul.addend),
                target.out.arg(),
                view(a),
                view(b),
                taps(window),
                lora_launch(lora),
                target.epilogue(),
                target.offset,
                cubes.start,
                Variant { a: a.order(), b: b.order(), windowed: window.is_some(), tile },
                [dtype, b.tensor.dtype(), tile.staged(dtype), target.out.dtype()].map(DType::elem),
            );
        }
    }
    launch.finish_split_k(job);
}

fn lora_launch(lora: Option<[Matrix; 2]>) -> LoraLaunch {
    let Some([a, b]) = lora else {
        return LoraLaunch::new(ViewLaunch::new(0, 0, 0, 0), ViewLaunch::new(0, 0, 0, 0), 0);
    };
    let (pitch, step) = b.strides();
    LoraLaunch::new(
        ViewLaunch::new(a.offset, a.rows, a.columns, a.pitch()),
        ViewLaunch::new(b.offset, b.rows, b.columns, pitch),
        step,
    )
}
