//! Sums over a small cube.

use cubecl::prelude::*;

pub const UNITS: usize = 64;

/// The sum of `value` over the cube's units, for each of them, in a fixed order.
#[cube]
pub fn cube_sum(value: f32) -> f32 {
    let mut values = Shared::<[f32]>::new_slice(UNITS + 8);
    let unit = UNIT_POS as usize;
    values[unit] = value;
    sync_cube();
    if unit < 8 {
        let mut eighth = 0.0f32;
        #[unroll]
        for i in 0..UNITS / 8 {
            eighth += values[unit + 8 * i];
        }
        values[UNITS + unit] = eighth;
    }
    sync_cube();
    let mut sum = 0.0f32;
    #[unroll]
    for i in 0..8usize {
        sum += values[UNITS + i];
    }
    sync_cube();
    sum
}
