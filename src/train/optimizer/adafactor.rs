//! Adafactor (Shazeer and Stern, 2018), as transformers has it.

use super::{Shape, Tensor};
use crate::config::OptimizerOptions;

pub fn apply(tensor: Tensor, options: &OptimizerOptions, step: usize) {
    let (Tensor { shape, rate, gradient, values, first, second }, own) =
        (tensor, &options.adafactor);
    let (Shape { groups, rows, columns }, epsilon) = (shape, options.epsilon());
    let relative =
        if own.warmup_init { 1e-6 * step as f32 } else { 1e-2 }.min((step as f32).sqrt().recip());
    let scale =
        if own.scale_parameter { root_mean_square(values).max(own.least_scale) } else { 1.0 };
    let rate = scale * if own.relative_step { relative } else { rate };

    // The squares' mean along each row and each column stands for every element's.
    let fresh = (step as f32).powf(own.decay_rate);
    second.iter_mut().for_each(|mean| *mean *= 1.0 - fresh);
    let (of_rows, of_columns) = second.split_at_mut(groups * rows);
    let square = |slope: f32| fresh * (slope * slope + epsilon);
    for (line, of_row) in gradient.chunks(columns * groups).zip(of_rows.chunks_mut(groups)) {
        let add = |means: &mut [f32], slopes: &[f32], count: usize| {
            means
                .iter_mut()
                .zip(slopes)
                .for_each(|(mean, slope)| *mean += square(*slope) / count as f32)
        };
        add(of_columns, line, rows);
        match of_row {
            [mean] => *mean += (sum(line, square) / columns as f64) as f32,
            _ => line.chunks(groups).for_each(|slopes| add(of_row, slopes, columns)),
        }
    }
    let mut means = vec![0.0; groups];
    for of_row in of_rows.chunks(groups) {
        means.iter_mut().zip(of_row).for_each(|(mean, own)| *mean += own / rows as f32);
    }
    // The gradient becomes the update.
    let update = gradient;
    for (line, of_row) in update.chunks_mut(columns * groups).zip(of_rows.chunks(groups)) {
        line.iter_mut().zip(&*of_columns).for_each(|(slope, of_column)| *slope /= of_column.sqrt());
        let shares: Vec<_> =
            of_row.iter().zip(&means).map(|(own, mean)| (own / mean).sqrt()).collect();
        match shares[..] {
            [share] => line.iter_mut().for_each(|slope| *slope /= share),
            _ => line.chunks_mut(groups).for_each(|slopes| {
                slopes.iter_mut().zip(&shares).for_each(|(slope, share)| *slope /= share)
            }),
        }
    }

    let factor = rate / (root_mean_square(update) / own.clip_threshold).max(1.0);
    update.iter_mut().for_each(|change| *change *= factor);
    if let Some(beta) = options.beta1 {
        for (mean, change) in first.iter_mut().zip(&mut *update) {
            *mean = beta * *mean + (1.0 - beta) * *change;
            *change = *mean;
        }
    }
    let kept = 1.0 - rate * options.weight_decay();
    values.iter_mut().zip(update).for_each(|(value, change)| *value = *value * kept - *change);
}

fn root_mean_square(values: &[f32]) -> f32 {
    (sum(values, |value| value * value) / values.len() as f64).sqrt() as f32
}

/// In lanes, as one running sum would keep the processor waiting.
fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f64 {
    let ((runs, rest), mut lanes) = (values.as_chunks::<16>(), [0.0; 16]);
    for run in runs.iter().map(|run| &run[..]).chain([rest]) {
        lanes.iter_mut().zip(run).for_each(|(lane, value)| *lane += f64::from(term(*value)));
    }
    lanes.iter().sum()
}
