//! Prodigy (Mishchenko and Defazio, 2024), as prodigyopt has it. It finds its own step size, d.
//!
//! A step has two passes. The first gathers the gradient into the moments and measures the progress
//! made so far, from which the host revises d in f64. The second descends.

mod cpu;
mod gpu;

use std::ops::Range;

use super::buffer::{BufferState, ParamBuffer};
use super::{NAME, PARTIAL_SUMS, Step};
use crate::device::Runner;
use crate::{DType, Device, DeviceError, Tensor, pointwise};

/// The f32 that an [`Estimate`] is stored in.
const NUMBERS: usize = 8;

/// Under prodigyopt's names.
#[derive(Clone, Copy, Debug)]
pub struct Prodigy {
    pub betas: [f32; 2],
    pub beta3: Option<f32>,
    pub epsilon: f32,
    pub weight_decay: f32,
    pub decouple: bool,
    pub use_bias_correction: bool,
    pub safeguard_warmup: bool,
    pub d0: f32,
    pub d_coef: f32,
    pub growth_rate: Option<f32>,
}

/// What Prodigy knows of its step size.
#[derive(Clone, Copy)]
pub(super) struct Estimate {
    d: f64,
    /// The greatest estimate of d so far.
    d_max: f64,
    numerator: f64,
    /// The steps that have counted.
    steps: f64,
}

/// The first pass. The two moments and the gradients' weighted sum each keep the share in `betas`,
/// and take the new gradient, or its square, by the factor in `weights`.
#[derive(Clone, Copy)]
struct MomentUpdate {
    grad_scale: f32,
    weight_decay: f32,
    betas: [f32; 3],
    weights: [f32; 3],
}

/// The second pass.
#[derive(Clone, Copy)]
struct Descent {
    size: f32,
    epsilon: f32,
    weight_decay: f32,
}

impl Estimate {
    /// The one at the end of Prodigy's extra list.
    pub fn read(extra: &[f32]) -> Self {
        let numbers = extra.last_chunk::<NUMBERS>().expect("the list was made for Prodigy");
        let [d, d_max, numerator, steps] = bytemuck::cast(*numbers);
        Self { d, d_max, numerator, steps }
    }

    pub fn write(self, extra: &mut [f32]) {
        let numbers = extra.last_chunk_mut::<NUMBERS>().expect("the list was made for Prodigy");
        *numbers = bytemuck::cast([self.d, self.d_max, self.numerator, self.steps]);
    }
}

impl Prodigy {
    /// The length of the extra list for `count` values. It has the weighted sum of the gradients,
    /// the first values, and then four f64: d, its greatest estimate, that estimate's numerator, and
    /// the steps that have counted.
    pub fn extra_len(count: usize) -> usize {
        2 * count + NUMBERS
    }

    /// Where the extra list has the sums and the first values for the places `range` of `count`.
    pub fn extra_ranges(range: Range<usize>, count: usize) -> [Range<usize>; 2] {
        [range.clone(), count + range.start..count + range.end]
    }

    /// Fills an extra list of zeros, for a run that starts from `values`.
    pub fn init(self, values: &[f32], extra: &mut [f32]) {
        extra[values.len()..2 * values.len()].copy_from_slice(values);
        self.first_estimate().write(extra);
    }

    pub(super) fn first_estimate(self) -> Estimate {
        let d = f64::from(self.d0);
        Estimate { d, d_max: d, numerator: 0.0, steps: 0.0 }
    }

    /// Changes the first values, as many as the `gradient` has, their two moments and the extra list.
    /// If the lists are one part of a model's, `total` adds the other parts' measures to their own.
    pub fn apply_on_host(
        self,
        step: Step,
        lists: [&mut [f32]; 4],
        gradient: &[f32],
        total: impl FnOnce([f64; 2]) -> [f64; 2],
    ) {
        if step.learning_rate == 0.0 {
            return;
        }
        let [values, first, second, extra] = lists;
        let mut estimate = Estimate::read(extra);
        let (sums, origins) = extra.split_at_mut(values.len());
        let [values, first, second] =
            [values, first, second].map(|list| &mut list[..gradient.len()]);
        let sums = &mut sums[..gradient.len()];
        let moment_update = self.moment_update(estimate, step);
        let measures =
            cpu::update_moments(moment_update, [first, second, sums], [values, origins, gradient]);
        let descent = self.revise(&mut estimate, step, total(measures));
        estimate.write(extra);
        cpu::descend(descent, values, [first, second]);
    }

