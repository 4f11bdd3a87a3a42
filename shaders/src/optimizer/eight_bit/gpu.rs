//! The GPU kernel. A cube takes one block, and each of its units the four values of one word.

use cubecl::prelude::*;

use super::{BLOCK, CODES, MIN_VALUES, WORDS};
use crate::gpu::{Card, grid};
use crate::optimizer::adamw::{Options, advance};
use crate::optimizer::rates::{Rates, rate_at};
use crate::optimizer::table::{Entry, Slot, Table, find};
use crate::optimizer::{AdamW, Step};
use crate::{DType, Device, Tensor};

const UNITS: usize = BLOCK / 4;

/// On the device a code is its levels, and then as many bounds.
const LEVELS: usize = 256;
const SIGNED: usize = 0;
const UNSIGNED: usize = 2 * LEVELS;

/// The scale of a block of zeros.
const MIN_SCALE: f32 = f32::MIN_POSITIVE;

/// What the kernel needs beside a buffer's lists.
pub struct Tables {
    blocks: Table,
    codes: Tensor,
}

impl Tables {
    pub fn new(device: &Device, slots: &[Slot]) -> Self {
        let write = |bytes: &mut [u8]| {
            let lists = CODES.each_ref().map(|code| [&code.levels[..], &code.bounds[..]]);
            DType::F32.encode(&lists.as_flattened().concat(), bytes);
        };
        Self {
            blocks: Table::new(device, slots, |shape| shape.count().div_ceil(BLOCK)),
            codes: Tensor::from_bytes(device, &[4 * LEVELS], DType::F32, write),
        }
    }

    /// Changes the values and both moments.
    pub fn launch(
        &self,
        card: &Card,
        adamw: AdamW,
        step: Step,
        lists: [&Tensor; 3],
        gradient: &Tensor,
        rates: &Rates,
    ) {
        let cubes = self.blocks.cube_count();
        let [values, first, second] = lists.map(Tensor::arg);
        adamw_8bit::launch(
            card.launch(),
            grid(cubes),
            CubeDim::new_1d(UNITS as u32),
            values,
            first,
            second,
            gradient.arg(),
            self.blocks.arg(),
            self.codes.arg(),
            rates.arg(),
            cubes,
            adamw.options(step),
        );
    }
}

#[cube(launch)]
fn adamw_8bit(
    values: &mut [f32],
    first: &mut [u32],
    second: &mut [u32],
    gradient: &[f32],
    table: &[u32],
    codes: &[f32],
    rates: &[u32],
    cubes: usize,
    options: &Options,
) {
    if CUBE_POS < cubes {
        let cube = CUBE_POS;
        let entry = find(table, cube);
        let rate = rate_at(rates, entry.start);
        let place = (cube - entry.first_cube) * BLOCK + 4 * UNIT_POS as usize;
        let mut means = Array::<f32>::new(4usize);
        let mut squares = Array::<f32>::new(4usize);
        #[unroll]
        for lane in 0..4usize {
            means[lane] = 0.0;
            squares[lane] = 0.0;
            if place + lane < entry.count {
                let at = entry.start + place + lane;
                let old_mean = load(&*first, codes, SIGNED, &entry, place + lane);
                let old_square = load(&*second, codes, UNSIGNED, &entry, place + lane);
                let (value, mean, square) =
                    advance(values[at], old_mean, old_square, gradient[at], rate, options);
                values[at] = value;
                means[lane] = mean;
                squares[lane] = square;
            }
        }
        store(first, codes, SIGNED, &entry, place, &means);
        store(second, codes, UNSIGNED, &entry, place, &squares);
    }
}

/// The moment at `place` in its tensor.
#[cube]
fn load(list: &[u32], codes: &[f32], code: usize, entry: &Entry, place: usize) -> f32 {
    if entry.count < MIN_VALUES {
        f32::reinterpret(list[entry.moments + place])
    } else {
        let block = entry.moments + place / BLOCK * WORDS;
        let word = list[block + 1 + place % BLOCK / 4];
        let byte = (word >> (place % 4 * 8) as u32) & 255;
        f32::reinterpret(list[block]) * codes[code + byte as usize]
    }
}

/// Writes the four moments from `place` on. Every unit must call it, once it has loaded its own.
#[cube]
fn store(
    list: &mut [u32],
    codes: &[f32],
    code: usize,
    entry: &Entry,
    place: usize,
    moments: &Array<f32>,
) {
    let mut largest = f32::new(MIN_SCALE);
    #[unroll]
    for lane in 0..4usize {
        largest = max(largest, moments[lane].abs());
    }
    let scale = cube_max(largest);
    if entry.count < MIN_VALUES {
        #[unroll]
        for lane in 0..4usize {
            if place + lane < entry.count {
                list[entry.moments + place + lane] = u32::reinterpret(moments[lane]);
            }
        }
    } else {
        let block = entry.moments + place / BLOCK * WORDS;
        // The bytes after a tensor's end stay zeros.
        let mut word = 0u32;
        #[unroll]
        for lane in 0..4usize {
            if place + lane < entry.count {
                word |= nearest(codes, code, moments[lane] / scale) << (8 * lane) as u32;
            }
        }
        list[block + 1 + UNIT_POS as usize] = word;
        if UNIT_POS == 0 {
            list[block] = u32::reinterpret(scale);
        }
    }
}

/// The byte whose level is nearest to `share`, which is the number of bounds below it.
#[cube]
fn nearest(codes: &[f32], code: usize, share: f32) -> u32 {
    let mut byte = 0usize;
    for bit in 0..8usize {
        let leap = 128usize >> bit;
        byte += select(share > codes[code + LEVELS + byte + leap - 1], leap, 0usize);
    }
    byte as u32
}

/// The greatest `value` among the cube's units, for each of them.
#[cube]
fn cube_max(value: f32) -> f32 {
    let mut values = Shared::<[f32]>::new_slice(UNITS + 8);
    let unit = UNIT_POS as usize;
    values[unit] = value;
    sync_cube();
    if unit < 8 {
        let mut eighth = values[unit];
        #[unroll]
        for i in 1..UNITS / 8 {
            eighth = max(eighth, values[unit + 8 * i]);
        }
        values[UNITS + unit] = eighth;
    }
    sync_cube();
    let mut all = values[UNITS];
    #[unroll]
    for i in 1..8usize {
        all = max(all, values[UNITS + i]);
    }
    sync_cube();
    all
}
