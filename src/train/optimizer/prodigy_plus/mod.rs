//! Schedule-free Prodigy, as version 2 of prodigy-plus-schedule-free has it.
//!
//! Its three sets of weights are those of [`super::schedule_free`].

mod estimate;

use std::f32::consts::PI;

use lorakiln_shaders::optimizer::Step;

use self::estimate::Estimate;
pub use self::estimate::revise;
use super::rule::{Lists, Measures};
use super::shape::{TensorShape, root_mean_square, sum};
use crate::config::OptimizerOptions;

/// A tensor's second moment is factored only if one of its axes is this long.
const MIN_FACTORED: usize = 32;

pub fn lengths(options: &OptimizerOptions, shape: TensorShape) -> [usize; 3] {
    let second = factored_axes(options, shape)
        .map_or(shape.count(), |axes| axes.map(|axis| shape.reduced(axis).count()).iter().sum());
    [shape.count(), second, estimate::extra_len(shape)]
}

pub fn apply(options: &OptimizerOptions, step: Step, mut lists: Lists) -> Measures {
    let plus = &options.prodigy_plus;
    let mut estimate = Estimate::begin(options, &mut lists);
    lists.gradient.iter_mut().for_each(|grad| *grad *= step.grad_scale);
    if plus.use_adopt && step.number == 1 {
        gather(options, &mut lists, estimate.d, 0.0);
        estimate.write(lists.extra);
        return Measures::default();
    }
    let measures = estimate.measure(options, step, &mut lists);

    let (damping, beta2) = rectification(options, step.number);
    let earlier = plus.use_adopt.then(|| divisors(options, &lists));
    gather(options, &mut lists, estimate.d, beta2);
    // From here on the gradient is the update.
    if damping > 0.0 {
        let divisors = earlier.unwrap_or_else(|| divisors(options, &lists));
        divide(options, lists.gradient, &divisors, estimate.d as f32);
    }
    if plus.use_orthograd {
        make_orthogonal(lists.gradient, lists.first);
    }
    if plus.use_stableadamw && !plus.use_atan2 {
        let factor = root_mean_square(lists.gradient).max(1.0).sqrt().recip();
        lists.gradient.iter_mut().for_each(|update| *update *= factor);
    }

    let size = estimate.size * f64::from(step.learning_rate) * damping;
    estimate.weight_sum += size * size;
    let share = if size > 0.0 { size * size / estimate.weight_sum } else { 0.0 };
    estimate.write(lists.extra);
    descend(options, lists, size as f32, share as f32);
    measures
}

/// RAdam's factor on the step size, and the decay of the second moment that goes with it.
fn rectification(options: &OptimizerOptions, number: usize) -> (f64, f32) {
    let [_, plain_beta] = options.betas();
    if !options.prodigy_plus.use_bias_correction {
        return (1.0, plain_beta);
    }
    let beta = f64::from(plain_beta);
    let power = beta.powf(number as f64);
    let limit = 2.0 / (1.0 - beta) - 1.0;
    let length = limit - 2.0 * number as f64 * power / (1.0 - power);
    let variance = |length: f64| (length - 4.0) * (length - 2.0) / length;
    let damping = if length > 4.0 { (variance(length) / variance(limit)).sqrt() } else { 0.0 };
    (damping, (1.0 - (1.0 - beta) / (1.0 - power)) as f32)
}

/// The longest axis and the next, if the second moment is factored. Of equals, the later is longer.
fn factored_axes(options: &OptimizerOptions, shape: TensorShape) -> Option<[usize; 2]> {
    let lengths = shape.lengths();
    let mut axes = Vec::from_iter(0..lengths.len());
    axes.sort_by_key(|axis| lengths[*axis]);
    let &[next, longest] = axes.last_chunk()?;
    (options.prodigy_plus.factored && lengths[longest] >= MIN_FACTORED).then_some([longest, next])
}

/// Adds the squares of d times the gradient to the second moment.
fn gather(options: &OptimizerOptions, lists: &mut Lists, d: f64, beta: f32) {
    let Lists { shape, gradient, second, .. } = lists;
    let weight = (f64::from(1.0 - beta) * d * d) as f32;
    let square = |grad: f32| grad * grad;
    let add = |(moment, square): (&mut f32, f32)| *moment = beta * *moment + weight * square;
    match factored_axes(options, *shape) {
        Some(axes) => {
            let means = axes.into_iter().flat_map(|axis| shape.axis(axis).means(gradient, square));
            second.iter_mut().zip(means).for_each(add)
        }
        None => second.iter_mut().zip(gradient.iter().copied().map(square)).for_each(add),
    }
}

