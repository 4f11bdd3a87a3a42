//! The timestep at which a picture is trained.

use std::convert::identity;
use std::f64::consts::FRAC_PI_2;
use std::iter::repeat_with;

use rand::RngExt;
use rand::rngs::ChaCha8Rng;
use rand_distr::StandardNormal;

use super::schedule::{Objective, Schedule};
use super::shift::Shift;
use crate::config::{FlowOptions, TimestepBias, TimestepRange, Timesteps, TrainConfig};

/// ai-toolkit divides 750 log-normal draws of this deviation by their largest, which is about this.
const LOGNORMAL: (f64, f64) = (0.333, 2.85);
/// How often a draw may miss its range, before one is squeezed into it.
const MAX_REDRAWS: usize = 1000;
/// A line's shift is held within this logarithm, so that it stays finite for any picture.
const MAX_LOG_SHIFT: f32 = 20.0;

/// A whole timestep, or for a flow any from 0 to 1000, which may depend on the picture's `patches`.
pub fn draw(
    schedule: &Schedule,
    config: &TrainConfig,
    patches: usize,
    generator: &mut ChaCha8Rng,
) -> f32 {
    let flow = &config.flow;
    let bias = config.loss.timestep_bias;
    let [first, end] = config.loss.timesteps;
    if schedule.objective != Objective::Flow {
        return match bias {
            None => generator.random_range(first as u32..end as u32) as f32,
            Some(_) => (first + place(end - first, biased(bias, generator))) as f32,
        };
    }

    let all = Schedule::STEPS as f64;
    let squeeze = |share: f64| first as f64 / all + (end - first) as f64 / all * share;
    let shift = shift(flow, patches).map_or(schedule.training_shift, Shift::Fixed);
    let mut shifted = |before_shift: &dyn Fn(f64) -> f64| match mixed_in(flow, generator) {
        Some(share) => before_shift(share),
        None => shift.apply(before_shift(ranked(flow, bias, generator)), patches, Schedule::STEPS),
    };
    let share = match flow.range {
        TimestepRange::BeforeShift => shifted(&squeeze),
        TimestepRange::AfterShift => squeeze(shifted(&identity)),
        TimestepRange::Redraw => repeat_with(|| shifted(&identity))
            .take(MAX_REDRAWS)
            .find(|share| (squeeze(0.0)..=squeeze(1.0)).contains(share))
            .unwrap_or_else(|| squeeze(shifted(&identity))),
    };
    (all * share) as f32
}

/// The shift that the settings give to a picture of so many `patches`, if they give one.
fn shift(flow: &FlowOptions, patches: usize) -> Option<f32> {
    let patches = patches as f32;
    let on_line = flow.shift_line.map(|[[few, low], [many, high]]| {
        let logarithm = low + (high - low) * (patches - few) / (many - few);
        logarithm.clamp(-MAX_LOG_SHIFT, MAX_LOG_SHIFT).exp()
    });
    let by_root = flow.shift_root.map(|unshifted| (patches / unshifted as f32).sqrt());
    flow.shift.or(on_line).or(by_root)
}

/// The share of noise from one of the mixture's draws, if it is the turn of one.
fn mixed_in(flow: &FlowOptions, generator: &mut ChaCha8Rng) -> Option<f64> {
    flow.mixture.first()?;
    let mut rest: f32 = generator.random();
    let draw = flow.mixture.iter().find(|draw| {
        rest -= draw.chance;
        rest < 0.0
    })?;
    let normal: f64 = generator.sample(StandardNormal);
    Some(1.0 / (1.0 + (-f64::from(draw.mean) - f64::from(draw.scale) * normal).exp()))
}

/// A flow's share of noise from among the quantiles that are trained.
fn ranked(flow: &FlowOptions, bias: Option<TimestepBias>, generator: &mut ChaCha8Rng) -> f64 {
    if flow.quantiles.is_none() && bias.is_none() {
        return share(flow, generator);
    }
    let [low, high] = flow.quantiles.unwrap_or([0.0, 1.0]).map(f64::from);
    let quantile = low + (high - low) * biased(bias, generator);
    share_at(flow, quantile, generator)
}

/// A draw from 0 to 1.
fn biased(bias: Option<TimestepBias>, generator: &mut ChaCha8Rng) -> f64 {
    let uniform: f64 = generator.random();
    match bias {
        None => uniform,
        Some(TimestepBias::LowNoise) => uniform.powi(3),
        Some(TimestepBias::HighNoise) => 1.0 - uniform.powi(3),
    }
}

/// Which of `count` places a `fraction` falls in.
fn place(count: usize, fraction: f64) -> usize {
    ((count as f64 * fraction) as usize).min(count - 1)
}

/// The share of noise at a `quantile` of a thousand draws, which is how ai-toolkit finds it.
fn share_at(flow: &FlowOptions, quantile: f64, generator: &mut ChaCha8Rng) -> f64 {
    if flow.timesteps == Timesteps::Uniform {
        return quantile;
    }
    let mut shares: Vec<_> = (0..Schedule::STEPS).map(|_| share(flow, generator)).collect();
    *shares.select_nth_unstable_by(place(Schedule::STEPS, quantile), f64::total_cmp).1
}

