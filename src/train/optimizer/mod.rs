//! The optimizer's lists on the host, and a step that takes them a window at a time.

mod bf16;
#[cfg(test)]
mod device_tests;
mod shape;
pub mod spec;
#[cfg(test)]
mod tests;

use std::ops::Range;

pub use lorakiln_shaders::optimizer::Shape;
use lorakiln_shaders::optimizer::{Algorithm, Prodigy, Step, ema};
use rayon::prelude::*;

pub use self::shape::{tensor_shapes, window};
use self::spec::algorithm;
pub use self::spec::spec;
use crate::config::{OptimizerKind, OptimizerOptions};
use crate::error::Result;
use crate::host_buffer::{HostBuffer, release};

/// The learning rate of each part of the flat list.
pub type LearningRates = [(Range<usize>, f32)];

/// The trained values, and all that their optimizer remembers. `docs/formats.md` has each one's lists.
#[derive(Debug, Default, PartialEq)]
pub struct Optimizer {
    /// Steps taken.
    pub step: usize,
    pub values: HostBuffer,
    pub first: HostBuffer,
    pub second: HostBuffer,
    pub extra: HostBuffer,
    /// The values' EMA, if one is kept.
    pub average: HostBuffer,
}

/// One tensor's part of each list, as it is stored.
struct Segment<'a> {
    /// Its place in the flat list.
    start: usize,
    shape: Shape,
    rate: f32,
    gradient: &'a mut [f32],
    values: &'a mut [u8],
    first: &'a mut [f32],
    second: &'a mut [f32],
    average: &'a mut [f32],
}

impl Optimizer {
    /// With every list in memory.
    pub fn new(values: Vec<f32>, options: &OptimizerOptions, shapes: &[Shape]) -> Self {
        let mut lists = Self::lengths(options, shapes).map(|len| HostBuffer::from(vec![0.0; len]));
        lists[0] = values.into();
        Self::of(0, lists).begun(options)
    }

    /// Takes the lists in the order of [`Self::lists`].
    pub fn of(step: usize, [values, first, second, extra, average]: [HostBuffer; 5]) -> Self {
        Self { step, values, first, second, extra, average }
    }

    /// Fills the lists that start from the values.
    pub fn begun(mut self, options: &OptimizerOptions) -> Self {
        if let Algorithm::Prodigy(prodigy) = algorithm(options) {
            prodigy.init(&self.values, &mut self.extra);
        }
        self.begin_ema();
        self
    }

    /// Begins or drops the EMA of a run that goes on with other `options`. `zeros` makes a list.
    pub fn fit_ema(
        &mut self,
        options: &OptimizerOptions,
        zeros: impl FnOnce(usize) -> Result<HostBuffer>,
    ) -> Result {
        if options.ema_decay.is_none() {
            self.average = HostBuffer::default();
        } else if self.average.is_empty() {
            self.average = zeros(self.values.len())?;
            self.begin_ema();
        }
        Ok(())
    }

    fn begin_ema(&mut self) {
        for (average, values) in self.average.chunks_mut(1 << 22).zip(self.values.chunks(1 << 22)) {
            average.copy_from_slice(values);
            [&*average, values].into_iter().for_each(release);
        }
    }

    pub fn lists(&self) -> [&[f32]; 5] {
        [&self.values, &self.first, &self.second, &self.extra, &self.average]
    }

    pub fn lists_mut(&mut self) -> [&mut [f32]; 5] {
        [&mut self.values, &mut self.first, &mut self.second, &mut self.extra, &mut self.average]
    }

    /// The lengths of [`Self::lists`].
    pub fn lengths(options: &OptimizerOptions, shapes: &[Shape]) -> [usize; 5] {
        let algorithm = algorithm(options);
        let moment =
            |which: usize| shapes.iter().map(|shape| algorithm.moments(*shape)[which]).sum();
        let count: usize = shapes.iter().map(|shape| shape.count()).sum();
        let extra =
            if options.kind == OptimizerKind::Prodigy { Prodigy::extra_len(count) } else { 0 };
        let values = if options.bf16_weights { count.div_ceil(2) } else { count };
        [values, moment(0), moment(1), extra, options.ema_decay.map_or(0, |_| count)]
    }

    /// The values that are saved and drawn with.
    pub fn result(&self) -> &[f32] {
        if self.average.is_empty() { &self.values } else { &self.average }
    }

