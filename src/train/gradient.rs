//! One batch's gradient, with the loss scaled so that f16 neither overflows nor loses it.

use lorakiln_shaders::{DType, DeviceError};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::adapters::Trainable;
use crate::diffusion::{Example, loss};
use crate::error::{Error, ErrorKind, Result, from_device};
use crate::host_buffer::{PIECE, clear, release};
use crate::pipeline::Pipeline;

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
    const GROWTH_INTERVAL: usize = 500;
    const MAX_FACTOR: f32 = 16_777_216.0;

    /// For another try at a batch that has overflowed.
    pub fn halve(&mut self) {
        *self = Self { factor: self.factor / 2.0, calm: 0 };
    }

    pub fn after_finite_step(&mut self) {
        self.calm += 1;
        if self.calm == Self::GROWTH_INTERVAL {
            *self = Self { factor: (2.0 * self.factor).min(Self::MAX_FACTOR), calm: 0 };
        }
    }
}

/// A batch's results, all read back and found finite.
pub struct Gradient {
    pub loss: f32,
    pub norm: f32,
    pub predictions: Vec<Vec<f32>>,
}

impl Gradient {
    /// Leaves the gradient in `values`, in the order of the flat list.
    pub fn of(
        pipeline: &Pipeline,
        lora: Trainable,
        examples: &[Example],
        scale: &mut LossScale,
        values: &mut [f32],
    ) -> Result<Self> {
        Self::with_loss_scaling(pipeline, examples, scale, |factor| {
            clear(values);
            let predictions = pipeline.differentiate(lora, examples, factor, values)?;

            let unscale = |part: &mut [f32]| {
                part.iter_mut().for_each(|value| *value /= factor);
                part.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>()
            };
            // Parts of a fixed size, summed in order, give one norm on any number of threads.
            let mut squares = Vec::new();
            for piece in values.chunks_mut(PIECE) {
                squares.par_extend(piece.par_chunks_mut(1 << 16).map(unscale));
                release(piece);
            }
            Ok((predictions, squares.iter().sum::<f64>().sqrt() as f32))
        })
    }

    /// `attempt` takes the loss's scale, and gives the predictions and the gradient's norm.
    /// A batch that overflows f16 is done again at half the scale, so that none is ever skipped.
    pub fn with_loss_scaling(
        pipeline: &Pipeline,
        examples: &[Example],
        scale: &mut LossScale,
        mut attempt: impl FnMut(f32) -> Result<(Vec<Vec<f32>>, f32), DeviceError>,
    ) -> Result<Self> {
        let scaled = pipeline.executor.types.activations == DType::F16;
        loop {
            let factor = if scaled { scale.factor } else { 1.0 };
            let (predictions, norm) = attempt(factor).map_err(from_device)?;
            let loss = loss::mean(examples, &predictions) as f32;
            if loss.is_finite() && norm.is_finite() {
                if scaled {
                    scale.after_finite_step();
                }
                return Ok(Self { loss, norm, predictions });
            }
            if !loss.is_finite() || factor <= 1.0 {
                return Err(not_finite(if loss.is_finite() { "gradient" } else { "loss" }, scaled));
            }
            scale.halve();
        }
    }
}

pub fn not_finite(what: &str, is_in_f16: bool) -> Error {
    let remedy = match is_in_f16 {
        true => "lower --lr, or use --precision f32",
        false => "lower --lr, or check that the model is not damaged",
    };
    Error::new(ErrorKind::Unsound, format!("the {what} is not finite"), remedy)
}
