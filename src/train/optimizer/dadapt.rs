//! D-Adaptation's Adam (Defazio and Mishchenko, 2023), as dadaptation has it. It finds its own step
//! size, d, from a weighted sum of the gradients, which is kept in the extra list.

use lorakiln_shaders::optimizer::Step;

use super::rule::{Lists, Measures, read_numbers, write_numbers};
use crate::config::OptimizerOptions;

/// The three f64 of an [`Estimate`].
pub const SHARED: usize = 6;

#[derive(Clone, Copy)]
pub struct Estimate {
    d: f64,
    numerator: f64,
    /// The steps that have counted.
    steps: f64,
}

impl Estimate {
    pub fn read(options: &OptimizerOptions, shared: &[f32]) -> Self {
        let [d, numerator, steps] = read_numbers(shared);
        Self { d: if steps == 0.0 { options.dadapt.d0.into() } else { d }, numerator, steps }
    }

    pub fn apply(self, options: &OptimizerOptions, step: Step, lists: Lists) -> Measures {
        if step.learning_rate == 0.0 {
            return Measures::default();
        }
        let Lists { gradient, values, first, second, extra: sums, .. } = lists;
        let [beta1, beta2] = options.betas();
        let sum_beta = f64::from(beta2).sqrt();
        let epsilon = options.epsilon();
        let size = self.step_size(options, step);
        let first_weight = (size * f64::from(1.0 - beta1)) as f32;
        let sum_weight = (size * (1.0 - sum_beta)) as f32;
        let (coupled_decay, decoupled_decay) = match options.dadapt.decouple {
            true => (0.0, size as f32 * options.weight_decay()),
            false => (options.weight_decay(), 0.0),
        };

        let mut progress = 0.0;
        let mut length = 0.0;
        let moments = first.iter_mut().zip(second).zip(sums);
        for ((value, grad), ((mean, square), sum)) in values.iter_mut().zip(gradient).zip(moments) {
            let grad = *grad * step.grad_scale + coupled_decay * *value;
            progress += f64::from(grad * (*sum / (square.sqrt() + epsilon)));
            *mean = beta1 * *mean + first_weight * grad;
            *square = beta2 * *square + (1.0 - beta2) * grad * grad;
            *sum = sum_beta as f32 * *sum + sum_weight * grad;
            length += f64::from(sum.abs());
            *value -= decoupled_decay * *value + *mean / (square.sqrt() + epsilon);
        }
        [size * progress, length]
    }

    /// A step that has measured nothing does not count.
    pub fn revise(self, options: &OptimizerOptions, measures: Measures, shared: &mut [f32]) {
        let [progress, length] = measures;
        if length == 0.0 {
            return;
        }
        let sum_beta = f64::from(options.betas()[1]).sqrt();
        let numerator = sum_beta * self.numerator + (1.0 - sum_beta) * progress;
        let latest = numerator / ((1.0 - sum_beta) * length);
        let most = options.dadapt.growth_rate.map_or(latest, |growth| self.d * f64::from(growth));
        write_numbers(shared, [self.d.max(latest.min(most)), numerator, self.steps + 1.0]);
    }

    fn step_size(self, options: &OptimizerOptions, step: Step) -> f64 {
        let [first_bias, second_bias] =
            options.betas().map(|beta| 1.0 - f64::from(beta).powf(self.steps + 1.0));
        let correction =
            if options.dadapt.use_bias_correction { second_bias.sqrt() / first_bias } else { 1.0 };
        self.d * f64::from(step.learning_rate) * correction
    }
}
