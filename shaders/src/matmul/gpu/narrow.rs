//! The adapters' matmuls, in which one factor has a few rows in f32 and the other is read once.
//!
//! Nothing is staged. A cube owns 16 × 16 sums, and a unit 4 × 4 of them over a sixteenth of the
//! depth, so that even a small result keeps many units reading. One launch takes several matmuls.

use cubecl::prelude::*;

use super::{Job, Launch};
use crate::DType;
use crate::gpu::span::{Span, pick, table};
use crate::gpu::stage::{View, read_quad};
use crate::gpu::tile::{Quad, UNITS};
use crate::matmul::Matrix;
use crate::matmul::form::Form;

pub const SIDE: usize = 16;
/// Both gradients of three adapters.
pub const MAX_PARTS: usize = 6;
/// The units that share each sum.
const SLICES: usize = 16;

/// A value for each matmul. Cubes go along Y through the matmuls, and along Z through the splits.
#[derive(CubeType, CubeLaunch)]
struct Parts {
    long: Sequence<usize>,
    long_rows: Sequence<usize>,
    short: Sequence<usize>,
    short_rows: Sequence<usize>,
    depth: Sequence<usize>,
    out: Sequence<usize>,
    scale: Sequence<f32>,
    /// A bit for each matmul whose result has a row for each of the short factor's.
    swapped: u32,
    adds: u32,
    /// The room that each split of each matmul has among the partial sums.
    room: usize,
    splits: usize,
    first_cube: usize,
}

/// Where the sums are split, it leaves their parts in `out` for [`reduce_narrow_splits`].
///
/// The swapped matmuls have buffers of their own. One of an adapter's gradients comes from tensors
/// of the forward pass and the other from new ones, and a large arena keeps those far apart.
#[cube(launch_unchecked)]
fn matmul_narrow<L: Float, NL: Size, NS: Size, O: Float>(
    long: &[Vector<L, NL>],
    short: &[Vector<f32, NS>],
    swapped_long: &[Vector<L, NL>],
    swapped_short: &[Vector<f32, NS>],
    out: &mut [O],
    parts: &Parts,
    #[comptime] transposed: [bool; 2],
    #[define(L, O)] _types: [ElemType; 2],
) {
    let mut shares = Shared::<[f32]>::new_slice(16 * UNITS);
    if (parts.swapped >> CUBE_POS_Y) & 1 == 0 {
        share::<L, NL, NS>(long, short, &mut shares, parts, transposed);
    } else {
        share::<L, NL, NS>(swapped_long, swapped_short, &mut shares, parts, transposed);
    }
    sync_cube();
    let row = UNIT_POS as usize / SIDE;
    let column = UNIT_POS as usize % SIDE;
    let start = (row % 4 * 4 + column % 4) * UNITS + row / 4 * 4 + column / 4;
    let mut sum = 0.0f32;
    #[unroll]
    for slice in 0..SLICES {
        sum += shares[start + slice * 16];
    }
    write::<O>(sum, out, parts, parts.splits > 1);
}

/// Puts this unit's shares of 16 sums among those of its cube.
#[cube]
fn share<L: Float, NL: Size, NS: Size>(
    long: &[Vector<L, NL>],
    short: &[Vector<f32, NS>],
    shares: &mut Shared<[f32]>,
    parts: &Parts,
    #[comptime] transposed: [bool; 2],
) {
    let part = CUBE_POS_Y as usize;
    let unit = UNIT_POS as usize;
    let depth = pick::<usize>(&parts.depth, part);
    let long_view = view(&parts.long, &parts.long_rows, part, depth, comptime!(transposed[0]));
    let short_view = view(&parts.short, &parts.short_rows, part, depth, comptime!(transposed[1]));
    let (first_long, first_short) = corner(parts);
    // Neighbouring units read neighbouring memory of the long factor, or the very same.
    let (down, across, slice) = if comptime!(transposed[0]) {
        (unit % 4, unit / 4 % 4, unit / 16)
    } else {
        (unit / 64, unit % 4, unit / 4 % SLICES)
    };
    let step = 4 * SLICES;
    let split = CUBE_POS_Z as usize;
    let steps = select(first_long < long_view.rows, depth.div_ceil(step), 0);

    let mut sums = Array::<f32>::new(16usize);
    #[unroll]
    for cell in 0..16usize {
        sums[cell] = 0.0;
    }
    for turn in steps * split / parts.splits..steps * (split + 1) / parts.splits {
        let first = turn * step + 4 * slice;
        let xs =
            read::<L, NL>(long, long_view, first_long + 4 * down, first, comptime!(transposed[0]));
        let ws = read::<f32, NS>(
            short,
            short_view,
            first_short + 4 * across,
            first,
            comptime!(transposed[1]),
        );
        #[unroll]
        for cell in 0..16usize {
            #[unroll]
            for k in 0..4usize {
                sums[cell] += xs[cell / 4 * 4 + k] * ws[cell % 4 * 4 + k];
            }
        }
    }
    #[unroll]
    for cell in 0..16usize {
        shares[cell * UNITS + slice * 16 + down * 4 + across] = sums[cell];
    }
}

