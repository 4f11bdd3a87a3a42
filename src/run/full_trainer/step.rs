//! A full fine-tune's steps on one device.

use crate::adapters::Trainable;
use crate::diffusion::Example;
use crate::error::Result;
use crate::host_buffer::HostBuffer;
use crate::job::state::State;
use crate::job::{Job, full};
use crate::planner::{Spill, Task};
use crate::run::link::Uplink;
use crate::session::Session;
use crate::train::optimizer::{LearningRates, TensorShape, tensor_shapes};
use crate::train::{Gradient, diverged};

pub struct FullStepper<'a> {
    job: &'a Job,
    link: &'a Uplink,
    shapes: Vec<TensorShape>,
    gradient: HostBuffer,
}

impl<'a> FullStepper<'a> {
    pub fn new(job: &'a Job, spill: Spill, link: &'a Uplink) -> Result<Self> {
        let gradient = full::list(job, job.adapters.len(), spill >= Spill::Gradient)?;
        Ok(Self { job, link, shapes: tensor_shapes(&job.adapters), gradient })
    }

    /// Returns the loss. Only a failure for numbers that are not finite may have changed the state.
    pub fn step(
        &mut self,
        session: &Session,
        state: &mut State,
        examples: &[Example],
        rates: &LearningRates,
    ) -> Result<f32> {
        let Self { job, link, shapes, gradient } = self;
        let State { optimizer, scale, .. } = state;
        let beat = || link.beat();
        // The last step changed every weight, so those that stay on the device are sent again.
        let pipeline = session.load_trained(Task::Train, &optimizer.values, &beat);
        let lora = Trainable { adapters: &job.adapters, values: &optimizer.values };
        let Gradient { loss, norm, .. } = Gradient::of(&pipeline, lora, examples, scale, gradient)?;
        drop(pipeline);
        job.model_files.check()?;

        let apply = || optimizer.apply(&job.config.optimizer, shapes, gradient, norm, rates);
        link.on_host(apply).then_some(loss).ok_or_else(|| diverged(&job.adapters))
    }
}
