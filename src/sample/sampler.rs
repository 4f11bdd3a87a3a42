//! Deterministic DDIM (Song et al., 2021), with the timesteps that Stable Diffusion's scheduler has.

use crate::models::Schedule;

/// Takes pure `noise` to clean latents, given a function that finds the noise at a timestep.
pub fn sample<E>(
    schedule: &Schedule,
    steps: usize,
    noise: Vec<f32>,
    mut find_noise: impl FnMut(&[f32], usize) -> Result<Vec<f32>, E>,
) -> Result<Vec<f32>, E> {
    let stride = Schedule::STEPS / steps;
    let mut latents = noise;
    for timestep in (0..steps).rev().map(|step| step * stride + 1) {
        let ((signal, noise), (next_signal, next_noise)) =
            (schedule.mix(timestep), schedule.mix(timestep.saturating_sub(stride)));
        let found = find_noise(&latents, timestep)?;
        for (value, found) in latents.iter_mut().zip(found) {
            *value = next_signal * (*value - noise * found) / signal + next_noise * found;
        }
    }
    Ok(latents)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_perfect_denoiser_leads_to_its_picture() {
        let (schedule, mut visited) = (Schedule::scaled_linear(0.00085, 0.012), Vec::new());
        let mixed = |timestep| schedule.mix(timestep).0 * 0.7 + schedule.mix(timestep).1 * -1.2;
        let latents = sample(&schedule, 4, vec![mixed(751)], |noisy, timestep| {
            visited.push(timestep);
            Ok::<_, ()>(vec![
                (noisy[0] - schedule.mix(timestep).0 * 0.7) / schedule.mix(timestep).1,
            ])
        });
        assert!((latents.unwrap()[0] - mixed(0)).abs() < 1e-5);
        assert_eq!(visited, [751, 501, 251, 1]);
    }
}
