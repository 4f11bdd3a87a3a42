//! The CPU twin. Each task sums one block of the result. It decodes half-precision weights as it
//! packs them, so that they stay narrow in memory.

use std::ops::Range;

use rayon::prelude::*;

use super::{Matmul, Matrix, Window};
use crate::Tensor;
use crate::cpu::gemm::{self, Panels, Rows};
use crate::cpu::spans;

/// A block's packed weights fill half of a small second-level cache.
const ROWS: usize = 1026;
const COLUMNS: usize = 224;
const DEPTH: usize = 320;
/// A transposed left factor has a cache line for each depth.
const TRANSPOSED_DEPTH: usize = 64;

struct Block<'a> {
    rows: Range<usize>,
    columns: Range<usize>,
    out: Vec<&'a mut [f32]>,
}

/// With `begun`, `out` has the main term already, and only the others are added.
pub fn multiply(matmul: &Matmul, out: &mut [f32], add: bool, begun: bool) {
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
    for tap in 0..term.taps() {
        let line = |row: usize| match &window {
            Some(window) => {
                source_pixel(window, row, tap).map_or(&outside[..], |at| &left[at * pitch..])
            }
            None => &left[a.offset + row * pitch..],
        };
        let lines: Vec<_> = block.rows.clone().map(line).collect();
        let weights = Matrix { offset: b.offset + tap * b.rows * b.columns, ..b };
        for depths in spans(0..a.columns, a.columns.div_ceil(a.columns.div_ceil(most))) {
            pack(&weights, &block.columns, &depths, panels);
            let starts: Vec<_> = lines.iter().map(|line| &line[depths.start * step..]).collect();
            gemm::multiply(&mut block.out, add, scale, Rows { starts: &starts, step }, panels);
            add = true;
        }
    }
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
    let along = |axis: usize, position: usize, tap: usize| {
        let at =
            position as i32 * window.stride + tap as i32 * window.direction + window.start[axis];
        let whole = usize::try_from(at >> window.shift).ok().filter(|_| at & window.shift == 0);
        whole.filter(|at| *at < window.source[axis])
    };
    let [height, width] = window.result;
    let y = along(0, pixel / width % height, tap / window.size)?;
    let x = along(1, pixel % width, tap % window.size)?;
    Some((pixel / width / height * window.source[0] + y) * window.source[1] + x)
}
