//! Takes steps, with the optimizer on the device or on the host as the plan has it.

use std::ops::Range;

use super::gradient::{Gradient, LossScale};
use super::optimizer::{self, Optimizer};
use crate::error::{Result, from_device};
use crate::layers::Adapters;
use crate::memory::Lora;
use crate::pipeline::Resident;
use crate::pipeline::passes::{Example, Passes};

pub struct Learner<'a> {
    passes: &'a Passes<'a>,
    adapters: &'a Adapters,
    resident: Option<Resident<'a>>,
}

impl<'a> Learner<'a> {
    pub fn new(passes: &'a Passes, adapters: &'a Adapters, optimizer: &Optimizer) -> Self {
        Self { passes, adapters, resident: Resident::place(passes, adapters, optimizer.lists()) }
    }

    /// Returns the loss. `rates` has the learning rate of each part of the flat list.
    /// The optimizer's lists may lag until [`Self::settle`].
    pub fn step(
        &mut self,
        optimizer: &mut Optimizer,
        scale: &mut LossScale,
        examples: &[Example],
        rates: &[(Range<usize>, f32)],
    ) -> Result<f32> {
        let Some(resident) = &mut self.resident else {
            let lora = Lora { adapters: self.adapters, values: &optimizer.values };
            let gradient = Gradient::of(self.passes, lora, examples, scale)?;
            optimizer.apply(&gradient, rates);
            return Ok(gradient.loss);
        };
        let mut unscale = 1.0;
        let gradient = Gradient::sound(self.passes, examples, scale, |factor| {
            unscale = factor.recip();
            let (answers, norm) = resident.differentiate(examples, factor)?;
            Ok((answers, Vec::new(), norm))
        })?;
        optimizer.step += 1;
        for (range, rate) in rates {
            let step = optimizer::adamw(optimizer.step, *rate, gradient.norm, unscale);
            resident.update(range.clone(), step);
        }
        Ok(gradient.loss)
    }

    /// Brings the optimizer's lists up to date.
    pub fn settle(&self, optimizer: &mut Optimizer) -> Result {
        let Optimizer { values, first, second, .. } = optimizer;
        let read = |resident: &Resident| resident.read_into([values, first, second]);
        self.resident.as_ref().map_or(Ok(()), read).map_err(from_device)
    }
}
