//! The noise that a picture gets. The formulas are kohya's, but for annealed noise, which is
//! Marigold's.

use super::schedule::Schedule;
use crate::config::LossOptions;
use crate::models::Size;

/// One picture's random numbers, by what they are for.
pub trait Generator {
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

impl Latents {
    pub fn channels(&self) -> usize {
        self.values.len() / (self.cells[0] * self.cells[1])
    }
}

/// Gaussian noise, with any offset and any coarser levels.
pub fn draw(
    options: &LossOptions,
    timestep: f32,
    latents: &Latents,
    generator: &dyn Generator,
) -> Vec<f32> {
    let channels = latents.channels();
    let cells = latents.cells;
    let mut noise = generator.normal("noise", latents.values.len());

    if options.noise_offset > 0.0 {
        let strength = options.noise_offset
            * if options.random_noise_offset { generator.uniform("offset share") } else { 1.0 };
        for (channel, draw) in generator.normal("offset", channels).into_iter().enumerate() {
            let mean = latents.values[channel..].iter().step_by(channels).sum::<f32>()
                / (cells[0] * cells[1]) as f32;
            let offset = draw * (strength + options.adaptive_noise_scale * mean.abs()).max(0.0);
            noise[channel..].iter_mut().step_by(channels).for_each(|value| *value += offset);
        }
    }

    let annealed = options.annealed_noise.filter(|strength| *strength > 0.0);
    let (levels, discount) = match annealed {
        Some(strength) => (10, strength * timestep / Schedule::STEPS as f32),
        None if options.multires_iterations == 0 => return noise,
        None => (options.multires_iterations as i32, options.multires_discount),
    };
    let mut small = cells;
    for level in 0..levels {
        let ratio = f64::from(2.0 + 2.0 * generator.uniform(&format!("ratio {level}")));
        // Marigold shrinks the last level, and kohya the first.
        small = if annealed.is_some() { small } else { cells }
            .map(|side| ((side as f64 / ratio.powi(level)) as usize).max(1));
        let coarse = generator.normal(&format!("level {level}"), small[0] * small[1] * channels);
        add_upsampled(&mut noise, cells, &coarse, small, discount.powi(level));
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
fn add_upsampled(out: &mut [f32], size: Size, small: &[f32], small_size: Size, weight: f32) {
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
