//! The learning rate's schedule.

use std::f64::consts::PI;

use crate::config::{LrSchedule, ScheduleOptions};

/// Where a polynomial ends.
const MIN_RATE: f64 = 1e-7;

/// The steps over which the rate rises. By default a twentieth of the run, and at most 100.
pub fn warmup(options: &ScheduleOptions, steps: usize) -> usize {
    match (options.warmup, options.shape) {
        (Some(length), _) => steps_of(length, steps),
        (None, Some(_)) => 0,
        (None, None) => (steps / 20).min(100),
    }
}

/// A `length` below 1 is a share of the run.
fn steps_of(length: f32, steps: usize) -> usize {
    (if length < 1.0 { length * steps as f32 } else { length }) as usize
}

/// The share of the `peak` rate that `step`, counted from 1, has. With a `min_lr`, it is the share
/// of what lies above that.
pub fn share(options: &ScheduleOptions, peak: f32, step: usize, steps: usize) -> f32 {
    let rise = warmup(options, steps);
    let before = step - 1;
    let floor = f64::from(options.final_lr_ratio.unwrap_or(0.0));
    let above_floor = |share: f64| floor + (1.0 - floor) * share;
    if before < rise && options.shape == Some(LrSchedule::StableDecay) {
        return above_floor(before as f64 / rise as f64) as f32;
    }
    if before < rise {
        // transformers' first step has a rate of 0.
        return if options.shape.is_some() { before } else { step } as f32 / rise as f32;
    }
    let elapsed = before - rise;
    let progress = elapsed as f64 / (steps - rise) as f64;
    let cycles = options.cycles.unwrap_or(1) as f64;
    let period = options.period.unwrap_or(steps - rise);
    let cosine = |at: f64| 0.5 + 0.5 * (PI * at).cos();
    (match options.shape.unwrap_or(LrSchedule::Cosine) {
        LrSchedule::Constant => 1.0,
        LrSchedule::Linear => 1.0 - progress,
        LrSchedule::Cosine => cosine(progress),
        LrSchedule::Restarts => cosine((cycles * progress).fract()),
        LrSchedule::Exponential => {
            let length = options.decay_steps.unwrap_or(steps).saturating_sub(rise).max(1);
            f64::from(options.final_lr_ratio.unwrap_or(0.01))
                .powf((elapsed as f64 / length as f64).min(1.0))
        }
        LrSchedule::Polynomial => {
            let floor = (MIN_RATE / f64::from(peak)).min(1.0);
            floor + (1.0 - floor) * (1.0 - progress).powf(options.power.unwrap_or(1.0).into())
        }
        LrSchedule::Annealing => cosine(elapsed as f64 / period as f64),
        LrSchedule::WarmRestarts => {
            cosine(since_restart(elapsed, period, options.period_factor.unwrap_or(1)))
        }
        LrSchedule::CosineFloor => above_floor(cosine(cycles * progress)),
        LrSchedule::InverseSqrt => {
            let timescale = options.period.unwrap_or(if rise > 0 { rise } else { 10_000 });
            (timescale as f64 / (timescale + elapsed) as f64).sqrt()
        }
        LrSchedule::StableDecay => {
            let length = steps_of(options.cooldown.unwrap_or(0.1), steps);
            let into_decay = (before + length).saturating_sub(steps);
            above_floor(cosine(cycles * into_decay as f64 / length.max(1) as f64))
        }
        LrSchedule::Ramp => {
            let first = f64::from(options.first_lr_ratio.unwrap_or(1.0 / 3.0));
            first + (f64::from(options.final_lr_ratio.unwrap_or(1.0)) - first) * progress
        }
    }) as f32
}

/// How much of its present period has passed, where each is `factor` times the one before.
fn since_restart(mut elapsed: usize, mut period: usize, factor: usize) -> f64 {
    while factor > 1 && elapsed >= period {
        elapsed -= period;
        period *= factor;
    }
    (elapsed % period) as f64 / period as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marigolds_rate_falls_to_a_hundredth_and_stays_there() {
        let options = ScheduleOptions {
            shape: Some(LrSchedule::Exponential),
            warmup: Some(100.0),
            decay_steps: Some(25_000),
            ..Default::default()
        };
        let shares =
            [51, 101, 12_551, 25_001, 30_000].map(|step| share(&options, 3e-5, step, 30_000));
        assert_eq!(shares, [0.5, 1.0, 0.1, 0.01, 0.01]);
    }

    #[test]
    fn the_default_rate_rises_to_its_peak_then_falls_and_is_never_zero() {
        let rates: Vec<f32> =
            (1..=200).map(|step| share(&ScheduleOptions::default(), 1.0, step, 200)).collect();
        assert_eq!([rates[0], rates[9], rates[10], rates[105]], [0.1, 1.0, 1.0, 0.5]);
        assert!(rates[10..].is_sorted_by(|a, b| a > b) && rates[199] > 0.0 && rates[199] < 1e-3);
        assert_eq!(share(&ScheduleOptions::default(), 1.0, 1, 1), 1.0);
    }
}