/// Adds up the splits in a fixed order, so that a run repeats exactly.
#[cube(launch)]
fn reduce_narrow_splits<O: Float>(
    partial: &[f32],
    out: &mut [O],
    parts: &Parts,
    #[define(O)] _type: ElemType,
) {
    let (cell, is_inside) = result_cell(parts);
    let mut sum = 0.0f32;
    for split in 0..select(is_inside, parts.splits, 0) {
        sum += partial[(CUBE_POS_Y as usize * parts.splits + split) * parts.room + cell];
    }
    write::<O>(sum, out, parts, false);
}

#[cube]
fn view(
    offsets: &Sequence<usize>,
    rows: &Sequence<usize>,
    part: usize,
    depth: usize,
    #[comptime] transposed: bool,
) -> View {
    let rows = pick::<usize>(rows, part);
    View {
        offset: pick::<usize>(offsets, part),
        rows,
        depth,
        pitch: if transposed { rows } else { depth },
    }
}

/// The cube's first row of the long factor, and of the short one.
#[cube]
fn corner(parts: &Parts) -> (usize, usize) {
    let cube = parts.first_cube + CUBE_POS_X as usize;
    let across = pick::<usize>(&parts.short_rows, CUBE_POS_Y as usize).div_ceil(SIDE);
    (cube / across * SIDE, cube % across * SIDE)
}

/// Four rows at four depths, row by row.
#[cube]
fn read<T: Float, N: Size>(
    source: &[Vector<T, N>],
    view: View,
    row: usize,
    depth: usize,
    #[comptime] transposed: bool,
) -> Array<f32> {
    let (line, lines, place, length) = if transposed {
        (depth, view.depth, row, view.rows)
    } else {
        (row, view.rows, depth, view.depth)
    };
    let mut values = Array::<f32>::new(16usize);
    #[unroll]
    for next in 0..4usize {
        let start = view.offset + (line + next) * view.pitch;
        let limit = select(line + next < lines, length, 0);
        let quad = Quad::<f32>::cast_from(read_quad::<T, N>(source, start, place, limit));
        #[unroll]
        for lane in 0..4usize {
            values[comptime!(if transposed { lane * 4 + next } else { next * 4 + lane })] =
                quad.extract(lane);
        }
    }
    values
}

/// This unit's place in its matmul's result, and whether it has one.
#[cube]
fn result_cell(parts: &Parts) -> (usize, bool) {
    let part = CUBE_POS_Y as usize;
    let (first_long, first_short) = corner(parts);
    let long = first_long + UNIT_POS as usize / SIDE;
    let short = first_short + UNIT_POS as usize % SIDE;
    let longs = pick::<usize>(&parts.long_rows, part);
    let shorts = pick::<usize>(&parts.short_rows, part);
    let is_swapped = (parts.swapped >> CUBE_POS_Y) & 1 != 0;
    (
        select(is_swapped, short * longs + long, long * shorts + short),
        long < longs && short < shorts,
    )
}

