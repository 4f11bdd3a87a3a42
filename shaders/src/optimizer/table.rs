//! A table of a buffer's tensors on the device, by which one launch serves them all.
//!
//! Each tensor has a run of cubes, and a cube finds its tensor by bisection.

use cubecl::prelude::*;

use super::Shape;
use crate::{DType, Device, Tensor};

/// The 32-bit words in one row of a table.
const WORDS: usize = 7;

/// A tensor's place in its buffer's lists.
#[derive(Clone, Copy)]
pub struct Slot {
    pub shape: Shape,
    pub start: usize,
    /// Where its first and its second moments start.
    pub moments: [usize; 2],
}

pub struct Table {
    words: Tensor,
    cubes: usize,
}

/// One row of a table.
#[derive(CubeType)]
pub struct Entry {
    /// The tensor's number in its buffer.
    pub tensor: usize,
    pub first_cube: usize,
    pub cubes: usize,
    pub start: usize,
    /// Where its second moments start.
    pub moments: usize,
    pub groups: usize,
    pub rows: usize,
    pub columns: usize,
    pub count: usize,
}

impl Table {
    /// `cubes` says how many cubes a tensor is to have, which must be at least one.
    pub fn new(device: &Device, slots: &[Slot], cubes: impl Fn(Shape) -> usize) -> Self {
        let mut rows = Vec::<[u32; WORDS]>::new();
        let mut first = 0;
        for &Slot { shape, start, moments: [_, moments] } in slots {
            let count = cubes(shape);
            let row = [first, count, start, moments, shape.groups, shape.rows, shape.columns];
            rows.push(row.map(|word| word as u32));
            first += count;
        }
        let write = |bytes: &mut [u8]| bytes.copy_from_slice(bytemuck::cast_slice(&rows));
        let words = Tensor::from_bytes(device, &[slots.len(), WORDS], DType::F32, write);
        Self { words, cubes: first }
    }

    pub fn arg(&self) -> BufferArg {
        self.words.arg()
    }

    /// Those of all its tensors. A grid may have spare ones after these.
    pub fn cube_count(&self) -> usize {
        self.cubes
    }
}

/// The tensor that has this cube.
#[cube]
pub fn find(table: &[u32], cube: usize) -> Entry {
    let mut low = 0usize;
    let mut high = table.len() / WORDS;
    while low + 1 < high {
        let middle = (low + high) / 2;
        let is_reached = table[middle * WORDS] as usize <= cube;
        low = select(is_reached, middle, low);
        high = select(is_reached, high, middle);
    }
    look_up(table, low)
}

#[cube]
pub fn look_up(table: &[u32], tensor: usize) -> Entry {
    let at = tensor * WORDS;
    let groups = table[at + 4] as usize;
    let rows = table[at + 5] as usize;
    let columns = table[at + 6] as usize;
    Entry {
        tensor,
        first_cube: table[at] as usize,
        cubes: table[at + 1] as usize,
        start: table[at + 2] as usize,
        moments: table[at + 3] as usize,
        groups,
        rows,
        columns,
        count: groups * rows * columns,
    }
}
