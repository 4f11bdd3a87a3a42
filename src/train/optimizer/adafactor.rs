//! Adafactor (Shazeer and Stern, 2018), as transformers has it.

use super::{Shape, Tensor};
use crate::config::OptimizerOptions;

pub fn apply(tensor: Tensor, options: &OptimizerOptions, step: usize) {
    let (Tensor { shape, rate, gradient, values, first, second }, own) =
        (tensor, &options.adafactor);
    let Shape { groups, rows, columns } = shape;
    let relative =
        if own.warmup_init { 1e-6 * step as f32 } else { 1e-2 }.min((step as f32).sqrt().recip());
    let scale =
        if own.scale_parameter { root_mean_square(values).max(own.least_scale) } else { 1.0 };
    let rate = scale * if own.relative_step { relative } else { rate };

    // The squares' mean along each row and each column stands for every element's.
    let fresh = (step as f32).powf(own.decay_rate);
    second.iter_mut().for_each(|mean| *mean *= 1.0 - fresh);
    let (of_rows, of_columns) = second.split_at_mut(groups * rows);
    let lines = || gradient.chunks(columns * groups).enumerate();
    for (row, line) in lines() {
        for ((slope, of_column), group) in
            line.iter().zip(&mut *of_columns).zip((0..groups).cycle())
        {
            let square = fresh * (slope * slope + options.epsilon());
            of_rows[row * groups + group] += square / columns as f32;
            *of_column += square / rows as f32;
        }
    }
    let means: Vec<f32> = (0..groups)
        .map(|group| of_rows[group..].iter().step_by(groups).sum::<f32>() / rows as f32)
        .collect();
    let mut update = Vec::with_capacity(gradient.len());
    for (row, line) in lines() {
        update.extend(line.iter().zip(&*of_columns).zip((0..groups).cycle()).map(
            |((slope, of_column), group)| {
                slope / (of_rows[row * groups + group] / means[group]).sqrt() / of_column.sqrt()
            },
        ));
    }

    let factor = rate / (root_mean_square(&update) / own.clip_threshold).max(1.0);
    update.iter_mut().for_each(|change| *change *= factor);
    if let Some(beta) = options.beta1 {
        for (mean, change) in first.iter_mut().zip(&mut update) {
            *mean = beta * *mean + (1.0 - beta) * *change;
            *change = *mean;
        }
    }
    let kept = 1.0 - rate * options.weight_decay();
    values.iter_mut().zip(update).for_each(|(value, change)| *value = *value * kept - change);
}

fn root_mean_square(values: &[f32]) -> f32 {
    (values.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>() / values.len() as f64).sqrt()
        as f32
}
