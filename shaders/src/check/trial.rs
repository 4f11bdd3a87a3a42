//! Makes the same random inputs for a kernel and its reference, and compares their results.

use std::cell::RefCell;

use burn::tensor::{Tensor as Plain, TensorData};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::{Card, DType, Device, DeviceError, Tensor};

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

    /// The same values on the device and on Burn's CPU, where their gradient is tracked.
    pub fn input<const D: usize>(&self, shape: [usize; D]) -> (Tensor, Plain<D>) {
        self.input_as(shape, self.dtype)
    }

    pub fn input_as<const D: usize>(&self, shape: [usize; D], dtype: DType) -> (Tensor, Plain<D>) {
        let rounded = self.random(&shape, dtype);
        let data = TensorData::new(rounded.values().into_owned(), shape);
        (
            rounded.to(self.device),
            Plain::from_data(data, &burn::tensor::Device::flex().autodiff()).require_grad(),
        )
    }

    /// Values on the host.
    pub fn random(&self, shape: &[usize], dtype: DType) -> Tensor {
        let mut random = self.random.borrow_mut();
        let values: Vec<f32> =
            (0..shape.iter().product()).map(|_| random.random_range(-1.5..2.0)).collect();
        Tensor::from_values(self.device.host(), shape, dtype, &values)
    }

    pub fn bytes(&self, count: usize) -> Vec<u8> {
        (0..count).map(|_| self.random.borrow_mut().random()).collect()
    }

    /// Demands that no element differ by more than rounding, beside the size of the largest, and that
    /// all of them together differ by less still.
    pub fn compare<const D: usize>(
        &self,
        kernel: &'static str,
        ours: &Tensor,
        plain: Option<Plain<D>>,
    ) -> Result<(), Fault> {
        let plain = plain.and_then(|plain| plain.try_into_vec_as::<f32>().ok());
        let plain = plain.expect("a reference has a result, and a gradient for each input");
        assert_eq!(ours.count(), plain.len(), "{kernel}");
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
        if self.device.card().is_some_and(Card::is_compile_only) {
            return Ok(());
        }
        assert!(ours.len().is_multiple_of(plain.len()), "{kernel}");
        // A result at a real size repeats a small one.
        let errors = || ours.iter().zip(plain.iter().cycle()).map(|(ours, plain)| ours - plain);
        let largest = plain.iter().fold(1.0f32, |largest, value| largest.max(value.abs()));
        let worst = errors().map(f32::abs).max_by(f32::total_cmp).unwrap_or_default() / largest;
        let typical = root_mean_square(errors()) / root_mean_square(plain.iter().copied()).max(1.0);
        // In the half types these are about four times the largest errors of right kernels.
        let limits = match self.dtype {
            DType::F32 => [5e-5, 2e-5],
            DType::F16 => [4e-3, 1.5e-3],
            DType::BF16 => [2.5e-2, 1e-2],
        };
        [worst, typical].into_iter().zip(limits).try_for_each(|(error, limit)| {
            if error <= limit { Ok(()) } else { Err(Fault::Wrong { kernel, error, limit }) }
        })
    }
}

fn root_mean_square(values: impl Iterator<Item = f32>) -> f32 {
    let (count, sum) =
        values.fold((0.0, 0.0), |(count, sum), x| (count + 1.0, sum + f64::from(x * x)));
    (sum / count).sqrt() as f32
}
