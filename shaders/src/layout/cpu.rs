//! The CPU twins.

use rayon::prelude::*;

use super::Block;
use crate::Tensor;
use crate::cpu::each_row;

/// The least bytes that are worth a thread of their own.
const COPIED_TOGETHER: usize = 1 << 20;

pub fn copy(source: &Tensor, target: &mut Tensor, block: Block) {
    let size = source.dtype().size();
    let len = block.len * size;
    let [(from, source_pitch), (to, target_pitch)] =
        [block.source, block.target].map(|(start, pitch)| (start * size, pitch * size));
    if block.rows * len == 0 {
        return;
    }
    let source = source.bytes();
    let rows = target.bytes_mut()[to..].par_chunks_mut(target_pitch.max(len)).take(block.rows);
    rows.enumerate().with_min_len(COPIED_TOGETHER.div_ceil(len)).for_each(|(row, target)| {
        target[..len].copy_from_slice(&source[from + row * source_pitch..][..len]);
    });
}

pub fn gather(x: &Tensor, shape: [usize; 4], strides: [usize; 4], out: &mut Tensor) {
    let x = x.values();
    let plane = shape[2] * shape[3];
    out.update(|out| {
        each_row(out, plane, |index, out| {
            let start = index / shape[1] * strides[0] + index % shape[1] * strides[1];
            for (row, out) in out.chunks_exact_mut(shape[3]).enumerate() {
                let source = &x[start + row * strides[2]..];
                out.iter_mut().enumerate().for_each(|(at, out)| *out = source[at * strides[3]]);
            }
        })
    });
}

pub fn resize(x: &Tensor, [_, height, width, channels]: [usize; 4], shrink: bool, out: &mut [f32]) {
    let [_, source_height, source_width, _] = x.dims();
    let x = x.values();
    let sources = |at: usize, limit: usize| {
        if shrink { 2 * at..limit.min(2 * at + 2) } else { at / 2..at / 2 + 1 }
    };
    each_row(out, channels, |pixel, out| {
        let picture = pixel / width / height;
        for row in sources(pixel / width % height, source_height) {
            for column in sources(pixel % width, source_width) {
                let source =
                    &x[((picture * source_height + row) * source_width + column) * channels..];
                out.iter_mut().zip(source).for_each(|(out, value)| *out += value);
            }
        }
    });
}
