//! Makes the same random inputs for a kernel and its reference, and compares their results.

use std::cell::RefCell;

use burn::tensor::{Tensor as Plain, TensorData};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::gpu::Forced;
use crate::{DType, Device, DeviceError, Tensor};

/// Why a kernel cannot be trusted.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error("{kernel} is wrong by {error:.1e}, where {limit:.0e} is allowed")]
    Wrong { kernel: &'static str, error: f32, limit: f32 },
    #[error("{kernel} could not run: {error}")]
    Failed { kernel: &'static str, error: DeviceError },
}

pub struct Trial<'a> {
    pub device: &'a Device,
    pub dtype: DType,
    random: RefCell<ChaCha8Rng>,
    tick: &'a dyn Fn(),
}

impl<'a> Trial<'a> {
    pub fn new(device: &'a Device, dtype: DType, seed: u64) -> Self {
        Self { device, dtype, random: ChaCha8Rng::seed_from_u64(seed).into(), tick: &|| () }
    }

    pub fn ticking(self, tick: &'a dyn Fn()) -> Self {
        Self { tick, ..self }
    }

    /// Runs `cases` with every product that could go this way sent there.
    pub fn forcing<R>(&self, way: Forced, cases: impl FnOnce() -> R) -> R {
        let force = |way| self.device.card().map(|card| card.force(way));
        force(Some(way));
        let result = cases();
        force(None);
        result
    }

    /// The same values on the device and on Burn's CPU, where their gradient is tracked.
    pub fn input<const D: usize>(&self, shape: [usize; D]) -> (Tensor, Plain<D>) {
        self.input_as(shape, self.dtype)
    }

    pub fn input_as<const D: usize>(&self, shape: [usize; D], dtype: DType) -> (Tensor, Plain<D>) {
        let mut random = self.random.borrow_mut();
        let values: Vec<f32> =
            (0..shape.iter().product()).map(|_| random.random_range(-1.5..2.0)).collect();
        let rounded = Tensor::from_values(self.device.host(), &shape, dtype, &values);
        let data = TensorData::new(rounded.values().into_owned(), shape);
        (
            rounded.to(self.device),
            Plain::from_data(data, &burn::tensor::Device::flex().autodiff()).require_grad(),
        )
    }

    pub fn bytes(&self, count: usize) -> Vec<u8> {
        (0..count).map(|_| self.random.borrow_mut().random()).collect()
    }

    /// Demands that no element differ by more than rounding, beside the size of the largest.
    pub fn compare<const D: usize>(
        &self,
        kernel: &'static str,
        ours: &Tensor,
        plain: Option<Plain<D>>,
    ) -> Result<(), Fault> {
        let plain = plain.and_then(|plain| plain.try_into_vec_as::<f32>().ok());
        let plain = plain.expect("a reference has a result, and a gradient for each input");
        self.compare_values(kernel, ours, &plain)
    }

    pub fn compare_values(
        &self,
        kernel: &'static str,
        ours: &Tensor,
        plain: &[f32],
    ) -> Result<(), Fault> {
        let ours = ours.read().map_err(|error| Fault::Failed { kernel, error })?;
        (self.tick)();
        #[cfg(test)]
        if self.device.card().is_some_and(|card| card.is_hollow) {
            return Ok(());
        }
        assert_eq!(ours.len(), plain.len(), "{kernel}");
        let largest = plain.iter().fold(1.0f32, |largest, value| largest.max(value.abs()));
        let errors = ours.iter().zip(plain).map(|(ours, plain)| (ours - plain).abs() / largest);
        let error = errors.max_by(f32::total_cmp).unwrap_or_default();
        let limit = match self.dtype {
            DType::F32 => 5e-5,
            DType::F16 => 5e-3,
            DType::BF16 => 4e-2,
        };
        if error <= limit { Ok(()) } else { Err(Fault::Wrong { kernel, error, limit }) }
    }
}
