//! The learning rate's schedule.

use std::f64::consts::PI;

use crate::config::{LrSchedule, ScheduleOptions};

/// Where a polynomial ends.
const MIN_RATE: f64 = 1e-7;

/// The steps over which the rate rises. By default a twentieth of the run, and at most 100.
pub fn warmup(options: &ScheduleOptions, steps: usize) -> usize {
    match (options.warmup, options.shape) {
        (Some(share @ ..1.0), _) => (share * steps as f32) as usize,
        (Some(count), _) => count as usize,
        (None, Some(_)) => 0,
        (None, None) => (steps / 20).min(100),
    }
}

/// The share of the `peak` rate that `step`, counted from 1, has.
pub fn share(options: &ScheduleOptions, peak: f32, step: usize, steps: usize) -> f32 {
    let rise = warmup(options, steps);
    let before = step - 1;
    if before < rise {
        // transformers' first step has a rate of 0.
        return if options.shape.is_some() { before } else { step } as f32 / rise as f32;
    }
    let progress = (before - rise) as f64 / (steps - rise) as f64;
    let cosine = |at: f64| 0.5 + 0.5 * (PI * at).cos();
    (match options.shape.unwrap_or(LrSchedule::Cosine) {
        LrSchedule::Constant => 1.0,
        LrSchedule::Linear => 1.0 - progress,
        LrSchedule::Cosine => cosine(progress),
        LrSchedule::Restarts => cosine((options.cycles.unwrap_or(1) as f64 * progress).fract()),
        LrSchedule::Exponential => {
            let length = options.decay_steps.unwrap_or(steps).saturating_sub(rise).max(1);
            f64::from(options.final_lr_ratio.unwrap_or(0.01))
                .powf(((before - rise) as f64 / length as f64).min(1.0))
        }
        LrSchedule::Polynomial => {
            let floor = (MIN_RATE / f64::from(peak)).min(1.0);
            floor + (1.0 - floor) * (1.0 - progress).powf(options.power.unwrap_or(1.0).into())
        }
    }) as f32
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
