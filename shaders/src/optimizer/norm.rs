//! A gradient's norm, as partial sums of its squares.

use cubecl::prelude::*;

use super::NAME;
use crate::Tensor;
use crate::device::Runner;
use crate::gpu::grid;
use crate::gpu::reduce::{UNITS, cube_sum};

/// The partial sums that [`add_squares`] keeps.
pub const PARTIAL_SUMS: usize = 1024;

/// Adds the squares of `factor * x` to `sums`, [[`PARTIAL_SUMS`]], whose total is all that counts.
pub fn add_squares(x: &Tensor, factor: f32, sums: &mut Tensor) {
    assert_eq!(sums.count(), PARTIAL_SUMS);
    match x.device().run_own(NAME, 0, x.byte_size()).runner {
        Runner::Cpu => sums.update(|sums| {
            sums[0] += x.values().iter().map(|x| f64::from(factor * x).powi(2)).sum::<f64>() as f32
        }),
        Runner::Gpu(card) => {
            let (count, dim) = in_parts(x.count());
            sum_squares::launch(card.launch(), count, dim, x.arg(), sums.arg(), factor);
        }
        Runner::Burn | Runner::Idle => {}
    }
}

/// A cube for each partial sum. Each unit takes every `PARTIAL_SUMS * UNITS`th of `count` values.
pub(super) fn in_parts(count: usize) -> (CubeCount, CubeDim) {
    (grid(count.div_ceil(UNITS).min(PARTIAL_SUMS)), CubeDim::new_1d(UNITS as u32))
}

#[cube(launch)]
fn sum_squares(x: &[f32], sums: &mut [f32], factor: f32) {
    let mut of_unit = 0.0f32;
    for i in range_stepped(ABSOLUTE_POS, x.len(), PARTIAL_SUMS * UNITS) {
        of_unit += (x[i] * factor) * (x[i] * factor);
    }
    let all = cube_sum(of_unit);
    if UNIT_POS == 0 {
        sums[CUBE_POS] += all;
    }
}