/// A flow's share of noise, before any range or shift.
fn share(flow: &FlowOptions, generator: &mut ChaCha8Rng) -> f64 {
    let uniform: f64 = generator.random();
    let normal: f64 = generator.sample(StandardNormal);
    let scale =
        f64::from(flow.scale.unwrap_or(if flow.timesteps == Timesteps::Mode { 1.29 } else { 1.0 }));
    let sigmoid = 1.0 / (1.0 + (-f64::from(flow.mean) - scale * normal).exp());
    let levels = flow.levels.unwrap_or(Schedule::STEPS);
    let level = |fraction: f64| 1.0 - place(levels, fraction) as f64 / levels as f64;
    match flow.timesteps {
        Timesteps::Sigmoid => sigmoid,
        Timesteps::Uniform => uniform,
        Timesteps::Discrete => level(uniform),
        Timesteps::LogitNormal => level(sigmoid),
        Timesteps::Mode => {
            level(1.0 - uniform - scale * ((FRAC_PI_2 * uniform).cos().powi(2) - 1.0 + uniform))
        }
        Timesteps::LognormalBlend if uniform < 0.25 => 4.0 * uniform,
        Timesteps::LognormalBlend => (1.0 - (LOGNORMAL.0 * normal).exp() / LOGNORMAL.1).max(0.0),
        Timesteps::InvertedParabola => under_parabola(0.5 + f64::from(flow.mean), scale, generator),
    }
}

/// By rejection. The `peak` lies between 0 and 1, so that some draw is taken.
fn under_parabola(peak: f64, steepness: f64, generator: &mut ChaCha8Rng) -> f64 {
    loop {
        let [share, height]: [f64; 2] = generator.random();
        if 2.0 * height < 2.0 - steepness * (share - peak).powi(2) {
            return share;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The least, the three quartiles and the greatest of many draws.
    fn quartiles(schedule: &Schedule, config: &TrainConfig, patches: usize) -> [f32; 5] {
        let is_ranked = config.flow.quantiles.is_some();
        let quarter = if is_ranked { 125 } else { 5000 };
        let generator = &mut crate::random::generator(0, "", &[]);
        let mut draws: Vec<_> =
            (0..=4 * quarter).map(|_| draw(schedule, config, patches, generator)).collect();
        draws.sort_by(f32::total_cmp);
        [0, 1, 2, 3, 4].map(|place| draws[place * quarter])
    }

    fn are_near(ours: &[f32], expected: &[f32], tolerance: f32) -> bool {
        ours.iter().zip(expected).all(|(ours, expected)| (ours - expected).abs() < tolerance)
    }

    /// The expected quartiles follow from each formula: the sigmoid's from ±0.6745, then the shift.
    /// The blend's were drawn as ai-toolkit draws them.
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
            (Timesteps::LognormalBlend, Some(1.0), 0, 0.0, [506.6, 635.8, 727.2]),
        ] {
            let flow = FlowOptions { timesteps, shift, mean, ..FlowOptions::default() };
            let config = TrainConfig { flow: flow.clone(), ..TrainConfig::new("", "", "") };
            let ours = quartiles(&Schedule::flow(None), &config, patches);
            assert!(are_near(&ours[1..4], &expected, 10.0), "{flow:?}: {ours:?}");
            assert!(ours[0] >= 0.0 && ours[4] <= 1000.0);
        }
    }

    #[test]
    fn a_range_a_bias_and_levels_narrow_the_draw() {
        let with = |settings: &str| {
            let mut config = TrainConfig::new("", "", "");
            config.flow.shift = Some(1.0);
            settings.split(' ').for_each(|setting| config.set(setting).unwrap());
            config
        };
        let flow = Schedule::flow(None);
        let discrete = Schedule::latent_diffusion();
        let high = "loss.timestep_bias=high-noise loss.timesteps=[200,1000]";
        for (schedule, settings, expected) in [
            (&discrete, high, [200.0, 662.5, 900.0, 987.5, 999.0]),
            (&flow, &format!("{high} flow.timesteps=uniform"), [200.0, 662.5, 900.0, 987.5, 1e3]),
            (&discrete, "loss.timestep_bias=low-noise", [0.0, 15.6, 125.0, 421.9, 999.0]),
            (&flow, "flow.timesteps=discrete flow.levels=1", [1000.0; 5]),
            (&flow, "flow.timesteps=discrete flow.levels=3", [333.3, 333.3, 666.7, 1e3, 1e3]),
        ] {
            let ours = quartiles(schedule, &with(settings), 0);
            assert!(are_near(&ours, &expected, 10.0), "{settings}: {ours:?}");
        }

        // The sigmoid's quantiles at 0.625, 0.75 and 0.875.
        let ours = quartiles(&flow, &with("flow.quantiles=[0.5,1]"), 0);
        assert!(are_near(&ours[..4], &[490.0, 579.0, 662.5, 759.6], 25.0), "{ours:?}");
    }
}
