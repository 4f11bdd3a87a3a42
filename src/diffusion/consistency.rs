//! The sampler of latent consistency models.

use super::sampler::blend;
use super::schedule::{Objective, Schedule};
use crate::error::Result;

/// The levels of noise that a latent consistency model was distilled on.
pub const DISTILLED_STEPS: usize = 50;

/// A latent consistency model's sampler (Luo et al., 2023): each step leaps to a clean result, and
/// the next starts from that with fresh noise.
pub fn sample(
    schedule: &Schedule,
    steps: usize,
    mut x: Vec<f32>,
    fresh_noise: impl Fn(usize) -> Vec<f32>,
    denoise: impl Fn(Vec<f32>, f32) -> Result<Vec<f32>>,
) -> Result<Vec<f32>> {
    for step in 0..steps {
        let level = DISTILLED_STEPS - step * DISTILLED_STEPS / steps;
        let timestep = (level * Schedule::STEPS / DISTILLED_STEPS - 1) as f32;
        let (a, b) = schedule.mix(timestep);
        if step > 0 {
            x = blend((a, b), &x, &fresh_noise(step));
        }
        let to_clean =
            if schedule.objective == Objective::Velocity { (a, -b) } else { (1.0 / a, -b / a) };
        let prediction = denoise(x.clone(), timestep)?;
        let clean = blend(to_clean, &x, &prediction);
        let time = 10.0 * f64::from(timestep);
        x = blend((time / time.hypot(0.5), 0.25 / (time * time + 0.25)), &clean, &x);
    }
    Ok(x)
}
