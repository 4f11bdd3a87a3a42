//! AdamW (Loshchilov and Hutter, 2019) with clipping, and the learning rate's schedule.

use std::f64::consts::PI;
use std::ops::Range;

use lorakiln_shaders::optimizer::AdamW;

use super::gradient::Gradient;
use crate::layers::Adapters;
use crate::random;

pub const WEIGHT_DECAY: f32 = 0.01;
pub const LARGEST_NORM: f32 = 1.0;

/// The LoRA's values, and AdamW's two moments of their gradient.
#[derive(Clone, Debug, PartialEq)]
pub struct Optimizer {
    /// Steps taken.
    pub step: usize,
    pub values: Vec<f32>,
    pub first: Vec<f32>,
    pub second: Vec<f32>,
}

/// A LoRA that changes nothing, but for DoRA's magnitudes. As in kohya's trainer, each down matrix
/// is uniform within ±1 ÷ √fan-in and each up matrix zero.
pub fn first_values(adapters: &Adapters, seed: u64) -> Vec<f32> {
    let mut values = vec![0.0; adapters.len()];
    for module in &adapters.modules {
        let generator = &mut random::generator(seed, module.layers[0].layer(), &[]);
        let bound = ((module.down.len() / module.choice.rank) as f32).sqrt().recip();
        values[module.down.clone()].copy_from_slice(&random::uniform(
            generator,
            module.down.len(),
            bound,
        ));
    }
    values
}

impl Optimizer {
    pub fn new(values: Vec<f32>) -> Self {
        Self { step: 0, first: vec![0.0; values.len()], second: vec![0.0; values.len()], values }
    }

    pub fn lists(&self) -> [&[f32]; 3] {
        [&self.values, &self.first, &self.second]
    }

    /// `rates` has the learning rate of each part of the lists.
    pub fn apply(&mut self, gradient: &Gradient, rates: &[(Range<usize>, f32)]) {
        self.step += 1;
        for (range, rate) in rates {
            let lists = [&mut self.values, &mut self.first, &mut self.second]
                .map(|list| &mut list[range.clone()]);
            adamw(self.step, *rate, gradient.norm, 1.0)
                .apply_on_host(lists, &gradient.values[range.clone()]);
        }
    }
}

/// The update for a gradient that has this `norm` once it is multiplied by `factor`.
pub fn adamw(step: usize, rate: f32, norm: f32, factor: f32) -> AdamW {
    let factor = factor * (LARGEST_NORM / (norm + 1e-6)).min(1.0);
    AdamW { rate, betas: [0.9, 0.999], epsilon: 1e-8, decay: WEIGHT_DECAY, step, factor }
}

/// The first twentieth of a run, and at most 100 steps.
pub fn warm_up(steps: usize) -> usize {
    (steps / 20).min(100)
}

/// The rate of `step`, counted from 1: a straight rise to `peak`, then half a cosine towards 0.
pub fn learning_rate(peak: f32, step: usize, steps: usize) -> f32 {
    let rise = warm_up(steps);
    if step <= rise {
        return peak * step as f32 / rise as f32;
    }
    peak * (0.5 + 0.5 * (PI * (step - 1 - rise) as f64 / (steps - rise) as f64).cos()) as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The expected values are those of `torch.optim.AdamW` after `clip_grad_norm_`.
    #[test]
    fn three_steps_match_pytorch() {
        let mut optimizer = Optimizer {
            step: 0,
            values: vec![0.5, -1.0],
            first: vec![0.0; 2],
            second: vec![0.0; 2],
        };
        for values in [[3.0, 4.0], [0.1, -0.2], [-0.3, 0.0f32]] {
            let norm = values[0].hypot(values[1]);
            optimizer.apply(
                &Gradient { loss: 0.0, values: values.into(), norm, answers: vec![] },
                &[(0..2, 0.1)],
            );
        }
        for (ours, theirs) in optimizer.values.iter().zip([0.29443, -1.17999]) {
            assert!((ours - theirs).abs() < 1e-5, "{ours} is not {theirs}");
        }
    }

    #[test]
    fn the_rate_rises_to_its_peak_then_falls_and_is_never_zero() {
        let rates: Vec<f32> = (1..=200).map(|step| learning_rate(1.0, step, 200)).collect();
        assert_eq!([rates[0], rates[9], rates[10], rates[105]], [0.1, 1.0, 1.0, 0.5]);
        assert!(rates[10..].is_sorted_by(|a, b| a > b) && rates[199] > 0.0 && rates[199] < 1e-3);
        assert_eq!(learning_rate(1.0, 1, 1), 1.0);
    }
}