    /// Takes a step down a gradient of this `norm`, which is clipped first and then spent. Returns
    /// whether the values are still finite.
    pub fn apply(
        &mut self,
        options: &OptimizerOptions,
        shapes: &[Shape],
        gradient: &mut [f32],
        norm: f32,
        rates: &LearningRates,
    ) -> bool {
        self.step += 1;
        let number = self.step;
        let factor = clipping(options, norm);
        if let Algorithm::Prodigy(prodigy) = algorithm(options) {
            let [lists @ .., _] = self.lists_mut();
            prodigy.apply_on_host(
                Step { number, learning_rate: rates[0].1, grad_scale: factor },
                lists,
                gradient,
            );
        }

        // Only Adafactor needs a tensor whole.
        let pieces: Vec<_> = match options.kind {
            OptimizerKind::Adafactor => shapes.into(),
            _ => shapes.iter().copied().flat_map(shape::pieces).collect(),
        };
        let mut segments = self.segments(options, &pieces, gradient, rates);

        let mut is_finite = true;
        let mut rest = &mut segments[..];
        let window = window(shapes);
        while let Some(first) = rest.first().map(|segment| segment.start) {
            let count = rest
                .partition_point(|segment| segment.start + segment.shape.count() <= first + window);
            let group = rest.split_off_mut(..count).expect("the group is among the rest");
            let take = |segment: &mut Segment| segment.step(options, number, factor);
            is_finite &= group.par_iter_mut().map(take).reduce(|| true, |a, b| a & b);
            group.iter().for_each(Segment::release);
        }
        is_finite
    }

    fn segments<'a>(
        &'a mut self,
        options: &OptimizerOptions,
        shapes: &[Shape],
        gradient: &'a mut [f32],
        rates: &LearningRates,
    ) -> Vec<Segment<'a>> {
        const MADE: &str = "the lists were made for these shapes";
        let mut values: &mut [u8] = bytemuck::cast_slice_mut(&mut self.values);
        let mut start = 0;
        let mut lists = [gradient, &mut self.first, &mut self.second, &mut self.average];
        let segment = |&shape: &Shape| {
            let len = shape.count();
            let [first, second] = algorithm(options).moments(shape);
            let mut take = |list: usize, len: usize| lists[list].split_off_mut(..len).expect(MADE);
            let gradient = take(0, len);
            let first = take(1, first);
            let second = take(2, second);
            let average = take(3, options.ema_decay.map_or(0, |_| len));
            let values =
                values.split_off_mut(..len * if options.bf16_weights { 2 } else { 4 }).expect(MADE);
            let (_, rate) = rates
                .iter()
                .find(|(range, _)| range.contains(&start))
                .expect("every value has a rate");
            start += len;
            Segment {
                start: start - len,
                shape,
                rate: *rate,
                gradient,
                values,
                first,
                second,
                average,
            }
        };
        shapes.iter().map(segment).collect()
    }
}

impl Segment<'_> {
    /// Prodigy has stepped already, and needs only the EMA. Returns whether the values are finite.
    fn step(&mut self, options: &OptimizerOptions, number: usize, factor: f32) -> bool {
        let mut in_f32 = if options.bf16_weights { bf16::to_f32(self.values) } else { Vec::new() };
        let values = if options.bf16_weights {
            &mut in_f32[..]
        } else {
            bytemuck::cast_slice_mut(self.values)
        };
        let step = Step { number, learning_rate: self.rate, grad_scale: factor };
        let lists = [&mut *values, &mut *self.first, &mut *self.second];
        algorithm(options).apply_on_host(step, self.shape, lists, self.gradient);
        if let Some(decay) = options.ema_decay {
            ema::update_on_host(self.average, values, decay);
        }
        let is_finite = values.iter().fold(true, |all, value| all & value.is_finite());
        if options.bf16_weights {
            bf16::round(&in_f32, self.values, number, self.start);
        }
        is_finite
    }

    fn release(&self) {
        let Self { gradient, first, second, average, .. } = self;
        [gradient, first, second, average].into_iter().for_each(|list| release(list));
        release(self.values);
    }
}

/// What a gradient of this norm is multiplied by.
pub fn clipping(options: &OptimizerOptions, norm: f32) -> f32 {
    if options.max_grad_norm == 0.0 {
        1.0
    } else {
        (options.max_grad_norm / (norm + 1e-6)).min(1.0)
    }
}
