//! Frozen weights with their base LoRAs, and their norms, at which a DoRA's magnitudes start.

use lorakiln_shaders::{DType, Device, Tensor};

use crate::adapters::base;
use crate::autograd::{Form, Slot, Storage, Types, Weight, WeightSource};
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
        base::norms(self.on_cpu(weight), modules, axis)
    }

    /// A weight with its base LoRAs merged into it, as a device would hold it.
    pub fn merged(&self, weight: &Weight) -> Vec<f32> {
        let Some(change) = self.base.change_of_norm(weight) else {
            return base::merged(self.on_cpu(weight), &self.base_modules(weight, usize::MAX));
        };
        self.on_cpu(weight).0.values().iter().zip(change).map(|(a, b)| a + b).collect()
    }

    fn on_cpu(&self, weight: &Weight) -> (Tensor, Storage, Form) {
        let quantize = self.options.quantize.map(|quantize| quantize.format());
        let types = Types { activations: DType::F32, native: [true; 3], quantize };
        let storage = self.storage(weight, types);
        let (shape, dtype) = storage.tensor(weight.form);
        let size = storage.bytes(weight.form);
        let fill = |bytes: &mut [u8]| self.fill(weight, storage, &mut bytes[..size]);
        (Tensor::from_bytes(&Device::cpu(), &shape, dtype, fill), storage, weight.form)
    }
}
