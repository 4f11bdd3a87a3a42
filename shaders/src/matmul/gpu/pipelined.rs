//! Matmul and convolution on `mma.sync`, for CUDA from Ampere on.
//!
//! Four planes each sum a quarter of the tile in their registers. Lines go straight to shared
//! memory by `cp.async`, two steps ahead of their use, so a step has one barrier.

use cubecl::prelude::*;

use super::lines::{self, Arguments, Cursor, LINE, Lines, Place, Problem, Share, Variant, slot};
use super::{Job, Launch};
use crate::gpu::mma::{
    self, LANES, Layout, Line, Pair, Sums, block, bytes, commit, copy_line, lane, pair_at,
    wait_for_copies,
};
use crate::gpu::stage::View;
use crate::gpu::tile::Quad;

const UNITS: usize = 4 * LANES;
const STAGES: usize = 3;

/// The smallest tile is twice as deep, so that its steps too outlast their overhead.
fn depth([rows, _]: [usize; 2]) -> usize {
    if rows == 64 { 64 } else { 32 }
}

pub fn shared_bytes(sides @ [rows, columns]: [usize; 2]) -> usize {
    STAGES * (rows + columns) * depth(sides) * 2
}

#[cube(launch_unchecked)]
fn matmul_pipelined<T: Float, O: Float>(
    a: &[Line<T>],
    b: &[Line<T>],
    lora_a: &[f32],
    lora_b: &[f32],
    bias: &[Quad<f32>],
    addend: &[Quad<O>],
    out: &mut [Quad<O>],
    problem: &Problem,
    #[comptime] variant: Variant,
    #[define(T, O)] _types: [ElemType; 2],
) {
    let left = comptime!(variant.share(true));
    let right = comptime!(variant.share(false));
    // A stage has the left factor's lines, and then the right one's.
    let middle = comptime!(variant.rows * variant.depth / LINE);
    let size = comptime!(middle + variant.columns * variant.depth / LINE);
    let down = comptime!(variant.rows / 32);
    let across = comptime!(variant.columns / 32);
    let plane = UNIT_POS as usize / LANES;
    let row = plane / 2 * (16 * down);
    let column = plane % 2 * (16 * across);

    let place = Place::new(problem, variant);
    let lefts = Lines::new(problem, &place, left);
    let rights = Lines::new(problem, &place, right);
    let mut cursor = Cursor::new(problem, &place, variant);
    let stage = mma::stage::<T>(comptime!(STAGES * size));
    let mut sums = Sums::new(comptime!(down * across));
    #[unroll]
    for ahead in 0..STAGES - 1 {
        fetch::<T>(a, &lefts, problem, &place, &cursor, stage + bytes(ahead * size), left);
        fetch::<T>(
            b,
            &rights,
            problem,
            &place,
            &cursor,
            stage + bytes(ahead * size + middle),
            right,
        );
        commit();
        cursor.advance(problem, variant);
    }

    let last = stage + bytes(comptime!((STAGES - 1) * size));
    let mut now = stage;
    let mut free = last;
    for _ in 0..place.steps {
        // Past this barrier, every plane has also finished with the stage that is filled next.
        wait_for_copies(STAGES - 2);
        #[unroll]
        for piece in 0..comptime!(variant.depth / 16) {
            let mut blocks = Sequence::<Array<Pair<T>>>::new();
            #[unroll]
            for i in 0..down {
                blocks.push(block::<T>(now, row, 16 * i, 16 * piece, comptime!(layout(left))));
            }
            #[unroll]
            for j in 0..across {
                let other = block::<T>(
                    now + bytes(middle),
                    column,
                    16 * j,
                    16 * piece,
                    comptime!(layout(right)),
                );
                #[unroll]
                for i in 0..down {
                    sums.add::<T>(i * across + j, &blocks[i], &other);
                }
            }
            // The tensor cores have work by now, which hides the starting of the copies.
            if comptime!(piece == 0) {
                fetch::<T>(a, &lefts, problem, &place, &cursor, free, left);
                fetch::<T>(b, &rights, problem, &place, &cursor, free + bytes(middle), right);
                commit();
                cursor.advance(problem, variant);
            }
        }
        free = now;
        now = select(now == last, stage, now + bytes(size));
    }
    // The last copies are of absent lines, and no cube may end with any under way.
    wait_for_copies(0usize);

    for term in place.part..place.part + problem.terms {
        let (hidden, up) = place.lora_views(problem, term);
        for first in range_stepped(0, place.lora_depth, 16usize) {
            let mut others = Sequence::<Array<Pair<T>>>::new();
            #[unroll]
            for j in 0..across {
                let column = place.first_column + column + 16 * j;
                others.push(gather::<T>(lora_b, up, problem.lora.step, column, first, false));
            }
            #[unroll]
            for i in 0..down {
                let row = place.first_row + row + 16 * i;
                let hidden_block = gather::<T>(lora_a, hidden, 1usize, row, first, true);
                #[unroll]
                for j in 0..across {
                    sums.add::<T>(i * across + j, &hidden_block, &others[j]);
                }
            }
        }
    }

    // Neighbouring lanes swap pairs, so that each has four sums in a row and whole sectors are
    // written.
    let is_odd = lane() % 2 == 1;
    #[unroll]
    for index in 0..comptime!(down * across) {
        #[unroll]
        for lower in 0..2usize {
            let first = sums.get(index, lower);
            let second = sums.get(index, lower + 2);
            let mut quad = Quad::<f32>::zeroed();
            #[unroll]
            for side in 0..2usize {
                let first = first.extract(side);
                let second = second.extract(side);
                let taken = plane_shuffle_xor(select(is_odd, first, second), 1u32);
                quad.insert(side, select(is_odd, taken, first));
                quad.insert(side + 2, select(is_odd, second, taken));
            }
            let quad_row = row + index / across * 16 + lower * 8 + lane() / 4;
            let quad_column = column + index % across * 16 + lane() % 2 * 8 + lane() / 2 % 2 * 4;
            place.write::<O>(quad, quad_row, quad_column, bias, addend, out, problem);
        }
    }
}

