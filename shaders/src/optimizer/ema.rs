//! The exponential moving average (EMA) of the trained values.

use cubecl::prelude::*;

use super::NAME;
use crate::Tensor;
use crate::device::Runner;
use crate::gpu::elementwise_grid;

/// Keeps the share `decay` of `ema`, and takes the rest from `values`.
pub fn update_on_host(ema: &mut [f32], values: &[f32], decay: f32) {
    let fresh = 1.0 - decay;
    for (ema, value) in ema.iter_mut().zip(values) {
        *ema += fresh * (value - *ema);
    }
}

pub(super) fn update(ema: &mut Tensor, values: &Tensor, decay: f32) {
    assert_eq!(ema.count(), values.count());
    match values.device().run_own(NAME, 0, 3 * values.byte_size()).runner {
        Runner::Cpu => ema.update(|ema| update_on_host(ema, &values.values(), decay)),
        Runner::Gpu(card) => {
            let (count, dim) = elementwise_grid(values.count());
            let fresh = 1.0 - decay;
            update_ema::launch(card.launch(), count, dim, ema.arg(), values.arg(), fresh);
        }
        Runner::Burn | Runner::Idle => {}
    }
}

#[cube(launch)]
fn update_ema(ema: &mut [f32], values: &[f32], fresh: f32) {
    let i = ABSOLUTE_POS;
    if i < ema.len() {
        let old = ema[i];
        ema[i] = old + fresh * (values[i] - old);
    }
}
