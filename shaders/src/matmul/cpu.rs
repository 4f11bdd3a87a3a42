//! The CPU twin. Each task sums one block of the result. It decodes half-precision weights as it
//! packs them, so that they stay narrow in memory.

use std::ops::Range;

use rayon::prelude::*;

use super::{Matmul, Matrix, Window, few_rows};
use crate::Tensor;
use crate::cpu::gemm::{self, Panels, Rows};
use crate::cpu::spans;

/// A block's packed weights fill half of a small second-level cache.
const ROWS: usize = 1026;
const COLUMNS: usize = 224;
const DEPTH: usize = 320;
/// A transposed left factor has a cache line for each depth.
const TRANSPOSED_DEPTH: usize = 64;
/// A convolution of so few channels gathers all its taps, and passes over its result only once.
const SHALLOW: usize = 4;

struct Block<'a> {
    rows: Range<usize>,
    columns: Range<usize>,
    out: Vec<&'a mut [f32]>,
}

/// With `begun`, `out` has the main term already, and only the others are added.
pub fn multiply(matmul: &Matmul, out: &mut [f32], add: bool, begun: bool) {
    if begun && matmul.lora.is_none() && matmul.bias.or(matmul.addend).is_none() {
        return;
    }
    let columns = matmul.b.rows;
    let [bias, addend] = [matmul.bias, matmul.addend].map(|tensor| tensor.map(Tensor::values));
    let terms: Vec<_> = [*matmul]
        .into_iter()
        .chain(matmul.lora())
        .map(|term| (term, term.a.tensor.values()))
        .collect();
    blocks(out, columns).into_par_iter().for_each_init(Panels::default, |panels, mut block| {
        for (index, (term, left)) in terms.iter().enumerate().skip(begun.into()) {
            sum_block(term, left, &mut block, add || index > 0, panels);
        }
        for (row, out) in block.rows.zip(block.out) {
            let starts = [(&bias, 0), (&addend, row * columns)];
            for (values, start) in
                starts.iter().filter_map(|(values, at)| Some((values.as_ref()?, at)))
            {
                let values = &values[start + block.columns.start..];
                out.iter_mut().zip(values).for_each(|(out, value)| *out += value);
            }
        }
    });
}

fn blocks(out: &mut [f32], columns: usize) -> Vec<Block<'_>> {
    let rows = out.len() / columns;
    let (height, width) = block_shape(rows, columns);
    let mut blocks = Vec::new();
    for (band, lines) in spans(0..rows, height).zip(out.chunks_mut(height * columns)) {
        let first = blocks.len();
        let empty =
            |columns| Block { rows: band.clone(), columns, out: Vec::with_capacity(height) };
        blocks.extend(spans(0..columns, width).map(empty));
        for line in lines.chunks_mut(columns) {
            let parts = blocks[first..].iter_mut().zip(line.chunks_mut(width));
            parts.for_each(|(block, part)| block.out.push(part));
        }
    }
    blocks
}

/// Blocks of equal size, with more of them until every thread has as many as the others.
fn block_shape(rows: usize, columns: usize) -> (usize, usize) {
    let mut down = rows.div_ceil(ROWS);
    let mut across = columns.div_ceil(COLUMNS);
    let threads = rayon::current_num_threads();
    while !(down * across).is_multiple_of(threads) && down * across < 8 * threads {
        match (rows / down, columns / across) {
            (..64, ..64) => break,
            // Each block packs its own weights, so tall blocks are the cheaper.
            (_, 64..) => across += 1,
            _ => down += 1,
        }
    }
    (
        rows.div_ceil(down).next_multiple_of(gemm::ROWS),
        columns.div_ceil(across).next_multiple_of(16),
    )
}