    /// The same for buffers on `device`. It waits once, to read the first pass's partial sums.
    pub(super) fn apply(
        self,
        device: &Device,
        step: Step,
        estimate: &mut Estimate,
        buffers: &mut [BufferState],
        weights: &mut [ParamBuffer],
    ) -> Result<(), DeviceError> {
        if step.learning_rate == 0.0 {
            return Ok(());
        }
        let moment_update = self.moment_update(*estimate, step);
        let mut parts = pointwise::zeros(device, &[2, PARTIAL_SUMS], DType::F32);
        for (buffer, weights) in buffers.iter_mut().zip(&*weights) {
            update_moments(moment_update, buffer, weights, &mut parts);
        }
        let parts = parts.read()?;
        let total = |parts: &[f32]| parts.iter().copied().map(f64::from).sum();
        let descent = self.revise(
            estimate,
            step,
            [total(&parts[..PARTIAL_SUMS]), total(&parts[PARTIAL_SUMS..])],
        );
        for (buffer, weights) in buffers.iter().zip(weights) {
            descend(descent, buffer, weights.values);
        }
        Ok(())
    }

    fn beta3(self) -> f32 {
        self.beta3.unwrap_or(self.betas[1].sqrt())
    }

    fn step_size(self, estimate: Estimate, step: Step) -> f64 {
        let [first_bias, second_bias] =
            self.betas.map(|beta| 1.0 - f64::from(beta).powf(estimate.steps + 1.0));
        let correction =
            if self.use_bias_correction { second_bias.sqrt() / first_bias } else { 1.0 };
        estimate.d * f64::from(step.learning_rate) * correction
    }

    fn moment_update(self, estimate: Estimate, step: Step) -> MomentUpdate {
        let d = estimate.d;
        let [beta1, beta2] = self.betas;
        let size = if self.safeguard_warmup { d } else { self.step_size(estimate, step) };
        let weights = [
            d * f64::from(1.0 - beta1),
            d * d * f64::from(1.0 - beta2),
            d / f64::from(self.d0) * size,
        ];
        MomentUpdate {
            grad_scale: step.grad_scale,
            weight_decay: if self.decouple { 0.0 } else { self.weight_decay },
            betas: [beta1, beta2, self.beta3()],
            weights: weights.map(|weight| weight as f32),
        }
    }

    /// `progress` is the gradient's product with the way back to the first values, and `length` the
    /// L1 norm of the gradients' weighted sum. While that is zero, the descent changes nothing.
    fn revise(self, estimate: &mut Estimate, step: Step, [progress, length]: [f64; 2]) -> Descent {
        if length == 0.0 {
            return Descent { size: 0.0, epsilon: 1.0, weight_decay: 0.0 };
        }
        let Estimate { d, d_max, numerator, steps } = *estimate;
        let size = self.step_size(*estimate, step);
        let d0 = f64::from(self.d0);
        let numerator = f64::from(self.beta3()) * numerator + d / d0 * size * progress;
        let latest = f64::from(self.d_coef) * numerator / length;
        let d_max = d_max.max(latest);
        let d = if d == d0 { d.max(latest) } else { d };
        let d = self.growth_rate.map_or(d_max, |growth| d_max.min(d * f64::from(growth)));
        *estimate = Estimate { d, d_max, numerator, steps: steps + 1.0 };
        Descent {
            size: size as f32,
            epsilon: d as f32 * self.epsilon,
            weight_decay: if self.decouple { self.weight_decay } else { 0.0 },
        }
    }
}

/// Adds the buffer's progress and length to `parts`, [2, [`PARTIAL_SUMS`]], where only each row's
/// total counts.
fn update_moments(
    moment_update: MomentUpdate,
    buffer: &mut BufferState,
    weights: &ParamBuffer,
    parts: &mut Tensor,
) {
    let [first, second, sums, origins, _] = &mut buffer.lists;
    let fixed = [&*weights.values, &*origins, weights.gradient];
    match weights.gradient.device().run_own(NAME, 0, 9 * weights.gradient.byte_size()).runner {
        Runner::Cpu => {
            let lists =
                [first, second, sums].map(|list| bytemuck::cast_slice_mut(list.bytes_mut()));
            let fixed = fixed.map(|list| bytemuck::cast_slice(list.bytes()));
            let [progress, length] = cpu::update_moments(moment_update, lists, fixed);
            parts.update(|parts| {
                parts[0] += progress as f32;
                parts[PARTIAL_SUMS] += length as f32;
            });
        }
        Runner::Gpu(card) => {
            gpu::update_moments(card, moment_update, [first, second, sums], fixed, parts)
        }
        Runner::Burn | Runner::Idle => {}
    }
}

fn descend(descent: Descent, buffer: &BufferState, values: &mut Tensor) {
    let [first, second, ..] = &buffer.lists;
    match first.device().run_own(NAME, 0, 4 * values.byte_size()).runner {
        Runner::Cpu => values
            .update(|values| cpu::descend(descent, values, [&first.values(), &second.values()])),
        Runner::Gpu(card) => gpu::descend(card, descent, values, [first, second]),
        Runner::Burn | Runner::Idle => {}
    }
}
