//! Matmul and convolution on fragments whose layout is secret: for Vulkan, Metal, and CUDA before
//! Ampere.
//!
//! Units fetch 16 bytes at a time, a step ahead, and stage each factor as it is stored. Each plane
//! ends its own fragments, four sums to a unit, and waits for no other.

use cubecl::cmma::{Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;

use super::lines::{self, Arguments, Cursor, Lines, Place, Problem, Share, Variant, slot};
use super::{Job, Launch};
use crate::gpu::stage::{self, Order, Words, quad_of};
use crate::gpu::tile::{
    Quad, Tile, UNITS, Units, accumulators, loop_count, plane_corner, plane_width,
};

/// The smallest tile is twice as deep, so that its steps too outlast their two barriers.
pub fn tile([rows, columns]: [usize; 2], units: Units) -> Option<Tile> {
    Tile::new([rows, columns, if rows == 64 { 64 } else { 32 }], Some(units))
}

/// A factor takes the most room when it is staged along its depth, as the adapters' always are.
pub fn shared_bytes(tile: Tile) -> usize {
    tile.stage_bytes() + 16 * drain_quads(tile) * UNITS / width(tile)
}

fn width(tile: Tile) -> usize {
    tile.units.map_or(UNITS, |units| units.width)
}

fn drain_quads(tile: Tile) -> usize {
    tile.shape().0 * tile.shape().1 / 4
}

/// Quads from one staged row to the next. The spare 16 bytes spread rows over the banks.
fn pitch(side: usize, order: Order, tile: Tile) -> usize {
    if order == Order::KMajor { tile.pitch() } else { side / 4 + 2 }
}

#[cube(launch_unchecked)]
fn matmul_wide<T: Float, O: Float>(
    a: &[Words],
    b: &[Words],
    lora_a: &[f32],
    lora_b: &[f32],
    bias: &[Quad<f32>],
    addend: &[Quad<O>],
    out: &mut [Quad<O>],
    problem: &Problem,
    #[comptime] variant: Variant,
    #[comptime] tile: Tile,
    #[define(T, O)] _types: [ElemType; 2],
) {
    let left = comptime!(variant.share(true));
    let right = comptime!(variant.share(false));
    let height = comptime!(tile.rows);
    let breadth = comptime!(tile.columns);
    let lanes = comptime!(width(tile));
    let n = comptime!(tile.shape().1);
    let (down, across) = comptime!(tile.fragments());
    let (span_rows, span_columns) = comptime!(tile.span());
    let plane = UNIT_POS as usize / lanes;
    let (row, column) = plane_corner(plane, tile);
    // Planes of another width than was planned do nothing, which the self-check sees.
    let works = plane_width(comptime!(tile.units.unwrap())) == lanes && row < span_rows;

    let place = Place::new(problem, variant);
    let lefts = Lines::new(problem, &place, left);
    let rights = Lines::new(problem, &place, right);
    let mut cursor = Cursor::new(problem, &place, variant);
    let mut stage_a =
        Shared::<[Quad<T>]>::new_aligned_slice(comptime!(height * tile.pitch()), 32usize);
    let mut stage_b =
        Shared::<[Quad<T>]>::new_aligned_slice(comptime!(breadth * tile.pitch()), 32usize);
    let sums = accumulators(comptime!(down * across), comptime!(tile.shape()));

    let mut next_a = Array::<Words>::new(comptime!(left.rounds()));
    let mut next_b = Array::<Words>::new(comptime!(right.rounds()));
    fetch(a, &lefts, problem, &place, &cursor, &mut next_a, left);
    fetch(b, &rights, problem, &place, &cursor, &mut next_b, right);
    for _ in 0..place.steps {
        store::<T>(&next_a, &mut stage_a, comptime!(pitch(height, left.order, tile)), left);
        store::<T>(&next_b, &mut stage_b, comptime!(pitch(breadth, right.order, tile)), right);
        sync_cube();
        cursor.advance(problem, variant);
        fetch(a, &lefts, problem, &place, &cursor, &mut next_a, left);
        fetch(b, &rights, problem, &place, &cursor, &mut next_b, right);
        if works {
            add::<T>(
                &sums,
                &stage_a,
                &stage_b,
                row,
                column,
                comptime!([variant.a, variant.b]),
                tile,
            );
        }
        sync_cube();
    }

    for term in place.part..place.part + problem.terms {
        let (hidden, up) = place.lora_views(problem, term);
        for first in range_stepped(0, place.lora_depth, comptime!(tile.depth)) {
            stage::strided::<T>(
                lora_a,
                hidden,
                1usize,
                place.first_row,
                first,
                &mut stage_a,
                height,
                tile,
            );
            stage::strided::<T>(
                lora_b,
                up,
                problem.lora.step,
                place.first_column,
                first,
                &mut stage_b,
                breadth,
                tile,
            );
            sync_cube();
            if works {
                add::<T>(
                    &sums,
                    &stage_a,
                    &stage_b,
                    row,
                    column,
                    comptime!([Order::KMajor; 2]),
                    tile,
                );
            }
            sync_cube();
        }
    }

    let quads = comptime!(drain_quads(tile));
    let mut drain =
        Shared::<[Quad<f32>]>::new_aligned_slice(comptime!(quads * UNITS / lanes), 32usize);
    if works {
        #[unroll]
        for index in 0..comptime!(down * across) {
            let start = plane * quads;
            let end = (plane + 1) * quads;
            cmma::store(
                &mut drain[start..end],
                &sums[index],
                comptime!(n as u32),
                MatrixLayout::RowMajor,
            );
            sync_plane();
            for quad in range_stepped(UNIT_POS as usize % lanes, quads, lanes) {
                let quad_row = row + index / across * span_rows + 4 * quad / n;
                let quad_column = column + index % across * span_columns + 4 * quad % n;
                place.write::<O>(
                    drain[start + quad],
                    quad_row,
                    quad_column,
                    bias,
                    addend,
                    out,
                    problem,
                );
            }
            sync_plane();
        }
    }
}

/// Starts reading one factor's lines at the cursor.
#[cube]
fn fetch(
    source: &[Words],
    lines: &Lines,
    problem: &Problem,
    place: &Place,
    cursor: &Cursor,
    next: &mut Array<Words>,
    #[comptime] share: Share,
) {
    #[unroll]
    for round in 0..comptime!(share.rounds()) {
        let (from, present) = lines.at(round, problem, place, cursor);
        next[round] = Words::zeroed();
        if present {
            next[round] = source[from];
        }
    }
}

#[cube]
fn store<T: Float>(
    next: &Array<Words>,
    stage: &mut Shared<[Quad<T>]>,
    #[comptime] pitch: usize,
    #[comptime] share: Share,
) {
    let (row, line) = slot(share);
    #[unroll]
    for round in 0..comptime!(share.rounds()) {
        let at = (row + round * comptime!(share.stride)) * pitch + 2 * line;
        stage[at] = quad_of::<T>(next[round], 0usize);
        stage[at + 1] = quad_of::<T>(next[round], 1usize);
    }
}

/// Adds the product of the staged factors to the fragments of the plane at `row` and `column`.
#[cube]
fn add<T: Float>(
    sums: &Sequence<Matrix<f32>>,
    a: &Shared<[Quad<T>]>,
    b: &Shared<[Quad<T>]>,
    row: usize,
    column: usize,
    #[comptime] orders: [Order; 2],
    #[comptime] tile: Tile,
) {
    let (down, across) = comptime!(tile.fragments());
    let (span_rows, span_columns) = comptime!(tile.span());
    let k = comptime!(tile.shape().2);
    for turn in 0..loop_count(comptime!(tile.depth / k), comptime!(tile.rolled)) {
        let mut rights = Sequence::<Matrix<Quad<T>>>::new();
        #[unroll]
        for j in 0..across {
            rights.push(fragment::<T>(
                b,
                column + j * span_columns,
                turn * k,
                false,
                comptime!(orders[1]),
                tile,
            ));
        }
        #[unroll]
        for i in 0..down {
            let left =
                fragment::<T>(a, row + i * span_rows, turn * k, true, comptime!(orders[0]), tile);
            #[unroll]
            for j in 0..across {
                let sum = &sums[i * across + j];
                cmma::execute(&left, &rights[j], sum, sum);
            }
        }
    }
}

#[cube]
fn fragment<T: Float>(
    stage: &Shared<[Quad<T>]>,
    row: usize,
    depth: usize,
    #[comptime] is_left: bool,
    #[comptime] order: Order,
    #[comptime] tile: Tile,
) -> Matrix<Quad<T>> {
    let (m, n, k) = comptime!(tile.shape());
    let (ident, side) = comptime!(if is_left {
        (MatrixIdent::A, tile.rows)
    } else {
        (MatrixIdent::B, tile.columns)
    });
    let pitch = comptime!(pitch(side, order, tile));
    let is_along = comptime!(order == Order::KMajor);
    let layout = comptime!(if is_along == is_left {
        MatrixLayout::RowMajor
    } else {
        MatrixLayout::ColMajor
    });
    let start = if is_along { row * pitch + depth / 4 } else { depth * pitch + row / 4 };
    let stride = comptime!(4 * pitch as u32);
    Matrix::<Quad<T>>::from_slice(ident, m, n, k, layout, &stage[start..stage.len()], stride)
}

pub(super) fn multiply(launch: &Launch, jobs: &[Job], summed: bool, tile: Tile) -> Option<()> {
    lines::launch(launch, jobs, summed, [tile.rows, tile.columns, tile.depth, UNITS], |arguments| {
        let Arguments { client, count, buffers, problem, variant, types } = arguments;
        let [a, b, lora_a, lora_b, bias, addend, out] = buffers;
        // SAFETY: the kernel keeps rows and depths within the problem's, which `Matrix` has bounded.
        unsafe {
            let dim = CubeDim::new_1d(UNITS as u32);
            matmul_wide::launch_unchecked(
                client, count, dim, a, b, lora_a, lora_b, bias, addend, out, problem, variant,
                tile, types,
            );
        }
    })
}