/// `left` holds the values of the term's left factor.
fn sum_block(term: &Matmul, left: &[f32], block: &mut Block, mut add: bool, panels: &mut Panels) {
    let Matmul { a, b, window, scale, .. } = *term;
    let (most, pitch, step) =
        if a.transposed { (TRANSPOSED_DEPTH, 1, a.pitch()) } else { (DEPTH, a.pitch(), 1) };
    let outside = vec![0.0; if window.is_some() { a.columns } else { 0 }];
    let places =
        window.map(|window| Vec::from_iter(block.rows.clone().map(|row| place(&window, row))));
    let rows = block.rows.clone();
    let lines_of = |tap: usize| -> Vec<&[f32]> {
        let Some((window, places)) = window.as_ref().zip(places.as_ref()) else {
            return rows.clone().map(|row| &left[a.offset + row * pitch..]).collect();
        };
        let tap = [tap / window.size, tap % window.size];
        let line =
            |place| source_of(window, place, tap).map_or(&outside[..], |at| &left[at * pitch..]);
        places.iter().copied().map(line).collect()
    };
    let weights_of = |tap: usize| Matrix { offset: b.offset + tap * b.rows * b.columns, ..b };

    if few_rows::suits(term) {
        return few_rows::multiply(term, &lines_of(0), block.columns.clone(), &mut block.out, add);
    }
    if window.is_some() && a.columns <= SHALLOW {
        return sum_shallow(term, &lines_of, block, add, panels);
    }
    for tap in 0..term.taps() {
        let lines = lines_of(tap);
        for depths in spans(0..a.columns, a.columns.div_ceil(a.columns.div_ceil(most))) {
            pack(&weights_of(tap), &block.columns, &depths, panels);
            let starts: Vec<_> = lines.iter().map(|line| &line[depths.start * step..]).collect();
            gemm::multiply(&mut block.out, add, scale, Rows { starts: &starts, step }, panels);
            add = true;
        }
    }
}

/// `lines_of` gives the pixels that a tap reads for the block's rows.
fn sum_shallow<'a>(
    term: &Matmul,
    lines_of: &dyn Fn(usize) -> Vec<&'a [f32]>,
    block: &mut Block,
    add: bool,
    panels: &mut Panels,
) {
    let Matmul { a, b, scale, .. } = *term;
    let depth = term.depth();
    let mut gathered = vec![0.0; block.rows.len() * depth];
    for tap in 0..term.taps() {
        for (to, line) in gathered.chunks_exact_mut(depth).zip(lines_of(tap)) {
            (0..a.columns).for_each(|channel| to[tap * a.columns + channel] = line[channel]);
        }
    }
    let weights = b.tensor.values();
    let [across, down] = if b.transposed { [1, b.pitch()] } else { [b.pitch(), 1] };
    panels.pack_rows([depth, block.columns.len()], |row, to| {
        let first = b.offset + row / a.columns * b.rows * b.columns + row % a.columns * down;
        let pairs = to.iter_mut().zip(block.columns.clone());
        pairs.for_each(|(to, column)| *to = weights[first + column * across]);
    });
    let starts = Vec::from_iter(gathered.chunks(depth));
    gemm::multiply(&mut block.out, add, scale, Rows { starts: &starts, step: 1 }, panels);
}

pub fn pack(weights: &Matrix, columns: &Range<usize>, depths: &Range<usize>, panels: &mut Panels) {
    let dtype = weights.tensor.dtype();
    let bytes = weights.tensor.bytes();
    let (lines, run) = if weights.transposed { (depths, columns) } else { (columns, depths) };
    let read = |line: usize, values: &mut [f32]| {
        let start = weights.offset + (lines.start + line) * weights.pitch() + run.start;
        dtype.decode(&bytes[start * dtype.size()..][..values.len() * dtype.size()], values);
    };
    match weights.transposed {
        true => panels.pack_rows([depths.len(), columns.len()], read),
        false => panels.pack_columns([depths.len(), columns.len()], read),
    }
}

pub fn source_pixel(window: &Window, pixel: usize, tap: usize) -> Option<usize> {
    source_of(window, place(window, pixel), [tap / window.size, tap % window.size])
}

/// The picture, the row and the column of a pixel of the result.
fn place(window: &Window, pixel: usize) -> [usize; 3] {
    let [height, width] = window.result;
    [pixel / width / height, pixel / width % height, pixel % width]
}

#[inline(always)]
fn source_of(window: &Window, place: [usize; 3], tap: [usize; 2]) -> Option<usize> {
    let along = |axis: usize| {
        let at = place[axis + 1] as i32 * window.stride
            + tap[axis] as i32 * window.direction
            + window.start[axis];
        let whole = usize::try_from(at >> window.shift).ok().filter(|_| at & window.shift == 0);
        whole.filter(|at| *at < window.source[axis])
    };
    Some((place[0] * window.source[0] + along(0)?) * window.source[1] + along(1)?)
}
