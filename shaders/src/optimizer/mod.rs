//! AdamW (Loshchilov and Hutter, 2019) and a gradient's norm, for lists of f32 that stay on a device.
//! The twin also serves lists on the host, so that where they live changes only rounding.

mod gpu;

use std::ops::Range;

use rayon::prelude::*;

use crate::Tensor;
use crate::device::Engine;

/// The partial sums that [`add_squares`] keeps.
pub const PARTS: usize = 1024;

/// One step.
#[derive(Clone, Copy, Debug)]
pub struct AdamW {
    pub rate: f32,
    pub betas: [f32; 2],
    pub epsilon: f32,
    pub decay: f32,
    /// Counted from 1.
    pub step: usize,
    /// What the gradient is multiplied by first.
    pub factor: f32,
}

impl AdamW {
    /// A step that changes nothing, for rehearsals.
    pub const IDLE: Self =
        Self { rate: 0.0, betas: [0.0; 2], epsilon: 1.0, decay: 0.0, step: 1, factor: 0.0 };

    /// Changes the places `range` of the values and their two moments.
    pub fn apply(self, lists: [&mut Tensor; 3], gradient: &Tensor, range: Range<usize>) {
        assert!(
            lists.iter().all(|list| list.count() == gradient.count() && range.end <= list.count())
        );
        match gradient.device().run("the optimizer", 0, 28 * range.len()).engine {
            Engine::Cpu => self.apply_on_host(
                lists.map(|list| &mut bytemuck::cast_slice_mut(list.bytes_mut())[range.clone()]),
                &gradient.values()[range],
            ),
            Engine::Gpu(card) => gpu::apply(card, self, lists.map(|list| &*list), gradient, range),
            Engine::Idle => {}
        }
    }

    pub fn apply_on_host(self, [values, first, second]: [&mut [f32]; 3], gradient: &[f32]) {
        let (Self { rate, betas, epsilon, decay, factor, .. }, biases) = (self, self.biases());
        let all = (values, first, second, gradient).into_par_iter().with_min_len(1 << 14);
        all.for_each(|(value, first, second, slope)| {
            let slope = slope * factor;
            *first = betas[0] * *first + (1.0 - betas[0]) * slope;
            *second = betas[1] * *second + (1.0 - betas[1]) * slope * slope;
            *value = *value * (1.0 - rate * decay)
                - rate * (*first / biases[0]) / ((*second / biases[1]).sqrt() + epsilon);
        });
    }

    fn biases(self) -> [f32; 2] {
        self.betas.map(|beta| (1.0 - f64::from(beta).powf(self.step as f64)) as f32)
    }
}

/// Adds the squares of `factor * x` to `sums`, [[`PARTS`]], whose total is all that counts.
pub fn add_squares(x: &Tensor, factor: f32, sums: &mut Tensor) {
    assert_eq!(sums.count(), PARTS);
    match x.device().run("the optimizer", 0, x.byte_size()).engine {
        Engine::Cpu => sums.update(|sums| {
            sums[0] += x.values().iter().map(|x| f64::from(factor * x).powi(2)).sum::<f64>() as f32
        }),
        Engine::Gpu(card) => gpu::add_squares(card, x, factor, sums),
        Engine::Idle => {}
    }
}