/// Starts copying one factor's lines at the cursor to the address `base`.
#[cube]
fn fetch<T: Float>(
    source: &[Line<T>],
    lines: &Lines,
    problem: &Problem,
    place: &Place,
    cursor: &Cursor,
    base: u32,
    #[comptime] share: Share,
) {
    let (row, line) = slot(share);
    let first = base + bytes(mma::place(row, line, comptime!(share.lines)));
    #[unroll]
    for round in 0..comptime!(share.rounds()) {
        let (from, present) = lines.at(round, problem, place, cursor);
        copy_line::<T>(source, from, present, first, round * UNITS);
    }
}

fn layout(share: Share) -> Layout {
    Layout { pitch: share.lines, order: share.order, is_left: share.is_left }
}

/// A block of an adapter's factor, straight from memory. Its depths are `step` apart.
#[cube]
fn gather<T: Float>(
    source: &[f32],
    view: View,
    step: usize,
    first_row: usize,
    first_depth: usize,
    #[comptime] is_left: bool,
) -> Array<Pair<T>> {
    let mut block = Array::<Pair<T>>::new(4usize);
    #[unroll]
    for quarter in 0..4usize {
        let (row, depth) = pair_at(if is_left { quarter } else { quarter % 2 * 2 + quarter / 2 });
        let start = view.offset + min(first_row + row, view.rows - 1) * view.pitch;
        let mut pair = Pair::<f32>::zeroed();
        #[unroll]
        for side in 0..2usize {
            let depth = first_depth + depth + side;
            let value = source[start + min(depth, view.depth - 1) * step];
            pair.insert(side, select(depth < view.depth, value, 0.0f32));
        }
        block[quarter] = Vector::cast_from(pair);
    }
    block
}

pub(super) fn multiply(
    launch: &Launch,
    jobs: &[Job],
    summed: bool,
    sides: [usize; 2],
) -> Option<()> {
    lines::launch(launch, jobs, summed, [sides[0], sides[1], depth(sides), UNITS], |arguments| {
        let Arguments { client, count, buffers, problem, variant, types } = arguments;
        let [a, b, lora_a, lora_b, bias, addend, out] = buffers;
        // SAFETY: the kernel keeps rows and depths within the problem's, which `Matrix` has bounded.
        unsafe {
            let dim = CubeDim::new_1d(UNITS as u32);
            matmul_pipelined::launch_unchecked(
                client, count, dim, a, b, lora_a, lora_b, bias, addend, out, problem, variant,
                types,
            );
        }
    })
}
