//! Brings each stage's frozen weights to the device, in the order in which a pass needs them.

use lorakiln_shaders::Tensor;

use super::executor::Executor;
use super::plan::Home;
use crate::layers::Weight;

pub struct Supply<'a> {
    executor: &'a Executor<'a>,
    /// The streamed stages still to come, last first.
    coming: Vec<usize>,
    /// The second slot: room for the weights of the next of those.
    ahead: Option<Vec<Tensor>>,
}

impl<'a> Supply<'a> {
    /// For a pass that will visit the stages in `order`.
    pub fn new(executor: &'a Executor<'a>, order: impl DoubleEndedIterator<Item = usize>) -> Self {
        let streamed = |stage: &usize| executor.plan.stages[*stage].weights != Home::Device;
        Self { executor, coming: order.rev().filter(streamed).collect(), ahead: None }
    }

    /// Calls `compute` with the weights of the next stage in the order, on the device.
    pub fn with<R>(&mut self, stage: usize, compute: impl FnOnce(&[Tensor]) -> R) -> R {
        let Executor { device, plan, model, types, .. } = *self.executor;
        let streamed = self.coming.pop_if(|next| *next == stage).is_some();
        let arrived = self.ahead.take_if(|_| streamed);
        let weights = arrived.unwrap_or_else(|| {
            self.executor.weights(stage).map(|weight| weight.to(device)).collect()
        });
        if !(streamed && plan.overlap) {
            return compute(&weights);
        }

        // After this wait the weights have arrived, and no queued kernel still uses freed memory,
        // so the second slot may be filled from another stream. A failure stays with the device.
        device.sync().ok();
        let Some(&next) = self.coming.last() else { return compute(&weights) };
        let room =
            |weight: &Weight| Tensor::empty(device, &weight.form.device_shape(), types.of(weight));
        let mut slot: Vec<_> = model.stages[next].weights.iter().map(room).collect();
        let result = compute(&weights);
        for (room, weight) in slot.iter_mut().zip(self.executor.weights(next)) {
            room.upload_aside(&weight);
        }
        self.ahead = Some(slot);
        result
    }
}
