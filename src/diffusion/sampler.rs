//! The samplers: DDIM (Song et al., 2021), Euler and its ancestral form (Karras et al., 2022), and
//! DPM++ 2M (Lu et al., 2022). They visit the timesteps that diffusers' do, with or without Karras's sigmas.
//!
//! All work on the latents as the denoiser sees them: `signal * picture + strength * noise`.

use super::schedule::{Objective, Schedule, Spacing};
use crate::config::Sampler;

/// Karras's sigmas are evenly spaced in this root.
const RHO: f64 = 7.0;

/// The weights of the picture and of the noise.
type Mix = (f64, f64);

struct Step {
    timestep: f32,
    from: Mix,
    to: Mix,
}

/// A way from noise to a picture.
pub struct Trajectory<'a> {
    schedule: &'a Schedule,
    sampler: Sampler,
    steps: Vec<Step>,
    /// What the starting noise is multiplied by.
    start: f64,
}

impl<'a> Trajectory<'a> {
    /// A flow takes the number of its picture's `patches` into account.
    pub fn new(schedule: &'a Schedule, sampler: Sampler, count: usize, patches: usize) -> Self {
        let is_karras = sampler.is_karras();
        let sampler = sampler.method();
        let default = if sampler == Sampler::Ddim { Spacing::Leading } else { Spacing::Linspace };
        let spacing = match schedule.spacing.unwrap_or(default) {
            // With zero terminal SNR, only the last timestep is pure noise.
            Spacing::Leading if schedule.zero_snr => Spacing::Trailing,
            spacing => spacing,
        };
        let is_flow = schedule.objective == Objective::Flow;
        let timestep = |index: usize| match is_flow {
            true => {
                Schedule::STEPS as f64
                    * schedule.shift.apply(1.0 - index as f64 / count as f64, patches, count)
            }
            false => timestep(schedule, sampler, spacing, count - 1 - index, count),
        };
        let level = |timestep: f64| {
            if is_flow || sampler == Sampler::Ddim {
                schedule.mix(timestep as f32)
            } else {
                mix(sigma(schedule, timestep))
            }
        };

        let step = |index: usize| {
            let to = match (sampler, timestep(index) - (Schedule::STEPS / count) as f64) {
                (Sampler::Ddim, next) if next >= 0.0 || !schedule.ends_clean => {
                    level(next.max(0.0))
                }
                (Sampler::Ddim, _) => (1.0, 0.0),
                _ if index + 1 == count => (1.0, 0.0),
                _ => level(timestep(index + 1)),
            };
            Step { timestep: timestep(index) as f32, from: level(timestep(index)), to }
        };
        let steps = match sampler {
            _ if !is_karras => (0..count).map(step).collect(),
            Sampler::DpmPp2M => karras_steps(
                schedule,
                [(Schedule::STEPS - 1) as f64, 0.0],
                count,
                f64::round_ties_even,
            ),
            _ => karras_steps(schedule, [timestep(0), timestep(count - 1)], count, |exact| exact),
        };

        // Euler's noise has the deviation of the first level's noise alone, unless that is a leading one.
        let is_euler = matches!(sampler, Sampler::Euler | Sampler::EulerAncestral);
        let start = if is_euler && spacing != Spacing::Leading { steps[0].from.1 } else { 1.0 };
        Self { schedule, sampler, steps, start }
    }

    /// Takes pure `noise` to clean latents. `fresh_noise` gives a step's new noise.
    pub fn follow<E>(
        &self,
        noise: &[f32],
        fresh_noise: impl Fn(usize) -> Vec<f32>,
        mut denoise: impl FnMut(Vec<f32>, f32) -> Result<Vec<f32>, E>,
    ) -> Result<Vec<f32>, E> {
        let mut x = blend((self.start, 0.0), noise, noise);
        let mut earlier: Option<(Vec<f32>, Mix)> = None;
        for (index, &Step { timestep, from: from @ (a, b), to }) in self.steps.iter().enumerate() {
            let prediction = denoise(x.clone(), timestep)?;
            let (to_picture, to_noise) = match self.schedule.objective {
                Objective::Epsilon => ((1.0 / a, -b / a), (0.0, 1.0)),
                Objective::Velocity => ((a, -b), (b, a)),
                Objective::Flow => ((1.0, -b), (1.0, a)),
            };
            let picture = blend(to_picture, &x, &prediction);
            let noise = blend(to_noise, &x, &prediction);

            x = match (self.sampler, &earlier) {
                (Sampler::EulerAncestral, _) => {
                    let kept = (to.1 / to.0) / (b / a);
                    let noise =
                        blend((kept, (1.0 - kept * kept).sqrt()), &noise, &fresh_noise(index));
                    blend(to, &picture, &noise)
                }
                (Sampler::DpmPp2M, Some((before, level))) if to.1 > 0.0 && *level != from => {
                    let log_snr = |(signal, strength): Mix| (signal / strength).ln();
                    let extrapolation =
                        0.5 * (log_snr(to) - log_snr(from)) / (log_snr(from) - log_snr(*level));
                    let picture = blend((1.0 + extrapolation, -extrapolation), &picture, before);
                    blend((to.0 - to.1 * a / b, to.1 / b), &picture, &x)
                }
                _ => blend(to, &picture, &noise),
            };
            earlier = Some((picture, from));
        }
        Ok(x)
    }
}

