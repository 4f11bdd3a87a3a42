//! The timestep at which a picture is trained.

use std::f64::consts::FRAC_PI_2;

use rand::RngExt;
use rand::rngs::ChaCha8Rng;
use rand_distr::StandardNormal;

use super::schedule::{Objective, Schedule};
use crate::config::{Timesteps, TrainConfig};

/// A whole timestep, or for a flow any from 0 to 1000, which may depend on the picture's `patches`.
pub fn draw(
    schedule: &Schedule,
    config: &TrainConfig,
    patches: usize,
    generator: &mut ChaCha8Rng,
) -> f32 {
    let flow = &config.flow;
    let [first, end] = config.loss.timesteps;
    if schedule.objective != Objective::Flow {
        return generator.random_range(first as u32..end as u32) as f32;
    }
    let all = Schedule::STEPS as f64;
    let uniform: f64 = generator.random();
    let normal: f64 = generator.sample(StandardNormal);
    let scale =
        f64::from(flow.scale.unwrap_or(if flow.timesteps == Timesteps::Mode { 1.29 } else { 1.0 }));
    let sigmoid = 1.0 / (1.0 + (-f64::from(flow.mean) - scale * normal).exp());
    let level = |place: f64| 1.0 - (all * place).floor().clamp(0.0, all - 1.0) / all;
    let share = match flow.timesteps {
        Timesteps::Sigmoid => sigmoid,
        Timesteps::Uniform => uniform,
        Timesteps::Discrete => level(uniform),
        Timesteps::LogitNormal => level(sigmoid),
        Timesteps::Mode => {
            level(1.0 - uniform - scale * ((FRAC_PI_2 * uniform).cos().powi(2) - 1.0 + uniform))
        }
    };
    (all * Schedule::shifted(share, flow.shift, patches)) as f32
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::FlowOptions;

    /// The expected quartiles follow from each formula: the sigmoid's from ±0.6745, then the shift.
    #[test]
    fn each_sampler_has_the_quartiles_of_its_formula() {
        for (timesteps, shift, patches, mean, expected) in [
            (Timesteps::Sigmoid, Some(1.0), 0, 0.0, [337.5, 500.0, 662.5]),
            (Timesteps::Sigmoid, Some(3.0), 0, 0.0, [604.5, 750.0, 854.8]),
            (Timesteps::Sigmoid, None, 4096, 0.0, [616.7, 759.5, 861.1]),
            (Timesteps::Uniform, None, 1024, 0.0, [384.9, 652.5, 849.2]),
            (Timesteps::Discrete, Some(3.0), 0, 0.0, [500.0, 750.0, 900.0]),
            (Timesteps::LogitNormal, Some(1.0), 0, 1.0, [157.8, 268.9, 419.3]),
            (Timesteps::Mode, Some(1.0), 0, 0.0, [383.6, 500.0, 616.4]),
        ] {
            let flow = FlowOptions { timesteps, shift, mean, scale: None };
            let generator = &mut crate::random::generator(0, "", &[]);
            let schedule = Schedule::flow(None);
            let config = TrainConfig { flow: flow.clone(), ..TrainConfig::new("", "", "") };
            let mut draws: Vec<_> =
                (0..20_000).map(|_| draw(&schedule, &config, patches, generator)).collect();
            draws.sort_by(f32::total_cmp);
            let quartiles = [5000, 10_000, 15_000].map(|place| draws[place]);
            assert!(
                quartiles
                    .iter()
                    .zip(expected)
                    .all(|(ours, expected)| (ours - expected).abs() < 10.0),
                "{flow:?}: {quartiles:?}"
            );
            assert!(draws[0] >= 0.0 && draws[19_999] <= 1000.0);
        }
    }
}
