//! Cuts plain work into pieces. That bounds what Burn allocates, and on the CPU, where most of
//! Burn's operations use one thread, it keeps every core busy within its own cache.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use rayon::prelude::*;

use crate::Device;

/// The allowance of one piece, unless memory is short or the work cannot be cut so fine.
pub const PIECE_BYTES: usize = 128 << 20;
/// The CPU's threads together are allowed so many times that.
const CPU_PIECES: usize = 4;
/// The elements of a piece on the CPU that is cut for the cache, and of one that gains by its size.
pub const SMALL: usize = 1 << 16;
pub const LARGE: usize = 1 << 20;

/// The most elements in a piece, of which Burn holds `copies` tensors in f32 at once.
pub fn piece_len(device: &Device, copies: usize, on_cpu: usize) -> usize {
    let len = (piece_bytes(device) / bytes_of(copies, 1)).max(1);
    if device.is_cpu() { len.min(on_cpu) } else { len }
}

fn piece_bytes(device: &Device) -> usize {
    let (limit, pages) = device.pools(|pools| (pools.piece_bytes, pools.pages as usize));
    // The self-check may ask for more than the work that the pools were reserved for.
    limit.unwrap_or(PIECE_BYTES).min(if pages > 0 { pages } else { usize::MAX })
}

pub fn bytes_of(copies: usize, elements: usize) -> usize {
    copies * elements * size_of::<f32>()
}

/// Three axes, each cut into equal steps.
#[derive(Clone, Copy, Debug)]
pub struct Grid {
    pub extent: [usize; 3],
    pub step: [usize; 3],
}

impl Grid {
    /// Pieces of at most `cells` cells. An axis is cut only where the one before it is in single
    /// places, so each piece is one [`super::Region`].
    pub fn fitting(extent: [usize; 3], mut cells: usize) -> Self {
        let mut step = [1; 3];
        for axis in (0..3).rev() {
            step[axis] = even_step(extent[axis], cells);
            cells /= extent[axis].max(1);
        }
        Self { extent, step }
    }

    pub fn cells(self) -> usize {
        self.step.iter().product()
    }

    fn counts(self) -> [usize; 3] {
        std::array::from_fn(|axis| self.extent[axis].div_ceil(self.step[axis]))
    }

    fn piece(self, index: usize) -> [Range<usize>; 3] {
        let counts = self.counts();
        std::array::from_fn(|axis| {
            let place = index / counts[axis + 1..].iter().product::<usize>() % counts[axis];
            place * self.step[axis]..self.extent[axis].min((place + 1) * self.step[axis])
        })
    }

    /// Does `work` for each piece, under an allowance of `bytes` for each that is under way. Pieces
    /// that add to one sum go `in_order`, so that it is rounded alike on any number of threads.
    pub fn each(
        self,
        device: &Device,
        bytes: usize,
        in_order: bool,
        work: &(dyn Fn([Range<usize>; 3]) + Sync),
    ) {
        let count: usize = self.counts().iter().product();
        let threads = if device.is_cpu() && !in_order { rayon::current_num_threads() } else { 1 };
        let threads =
            threads.min(count).min(CPU_PIECES * piece_bytes(device) / bytes.max(1)).max(1);
        let _claim = device.claim(threads * bytes);
        let next = AtomicUsize::new(0);
        let take_pieces = || {
            let indices = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            indices.take_while(|index| *index < count).for_each(|index| work(self.piece(index)));
        };
        device.run_plainly(|| match threads {
            1 => take_pieces(),
            _ => (0..threads).into_par_iter().with_max_len(1).for_each(|_| take_pieces()),
        });
    }
}

/// The step that cuts `extent` into the fewest equal parts of at most `most`. Long steps are
/// multiples of 64, which keeps their addresses aligned.
pub fn even_step(extent: usize, most: usize) -> usize {
    if most >= extent {
        return extent.max(1);
    }
    let multiple = if most >= 256 { 64 } else { 1 };
    let parts = extent.div_ceil((most / multiple * multiple).max(1));
    extent.div_ceil(parts).next_multiple_of(multiple)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pieces_cover_every_cell_once_and_keep_their_limit() {
        for extent in [[3, 5, 7], [1, 1, 1000], [4, 300, 1], [2, 1, 9]] {
            for cells in [0, 1, 6, 34, 70, 299, 700, 5000] {
                let grid = Grid::fitting(extent, cells);
                assert!(grid.cells() <= cells.max(1), "{grid:?}");
                let pieces = (0..grid.counts().iter().product()).map(|index| grid.piece(index));
                let covered = pieces.flat_map(|piece| {
                    let region = crate::plain::Region::within(extent, &piece);
                    let starts = (0..region.rows).map(move |row| region.start + row * region.pitch);
                    starts.flat_map(move |start| start..start + region.len)
                });
                assert!(covered.eq(0..extent.iter().product()), "{grid:?}");
            }
        }
    }
}
