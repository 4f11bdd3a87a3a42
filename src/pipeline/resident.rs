//! A LoRA and AdamW's moments that stay on a GPU from step to step, so that a step copies neither.

use std::ops::Range;

use lorakiln_shaders::optimizer::{self, AdamW};
use lorakiln_shaders::{DType, DeviceError, Tensor, pointwise};

use super::passes::{Example, Passes};
use crate::layers::Adapters;
use crate::memory::{Bank, Lora, send};

pub struct Resident<'a> {
    passes: &'a Passes<'a>,
    adapters: &'a Adapters,
    banks: Vec<Bank>,
    moments: Vec<[Tensor; 2]>,
}

impl<'a> Resident<'a> {
    /// Sends the values and both moments, if the plan keeps them on the device.
    pub fn place(passes: &'a Passes, adapters: &'a Adapters, lists: [&[f32]; 3]) -> Option<Self> {
        let (executor, [values, moments @ ..]) = (&passes.executor, lists);
        executor.plan.device_optimizer.then(|| {
            let banks = Bank::staying(executor, Lora { adapters, values }, true);
            let of_bank =
                |bank: &Bank| moments.map(|list| send(executor.device, list, bank.range.clone()));
            Self { passes, adapters, moments: banks.iter().map(of_bank).collect(), banks }
        })
    }

    /// Keeps the gradient of `scale` times the loss. Returns the answers and the norm of the loss's
    /// own gradient.
    pub fn differentiate(
        &mut self,
        examples: &[Example],
        scale: f32,
    ) -> Result<(Vec<Vec<f32>>, f32), DeviceError> {
        let executor = &self.passes.executor;
        self.banks.iter_mut().flat_map(|bank| &mut bank.gradient).for_each(pointwise::clear);
        let mut run = executor.go_on_training(self.adapters, std::mem::take(&mut self.banks));
        let answers = self.passes.accumulate(&mut run, examples, scale);
        self.banks = run.into_banks();
        let mut sums = pointwise::zeros(executor.device, &[optimizer::PARTS], DType::F32);
        for gradient in self.banks.iter().flat_map(|bank| &bank.gradient) {
            optimizer::add_squares(gradient, scale.recip(), &mut sums);
        }
        Ok((answers?, sums.read()?.into_iter().map(f64::from).sum::<f64>().sqrt() as f32))
    }

    /// Applies the kept gradient to the places `range` of the flat list.
    pub fn update(&mut self, range: Range<usize>, step: AdamW) {
        for (bank, [first, second]) in self.banks.iter_mut().zip(&mut self.moments) {
            let within =
                |place: usize| place.clamp(bank.range.start, bank.range.end) - bank.range.start;
            let own = within(range.start)..within(range.end);
            if let Some(gradient) = bank.gradient.as_ref().filter(|_| !own.is_empty()) {
                step.apply([&mut bank.values, first, second], gradient, own);
            }
        }
    }

    /// Brings the host's values and moments up to date. It takes no more memory than placing did.
    pub fn read_into(&self, mut lists: [&mut [f32]; 3]) -> Result<(), DeviceError> {
        let device = self.passes.executor.device;
        for (bank, [first, second]) in self.banks.iter().zip(&self.moments) {
            for (list, tensor) in lists.iter_mut().zip([&bank.values, first, second]) {
                let copy = tensor.to(device.host());
                device.status()?;
                list[bank.range.clone()].copy_from_slice(&copy.values());
            }
        }
        Ok(())
    }
}
