//! The numbers in each row of a TIFF's strips or tiles.

use std::borrow::Cow;

use super::compression::{self, Compression};
use super::layout::{Layout, Predictor};
use crate::data::picture::{Flaw, cut_short};

/// One row of a chunk, without what overhangs the picture.
pub struct Row<'a> {
    /// The index of its first pixel in the picture.
    pub start: usize,
    /// Which of a pixel's samples is the first that it has.
    pub plane: usize,
    /// The bits of each sample.
    pub numbers: &'a [u64],
}

pub fn for_each(layout: &Layout, file: &[u8], mut visit: impl FnMut(Row)) -> Result<(), Flaw> {
    let across = layout.width.div_ceil(layout.chunk_width);
    let down = layout.height.div_ceil(layout.chunk_height);
    let mut numbers = vec![0; layout.chunk_width * layout.chunk_samples()];
    let used = layout.chunks.iter().take(across * down * layout.channels());
    for (index, span) in used.enumerate() {
        let plane = index / (across * down);
        let top = index / across % down * layout.chunk_height;
        let left = index % across * layout.chunk_width;
        let width = layout.chunk_width.min(layout.width - left);
        let mut bytes = chunk(layout, file, *span, layout.chunk_height.min(layout.height - top))?;
        for (y, row) in (top..).zip(bytes.chunks_exact_mut(layout.row_bytes())) {
            unpack(layout, row, &mut numbers);
            let numbers = &numbers[..width * layout.chunk_samples()];
            visit(Row { start: y * layout.width + left, plane, numbers });
        }
    }
    Ok(())
}

/// The first `rows` of the chunk that has this span in the file.
fn chunk(layout: &Layout, file: &[u8], span: (u64, u64), rows: usize) -> Result<Vec<u8>, Flaw> {
    let (start, len) = (span.0 as usize, span.1 as usize);
    if (start, len) == (0, 0) {
        // A sparse file leaves out what is blank.
        return Ok(vec![0; rows * layout.row_bytes()]);
    }
    let rest = file.get(start..).ok_or_else(cut_short)?;
    let stored = match layout.compression {
        // These know their own end, and some programs give them a wrong length.
        Compression::None | Compression::Deflate if !layout.is_reversed => rest,
        _ => rest.get(..len).ok_or_else(cut_short)?,
    };
    let stored = match layout.is_reversed {
        true => stored.iter().map(|byte| byte.reverse_bits()).collect(),
        false => Cow::Borrowed(stored),
    };
    let [across, down] = layout.subsampling;
    if [across, down] == [1, 1] {
        return compression::expand(layout, &stored, rows * layout.row_bytes());
    }

    // A block has the luma of each of its pixels, and then the two chroma samples of them all.
    let (blocks_across, lumas) = (layout.chunk_width.div_ceil(across), across * down);
    let len = blocks_across * rows.div_ceil(down) * (lumas + 2);
    let blocks = compression::expand(layout, &stored, len)?;
    let mut bytes = Vec::with_capacity(rows * layout.row_bytes());
    for y in 0..rows {
        for x in 0..layout.chunk_width {
            let block = &blocks[(y / down * blocks_across + x / across) * (lumas + 2)..];
            bytes.extend([block[y % down * across + x % across], block[lumas], block[lumas + 1]]);
        }
    }
    Ok(bytes)
}

fn unpack(layout: &Layout, row: &mut [u8], numbers: &mut [u64]) {
    let append = |number: u64, byte: &u8| number << 8 | u64::from(*byte);
    let (bits, step) = (layout.bits, layout.chunk_samples());
    if layout.predictor == Predictor::Float {
        // The row has every sample's highest byte first, each as its difference from the last.
        (step..row.len()).for_each(|at| row[at] = row[at].wrapping_add(row[at - step]));
        let count = numbers.len();
        for (index, number) in numbers.iter_mut().enumerate() {
            *number = row[index..].iter().step_by(count).fold(0, append);
        }
    } else if bits == 8 {
        numbers.iter_mut().zip(row).for_each(|(number, byte)| *number = u64::from(*byte));
    } else if bits.is_multiple_of(8) {
        for (number, bytes) in numbers.iter_mut().zip(row.chunks_exact(bits / 8)) {
            *number = match layout.is_big_endian {
                true => bytes.iter().fold(0, append),
                false => bytes.iter().rfold(0, append),
            };
        }
    } else {
        for (index, number) in numbers.iter_mut().enumerate() {
            let (start, end) = (index * bits, (index + 1) * bits);
            let around = row[start / 8..end.div_ceil(8)].iter().fold(0, append);
            *number = around >> (end.next_multiple_of(8) - end) & ((1 << bits) - 1);
        }
    }
    if layout.predictor == Predictor::Horizontal {
        let mask = u64::MAX >> (64 - bits);
        for at in step..numbers.len() {
            numbers[at] = numbers[at].wrapping_add(numbers[at - step]) & mask;
        }
    }
}
