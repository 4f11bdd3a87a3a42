//! Schedule-free AdamW (Defazio et al., 2024), as schedulefree has it.
//!
//! It has three sets of weights. The *iterate*, z, takes the steps, and is kept in place of a first
//! moment. The result, x, is its average. The gradient is taken between the two, at the values, y.

use lorakiln_shaders::optimizer::Step;

use super::rule::{Lists, read_numbers, write_numbers};
use crate::config::OptimizerOptions;

/// Two f64: the greatest rate so far, and the sum of the steps' weights in the average.
pub const SHARED: usize = 4;

/// One step's share in the average.
#[derive(Clone, Copy)]
pub struct Averaging(f32);

impl Averaging {
    pub fn advance(options: &OptimizerOptions, step: Step, shared: &mut [f32]) -> Self {
        let powers = &options.schedule_free;
        let [top_rate, weight_sum] = read_numbers(shared);
        let top_rate = top_rate.max(step.learning_rate.into());
        let weight = (step.number as f64).powf(powers.r.into())
            * top_rate.powf(powers.weight_lr_power.into());
        let weight_sum = weight_sum + weight;
        write_numbers(shared, [top_rate, weight_sum]);
        Self(if weight_sum > 0.0 { (weight / weight_sum) as f32 } else { 0.0 })
    }

    pub fn apply(self, options: &OptimizerOptions, step: Step, lists: Lists) {
        let Self(share) = self;
        let Lists { gradient, values, first: iterate, second, .. } = lists;
        let Step { number, learning_rate, grad_scale } = step;
        let [beta1, beta2] = options.betas();
        let epsilon = options.epsilon();
        let weight_decay = options.weight_decay();
        let bias = (1.0 - f64::from(beta2).powf(number as f64)) as f32;
        let values_rate = learning_rate * (1.0 - beta1 * (1.0 - share));
        for ((value, iterate), (square, grad)) in
            values.iter_mut().zip(iterate).zip(second.iter_mut().zip(gradient))
        {
            let grad = *grad * grad_scale;
            *square = beta2 * *square + (1.0 - beta2) * grad * grad;
            let update = grad / ((*square / bias).sqrt() + epsilon) + weight_decay * *value;
            *value += share * (*iterate - *value) - values_rate * update;
            *iterate -= learning_rate * update;
        }
    }
}

/// Works out the result from the other two sets, as the libraries' `eval()` does.
pub fn average(options: &OptimizerOptions, average: &mut [f32], values: &[f32], iterate: &[f32]) {
    let reach = 1.0 - options.betas()[0].recip();
    for ((average, value), iterate) in average.iter_mut().zip(values).zip(iterate) {
        *average = value + reach * (iterate - value);
    }
}
