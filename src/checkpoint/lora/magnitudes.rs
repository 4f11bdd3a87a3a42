//! The norms of frozen weights, at which a DoRA's magnitudes start.

use lorakiln_shaders::{DType, Device, Tensor};

use crate::adapters::base;
use crate::autograd::{Slot, Types, Weight, WeightSource};
use crate::checkpoint::Checkpoint;
use crate::config::DoraAxis;

impl Checkpoint {
    /// For each input or each output of a layer, the norm of its weights as a device holds them,
    /// with any base LoRAs.
    pub fn norms(&self, weight: &Weight, axis: DoraAxis) -> Vec<f32> {
        self.norms_with(weight, &self.base_modules(weight, usize::MAX), axis)
    }

    /// The same with `modules` in place of the base LoRAs'.
    pub(super) fn norms_with(
        &self,
        weight: &Weight,
        modules: &[(Slot, Vec<f32>)],
        axis: DoraAxis,
    ) -> Vec<f32> {
        let quantize = self.options.quantize.map(|quantize| quantize.format());
        let types = Types { activations: DType::F32, native: [true; 3], quantize };
        let storage = self.storage(weight, types);
        let (shape, dtype) = storage.tensor(weight.form);
        let size = storage.bytes(weight.form);
        let fill = |bytes: &mut [u8]| self.fill(weight, storage, &mut bytes[..size]);
        let tensor = Tensor::from_bytes(&Device::cpu(), &shape, dtype, fill);
        base::norms((tensor, storage, weight.form), modules, axis)
    }
}
