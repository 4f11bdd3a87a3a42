//! Lion (Chen et al., 2023), as lion-pytorch has it.

use std::ops::Range;

use cubecl::prelude::*;

use super::Step;
use crate::Tensor;
use crate::gpu::{Card, spread};

#[derive(Clone, Copy, Debug)]
pub struct Lion {
    pub betas: [f32; 2],
    pub weight_decay: f32,
}

#[derive(CubeType, CubeLaunch)]
struct Options {
    start: usize,
    end: usize,
    learning_rate: f32,
    grad_scale: f32,
    ahead: f32,
    behind: f32,
    weight_decay: f32,
}

impl Lion {
    pub(super) fn apply_on_host(
        self,
        Step { learning_rate, grad_scale, .. }: Step,
        [values, first, _]: [&mut [f32]; 3],
        gradient: &[f32],
    ) {
        let Self { betas: [ahead, behind], weight_decay } = self;
        for ((value, mean), slope) in values.iter_mut().zip(first).zip(gradient) {
            let slope = slope * grad_scale;
            let direction = ahead * *mean + (1.0 - ahead) * slope;
            *value = *value * (1.0 - learning_rate * weight_decay)
                - if direction == 0.0 { 0.0 } else { learning_rate.copysign(direction) };
            *mean = behind * *mean + (1.0 - behind) * slope;
        }
    }

    /// Changes the places `range` of the values and their first moment.
    pub(super) fn launch(
        self,
        card: &Card,
        Step { learning_rate, grad_scale, .. }: Step,
        [values, first, _]: [&Tensor; 3],
        gradient: &Tensor,
        range: Range<usize>,
    ) {
        let Self { betas: [ahead, behind], weight_decay } = self;
        let (count, dim) = spread(range.len());
        let options = OptionsLaunch::new(
            range.start,
            range.end,
            learning_rate,
            grad_scale,
            ahead,
            behind,
            weight_decay,
        );
        lion::launch(card.launch(), count, dim, values.arg(), first.arg(), gradient.arg(), options);
    }
}

#[cube(launch)]
fn lion(values: &mut [f32], first: &mut [f32], gradient: &[f32], options: &Options) {
    let i = options.start + ABSOLUTE_POS;
    if i < options.end {
        let slope = gradient[i] * options.grad_scale;
        let mean = first[i];
        let direction = options.ahead * mean + (1.0 - options.ahead) * slope;
        let signed = select(direction < 0.0, -options.learning_rate, options.learning_rate);
        let change = select(direction == 0.0, 0.0f32, signed);
        values[i] = values[i] * (1.0 - options.learning_rate * options.weight_decay) - change;
        first[i] = options.behind * mean + (1.0 - options.behind) * slope;
    }
}
