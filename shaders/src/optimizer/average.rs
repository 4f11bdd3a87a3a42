//! The exponential moving average of the trained values.

use cubecl::prelude::*;

use super::NAME;
use crate::Tensor;
use crate::device::Engine;
use crate::gpu::spread;

/// Keeps the share `decay` of `average`, and takes the rest from `values`.
pub fn follow_on_host(average: &mut [f32], values: &[f32], decay: f32) {
    let fresh = 1.0 - decay;
    for (average, value) in average.iter_mut().zip(values) {
        *average += fresh * (value - *average);
    }
}

pub(super) fn follow(average: &mut Tensor, values: &Tensor, decay: f32) {
    assert_eq!(average.count(), values.count());
    match values.device().run(NAME, 0, 3 * values.byte_size()).engine {
        Engine::Cpu => average.update(|average| follow_on_host(average, &values.values(), decay)),
        Engine::Gpu(card) => {
            let (count, dim) = spread(values.count());
            let fresh = 1.0 - decay;
            moving_average::launch(card.launch(), count, dim, average.arg(), values.arg(), fresh);
        }
        Engine::Idle => {}
    }
}

#[cube(launch)]
fn moving_average(average: &mut [f32], values: &[f32], fresh: f32) {
    let i = ABSOLUTE_POS;
    if i < average.len() {
        let old = average[i];
        average[i] = old + fresh * (values[i] - old);
    }
}
