//! A LoRA and its optimizer's state that stay on a GPU from step to step, so that a step copies neither.

use std::ops::Range;

use lorakiln_shaders::optimizer::{self, Recipe, State, Weights};
use lorakiln_shaders::{DType, DeviceError, pointwise};

use super::passes::{Example, Passes};
use crate::layers::Adapters;
use crate::memory::{Bank, Lora};

pub struct Resident<'a> {
    passes: &'a Passes<'a>,
    adapters: &'a Adapters,
    banks: Vec<Bank>,
    state: State,
}

impl<'a> Resident<'a> {
    /// Sends the values and the optimizer's `stored` lists, if the plan keeps them on the device. A
    /// rehearsal has no such lists, and gets zeros.
    pub fn place(
        passes: &'a Passes,
        adapters: &'a Adapters,
        recipe: &Recipe,
        values: &[f32],
        stored: Option<[&[f32]; 4]>,
    ) -> Option<Self> {
        let executor = &passes.executor;
        executor.plan.device_optimizer.then(|| {
            let banks = Bank::staying(executor, Lora { adapters, values }, true);
            let ranges: Vec<_> = banks.iter().map(|bank| bank.range.clone()).collect();
            let state = State::place(executor.device, recipe, &ranges, stored);
            Self { passes, adapters, banks, state }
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

    /// Takes the step with this `number` down `factor` times the kept gradient. `rates` has the rate
    /// of each part of the flat list.
    pub fn update(
        &mut self,
        number: usize,
        factor: f32,
        rates: &[(Range<usize>, f32)],
    ) -> Result<(), DeviceError> {
        let weights = self.banks.iter_mut().map(|bank| Weights {
            values: &mut bank.values,
            gradient: bank.gradient.as_ref().expect("the banks were placed for training"),
        });
        self.state.step(&mut Vec::from_iter(weights), number, factor, rates)
    }

    /// Brings the host's values and stored lists up to date. It takes no more memory than placing did.
    pub fn read_into(
        &self,
        values: &mut [f32],
        stored: [&mut [f32]; 4],
    ) -> Result<(), DeviceError> {
        let device = self.passes.executor.device;
        for bank in &self.banks {
            let copy = bank.values.to(device.host());
            device.status()?;
            values[bank.range.clone()].copy_from_slice(&copy.values());
        }
        self.state.read_into(stored)
    }
}
