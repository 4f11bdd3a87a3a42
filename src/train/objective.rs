//! The noise that a picture gets, and how its error counts. The formulas are kohya's, but for
//! annealed noise, which is Marigold's.

use std::f64::consts::PI;

use crate::config::{KneeSchedule, LossKind, LossOptions, Weighting};
use crate::data::Size;
use crate::models::{Objective, Schedule};
use crate::pipeline::Question;
use crate::pipeline::passes::Example;
use crate::sample::blend;

/// Huber's loss with a knee this small is the absolute error.
const SHARP_KNEE: f64 = 1e-6;

/// One picture's random numbers, by what they are for.
pub trait Dice {
    fn normal(&self, purpose: &str, count: usize) -> Vec<f32>;
    /// From 0 up to 1.
    fn uniform(&self, purpose: &str) -> f32;
}

pub struct Latents {
    /// [h, w, C]
    pub values: Vec<f32>,
    pub cells: Size,
    /// The weight of each cell's loss, if it is masked.
    pub mask: Option<Vec<f32>>,
    pub is_regularization: bool,
}

/// The example of `latents` at the question's timestep.
pub fn example(
    options: &LossOptions,
    schedule: &Schedule,
    question: Question,
    latents: &Latents,
    dice: &dyn Dice,
) -> Example {
    let (noise, mix) =
        (noise(options, question.timestep, latents, dice), schedule.mix(question.timestep));
    let mut noisy = blend(mix, &latents.values, &noise);
    if options.input_noise > 0.0 {
        let strength = options.input_noise
            * if options.random_input_noise { dice.uniform("input share") } else { 1.0 };
        noisy = blend(
            (1.0, mix.1 * f64::from(strength)),
            &noisy,
            &dice.normal("input noise", noise.len()),
        );
    }
    let knee = knee(options, question.timestep, mix);
    let (stiffness, factor) = match options.kind {
        LossKind::L2 => (0.0, 1.0),
        LossKind::L1 => (SHARP_KNEE.powi(-2), 0.5 / SHARP_KNEE),
        LossKind::Huber => (knee.powi(-2), 1.0),
        LossKind::SmoothL1 => (knee.powi(-2), knee.recip()),
    };
    let prior = if latents.is_regularization { options.prior_weight } else { 1.0 };
    let (weight, channels) =
        (prior * (factor * weight(options, schedule, mix)) as f32, latents.channels());
    let of_element =
        |place: usize| weight * latents.mask.as_ref().map_or(1.0, |mask| mask[place / channels]);
    Example {
        question: Question { noisy, guidance: options.guidance, ..question },
        target: blend(schedule.target(mix), &latents.values, &noise),
        weights: (0..noise.len()).map(of_element).collect(),
        stiffness: stiffness as f32,
        dropout: Default::default(),
    }
}

impl Latents {
    fn channels(&self) -> usize {
        self.values.len() / (self.cells[0] * self.cells[1])
    }
}

fn noise(options: &LossOptions, timestep: f32, latents: &Latents, dice: &dyn Dice) -> Vec<f32> {
    let (channels, cells) = (latents.channels(), latents.cells);
    let mut noise = dice.normal("noise", latents.values.len());
    if options.noise_offset > 0.0 {
        let strength = options.noise_offset
            * if options.random_offset { dice.uniform("offset share") } else { 1.0 };
        for (channel, draw) in dice.normal("offset", channels).into_iter().enumerate() {
            let mean = latents.values[channel..].iter().step_by(channels).sum::<f32>()
                / (cells[0] * cells[1]) as f32;
            let offset = draw * (strength + options.adaptive_offset * mean.abs()).max(0.0);
            noise[channel..].iter_mut().step_by(channels).for_each(|value| *value += offset);
        }
    }
    let annealed = options.annealed_noise.filter(|strength| *strength > 0.0);
    let (levels, discount) = match annealed {
        Some(strength) => (10, strength * timestep / Schedule::STEPS as f32),
        None if options.multires_levels == 0 => return noise,
        None => (options.multires_levels as i32, options.multires_discount),
    };
    let mut small = cells;
    for level in 0..levels {
        let ratio = f64::from(2.0 + 2.0 * dice.uniform(&format!("ratio {level}")));
        // Marigold shrinks the last level, and kohya the first.
        small = if annealed.is_some() { small } else { cells }
            .map(|side| ((side as f64 / ratio.powi(level)) as usize).max(1));
        let coarse = dice.normal(&format!("level {level}"), small[0] * small[1] * channels);
        add_enlarged(&mut noise, cells, &coarse, small, discount.powi(level));
        if small.contains(&1) {
            break;
        }
    }
    // Each picture has its own deviation, so that the batch that it is in changes nothing.
    let mean = noise.iter().map(|value| f64::from(*value)).sum::<f64>() / noise.len() as f64;
    let squares: f64 = noise.iter().map(|value| (f64::from(*value) - mean).powi(2)).sum();
    let deviation = (squares / (noise.len() - 1) as f64).sqrt() as f32;
    noise.iter().map(|value| value / deviation).collect()
}

/// Bilinearly, with the corners not aligned.
fn add_enlarged(out: &mut [f32], size: Size, small: &[f32], small_size: Size, weight: f32) {
    let channels = out.len() / (size[0] * size[1]);
    let sources = |axis: usize, place: usize| {
        let at =
            ((place as f32 + 0.5) * small_size[axis] as f32 / size[axis] as f32 - 0.5).max(0.0);
        [(at as usize, 1.0 - at.fract()), ((at as usize + 1).min(small_size[axis] - 1), at.fract())]
    };
    for (cell, out) in out.chunks_mut(channels).enumerate() {
        for (row, down) in sources(0, cell / size[1]) {
            for (column, across) in sources(1, cell % size[1]) {
                let source = &small[(row * small_size[1] + column) * channels..];
                out.iter_mut()
                    .zip(source)
                    .for_each(|(out, value)| *out += weight * down * across * value);
            }
        }
    }
}

fn knee(options: &LossOptions, timestep: f32, (signal, strength): (f64, f64)) -> f64 {
    let [knee, scale] = [options.knee, options.knee_scale].map(f64::from);
    match options.knee_schedule {
        KneeSchedule::Constant => knee * scale,
        KneeSchedule::Exponential => {
            scale * knee.powf(f64::from(timestep) / Schedule::STEPS as f64)
        }
        KneeSchedule::Snr => (1.0 - knee) / (1.0 + strength / signal).powi(2) + knee,
    }
}

/// The weight of a timestep's loss.
fn weight(options: &LossOptions, schedule: &Schedule, (signal, strength): (f64, f64)) -> f64 {
    let (snr, is_velocity) =
        ((signal / strength).powi(2), schedule.objective == Objective::Velocity);
    let capped = snr.min(1000.0);
    let factors = [
        options
            .min_snr
            .map(|most| snr.min(most.into()) / if is_velocity { snr + 1.0 } else { snr }),
        options.v_like_noise.then(|| capped / (capped + 1.0)),
        options.debiased.then(|| if is_velocity { capped + 1.0 } else { capped.sqrt() }.recip()),
        options.weighting.map(|weighting| match weighting {
            // Drawn freely, the share of noise may be far below the schedule's first level.
            Weighting::SigmaSqrt => strength.max(1e-3).powi(-2),
            Weighting::Cosmap => 2.0 / (PI * (1.0 - 2.0 * strength + 2.0 * strength * strength)),
        }),
    ];
    factors.into_iter().flatten().product()
}
