//! Lion (Chen et al., 2023), as lion-pytorch has it.

use std::ops::Range;

use cubecl::prelude::*;

use super::Step;
use crate::Tensor;
use crate::gpu::{Card, spread};

#[derive(Clone, Copy, Debug)]
pub struct Lion {
    pub betas: [f32; 2],
    pub decay: f32,
}

#[derive(CubeType, CubeLaunch)]
struct Options {
    start: usize,
    end: usize,
    rate: f32,
    factor: f32,
    ahead: f32,
    behind: f32,
    decay: f32,
}

impl Lion {
    pub(super) fn apply_on_host(
        self,
        Step { rate, factor, .. }: Step,
        [values, first, _]: [&mut [f32]; 3],
        gradient: &[f32],
    ) {
        let Self { betas: [ahead, behind], decay } = self;
        for ((value, mean), slope) in values.iter_mut().zip(first).zip(gradient) {
            let slope = slope * factor;
            let direction = ahead * *mean + (1.0 - ahead) * slope;
            *value = *value * (1.0 - rate * decay)
                - if direction == 0.0 { 0.0 } else { rate.copysign(direction) };
            *mean = behind * *mean + (1.0 - behind) * slope;
        }
    }

    /// Changes the places `range` of the values and their first moment.
    pub(super) fn launch(
        self,
        card: &Card,
        Step { rate, factor, .. }: Step,
        [values, first, _]: [&Tensor; 3],
        gradient: &Tensor,
        range: Range<usize>,
    ) {
        let Self { betas: [ahead, behind], decay } = self;
        let (count, dim) = spread(range.len());
        let options =
            OptionsLaunch::new(range.start, range.end, rate, factor, ahead, behind, decay);
        lion::launch(card.launch(), count, dim, values.arg(), first.arg(), gradient.arg(), options);
    }
}

#[cube(launch)]
fn lion(values: &mut [f32], first: &mut [f32], gradient: &[f32], options: &Options) {
    let i = options.start + ABSOLUTE_POS;
    if i < options.end {
        let slope = gradient[i] * options.factor;
        let mean = first[i];
        let direction = options.ahead * mean + (1.0 - options.ahead) * slope;
        let signed = select(direction < 0.0, -options.rate, options.rate);
        let change = select(direction == 0.0, 0.0f32, signed);
        values[i] = values[i] * (1.0 - options.rate * options.decay) - change;
        first[i] = options.behind * mean + (1.0 - options.behind) * slope;
    }
}
