//! Brings each stage's frozen weights, and its offloaded inputs, to the device when a pass needs them.

use lorakiln_shaders::{Stream, Tensor};

use super::load::Executor;
use super::plan::Home;

pub struct Prefetcher<'a> {
    executor: &'a Executor<'a>,
    /// The stages still to come that need something sent, last first, with their offloaded inputs.
    coming: Vec<(usize, Vec<Tensor>)>,
    /// The second slot: the weights and then the inputs of the next of those.
    ahead: Option<Vec<Tensor>>,
}

impl<'a> Prefetcher<'a> {
    /// For a pass that will visit the stages in `order`, each with any inputs that are on the host.
    pub fn new(
        executor: &'a Executor<'a>,
        order: impl DoubleEndedIterator<Item = (usize, Vec<Tensor>)>,
    ) -> Self {
        let needs_sending = |(stage, inputs): &(usize, Vec<Tensor>)| {
            executor.plan.stages[*stage].weights != Home::Device || !inputs.is_empty()
        };
        Self { executor, coming: order.rev().filter(needs_sending).collect(), ahead: None }
    }

    /// Whether the two streams will be joined before `stage`, and copies may then run beside it.
    pub fn overlaps(&self, stage: usize) -> bool {
        self.executor.plan.overlap && self.coming.last().is_some_and(|(next, _)| *next == stage)
    }

    /// Calls `compute` with the weights and the offloaded inputs of the next stage in the order.
    pub fn with<R>(
        &mut self,
        stage: usize,
        compute: impl FnOnce(&[Tensor], Vec<Tensor>) -> R,
    ) -> R {
        let executor = self.executor;
        let device = self.executor.device;
        let overlaps = self.overlaps(stage);
        let parked = self
            .coming
            .pop_if(|(next, _)| *next == stage)
            .map(|(_, inputs)| inputs)
            .unwrap_or_default();
        let from_file = |stage: &usize| executor.plan.stages[*stage].weights == Home::File;
        if from_file(&stage) {
            let mut later = self.coming.iter().rev().map(|(stage, _)| *stage).filter(from_file);
            // With a second slot, the next stage is read during this one, so the disk is two ahead.
            later.nth(overlaps.into()).into_iter().for_each(|stage| executor.read_ahead(stage));
        }
        let send_now = || {
            executor
                .brought(stage)
                .into_iter()
                .chain(parked.into_iter().map(|own| own.to(device)))
                .collect()
        };
        let mut weights: Vec<_> = self.ahead.take_if(|_| overlaps).unwrap_or_else(send_now);
        let inputs = weights.split_off(executor.model.stages[stage].weights.len());
        if overlaps {
            // Past this, kernels find that everything has arrived, and copies that no kernel still
            // uses freed memory. So the second slot may be filled while this stage computes.
            device.join_streams();
        }
        let Some((next, parked)) = self.coming.last().filter(|_| overlaps) else {
            return compute(&weights, inputs);
        };

        let mut slot = executor.room_for(*next);
        let count = slot.len();
        slot.extend(parked.iter().map(|input| Tensor::empty(device, input.shape(), input.dtype())));
        let result = compute(&weights, inputs);
        executor.send(*next, &mut slot[..count], Stream::Async);
        slot[count..]
            .iter_mut()
            .zip(parked)
            .for_each(|(room, own)| room.fill_from(own, Stream::Async));
        self.ahead = Some(slot);
        result
    }
}
