//! CAME (Luo et al., 2023), as came-pytorch has it.
//!
//! It is Adafactor with momentum, which it divides by how far the updates stray from it. That
//! *instability* is factored as the second moment is, and is kept in the extra list.

use lorakiln_shaders::optimizer::Step;

use super::rule::Lists;
use super::shape::{TensorShape, root_mean_square};
use crate::config::OptimizerOptions;

/// A vector has a whole second moment, and no instability.
pub fn lengths(shape: TensorShape) -> [usize; 3] {
    let count = shape.count();
    match last_axes(shape) {
        Some(axes) => {
            let factors = axes.map(|axis| shape.reduced(axis).count()).iter().sum();
            [count, factors, factors]
        }
        None => [count, count, 0],
    }
}

pub fn apply(options: &OptimizerOptions, step: Step, lists: Lists) {
    let Lists { shape, gradient: update, values, first, second, extra: instability } = lists;
    let [beta1, beta2] = options.betas();
    let epsilon = options.epsilon();
    let came = &options.came;
    let is_factored = last_axes(shape).is_some();

    update.iter_mut().for_each(|grad| *grad *= step.grad_scale);
    if is_factored {
        gather(shape, second, update, beta2, epsilon);
        normalize(shape, second, update);
    } else {
        for (grad, square) in update.iter_mut().zip(second) {
            *square = beta2 * *square + (1.0 - beta2) * (*grad * *grad + epsilon);
            *grad /= square.sqrt();
        }
    }

    // The update gives way to its distance from the momentum, and then to the momentum.
    let clipping = (root_mean_square(update) / came.clip_threshold).max(1.0);
    for (mean, update) in first.iter_mut().zip(&mut *update) {
        let clipped = *update / clipping;
        *mean = beta1 * *mean + (1.0 - beta1) * clipped;
        *update = clipped - *mean;
    }
    if is_factored {
        gather(shape, instability, update, came.beta3, came.instability_epsilon);
    }
    update.copy_from_slice(first);
    if is_factored {
        normalize(shape, instability, update);
    }

    let rate = step.learning_rate;
    let kept = 1.0 - rate * options.weight_decay();
    values
        .iter_mut()
        .zip(update)
        .for_each(|(value, update)| *value = kept * *value - rate * *update);
}

/// The last axis and the one before it.
fn last_axes(shape: TensorShape) -> Option<[usize; 2]> {
    let before_last = shape.lengths().len().checked_sub(2)?;
    Some([before_last + 1, before_last])
}

/// Adds the mean squares of the `values`' rows, and then of their columns, to those in `factors`.
fn gather(shape: TensorShape, factors: &mut [f32], values: &[f32], beta: f32, epsilon: f32) {
    let axes = last_axes(shape).into_iter().flatten();
    let means = axes.flat_map(|axis| shape.axis(axis).means(values, |value| value * value));
    for (factor, mean) in factors.iter_mut().zip(means) {
        *factor = beta * *factor + (1.0 - beta) * (mean + epsilon);
    }
}

/// Divides the `values` by the root of what `factors` stand for.
fn normalize(shape: TensorShape, factors: &[f32], values: &mut [f32]) {
    let Some([along_rows, along_columns]) = last_axes(shape) else { return };
    let rows = shape.reduced(along_rows);
    let (of_rows, of_columns) = factors.split_at(rows.count());
    let inverse_roots = |list: &[f32]| Vec::from_iter(list.iter().map(|x| x.sqrt().recip()));

    let across_rows = rows.axis(along_columns);
    let means = across_rows.means(of_rows, |factor| factor);
    let mut row_factors = inverse_roots(of_rows);
    across_rows.scale(&mut row_factors, &Vec::from_iter(means.iter().map(|mean| mean.sqrt())));
    shape.axis(along_columns).scale(values, &inverse_roots(of_columns));
    shape.axis(along_rows).scale(values, &row_factors);
}
