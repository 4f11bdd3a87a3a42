//! The optimizer's lists on the host, and a step that takes them a window at a time.

mod bf16;
mod came;
mod dadapt;
#[cfg(test)]
mod device_tests;
#[cfg(test)]
mod host_tests;
mod prodigy_plus;
mod rule;
mod schedule_free;
mod segment;
mod shape;
mod shard;
#[cfg(test)]
mod shard_tests;
pub mod spec;
#[cfg(test)]
mod tests;

use std::ops::Range;

use lorakiln_shaders::optimizer::{Algorithm, Step};
use rayon::prelude::*;

use self::rule::Rule;
use self::segment::Segment;
pub use self::shape::{TensorShape, tensor_shapes, window};
pub use self::shard::{Gather, Shard};
use self::spec::algorithm;
pub use self::spec::spec;
use crate::adapters::Adapters;
use crate::config::OptimizerOptions;
use crate::error::Result;
use crate::host_buffer::{HostBuffer, PIECE, copy, release};

/// The learning rate of each part of the flat list, in order. What is in no part is not trained.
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
    /// The values' EMA, if one is kept, or a schedule-free optimizer's result.
    pub average: HostBuffer,
}

impl Optimizer {
    /// With every list in memory.
    pub fn new(values: Vec<f32>, options: &OptimizerOptions, shapes: &[TensorShape]) -> Self {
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
        if let Some(Algorithm::Prodigy(prodigy)) = algorithm(options) {
            prodigy.init(&self.values, &mut self.extra);
        }
        if options.kind.is_schedule_free() {
            copy(&mut self.first, &self.values);
        }
        copy(&mut self.average, &self.values);
        self
    }

    /// Begins or drops the EMA of a run that goes on with other `options`. `zeros` makes a list.
    pub fn fit_ema(
        &mut self,
        options: &OptimizerOptions,
        zeros: impl FnOnce(usize) -> Result<HostBuffer>,
    ) -> Result {
        if !options.keeps_average() {
            self.average = HostBuffer::default();
        } else if self.average.is_empty() {
            self.average = zeros(self.values.len())?;
            copy(&mut self.average, &self.values);
        }
        Ok(())
    }

    pub fn lists(&self) -> [&[f32]; 5] {
        [&self.values, &self.first, &self.second, &self.extra, &self.average]
    }

    pub fn lists_mut(&mut self) -> [&mut [f32]; 5] {
        [&mut self.values, &mut self.first, &mut self.second, &mut self.extra, &mut self.average]
    }

    /// The lengths of [`Self::lists`].
    pub fn lengths(options: &OptimizerOptions, shapes: &[TensorShape]) -> [usize; 5] {
        let of_tensors = Vec::from_iter(shapes.iter().map(|shape| Rule::lengths(options, *shape)));
        let [first, second, extra] =
            [0, 1, 2].map(|list| of_tensors.iter().map(|lengths| lengths[list]).sum::<usize>());
        let count: usize = shapes.iter().map(|shape| shape.count()).sum();
        let values = if options.bf16_weights { count.div_ceil(2) } else { count };
        let average = if options.keeps_average() { count } else { 0 };
        [values, first, second, extra + Rule::shared_len(options.kind, count), average]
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
        shapes: &[TensorShape],
        gradient: &mut [f32],
        norm: f32,
        rates: &LearningRates,
    ) -> bool {
        let whole = Shard::whole(shapes);
        self.apply_to(&whole, options, gradient, norm, rates, &<[f64]>::to_vec)
    }

    /// The same for one `shard`, while other ranks take the others. This has all the values, but
    /// only the shard's part of the other lists, and so has the `gradient`.
    pub fn apply_to(
        &mut self,
        shard: &Shard,
        options: &OptimizerOptions,
        gradient: &mut [f32],
        norm: f32,
        rates: &LearningRates,
        gather: Gather,
    ) -> bool {
        self.step += 1;
        let shapes = &shard.shapes[..];
        let trained: usize = rates.iter().map(|(range, _)| range.len()).sum();
        let norm = match trained == shard.of {
            true => norm,
            false => {
                gather(&[trained_squares(shard, gradient, rates)]).iter().sum::<f64>().sqrt() as f32
            }
        };
        let step = Step {
            number: self.step,
            learning_rate: rates.iter().map(|(_, rate)| *rate).fold(0.0, f32::max),
            grad_scale: clipping(options, norm),
        };
        if let Some(Algorithm::Prodigy(prodigy)) = algorithm(options) {
            let [values, first, second, extra, _] = self.lists_mut();
            let lists = [&mut values[shard.range.clone()], first, second, extra];
            // Its rates cannot differ, so what is trained is one part, from the start.
            let gradient = &gradient[shard.within(&(0..trained))];
            prodigy.apply_on_host(step, lists, gradient, |own| rule::total(own, gather));
        }

        let pieces: Vec<_> = match Rule::needs_whole_tensors(options.kind) {
            true => shapes.into(),
            false => shapes.iter().copied().flat_map(shape::pieces).collect(),
        };
        let (mut segments, shared) =
            Segment::all(options, &pieces, shard.range.start, self.lists_mut(), gradient, rates);
        let rule = Rule::begin(options, step, shared);

        let mut is_finite = true;
        let mut rest = &mut segments[..];
        let window = window(shapes);
        while let Some(first) = rest.first().map(|segment| segment.range().start) {
            let count = rest.partition_point(|segment| segment.range().end <= first + window);
            let group = rest.split_off_mut(..count).expect("the group is among the rest");
            let take = |segment: &mut Segment| segment.step(options, rule, step);
            is_finite &= group.par_iter_mut().map(take).reduce(|| true, |a, b| a & b);
            group.iter().for_each(Segment::release);
        }
        let measured = segments.into_iter().filter_map(Segment::into_measured);
        rule.finish(options, step.number, measured, shared, gather);
        is_finite
    }

    /// Ends a LoRA's step, if the options limit its modules' norms.
    pub fn limit_norms(&mut self, options: &OptimizerOptions, adapters: &Adapters) {
        self.limit_norms_of(0..adapters.len(), options, adapters)
    }

    /// The same where this has only a `shard` of its other lists, and every shard has been stepped.
    pub fn limit_norms_of(
        &mut self,
        shard: Range<usize>,
        options: &OptimizerOptions,
        adapters: &Adapters,
    ) {
        let Some(limit) = options.max_weight_norm else { return };
        let norms: Vec<_> =
            adapters.modules.par_iter().map(|module| module.norm(&self.values)).collect();
        for (module, norm) in adapters.modules.iter().zip(norms) {
            if let Some(norm) = norm.filter(|norm| *norm > limit) {
                module.scale_change(&mut self.values, limit / norm);
            }
        }
        segment::update_average(options, &mut self.average, &self.values[shard], &self.first);
    }
}

/// The squares of those parts of a `shard`'s gradient that have a rate.
fn trained_squares(shard: &Shard, gradient: &[f32], rates: &LearningRates) -> f64 {
    let mut squares = Vec::new();
    for piece in rates.iter().flat_map(|(range, _)| gradient[shard.within(range)].chunks(PIECE)) {
        let parts = piece.par_chunks(1 << 16);
        squares.par_extend(parts.map(|part| shape::sum(part, |grad| grad * grad)));
        release(piece);
    }
    squares.iter().sum()
}

/// What a gradient of this norm is multiplied by.
pub fn clipping(options: &OptimizerOptions, norm: f32) -> f32 {
    if options.max_grad_norm == 0.0 {
        1.0
    } else {
        (options.max_grad_norm / (norm + 1e-6)).min(1.0)
    }
}
