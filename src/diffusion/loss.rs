//! The loss: what the denoiser should predict, and what an error costs. The formulas are kohya's.

use lorakiln_shaders::{Tensor, pointwise};

use super::noise::{self, Generator, Latents};
use super::sampler::blend;
use super::schedule::{Objective, Schedule};
use super::weighting;
use crate::adapters::Dropout;
use crate::config::{HuberSchedule, LossKind, LossOptions};
use crate::models::DenoiserInput;

/// Huber's loss with so small a `huber_c` is the absolute error.
const L1_HUBER_C: f64 = 1e-6;
/// For each element, a device is given its target, its weight and the stiffness.
pub const NUMBERS_PER_TARGET: usize = 3;

/// One picture's input to the denoiser, what that should predict, and how an error counts.
#[derive(Clone)]
pub struct Example {
    pub input: DenoiserInput,
    pub target: Vec<f32>,
    /// For each element. Without any, all count once.
    pub weights: Vec<f32>,
    /// With s for this, an error e costs 2e² ÷ (√(1 + s e²) + 1): its square at 0, and otherwise
    /// the pseudo-Huber loss whose `huber_c` is 1 ÷ √s.
    pub stiffness: f32,
    pub dropout: Dropout,
}

impl Example {
    /// With the plain mean squared error.
    pub fn new(input: DenoiserInput, target: Vec<f32>) -> Self {
        Self { input, target, weights: Vec::new(), stiffness: 0.0, dropout: Dropout::default() }
    }

    /// The same for `latents` under `noise`, at the input's timestep.
    pub fn noised(
        schedule: &Schedule,
        input: DenoiserInput,
        latents: &[f32],
        noise: &[f32],
    ) -> Self {
        let mix = schedule.mix(input.timestep);
        let noisy = blend(mix, latents, noise);
        Self::new(DenoiserInput { noisy, ..input }, blend(schedule.target(mix), latents, noise))
    }

    /// The example of `latents` at the input's timestep, with the noise and the loss of `options`.
    pub fn drawn(
        options: &LossOptions,
        schedule: &Schedule,
        input: DenoiserInput,
        latents: &Latents,
        generator: &dyn Generator,
    ) -> Self {
        let timestep = input.timestep;
        let mix = schedule.mix(timestep);
        let noise = noise::draw(options, timestep, latents, generator);
        let input = DenoiserInput { guidance: options.guidance, ..input };
        let mut example = Self::noised(schedule, input, &latents.values, &noise);

        if options.input_perturbation > 0.0 {
            let share = if options.random_input_perturbation {
                generator.uniform("input share")
            } else {
                1.0
            };
            let strength = mix.1 * f64::from(options.input_perturbation * share);
            let perturbation = generator.normal("input noise", noise.len());
            example.input.noisy = blend((1.0, strength), &example.input.noisy, &perturbation);
        }

        let huber_c = huber_c(options, timestep, mix);
        let (stiffness, factor) = match options.kind {
            LossKind::L2 => (0.0, 1.0),
            LossKind::L1 => (L1_HUBER_C.powi(-2), 0.5 / L1_HUBER_C),
            LossKind::Huber => (huber_c.powi(-2), 1.0),
            LossKind::SmoothL1 => (huber_c.powi(-2), huber_c.recip()),
        };
        let prior = if latents.is_regularization { options.prior_loss_weight } else { 1.0 };
        let weight = prior * (factor * timestep_weight(options, schedule, mix)) as f32;
        let channels = latents.channels();
        let mask = latents.mask.as_ref().map(|mask| weighting::of_mask(options, mask));
        let of_element =
            |place: usize| weight * mask.as_ref().map_or(1.0, |mask| mask[place / channels]);
        example.weights = (0..noise.len()).map(of_element).collect();
        example.stiffness = stiffness as f32;
        example
    }

    /// Multiplies its loss by `factor`.
    pub fn scale(&mut self, factor: f32) {
        self.weights = self.each_weight().map(|weight| factor * weight).collect();
    }

    /// The loss of a model that has learned nothing, and predicts zeros.
    pub fn loss_of_zeros(&self) -> f64 {
        self.loss(&vec![0.0; self.target.len()])
    }

    pub fn loss(&self, prediction: &[f32]) -> f64 {
        let cost = |((prediction, target), weight): ((&f32, &f32), f32)| {
            let square = f64::from(prediction - target).powi(2);
            2.0 * f64::from(weight) * square
                / ((1.0 + f64::from(self.stiffness) * square).sqrt() + 1.0)
        };
        prediction.iter().zip(&self.target).zip(self.each_weight()).map(cost).sum::<f64>()
            / prediction.len() as f64
    }

    /// What [`gradient`] needs for `scale` times the loss, with the elements put in `order`.
    pub fn packed_targets(&self, scale: f32, order: impl Fn(&[f32]) -> Vec<f32>) -> Vec<f32> {
        let slope = 2.0 * scale / self.target.len() as f32;
        let weights = Vec::from_iter(self.each_weight());
        let pairs = order(&self.target).into_iter().zip(order(&weights));
        pairs.flat_map(|(target, weight)| [target, slope * weight, self.stiffness]).collect()
    }

    fn each_weight(&self) -> impl Iterator<Item = f32> {
        self.weights.iter().copied().chain(std::iter::repeat(1.0)).take(self.target.len())
    }
}

/// The mean of the `examples`' losses, for their `predictions`.
pub fn mean(examples: &[Example], predictions: &[Vec<f32>]) -> f64 {
    let losses = examples.iter().zip(predictions).map(|(example, own)| example.loss(own));
    losses.sum::<f64>() / examples.len() as f64
}

/// The gradient of [`Example::loss`] by the `predictions`, on their device.
pub fn gradient(predictions: &Tensor, packed_targets: &Tensor) -> Tensor {
    pointwise::loss_gradient(predictions, packed_targets)
}

/// The error at which Huber's loss turns from a square into a line.
fn huber_c(options: &LossOptions, timestep: f32, (signal, strength): (f64, f64)) -> f64 {
    let huber_c = f64::from(options.huber_c);
    let scale = f64::from(options.huber_scale);
    match options.huber_schedule {
        HuberSchedule::Constant => huber_c * scale,
        HuberSchedule::Exponential => {
            scale * huber_c.powf(f64::from(timestep) / Schedule::STEPS as f64)
        }
        HuberSchedule::Snr => (1.0 - huber_c) / (1.0 + strength / signal).powi(2) + huber_c,
    }
}

fn timestep_weight(
    options: &LossOptions,
    schedule: &Schedule,
    (signal, strength): (f64, f64),
) -> f64 {
    let snr = (signal / strength).powi(2);
    let is_velocity = schedule.objective == Objective::Velocity;
    let capped = snr.min(1000.0);
    let factors = [
        options
            .min_snr
            .map(|gamma| snr.min(gamma.into()) / if is_velocity { snr + 1.0 } else { snr }),
        options.scale_v_pred_loss.then(|| capped / (capped + 1.0)),
        options.debiased.then(|| if is_velocity { capped + 1.0 } else { capped.sqrt() }.recip()),
        options.weighting.map(|kind| weighting::of_share(kind, strength)),
    ];
    factors.into_iter().flatten().product()
}
