//! A LoRA and its optimizer's state that stay on a GPU from step to step, so that a step copies neither.

use std::ops::Range;

use lorakiln_shaders::optimizer::{self, OptimizerSpec, ParamBuffer, State};
use lorakiln_shaders::{DType, DeviceError, pointwise};

use super::passes::Pipeline;
use crate::adapters::{Adapters, Trainable};
use crate::diffusion::Example;
use crate::error::Result;
use crate::executor::ParameterBuffer;

pub struct DeviceOptimizer<'a> {
    pipeline: &'a Pipeline<'a>,
    adapters: &'a Adapters,
    buffers: Vec<ParameterBuffer>,
    state: State,
}

impl<'a> DeviceOptimizer<'a> {
    /// Sends the values and the optimizer's `stored` lists, if the plan keeps them on the device. A
    /// rehearsal has no such lists, and gets zeros.
    pub fn place(
        pipeline: &'a Pipeline,
        adapters: &'a Adapters,
        spec: &OptimizerSpec,
        values: &[f32],
        stored: Option<[&[f32]; 4]>,
    ) -> Option<Self> {
        let executor = &pipeline.executor;
        executor.plan.device_optimizer.then(|| {
            let buffers = ParameterBuffer::resident(executor, Trainable { adapters, values }, true);
            let ranges: Vec<_> = buffers.iter().map(|buffer| buffer.range.clone()).collect();
            let state = State::upload(executor.device, spec, &ranges, stored);
            Self { pipeline, adapters, buffers, state }
        })
    }

    /// Keeps the gradient of `scale` times the loss. Returns the predictions and the norm of the
    /// unscaled gradient.
    pub fn differentiate(
        &mut self,
        examples: &[Example],
        scale: f32,
    ) -> Result<(Vec<Vec<f32>>, f32), DeviceError> {
        let executor = &self.pipeline.executor;
        self.buffers.iter_mut().flat_map(|buffer| &mut buffer.gradient).for_each(pointwise::clear);
        let mut run = executor.continue_training(self.adapters, std::mem::take(&mut self.buffers));
        let predictions = self.pipeline.accumulate(&mut run, examples, scale);
        self.buffers = run.into_buffers();

        let mut sums = pointwise::zeros(executor.device, &[optimizer::PARTIAL_SUMS], DType::F32);
        for gradient in self.buffers.iter().flat_map(|buffer| &buffer.gradient) {
            optimizer::add_squares(gradient, scale.recip(), &mut sums);
        }
        let predictions = predictions?;
        let squares: f64 = sums.read()?.into_iter().map(f64::from).sum();
        Ok((predictions, squares.sqrt() as f32))
    }

    /// Takes the step with this `number` down `factor` times the kept gradient. `rates` has the rate
    /// of each part of the flat list.
    pub fn update(
        &mut self,
        number: usize,
        factor: f32,
        rates: &[(Range<usize>, f32)],
    ) -> Result<(), DeviceError> {
        let weights = self.buffers.iter_mut().map(|buffer| ParamBuffer {
            values: &mut buffer.values,
            gradient: buffer.gradient.as_ref().expect("the buffers were placed for training"),
        });
        self.state.step(&mut Vec::from_iter(weights), number, factor, rates)
    }

    /// Brings the host's values and stored lists up to date. It takes no more memory than placing did.
    pub fn read_into(
        &self,
        values: &mut [f32],
        stored: [&mut [f32]; 4],
    ) -> Result<(), DeviceError> {
        let device = self.pipeline.executor.device;
        for buffer in &self.buffers {
            let copy = buffer.values.to(device.host());
            device.status()?;
            values[buffer.range.clone()].copy_from_slice(&copy.values());
        }
        self.state.read_into(stored)
    }
}