/// The root of each value's second moment.
fn divisors(options: &OptimizerOptions, lists: &Lists) -> Vec<f32> {
    let shape = lists.shape;
    let roots = |list: &[f32]| Vec::from_iter(list.iter().map(|moment| moment.sqrt()));
    let Some([longest, next]) = factored_axes(options, shape) else { return roots(lists.second) };
    let rows = shape.reduced(longest);
    let (of_rows, of_columns) = lists.second.split_at(rows.count());

    // The library counts this axis as if the longest had been taken out, though it is kept.
    let across_rows = rows.axis(if next > longest { next - 1 } else { next });
    let mut shares = of_rows.to_vec();
    let means = across_rows.means(of_rows, |moment| moment);
    across_rows.scale(&mut shares, &Vec::from_iter(means.iter().map(|mean| 1.0 / (mean + 1e-30))));

    let mut divisors = vec![1.0; shape.count()];
    shape.axis(longest).scale(&mut divisors, &roots(&shares));
    shape.axis(next).scale(&mut divisors, &roots(of_columns));
    divisors
}

fn divide(options: &OptimizerOptions, gradient: &mut [f32], divisors: &[f32], d: f32) {
    let pairs = gradient.iter_mut().zip(divisors);
    if options.prodigy_plus.use_atan2 {
        pairs.for_each(|(grad, divisor)| *grad = 4.0 / PI * (d * *grad).atan2(*divisor));
    } else {
        let epsilon = d * options.epsilon();
        pairs.for_each(|(grad, divisor)| *grad = d * *grad / (divisor + epsilon));
    }
}

/// Takes from the update its part along the `weights`, and gives it its length back.
fn make_orthogonal(update: &mut [f32], weights: &[f32]) {
    let squares = |list: &[f32]| sum(list, |value| value * value);
    let weight_squares = squares(weights);
    if weight_squares == 0.0 {
        return;
    }
    let length = squares(update).sqrt();
    let along: f64 = update.iter().zip(weights).map(|(a, b)| f64::from(a * b)).sum();
    let along = (along / (weight_squares + 1e-30)) as f32;
    update.iter_mut().zip(weights).for_each(|(update, weight)| *update -= along * weight);
    let factor = (length / (squares(update).sqrt() + 1e-30)) as f32;
    update.iter_mut().for_each(|update| *update *= factor);
}

/// Moves the iterate by `size` times the update, and the values after it. The step has this `share`
/// in the plain average.
fn descend(options: &OptimizerOptions, lists: Lists, size: f32, share: f32) {
    let Lists { gradient: updates, values, first: iterates, .. } = lists;
    let plus = &options.prodigy_plus;
    let [beta1, _] = options.betas();
    let share = match plus.schedulefree_c {
        0.0 => share,
        closeness => (share * (1.0 - beta1) * closeness).min(1.0),
    };
    let following = 1.0 - beta1 * (1.0 - share);
    let change = |value: f32, iterate: f32, update: f32| {
        share * (value - iterate) + size * following * update
    };
    let mut decay = options.weight_decay();
    if plus.weight_decay_by_lr {
        updates.iter_mut().zip(&*values).for_each(|(update, value)| *update += decay * value);
        decay = 0.0;
    }

    // The values that a cautious step moves make up for the others.
    let agreeing = plus.use_cautious.then(|| {
        let all = values.iter().zip(&*iterates).zip(&*updates);
        let all = all.filter(|((y, z), update)| change(**y, **z, **update) * **update > 0.0);
        (all.count() as f32 / values.len() as f32).max(1e-3)
    });
    for ((value, iterate), &update) in values.iter_mut().zip(iterates).zip(&*updates) {
        let plain = change(*value, *iterate, update);
        let change = match agreeing {
            Some(agreeing) if plain * update > 0.0 => plain / agreeing,
            Some(_) => 0.0,
            None if plus.use_grams && update == 0.0 => 0.0,
            None if plus.use_grams => plain.copysign(update),
            None => plain,
        };
        *iterate -= size * update + decay * *value;
        *value -= change + decay * following * *value;
    }
}