#[cube]
fn write<O: Float>(sum: f32, out: &mut [O], parts: &Parts, is_partial: bool) {
    let part = CUBE_POS_Y as usize;
    let (cell, is_inside) = result_cell(parts);
    if is_inside && is_partial {
        out[(part * parts.splits + CUBE_POS_Z as usize) * parts.room + cell] = O::cast_from(sum);
    } else if is_inside {
        let at = pick::<usize>(&parts.out, part) + cell;
        let mut value = sum * pick::<f32>(&parts.scale, part);
        if parts.adds != 0 {
            value += f32::cast_from(out[at]);
        }
        out[at] = O::cast_from(value);
    }
}

/// `None` if the jobs cannot share a launch.
pub(super) fn multiply(launch: &Launch, jobs: &[Job]) -> Option<()> {
    let card = launch.card;
    let variant = Form::of(&jobs[0]).narrow()?;
    let sides = |job: &Job<'_>| Form::of(job).is_swapped();
    let factors = |side: bool| -> Vec<Matrix> {
        jobs.iter()
            .map(|job| if sides(job) == side { job.matmul.a } else { job.matmul.b })
            .collect()
    };
    let longs = factors(false);
    let shorts = factors(true);
    // The buffers of one factor: for the plain matmuls, and for the swapped ones.
    let spans = |all: &[Matrix]| {
        let of = |side: bool| {
            let is_absent = jobs.iter().all(|job| sides(job) != side);
            let chosen = all.iter().zip(jobs).filter(|(_, job)| is_absent || sides(job) == side);
            Span::of(chosen.map(|(matrix, _)| matrix.tensor))
        };
        Some([of(false)?, of(true)?])
    };
    let long = spans(&longs)?;
    let short = spans(&shorts)?;
    let out = Span::of(jobs.iter().map(|job| job.out))?;
    let places = |all: &[Matrix], spans: &[Span; 2]| {
        let place = |(matrix, job): (&Matrix, &Job)| {
            spans[usize::from(sides(job))].place(matrix.tensor) + matrix.offset
        };
        table(all.iter().zip(jobs).map(place), MAX_PARTS)
    };
    let parts = |first_cube: usize| {
        let each =
            |all: &[Matrix], value: fn(&Matrix) -> usize| table(all.iter().map(value), MAX_PARTS);
        PartsLaunch::new(
            places(&longs, &long),
            each(&longs, |matrix| matrix.rows),
            places(&shorts, &short),
            each(&shorts, |matrix| matrix.rows),
            each(&longs, |matrix| matrix.columns),
            table(jobs.iter().map(|job| out.place(job.out) + job.offset), MAX_PARTS),
            table(jobs.iter().map(|job| job.matmul.scale), MAX_PARTS),
            jobs.iter().rfold(0, |bits, job| bits << 1 | u32::from(sides(job))),
            jobs[0].adds.into(),
            launch.partial.map_or(0, |partial| partial.width()),
            launch.splits,
            first_cube,
        )
    };
    let tiles = |job: &Job| job.matmul.a.rows.div_ceil(SIDE) * job.matmul.b.rows.div_ceil(SIDE);
    let flops = jobs.iter().map(|job| 2 * SIDE * SIDE * job.matmul.depth()).sum();
    let dim = CubeDim::new_1d(UNITS as u32);
    for (client, cubes) in
        card.launches(jobs.iter().map(tiles).max()?, flops, card.speeds().portable)
    {
        let count =
            |splits: usize| CubeCount::Static(cubes.len() as u32, jobs.len() as u32, splits as u32);
        // SAFETY: the kernel checks rows and depths against the parts, which `Matrix` has bounded.
        unsafe {
            matmul_narrow::launch_unchecked(
                client,
                count(launch.splits),
                dim,
                variant.lanes[0],
                variant.lanes[1],
                long[0].arg(),
                short[0].arg(),
                long[1].arg(),
                short[1].arg(),
                launch.partial.map_or_else(|| out.arg(), |partial| partial.arg()),
                parts(cubes.start),
                variant.transposed,
                [variant.long, launch.partial.map_or(variant.out, |_| DType::F32)].map(DType::elem),
            );
        }
        if let Some(partial) = launch.partial {
            let parts = parts(cubes.start);
            let dtype = variant.out.elem();
            reduce_narrow_splits::launch(
                card.launch(),
                count(1),
                dim,
                partial.arg(),
                out.arg(),
                parts,
                dtype,
            );
        }
    }
    Some(())
}
