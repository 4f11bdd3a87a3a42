//! How schedule-free Prodigy finds its step size, d, from every eleventh value of each tensor.
//!
//! A tensor's extra list has the weighted sums of those values' gradients, their first values, and
//! an [`Estimate`]. Each tensor has a copy of its group's, so the lists' layout knows no groups.

use std::collections::BTreeMap;

use half::bf16;
use lorakiln_shaders::optimizer::Step;

use crate::config::OptimizerOptions;
use crate::train::optimizer::Gather;
use crate::train::optimizer::rule::{Lists, Measures, add, read_numbers, write_numbers};
use crate::train::optimizer::shape::{Group, TensorShape};

const STRIDE: usize = 11;
const NUMBERS: usize = 8;

/// The most that a limited estimate grows by in a step, which is the fourth root of 2.
const MAX_GROWTH: f64 = 1.189_207_115_002_721;

#[derive(Clone, Copy, Default)]
pub struct Estimate {
    pub d: f64,
    /// What the rate is multiplied by: d, or the mean of all groups'.
    pub size: f64,
    /// The sum of the steps' weights in the average.
    pub weight_sum: f64,
    numerator: f64,
    max_numerator: f64,
    /// For SPEED, of this tensor alone: its mean progress, and the greatest L1 and L2 norms of its
    /// way from the first values.
    progress: f64,
    max_norms: [f64; 2],
}

pub fn extra_len(shape: TensorShape) -> usize {
    2 * shape.count().div_ceil(STRIDE) + 2 * NUMBERS
}

impl Estimate {
    /// That of a tensor, whose extra list is begun if this is its first step.
    pub fn begin(options: &OptimizerOptions, lists: &mut Lists) -> Self {
        let stored = Self::read(lists.extra);
        if stored.d > 0.0 {
            return stored;
        }
        let origins = &mut lists.extra[lists.shape.count().div_ceil(STRIDE)..];
        for (origin, place) in origins.iter_mut().zip(places(lists.shape)) {
            *origin = rounded(lists.values[place]);
        }
        let d = options.prodigy_plus.d0.into();
        Self { d, size: d, ..stored }
    }

    fn read(extra: &[f32]) -> Self {
        let [d, size, weight_sum, numerator, max_numerator, progress, l1, l2] = read_numbers(extra);
        Self { d, size, weight_sum, numerator, max_numerator, progress, max_norms: [l1, l2] }
    }

    pub fn write(self, extra: &mut [f32]) {
        let Self { d, size, weight_sum, numerator, max_numerator, progress, max_norms } = self;
        let [l1, l2] = max_norms;
        write_numbers(extra, [d, size, weight_sum, numerator, max_numerator, progress, l1, l2]);
    }

    /// Measures how well the gradient agrees with the way that the iterate has come.
    pub fn measure(
        &mut self,
        options: &OptimizerOptions,
        step: Step,
        lists: &mut Lists,
    ) -> Measures {
        let plus = &options.prodigy_plus;
        if is_settled(options, step.number) {
            return Measures::default();
        }
        let weight = self.d * self.d / f64::from(plus.d0).sqrt();
        let beta3 = beta3(options) as f32;
        let (sums, origins) = lists.extra.split_at_mut(lists.shape.count().div_ceil(STRIDE));
        let [mut progress, mut length, mut l1, mut squares] = [0.0; 4];
        for ((sum, origin), place) in sums.iter_mut().zip(origins).zip(places(lists.shape)) {
            let grad = lists.gradient[place];
            let way_back = f64::from(*origin - lists.first[place]);
            *sum = rounded(rounded(beta3 * *sum) + weight as f32 * grad);
            progress += f64::from(grad) * way_back;
            length += f64::from(sum.abs());
            l1 += way_back.abs();
            squares += way_back * way_back;
        }
        if !plus.use_speed {
            return [weight * progress, rounded(length as f32).into()];
        }

        let is_first = self.max_norms[0] == 0.0;
        let fresh = if is_first { 1.0 } else { (step.number as f64).powf(-0.75) };
        self.progress += fresh * (progress - self.progress);
        let l1 = self.max_norms[0].max(l1).max(1e-8);
        let l2 = self.max_norms[1].max(squares.sqrt()).max(1e-8);
        self.max_norms = [l1, l2];
        [weight / (l2 + 1.0).powi(2) * self.progress / l1, l2]
    }

