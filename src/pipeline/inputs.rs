//! Makes a model's input tensors, and takes latents to and from the denoiser's order.

use lorakiln_shaders::{DType, Tensor};

use super::passes::Pipeline;
use crate::autograd::Weight;
use crate::models::{DenoiserInput, Role, Size};

impl Pipeline<'_> {
    /// The model's inputs on its device, for pictures of one extent.
    pub fn tensors(&self, inputs: &[&DenoiserInput]) -> Vec<Tensor> {
        let look_up =
            |table: &Weight, rows: &[usize]| self.weights.look_up(table, rows.iter().copied());
        let tensor = |role: &Role| {
            let tensor =
                self.checkpoint.architecture.input(*role, inputs.len(), inputs[0], &look_up);
            let dtype = if tensor.is_f32 { DType::F32 } else { self.executor.types.activations };
            let parts = if tensor.is_shared { 1 } else { inputs.len() };
            self.stacked(&tensor.shape, dtype, parts, &|place| (tensor.fill)(inputs[place], place))
        };
        self.executor.model.inputs.iter().map(tensor).collect()
    }

    /// A tensor on the device, of equal parts. A dry run never asks for them.
    pub fn stacked(
        &self,
        shape: &[usize],
        dtype: DType,
        parts: usize,
        part: &dyn Fn(usize) -> Vec<f32>,
    ) -> Tensor {
        Tensor::from_bytes(self.executor.device, shape, dtype, |bytes| {
            let each = bytes.len() / parts;
            bytes
                .chunks_mut(each)
                .enumerate()
                .for_each(|(place, bytes)| dtype.encode(&part(place), bytes));
        })
    }

    /// Latents in the order that the denoiser takes them.
    pub fn to_denoiser_order(&self, size: Size, latents: &[f32]) -> Vec<f32> {
        match self.patch_order(size) {
            Some(order) => order.into_iter().map(|at| latents[at]).collect(),
            None => latents.to_vec(),
        }
    }

    /// The denoiser's prediction as [h, w, C].
    pub fn to_cell_order(&self, size: Size, prediction: &[f32]) -> Vec<f32> {
        let mut cells = prediction.to_vec();
        for (at, value) in self.patch_order(size).into_iter().flatten().zip(prediction) {
            cells[at] = *value;
        }
        cells
    }

    fn patch_order(&self, size: Size) -> Option<Vec<usize>> {
        let architecture = &self.checkpoint.architecture;
        if self.executor.device.is_dry() {
            return None;
        }
        architecture.networks.patch_order(architecture.cells(size))
    }
}
