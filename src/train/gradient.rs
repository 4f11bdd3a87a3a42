//! The objective, and one batch's sound gradient.

use lorakiln_shaders::DType;
use serde::{Deserialize, Serialize};

use crate::error::{Error, ErrorKind, Result, from_device};
use crate::memory::Lora;
use crate::models::Schedule;
use crate::pipeline::Question;
use crate::pipeline::passes::{Example, Passes};
use crate::sample::blend;

/// The example of `latents` under `noise`, at the question's timestep.
pub fn example(schedule: &Schedule, question: Question, latents: &[f32], noise: &[f32]) -> Example {
    let mix = schedule.mix(question.timestep);
    Example {
        question: Question { noisy: blend(mix, latents, noise), ..question },
        target: blend(schedule.target(mix), latents, noise),
    }
}

/// What the loss is multiplied by in f16, where most gradients would otherwise round to zero.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LossScale {
    pub factor: f32,
    /// Steps since it last changed.
    calm: usize,
}

impl Default for LossScale {
    fn default() -> Self {
        Self { factor: 65_536.0, calm: 0 }
    }
}

impl LossScale {
    const CALM_STEPS: usize = 500;
    const MOST: f32 = 16_777_216.0;

    fn after_sound_step(&mut self) {
        self.calm += 1;
        if self.calm == Self::CALM_STEPS {
            *self = Self { factor: (2.0 * self.factor).min(Self::MOST), calm: 0 };
        }
    }
}

/// A batch's results, all read back and found finite.
pub struct Gradient {
    pub loss: f32,
    /// In the order of the LoRA's values.
    pub values: Vec<f32>,
    pub norm: f32,
    pub answers: Vec<Vec<f32>>,
}

impl Gradient {
    /// A batch that overflows f16 is done again at half the scale, so that none is ever skipped.
    pub fn of(
        passes: &Passes,
        lora: Lora,
        examples: &[Example],
        scale: &mut LossScale,
    ) -> Result<Self> {
        let scaled = passes.executor.types.activations == DType::F16;
        loop {
            let factor = if scaled { scale.factor } else { 1.0 };
            let mut values = vec![0.0; lora.values.len()];
            let answers =
                passes.differentiate(lora, examples, factor, &mut values).map_err(from_device)?;
            values.iter_mut().for_each(|value| *value /= factor);
            let norm = sum_of_squares(values.iter().copied()).sqrt() as f32;
            let error = |(example, answer): (&Example, &Vec<f32>)| {
                sum_of_squares(
                    answer.iter().zip(&example.target).map(|(answer, target)| answer - target),
                ) / answer.len() as f64
            };
            let loss = (examples.iter().zip(&answers).map(error).sum::<f64>()
                / examples.len() as f64) as f32;
            if loss.is_finite() && norm.is_finite() {
                if scaled {
                    scale.after_sound_step();
                }
                return Ok(Self { loss, values, norm, answers });
            }
            if !loss.is_finite() || factor <= 1.0 {
                let what = if loss.is_finite() { "gradient" } else { "loss" };
                let remedy = if scaled {
                    "lower --lr, or use --precision f32"
                } else {
                    "lower --lr, or check that the model is not damaged"
                };
                return Err(Error::new(
                    ErrorKind::Unsound,
                    format!("the {what} is not finite"),
                    remedy,
                ));
            }
            *scale = LossScale { factor: factor / 2.0, calm: 0 };
        }
    }
}

fn sum_of_squares(values: impl Iterator<Item = f32>) -> f64 {
    values.map(|value| f64::from(value).powi(2)).sum()
}
