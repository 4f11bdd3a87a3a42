//! Adafactor (Shazeer and Stern, 2018), as transformers has it.
//!
//! A tensor's second moments are the mean squares of each matrix's rows, and then of its columns.

mod gpu;

pub(super) use gpu::{LAUNCHES, Tables};

use super::{Shape, Step};

/// Under transformers' names.
#[derive(Clone, Copy, Debug)]
pub struct Adafactor {
    /// Without it there is no first moment.
    pub beta1: Option<f32>,
    pub epsilon: f32,
    pub weight_decay: f32,
    pub relative_step: bool,
    pub scale_parameter: bool,
    pub warmup_init: bool,
    pub clip_threshold: f32,
    pub decay_rate: f32,
    /// The least size that `scale_parameter` takes a tensor to have.
    pub min_scale: f32,
}

impl Adafactor {
    pub(super) fn moments(self, shape: Shape) -> [usize; 2] {
        [self.beta1.map_or(0, |_| shape.count()), shape.groups * (shape.rows + shape.columns)]
    }

    /// The rate, before it is scaled by a tensor's size.
    pub(super) fn learning_rate(self, step: Step) -> f32 {
        let number = step.number as f32;
        let most = if self.warmup_init { 1e-6 * number } else { 1e-2 };
        if self.relative_step { most.min(number.sqrt().recip()) } else { step.learning_rate }
    }

    /// This step's share in the second moments.
    fn fresh(self, step: Step) -> f32 {
        (step.number as f32).powf(self.decay_rate)
    }

    pub(super) fn apply_on_host(
        self,
        step: Step,
        Shape { groups, rows, columns }: Shape,
        [values, first, second]: [&mut [f32]; 3],
        gradient: &mut [f32],
    ) {
        gradient.iter_mut().for_each(|grad| *grad *= step.grad_scale);
        let scale =
            if self.scale_parameter { root_mean_square(values).max(self.min_scale) } else { 1.0 };
        let learning_rate = scale * self.learning_rate(step);

        // The squares' mean along each row and each column stands for every element's.
        let fresh = self.fresh(step);
        second.iter_mut().for_each(|mean| *mean *= 1.0 - fresh);
        let (of_rows, of_columns) = second.split_at_mut(groups * rows);
        let square = |grad: f32| fresh * (grad * grad + self.epsilon);
        for (line, of_row) in gradient.chunks(columns * groups).zip(of_rows.chunks_mut(groups)) {
            let add = |means: &mut [f32], grads: &[f32], count: usize| {
                means
                    .iter_mut()
                    .zip(grads)
                    .for_each(|(mean, grad)| *mean += square(*grad) / count as f32)
            };
            add(of_columns, line, rows);
            match of_row {
                [mean] => *mean += (sum(line, square) / columns as f64) as f32,
                _ => line.chunks(groups).for_each(|grads| add(of_row, grads, columns)),
            }
        }
        let mut means = vec![0.0; groups];
        for of_row in of_rows.chunks(groups) {
            means.iter_mut().zip(of_row).for_each(|(mean, moment)| *mean += moment / rows as f32);
        }
        // The gradient becomes the update.
        let update = gradient;
        for (line, of_row) in update.chunks_mut(columns * groups).zip(of_rows.chunks(groups)) {
            line.iter_mut()
                .zip(&*of_columns)
                .for_each(|(grad, of_column)| *grad /= of_column.sqrt());
            let shares: Vec<_> =
                of_row.iter().zip(&means).map(|(moment, mean)| (moment / mean).sqrt()).collect();
            match shares[..] {
                [share] => line.iter_mut().for_each(|grad| *grad /= share),
                _ => line.chunks_mut(groups).for_each(|grads| {
                    grads.iter_mut().zip(&shares).for_each(|(grad, share)| *grad /= share)
                }),
            }
        }

        let factor = learning_rate / (root_mean_square(update) / self.clip_threshold).max(1.0);
        update.iter_mut().for_each(|change| *change *= factor);
        if let Some(beta) = self.beta1 {
            for (mean, change) in first.iter_mut().zip(&mut *update) {
                *mean = beta * *mean + (1.0 - beta) * *change;
                *change = *mean;
            }
        }
        let kept = 1.0 - learning_rate * self.weight_decay;
        values.iter_mut().zip(update).for_each(|(value, change)| *value = *value * kept - *change);
    }
}

fn root_mean_square(values: &[f32]) -> f32 {
    (sum(values, |value| value * value) / values.len() as f64).sqrt() as f32
}

/// In lanes, as one running sum would keep the processor waiting.
fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f64 {
    let (runs, rest) = values.as_chunks::<16>();
    let mut lanes = [0.0; 16];
    for run in runs.iter().map(|run| &run[..]).chain([rest]) {
        lanes.iter_mut().zip(run).for_each(|(lane, value)| *lane += f64::from(term(*value)));
    }
    lanes.iter().sum()
}