    fn revised(self, options: &OptimizerOptions, [progress, length]: Measures) -> Self {
        let plus = &options.prodigy_plus;
        let d_coef = f64::from(plus.d_coef);
        // Until d has grown, the steps that went the wrong way do not count.
        let counted = if self.d > plus.d0.into() { progress } else { progress.max(0.0) };
        let numerator = beta3(options) * self.numerator + counted;
        let max_numerator = self.max_numerator.max(numerator);
        let latest = match plus.use_speed {
            true if numerator == max_numerator && self.numerator > 0.0 => {
                let growth = (numerator / self.numerator).sqrt().min(MAX_GROWTH);
                self.d * growth * d_coef.powf(0.125)
            }
            false if length > 0.0 && plus.d_limiter => {
                d_coef * (numerator / length).min(self.d * MAX_GROWTH)
            }
            false if length > 0.0 => d_coef * numerator / length,
            _ => 0.0,
        };
        Self { d: self.d.max(latest), numerator, max_numerator, ..self }
    }
}

/// Gives each tensor its group's new estimate.
pub fn revise<'a>(
    options: &OptimizerOptions,
    number: usize,
    tensors: impl Iterator<Item = (TensorShape, Measures, &'a mut [f32])>,
    gather: Gather,
) {
    if is_settled(options, number) {
        return;
    }
    let mut groups = BTreeMap::<Group, (Measures, Vec<&mut [f32]>)>::new();
    for (shape, measures, extra) in tensors {
        let (total, members) = groups.entry(group(options, shape)).or_default();
        *total = add(*total, measures);
        members.push(extra);
    }
    // A group's tensors may be in several shards, or in none of this one's.
    let row = |(group, ([progress, length], members)): (&Group, &(Measures, Vec<&mut [f32]>))| {
        let Estimate { d, numerator, max_numerator, .. } = Estimate::read(members[0]);
        [key(*group) as f64, *progress, *length, d, numerator, max_numerator]
    };
    let rows = gather(Vec::from_iter(groups.iter().map(row)).as_flattened());
    let mut whole = BTreeMap::<u64, (Measures, Estimate)>::new();
    for &[key, progress, length, d, numerator, max_numerator] in rows.as_chunks().0 {
        let estimate = Estimate { d, numerator, max_numerator, ..Estimate::default() };
        let (total, _) = whole.entry(key as u64).or_insert((Measures::default(), estimate));
        *total = add(*total, [progress, length]);
    }
    whole.values_mut().for_each(|(total, estimate)| *estimate = estimate.revised(options, *total));
    let mean = whole.len() as f64 / whole.values().map(|(_, group)| group.d.recip()).sum::<f64>();

    for (group, (_, members)) in groups {
        let (_, Estimate { d, numerator, max_numerator, .. }) = whole[&key(group)];
        let size = if options.prodigy_plus.split_groups_mean { mean } else { d };
        for extra in members {
            Estimate { d, size, numerator, max_numerator, ..Estimate::read(extra) }.write(extra);
        }
    }
}

fn group(options: &OptimizerOptions, shape: TensorShape) -> Group {
    let group = shape.group;
    let boost = if group.is_text { options.text_lora_plus } else { options.lora_plus };
    match options.prodigy_plus.split_groups {
        true => Group { is_boosted: group.is_boosted && boost.is_some(), ..group },
        false => Group::default(),
    }
}

/// A number in the groups' order, which an f64 holds exactly.
fn key(Group { is_text, is_boosted, rate }: Group) -> u64 {
    u64::from(is_text) << 33 | u64::from(is_boosted) << 32 | u64::from(rate)
}

fn is_settled(options: &OptimizerOptions, number: usize) -> bool {
    (1..=number).contains(&options.prodigy_plus.prodigy_steps)
}

fn beta3(options: &OptimizerOptions) -> f64 {
    options.prodigy_plus.beta3.unwrap_or(options.betas()[1].sqrt()).into()
}

fn places(shape: TensorShape) -> impl Iterator<Item = usize> {
    (0..shape.count()).step_by(STRIDE).map(move |place| shape.flat_place(place))
}

/// The library keeps the sums and the first values in bf16, and the error of that is what first
/// makes its estimate grow.
fn rounded(value: f32) -> f32 {
    bf16::from_f32(value).to_f32()
}
