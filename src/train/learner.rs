//! Takes a LoRA's steps, with the optimizer on the device or on the host as the plan has it.

use lorakiln_shaders::optimizer::Shape;
use rayon::prelude::*;

use super::gradient::{Gradient, LossScale};
use super::optimizer::{self, Optimizer, Rates};
use crate::config::OptimizerOptions;
use crate::error::{Error, ErrorKind, Result, from_device};
use crate::layers::Adapters;
use crate::memory::Lora;
use crate::pipeline::Resident;
use crate::pipeline::passes::{Example, Passes};

pub struct Learner<'a> {
    passes: &'a Passes<'a>,
    adapters: &'a Adapters,
    options: &'a OptimizerOptions,
    shapes: Vec<Shape>,
    resident: Option<Box<Resident<'a>>>,
}

impl<'a> Learner<'a> {
    pub fn new(
        passes: &'a Passes,
        adapters: &'a Adapters,
        options: &'a OptimizerOptions,
        optimizer: &Optimizer,
    ) -> Self {
        let recipe = optimizer::recipe(options, adapters);
        let [values, stored @ ..] = optimizer.lists();
        let resident = Resident::place(passes, adapters, &recipe, values, Some(stored));
        Self { passes, adapters, options, shapes: recipe.shapes, resident: resident.map(Box::new) }
    }

    /// Returns the loss. The optimizer's lists may lag until [`Self::settle`].
    pub fn step(
        &mut self,
        optimizer: &mut Optimizer,
        scale: &mut LossScale,
        examples: &[Example],
        rates: &Rates,
    ) -> Result<f32> {
        let Some(resident) = &mut self.resident else {
            let lora = Lora { adapters: self.adapters, values: &optimizer.values };
            let mut values = vec![0.0; lora.values.len()];
            let gradient = Gradient::of(self.passes, lora, examples, scale, &mut values)?;
            optimizer.apply(self.options, &self.shapes, &mut values, gradient.norm, rates);
            return Ok(gradient.loss);
        };
        let mut unscale = 1.0;
        let gradient = Gradient::sound(self.passes, examples, scale, |factor| {
            unscale = factor.recip();
            resident.differentiate(examples, factor)
        })?;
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
        Err(Error::new(ErrorKind::Unsound, "the LoRA's values are not finite", "lower --lr"))
    }
}
