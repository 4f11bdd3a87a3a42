//! Takes a LoRA's steps, with the optimizer on the device or on the host as the plan has it.

use rayon::prelude::*;

use super::gradient::{Gradient, LossScale};
use super::optimizer::{self, LearningRates, Optimizer, TensorShape};
use crate::adapters::{Adapters, Trainable};
use crate::config::OptimizerOptions;
use crate::diffusion::Example;
use crate::error::{Error, ErrorKind, Result, from_device};
use crate::pipeline::{DeviceOptimizer, Pipeline};

pub struct AdapterTrainer<'a> {
    pipeline: &'a Pipeline<'a>,
    adapters: &'a Adapters,
    options: &'a OptimizerOptions,
    shapes: Vec<TensorShape>,
    resident: Option<Box<DeviceOptimizer<'a>>>,
}

impl<'a> AdapterTrainer<'a> {
    pub fn new(
        pipeline: &'a Pipeline,
        adapters: &'a Adapters,
        options: &'a OptimizerOptions,
        optimizer: &Optimizer,
    ) -> Self {
        let [values, stored @ ..] = optimizer.lists();
        let spec = options.runs_on_gpus().then(|| optimizer::spec(options, adapters));
        let resident = spec.and_then(|spec| {
            DeviceOptimizer::place(pipeline, adapters, &spec, values, Some(stored))
        });
        let shapes = optimizer::tensor_shapes(adapters);
        Self { pipeline, adapters, options, shapes, resident: resident.map(Box::new) }
    }

    /// Returns the loss. The optimizer's lists may lag until [`Self::settle`]. `confirm` may still
    /// refuse the gradient, and then no step is taken.
    pub fn step(
        &mut self,
        optimizer: &mut Optimizer,
        scale: &mut LossScale,
        examples: &[Example],
        rates: &LearningRates,
        confirm: &dyn Fn() -> Result,
    ) -> Result<f32> {
        let Some(resident) = &mut self.resident else {
            let lora = Trainable { adapters: self.adapters, values: &optimizer.values };
            let mut values = vec![0.0; lora.values.len()];
            let gradient = Gradient::of(self.pipeline, lora, examples, scale, &mut values)?;
            confirm()?;
            optimizer.apply(self.options, &self.shapes, &mut values, gradient.norm, rates);
            optimizer.limit_norms(self.options, self.adapters);
            return Ok(gradient.loss);
        };
        let mut unscale = 1.0;
        let gradient = Gradient::with_loss_scaling(self.pipeline, examples, scale, |factor| {
            unscale = factor.recip();
            resident.differentiate(examples, factor)
        })?;
        confirm()?;
        let factor = unscale * optimizer::clipping(self.options, gradient.norm);
        resident.update(optimizer.step + 1, factor, rates).map_err(from_device)?;
        optimizer.step += 1;
        Ok(gradient.loss)
    }

    /// Brings the optimizer's lists up to date, and demands that its values be finite.
    pub fn settle(&self, optimizer: &mut Optimizer) -> Result {
        if let Some(resident) = &self.resident {
            let [values, stored @ ..] = optimizer.lists_mut();
            resident.read_into(values, stored).map_err(from_device)?;
        }
        if optimizer.values.par_iter().with_min_len(1 << 16).all(|value| value.is_finite()) {
            return Ok(());
        }
        Err(diverged(self.adapters))
    }
}

/// The error for trained values that are no longer finite.
pub fn diverged(adapters: &Adapters) -> Error {
    let what = if adapters.full.is_empty() { "the LoRA's values" } else { "the model's weights" };
    Error::new(ErrorKind::Unsound, format!("{what} are not finite"), "lower --lr")
}
