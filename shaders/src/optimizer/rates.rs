//! One step's learning rates on the device, by which one launch serves tensors of any rates.

use cubecl::prelude::*;

use super::table::Slot;
use crate::{DType, Device, Tensor};

/// The number of runs of tensors that share a rate, and then each run's start and its rate.
///
/// It has room for a run for each tensor, so that its size does not depend on the rates.
pub struct Rates(Tensor);

impl Rates {
    /// `rates` has one for each of the `slots`.
    pub fn new(device: &Device, slots: &[Slot], rates: &[f32]) -> Self {
        let run = |(slot, rate): (&Slot, &f32)| [slot.start as u32, rate.to_bits()];
        let mut runs = Vec::from_iter(slots.iter().zip(rates).map(run));
        runs.dedup_by_key(|[_, rate]| *rate);
        let mut words = [&[runs.len() as u32], runs.as_flattened()].concat();
        words.resize(1 + 2 * slots.len(), 0);
        let write = |bytes: &mut [u8]| bytes.copy_from_slice(bytemuck::cast_slice(&words));
        Self(Tensor::from_bytes(device, &[words.len()], DType::F32, write))
    }

    pub fn arg(&self) -> BufferArg {
        self.0.arg()
    }
}

/// The rate of the value at `place` in its buffer.
#[cube]
pub fn rate_at(rates: &[u32], place: usize) -> f32 {
    let mut low = 0usize;
    let mut high = rates[0] as usize;
    while low + 1 < high {
        let middle = (low + high) / 2;
        let is_reached = rates[1 + 2 * middle] as usize <= place;
        low = select(is_reached, middle, low);
        high = select(is_reached, high, middle);
    }
    f32::reinterpret(rates[2 + 2 * low])
}
