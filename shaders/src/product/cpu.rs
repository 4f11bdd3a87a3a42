//! The CPU twin. Each task sums one block of the result, widening half-precision weights a piece
//! at a time, so that they stay narrow in memory and in cache when they are used.

use std::ops::Range;
use std::sync::Mutex;

use bytemuck::cast_slice;
use rayon::prelude::*;

use super::{Matrix, Product, Window};
use crate::DType;
use crate::cpu::gemm::{Mat, gemm};

const ROWS: usize = 512;
const COLUMNS: usize = 320;
const DEPTH: usize = 320;

#[derive(Default)]
struct Scratch {
    a: Vec<f32>,
    b: Vec<f32>,
    sum: Vec<f32>,
}

pub fn multiply(product: &Product, out: &mut [f32], add: bool) {
    let (rows, columns) = (product.a.rows, product.b.rows);
    let (block_rows, block_columns) = block_shape(rows, columns);
    let bias = product.bias.map(|bias| bias.values());
    let bands: Vec<_> = out.chunks_mut(block_rows * columns).map(Mutex::new).collect();
    let across = columns.div_ceil(block_columns);
    (0..bands.len() * across).into_par_iter().for_each_init(Scratch::default, |scratch, task| {
        let rows = span(task / across * block_rows, block_rows, rows);
        let block = span(task % across * block_columns, block_columns, columns);
        sum_block(product, rows, block.clone(), scratch);
        let mut band = bands[task / across].lock().expect("no task panics while it writes");
        for (out, sum) in band.chunks_mut(columns).zip(scratch.sum.chunks(block.len())) {
            let out = &mut out[block.clone()];
            if add {
                add_into(out, sum);
            } else {
                out.copy_from_slice(sum);
            }
            if let Some(bias) = &bias {
                add_into(out, &bias[block.clone()]);
            }
        }
    });
}

/// Blocks of equal size, halved until every thread has as many as the others.
fn block_shape(rows: usize, columns: usize) -> (usize, usize) {
    let (mut down, mut across) = (rows.div_ceil(ROWS), columns.div_ceil(COLUMNS));
    let threads = rayon::current_num_threads();
    while !(down * across).is_multiple_of(threads) && down * across < 4 * threads {
        match (rows / down, columns / across) {
            (..64, ..64) => break,
            (tall, wide) if tall > wide => down *= 2,
            _ => across *= 2,
        }
    }
    (rows.div_ceil(down), columns.div_ceil(across).next_multiple_of(16))
}

fn sum_block(product: &Product, rows: Range<usize>, columns: Range<usize>, scratch: &mut Scratch) {
    let Product { a, b, window, scale, .. } = product;
    scratch.sum.resize(rows.len() * columns.len(), 0.0);
    for tap in 0..product.taps() {
        let weights = Matrix { offset: b.offset + tap * b.rows * b.columns, ..*b };
        for first in (0..a.columns).step_by(DEPTH) {
            let depth = span(first, DEPTH, a.columns);
            let left = match window {
                Some(window) => gather(a, window, tap, rows.clone(), depth.clone(), &mut scratch.a),
                None => block(a, rows.clone(), depth.clone(), &mut scratch.a),
            };
            let right = block(&weights, columns.clone(), depth, &mut scratch.b);
            gemm(&mut scratch.sum, tap + first > 0, *scale, left, right.t());
        }
    }
}

/// Part of a matrix as f32: where it lies, or widened into `scratch`.
fn block<'a>(
    matrix: &Matrix<'a>,
    rows: Range<usize>,
    columns: Range<usize>,
    scratch: &'a mut Vec<f32>,
) -> Mat<'a> {
    let (lines, run) = if matrix.transposed { (columns, rows) } else { (rows, columns) };
    let (pitch, tensor) = (matrix.pitch(), matrix.tensor);
    let start = matrix.offset + lines.start * pitch + run.start;
    let stored = if tensor.dtype() == DType::F32 {
        Mat::new(&cast_slice(tensor.bytes())[start..], lines.len(), run.len(), pitch)
    } else {
        scratch.resize(lines.len() * run.len(), 0.0);
        for (line, values) in scratch.chunks_mut(run.len()).enumerate() {
            widen(matrix, start + line * pitch, values);
        }
        Mat::dense(scratch, run.len())
    };
    if matrix.transposed { stored.t() } else { stored }
}

/// The channels that one tap reads for each of the result's pixels in `rows`.
fn gather<'a>(
    source: &Matrix,
    window: &Window,
    tap: usize,
    rows: Range<usize>,
    channels: Range<usize>,
    scratch: &'a mut Vec<f32>,
) -> Mat<'a> {
    scratch.resize(rows.len() * channels.len(), 0.0);
    for (row, values) in rows.zip(scratch.chunks_mut(channels.len())) {
        match source_pixel(window, row, tap) {
            Some(pixel) => widen(source, pixel * source.columns + channels.start, values),
            None => values.fill(0.0),
        }
    }
    Mat::dense(scratch, channels.len())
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

fn widen(matrix: &Matrix, start: usize, values: &mut [f32]) {
    let dtype = matrix.tensor.dtype();
    dtype.widen(
        &matrix.tensor.bytes()[start * dtype.size()..][..values.len() * dtype.size()],
        values,
    );
}

fn span(start: usize, len: usize, limit: usize) -> Range<usize> {
    start..limit.min(start + len)
}

fn add_into(out: &mut [f32], values: &[f32]) {
    out.iter_mut().zip(values).for_each(|(out, value)| *out += value);
}
