//! Brings each stage's frozen weights, and its offloaded inputs, to the device when a pass needs them.

use lorakiln_shaders::{Stream, Tensor};

use super::load::Executor;
use super::plan::Home;

pub struct Prefetcher<'a> {
    executor: &'a Executor<'a>,
    /// The stages still to come that need something sent, last first, with their offloaded inputs.
    pending: Vec<(usize, Vec<Tensor>)>,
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
        Self { executor, pending: order.rev().filter(needs_sending).collect(), ahead: None }
    }

    /// Whether the two streams will be joined before `stage`, and copies may then run beside it.
    pub fn overlaps(&self, stage: usize) -> bool {
        self.executor.plan.overlap && self.pending.last().is_some_and(|(next, _)| *next == stage)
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
        let offloaded = self
            .pending
            .pop_if(|(next, _)| *next == stage)
            .map(|(_, inputs)| inputs)
            .unwrap_or_default();

        let from_file = |stage: &usize| executor.plan.stages[*stage].weights == Home::File;
        if from_file(&stage) {
            let mut later = self.pending.iter().rev().map(|(stage, _)| *stage).filter(from_file);
            // With a second slot, the next stage is read during this one, so the disk is two ahead.
            if let Some(later) = later.nth(overlaps.into()) {
                executor.read_ahead(later);
            }
        }

        let send_now = || {
            let mut tensors = executor.on_device(stage);
            tensors.extend(offloaded.into_iter().map(|input| input.to(device)));
            tensors
        };
        let mut weights: Vec<_> = self.ahead.take_if(|_| overlaps).unwrap_or_else(send_now);
        let inputs = weights.split_off(executor.tensor_count(stage));
        if overlaps {
            // Past this, kernels find that everything has arrived, and copies that no kernel still
            // uses freed memory. So the second slot may be filled while this stage computes.
            device.join_streams();
        }
        let Some((next, offloaded)) = self.pending.last().filter(|_| overlaps) else {
            return compute(&weights, inputs);
        };

        let mut slot = executor.allocate(*next);
        let count = slot.len();
        slot.extend(
            offloaded.iter().map(|input| Tensor::empty(device, input.shape(), input.dtype())),
        );
        let result = compute(&weights, inputs);
        executor.send(*next, &mut slot[..count], Stream::Async);
        for (tensor, input) in slot[count..].iter_mut().zip(offloaded) {
            tensor.fill_from(input, Stream::Async);
        }
        self.ahead = Some(slot);
        result
    }
}