/// The timestep at `place`, counted from the cleanest of `count`.
fn timestep(
    schedule: &Schedule,
    sampler: Sampler,
    spacing: Spacing,
    place: usize,
    count: usize,
) -> f64 {
    let all = Schedule::STEPS;
    // DPM++ lays out one timestep more, and drops the cleanest.
    let (point, points) =
        if sampler == Sampler::DpmPp2M { (place + 1, count + 1) } else { (place, count) };
    match spacing {
        Spacing::Leading => (point * (all / points) + schedule.offset).min(all - 1) as f64,
        Spacing::Trailing => {
            (all as f64 - (count - 1 - place) as f64 * (all as f64 / count as f64))
                .round_ties_even()
                - 1.0
        }
        // A single step starts from pure noise.
        Spacing::Linspace if points == 1 => (all - 1) as f64,
        Spacing::Linspace => {
            let exact = point as f64 * ((all - 1) as f64 / (points - 1) as f64);
            if matches!(sampler, Sampler::Ddim | Sampler::DpmPp2M) {
                exact.round_ties_even()
            } else {
                exact
            }
        }
    }
}

/// Steps from the sigma of one timestep to that of another, and then to the picture.
fn karras_steps(
    schedule: &Schedule,
    ends: [f64; 2],
    count: usize,
    round: fn(f64) -> f64,
) -> Vec<Step> {
    let [first, last] = ends.map(|timestep| sigma(schedule, timestep).powf(RHO.recip()));
    let at = |index: usize| {
        (first + (last - first) * index as f64 / (count - 1).max(1) as f64).powf(RHO)
    };
    let logs =
        Vec::from_iter((0..Schedule::STEPS).map(|timestep| sigma(schedule, timestep as f64).ln()));
    let timestep = |sigma: f64| {
        let above = logs.partition_point(|log| *log <= sigma.ln()).clamp(1, logs.len() - 1);
        let share = (sigma.ln() - logs[above - 1]) / (logs[above] - logs[above - 1]);
        (above - 1) as f64 + share.clamp(0.0, 1.0)
    };
    let step = |index: usize| Step {
        timestep: round(timestep(at(index))) as f32,
        from: mix(at(index)),
        to: mix(if index + 1 == count { 0.0 } else { at(index + 1) }),
    };
    (0..count).map(step).collect()
}

/// The ratio of noise to signal. It is interpolated at a timestep that is not whole.
fn sigma(schedule: &Schedule, timestep: f64) -> f64 {
    let ratio = |timestep: f64| {
        let (signal, strength) = schedule.mix(timestep as f32);
        // Pure noise has no finite ratio.
        strength / if signal > 0.0 { signal } else { 2f64.powi(-12) }
    };
    ratio(timestep.floor()) * (1.0 - timestep.fract()) + ratio(timestep.ceil()) * timestep.fract()
}

fn mix(sigma: f64) -> Mix {
    (1.0 / sigma.hypot(1.0), sigma / sigma.hypot(1.0))
}

pub fn blend((a, b): Mix, x: &[f32], y: &[f32]) -> Vec<f32> {
    x.iter().zip(y).map(|(x, y)| (a * f64::from(*x) + b * f64::from(*y)) as f32).collect()
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;
    use crate::testing::distance;

    #[derive(Deserialize)]
    struct Case {
        sampler: Sampler,
        objective: String,
        zero_snr: bool,
        spacing: Option<Spacing>,
        steps: usize,
        end: Vec<f32>,
    }

    /// `scripts/reference/samplers.py` ran diffusers' schedulers with the same toy denoiser and noise.
    #[test]
    fn every_sampler_ends_where_diffusers_does() {
        let cases: Vec<Case> =
            serde_json::from_str(include_str!("../../tests/fixtures/samplers.json")).unwrap();
        assert!(cases.len() > 40);
        for Case { sampler, objective, zero_snr, spacing, steps, end } in cases {
            let schedule = match objective.as_str() {
                "flow" => Schedule::flow(None),
                "epsilon" => Schedule { spacing, ..Schedule::latent_diffusion() },
                _ => Schedule {
                    objective: Objective::Velocity,
                    zero_snr,
                    spacing,
                    ..Schedule::latent_diffusion()
                },
            };
            let fresh_noise =
                |step: usize| [1.0, 2.0, 3.0].map(|i| (i * (step + 1) as f32).sin()).into();
            let denoise = |x: Vec<f32>, timestep: f32| {
                Ok::<_, ()>(x.iter().map(|x| 0.8 * (x + timestep / 500.0).sin()).collect())
            };
            let ours = Trajectory::new(&schedule, sampler, steps, 1024)
                .follow(&[0.7, -1.2, 0.1], fresh_noise, denoise)
                .unwrap();
            assert!(
                distance(&ours, &end) < 2e-4,
                "{sampler:?} {objective} {zero_snr} {spacing:?} {steps}: {ours:?} is not {end:?}"
            );
        }
    }

    #[test]
    fn any_number_of_steps_ends_in_finite_latents() {
        for sampler in [
            Sampler::Ddim,
            Sampler::Euler,
            Sampler::EulerAncestral,
            Sampler::DpmPp2M,
            Sampler::EulerAncestralKarras,
            Sampler::DpmPp2MKarras,
        ] {
            for (steps, spacing) in [1, 2, 999, 1000].into_iter().flat_map(|steps| {
                [Spacing::Leading, Spacing::Trailing, Spacing::Linspace]
                    .map(|spacing| (steps, Some(spacing)))
            }) {
                let schedule = Schedule { spacing, ..Schedule::latent_diffusion() };
                let end = Trajectory::new(&schedule, sampler, steps, 0).follow(
                    &[0.5],
                    |_| vec![0.1],
                    |x, _| Ok::<_, ()>(x),
                );
                assert!(end.unwrap()[0].is_finite(), "{sampler:?} {spacing:?} {steps}");
            }
        }
    }
}
