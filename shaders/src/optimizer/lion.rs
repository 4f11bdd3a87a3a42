//! Lion (Chen et al., 2023), as lion-pytorch has it.

use cubecl::prelude::*;

use super::Step;
use super::rates::{Rates, rate_at};
use crate::Tensor;
use crate::gpu::{Card, elementwise_grid};

#[derive(Clone, Copy, Debug)]
pub struct Lion {
    pub betas: [f32; 2],
    pub weight_decay: f32,
}

#[derive(CubeType, CubeLaunch)]
struct Options {
    grad_scale: f32,
    beta1: f32,
    beta2: f32,
    weight_decay: f32,
}

impl Lion {
    pub(super) fn apply_on_host(
        self,
        Step { learning_rate, grad_scale, .. }: Step,
        [values, first, _]: [&mut [f32]; 3],
        gradient: &[f32],
    ) {
        let Self { betas: [beta1, beta2], weight_decay } = self;
        for ((value, mean), grad) in values.iter_mut().zip(first).zip(gradient) {
            let grad = grad * grad_scale;
            let direction = beta1 * *mean + (1.0 - beta1) * grad;
            *value = *value * (1.0 - learning_rate * weight_decay)
                - if direction == 0.0 { 0.0 } else { learning_rate.copysign(direction) };
            *mean = beta2 * *mean + (1.0 - beta2) * grad;
        }
    }

    /// Changes the values and their first moment.
    pub(super) fn launch(
        self,
        card: &Card,
        Step { grad_scale, .. }: Step,
        [values, first, _]: [&Tensor; 3],
        gradient: &Tensor,
        rates: &Rates,
    ) {
        let Self { betas: [beta1, beta2], weight_decay } = self;
        let (count, dim) = elementwise_grid(gradient.count());
        let options = OptionsLaunch::new(grad_scale, beta1, beta2, weight_decay);
        lion::launch(
            card.launch(),
            count,
            dim,
            values.arg(),
            first.arg(),
            gradient.arg(),
            rates.arg(),
            options,
        );
    }
}

#[cube(launch)]
fn lion(values: &mut [f32], first: &mut [f32], gradient: &[f32], rates: &[u32], options: &Options) {
    let i = ABSOLUTE_POS;
    if i < values.len() {
        let rate = rate_at(rates, i);
        let grad = gradient[i] * options.grad_scale;
        let mean = first[i];
        let direction = options.beta1 * mean + (1.0 - options.beta1) * grad;
        let signed = select(direction < 0.0, -rate, rate);
        let change = select(direction == 0.0, 0.0f32, signed);
        values[i] = values[i] * (1.0 - rate * options.weight_decay) - change;
        first[i] = options.beta2 * mean + (1.0 - options.beta2) * grad;
    }
}
