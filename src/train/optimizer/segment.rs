//! One tensor's part of each of the optimizer's lists, and its step.

use std::ops::Range;

use lorakiln_shaders::optimizer::{Step, ema};

use super::rule::{Lists, Measures, Rule};
use super::{LearningRates, TensorShape, bf16, schedule_free};
use crate::config::OptimizerOptions;
use crate::host_buffer::release;

/// Its values are as they are stored.
pub struct Segment<'a> {
    /// Its place in the flat list.
    start: usize,
    shape: TensorShape,
    /// `None` if it is not trained.
    rate: Option<f32>,
    measures: Measures,
    gradient: &'a mut [f32],
    values: &'a mut [u8],
    first: &'a mut [f32],
    second: &'a mut [f32],
    extra: &'a mut [f32],
    average: &'a mut [f32],
}

impl<'a> Segment<'a> {
    /// Also returns the end of the extra list, which belongs to none of them. The first is at
    /// `start` among the values, and at 0 in the other lists.
    pub fn all(
        options: &OptimizerOptions,
        shapes: &[TensorShape],
        start: usize,
        [values, first, second, extra, average]: [&'a mut [f32]; 5],
        gradient: &'a mut [f32],
        rates: &LearningRates,
    ) -> (Vec<Self>, &'a mut [f32]) {
        const MADE: &str = "the lists were made for these shapes";
        let size = if options.bf16_weights { 2 } else { 4 };
        let mut values: &mut [u8] = &mut bytemuck::cast_slice_mut(values)[size * start..];
        let mut lists = [gradient, first, second, average, extra];
        let mut end = start;
        let segment = |&shape: &TensorShape| {
            let (start, len) = (end, shape.count());
            end += len;
            let part = rates.get(rates.partition_point(|(range, _)| range.end <= start));
            let [first, second, extra] = Rule::lengths(options, shape);
            let mut take = |list: usize, len: usize| lists[list].split_off_mut(..len).expect(MADE);
            Segment {
                start,
                shape,
                rate: part.filter(|(range, _)| range.start <= start).map(|(_, rate)| *rate),
                measures: Measures::default(),
                gradient: take(0, len),
                values: values.split_off_mut(..size * len).expect(MADE),
                first: take(1, first),
                second: take(2, second),
                average: take(3, if options.keeps_average() { len } else { 0 }),
                extra: take(4, extra),
            }
        };
        let segments = shapes.iter().map(segment).collect();
        let [.., shared] = lists;
        (segments, shared)
    }

    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.shape.count()
    }

    /// Prodigy has stepped already, and needs only the EMA. Returns whether the values are finite.
    pub fn step(&mut self, options: &OptimizerOptions, rule: Rule, step: Step) -> bool {
        let mut in_f32 = if options.bf16_weights { bf16::to_f32(self.values) } else { Vec::new() };
        let values = if options.bf16_weights {
            &mut in_f32[..]
        } else {
            bytemuck::cast_slice_mut(self.values)
        };
        if let Some(learning_rate) = self.rate {
            let lists = Lists {
                shape: self.shape,
                gradient: self.gradient,
                values,
                first: self.first,
                second: self.second,
                extra: self.extra,
            };
            self.measures = rule.apply(options, Step { learning_rate, ..step }, lists);
        }
        // Otherwise `Optimizer::limit_norms` does it, once the values are final.
        if options.max_weight_norm.is_none() {
            update_average(options, self.average, values, self.first);
        }
        let is_finite = values.iter().fold(true, |all, value| all & value.is_finite());
        if options.bf16_weights {
            bf16::round(&in_f32, self.values, step.number, self.start);
        }
        is_finite
    }

    pub fn release(&self) {
        let Self { gradient, first, second, extra, average, .. } = self;
        [gradient, first, second, extra, average].into_iter().for_each(|list| release(list));
        release(self.values);
    }

    /// What [`Rule::finish`] takes, if it was stepped.
    pub fn into_measured(self) -> Option<(TensorShape, Measures, &'a mut [f32])> {
        self.rate.map(|_| (self.shape, self.measures, self.extra))
    }
}

pub fn update_average(
    options: &OptimizerOptions,
    average: &mut [f32],
    values: &[f32],
    first: &[f32],
) {
    if let Some(decay) = options.ema_decay {
        ema::update_on_host(average, values, decay);
    } else if options.kind.is_schedule_free() {
        schedule_free::average(options, average, values, first);
    }
}
