//! AdamW (Loshchilov and Hutter, 2019), as PyTorch has it.

use cubecl::prelude::*;
use rayon::prelude::*;

use super::Step;
use super::rates::{Rates, rate_at};
use crate::Tensor;
use crate::gpu::{Card, elementwise_grid};

#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    pub betas: [f32; 2],
    pub epsilon: f32,
    pub weight_decay: f32,
}

#[derive(CubeType, CubeLaunch)]
pub(super) struct Moment {
    beta: f32,
    bias: f32,
}

#[derive(CubeType, CubeLaunch)]
pub(super) struct Options {
    epsilon: f32,
    weight_decay: f32,
    grad_scale: f32,
    first: Moment,
    second: Moment,
}

impl AdamW {
    pub(crate) fn apply_on_host(
        self,
        step: Step,
        [values, first, second]: [&mut [f32]; 3],
        gradient: &[f32],
    ) {
        let Self { betas, epsilon, weight_decay } = self;
        let Step { learning_rate, grad_scale, .. } = step;
        let biases = self.biases(step);
        let all = (values, first, second, gradient).into_par_iter().with_min_len(1 << 14);
        all.for_each(|(value, first, second, grad)| {
            let grad = grad * grad_scale;
            *first = betas[0] * *first + (1.0 - betas[0]) * grad;
            *second = betas[1] * *second + (1.0 - betas[1]) * grad * grad;
            *value = *value * (1.0 - learning_rate * weight_decay)
                - learning_rate * (*first / biases[0]) / ((*second / biases[1]).sqrt() + epsilon);
        });
    }

    /// Changes the values and their two moments.
    pub(super) fn launch(
        self,
        card: &Card,
        step: Step,
        lists: [&Tensor; 3],
        gradient: &Tensor,
        rates: &Rates,
    ) {
        let (count, dim) = elementwise_grid(gradient.count());
        let [values, first, second] = lists.map(Tensor::arg);
        adamw::launch(
            card.launch(),
            count,
            dim,
            values,
            first,
            second,
            gradient.arg(),
            rates.arg(),
            self.options(step),
        );
    }

    pub(super) fn options(self, step: Step) -> OptionsLaunch {
        let biases = self.biases(step);
        let [first, second] =
            [0, 1].map(|which| MomentLaunch::new(self.betas[which], biases[which]));
        OptionsLaunch::new(self.epsilon, self.weight_decay, step.grad_scale, first, second)
    }

    fn biases(self, step: Step) -> [f32; 2] {
        self.betas.map(|beta| (1.0 - f64::from(beta).powf(step.number as f64)) as f32)
    }
}

#[cube(launch)]
fn adamw(
    values: &mut [f32],
    first: &mut [f32],
    second: &mut [f32],
    gradient: &[f32],
    rates: &[u32],
    options: &Options,
) {
    let i = ABSOLUTE_POS;
    if i < values.len() {
        let rate = rate_at(rates, i);
        let (value, mean, square) =
            advance(values[i], first[i], second[i], gradient[i], rate, options);
        values[i] = value;
        first[i] = mean;
        second[i] = square;
    }
}

/// A value and its two moments, one step later.
#[cube]
pub(super) fn advance(
    value: f32,
    first: f32,
    second: f32,
    gradient: f32,
    rate: f32,
    options: &Options,
) -> (f32, f32, f32) {
    let grad = gradient * options.grad_scale;
    let mean = options.first.beta * first + (1.0 - options.first.beta) * grad;
    let square = options.second.beta * second + (1.0 - options.second.beta) * grad * grad;
    let change = rate * (mean / options.first.bias)
        / ((square / options.second.bias).sqrt() + options.epsilon);
    (value * (1.0 - rate * options.weight_decay) - change, mean, square)
}
