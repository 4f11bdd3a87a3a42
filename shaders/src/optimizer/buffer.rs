//! An optimizer's state for one flat buffer of parameters, and the step that changes both.

use std::ops::Range;

use super::rates::Rates;
use super::table::Slot;
use super::{Algorithm, NAME, Step, adafactor, eight_bit};
use crate::device::Runner;
use crate::gpu::Card;
use crate::{Device, Tensor};

/// One buffer's values and their gradient.
pub struct ParamBuffer<'a> {
    pub values: &'a mut Tensor,
    pub gradient: &'a Tensor,
}

pub struct BufferState {
    /// Where it starts in the flat list.
    start: usize,
    slots: Vec<Slot>,
    /// The first and second moments, Prodigy's sums and first values, and the moving average. Those
    /// that the optimizer does not keep are empty.
    pub lists: [Tensor; 5],
    tables: Tables,
}

enum Tables {
    None,
    EightBit(eight_bit::Tables),
    Adafactor(adafactor::Tables),
}

impl BufferState {
    pub fn new(
        device: &Device,
        algorithm: Algorithm,
        start: usize,
        slots: Vec<Slot>,
        lists: [Tensor; 5],
    ) -> Self {
        let tables = match algorithm {
            Algorithm::AdamW8bit(_) => Tables::EightBit(eight_bit::Tables::new(device, &slots)),
            Algorithm::Adafactor(_) => Tables::Adafactor(adafactor::Tables::new(device, &slots)),
            Algorithm::AdamW(_) | Algorithm::Lion(_) | Algorithm::Prodigy(_) => Tables::None,
        };
        Self { start, slots, lists, tables }
    }

    /// Steps each of its tensors at the rate of the part of the flat list that it starts in.
    pub fn apply(
        &mut self,
        algorithm: Algorithm,
        step: Step,
        rates: &[(Range<usize>, f32)],
        weights: &mut ParamBuffer,
    ) {
        let rate = |slot: &Slot| {
            let part = rates.partition_point(|(range, _)| range.end <= self.start + slot.start);
            let (_, learning_rate) = rates[part];
            match algorithm {
                Algorithm::Adafactor(adafactor) => {
                    adafactor.learning_rate(Step { learning_rate, ..step })
                }
                _ => learning_rate,
            }
        };
        let rates = Vec::from_iter(self.slots.iter().map(rate));
        let ParamBuffer { values, gradient } = weights;
        let device = gradient.device();
        let table = Rates::new(device, &self.slots, &rates);
        if let Algorithm::Adafactor(_) = algorithm {
            device.tally(|work| work.kernels += adafactor::LAUNCHES - 1);
        }
        match device.run_own(NAME, 0, self.bytes_accessed(algorithm)).runner {
            Runner::Cpu => self.apply_on_host(algorithm, step, &rates, values, gradient),
            Runner::Gpu(card) => self.launch(card, algorithm, step, &table, values, gradient),
            Runner::Burn | Runner::Idle => {}
        }
    }

    /// The bytes that a step reads and writes.
    fn bytes_accessed(&self, algorithm: Algorithm) -> usize {
        // Adafactor reads the gradient three more times, and the values once more.
        let passes = if let Algorithm::Adafactor(_) = algorithm { 7 } else { 3 };
        let words = |slot: &Slot| {
            let [first, second] = algorithm.moments(slot.shape);
            passes * slot.shape.count() + 2 * (first + second)
        };
        4 * self.slots.iter().map(words).sum::<usize>()
    }

    fn apply_on_host(
        &mut self,
        algorithm: Algorithm,
        step: Step,
        rates: &[f32],
        values: &mut Tensor,
        gradient: &Tensor,
    ) {
        let [first, second, ..] = &mut self.lists;
        let [values, first, second]: [&mut [f32]; 3] =
            [values, first, second].map(|list| bytemuck::cast_slice_mut(list.bytes_mut()));
        for (&Slot { shape, start, moments }, &learning_rate) in self.slots.iter().zip(rates) {
            let lens = algorithm.moments(shape);
            let lists = [
                &mut values[start..][..shape.count()],
                &mut first[moments[0]..][..lens[0]],
                &mut second[moments[1]..][..lens[1]],
            ];
            let mut gradient = gradient.values()[start..][..shape.count()].to_vec();
            algorithm.apply_on_host(Step { learning_rate, ..step }, shape, lists, &mut gradient);
        }
    }

    fn launch(
        &self,
        card: &Card,
        algorithm: Algorithm,
        step: Step,
        rates: &Rates,
        values: &Tensor,
        gradient: &Tensor,
    ) {
        let lists = [values, &self.lists[0], &self.lists[1]];
        match (algorithm, &self.tables) {
            (Algorithm::AdamW(adamw), _) => adamw.launch(card, step, lists, gradient, rates),
            (Algorithm::Lion(lion), _) => lion.launch(card, step, lists, gradient, rates),
            (Algorithm::AdamW8bit(adamw), Tables::EightBit(tables)) => {
                tables.launch(card, adamw, step, lists, gradient, rates)
            }
            (Algorithm::Adafactor(adafactor), Tables::Adafactor(tables)) => {
                tables.launch(card, adafactor, step, lists, gradient, rates)
            }
            _ => unreachable!("a bank has its rule's tables, and Prodigy takes all banks at once"),
        }
    }
}
