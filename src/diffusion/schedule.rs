//! How much noise each timestep has (Ho et al., 2020), and what the denoiser predicts.

use std::sync::Arc;

use super::shift::Shift;

/// What the denoiser predicts, from `signal * latents + strength * noise`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Objective {
    Epsilon,
    /// `signal * noise - strength * latents` (Salimans and Ho, 2022).
    Velocity,
    /// `noise - latents`, on a straight path between them (Liu et al., 2023).
    Flow,
}

/// Where a sampler's timesteps lie, under diffusers' names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Spacing {
    Leading,
    Trailing,
    Linspace,
}

#[derive(Clone, Debug)]
pub struct Schedule {
    /// The weight of the signal at each timestep, before any rescaling.
    pub signals: Arc<[f64]>,
    pub objective: Objective,
    /// Whether the files do not tell the objective, and nor did the user.
    pub guessed: bool,
    /// Whether the last timestep is pure noise (Lin et al., 2024).
    pub zero_snr: bool,
    /// `None` leaves it to the sampler.
    pub spacing: Option<Spacing>,
    /// What leading timesteps are raised by.
    pub offset: usize,
    /// Whether DDIM ends with no noise, and not with that of timestep 0.
    pub ends_clean: bool,
    /// How a flow's sampler shifts its levels.
    pub shift: Shift,
    /// How a flow's training shifts its draws, unless the user says.
    pub training_shift: Shift,
}

impl Schedule {
    pub const STEPS: usize = 1000;

    /// The schedule in which √β rises evenly from `first` to `last`, both given as β.
    pub fn scaled_linear(first: f64, last: f64) -> Self {
        let beta = |t: usize| {
            (first.sqrt() + (last.sqrt() - first.sqrt()) * t as f64 / (Self::STEPS - 1) as f64)
                .powi(2)
        };
        let signals = (0..Self::STEPS).scan(1.0, |left: &mut f64, t| {
            *left *= 1.0 - beta(t);
            Some(left.sqrt())
        });
        Self {
            signals: signals.collect(),
            objective: Objective::Epsilon,
            guessed: false,
            zero_snr: false,
            spacing: None,
            offset: 1,
            ends_clean: false,
            shift: Shift::BY_SIZE,
            training_shift: Shift::BY_SIZE,
        }
    }

    /// That of latent diffusion (Rombach et al., 2022).
    pub fn latent_diffusion() -> Self {
        Self::scaled_linear(0.00085, 0.012)
    }

    /// A flow whose sampler has this `shift`, or else follows the picture's size.
    pub fn flow(shift: Option<f32>) -> Self {
        let shift = shift.map_or(Shift::BY_SIZE, Shift::Fixed);
        Self { objective: Objective::Flow, shift, ..Self::latent_diffusion() }
    }

    /// The weights of the signal and of the noise in the noisy latents of `timestep`.
    pub fn mix(&self, timestep: f32) -> (f64, f64) {
        if self.objective == Objective::Flow {
            let share = f64::from(timestep) / Self::STEPS as f64;
            return (1.0 - share, share);
        }
        let first = self.signals[0];
        let last = self.signals[Self::STEPS - 1];
        let unscaled = self.signals[(timestep as usize).min(Self::STEPS - 1)];
        let signal =
            if self.zero_snr { (unscaled - last) * first / (first - last) } else { unscaled };
        (signal, (1.0 - signal * signal).sqrt())
    }

    /// The weights of the latents and of the noise in what the denoiser should predict.
    pub fn target(&self, (signal, strength): (f64, f64)) -> (f64, f64) {
        match self.objective {
            Objective::Epsilon => (0.0, 1.0),
            Objective::Velocity => (-strength, signal),
            Objective::Flow => (-1.0, 1.0),
        }
    }

    pub fn describe(&self) -> String {
        let objective = match self.objective {
            Objective::Epsilon => "noise prediction (epsilon)",
            Objective::Velocity => "v-prediction",
            Objective::Flow => "flow matching",
        };
        let end = if self.zero_snr { " with zero terminal SNR" } else { "" };
        let doubt = if self.guessed {
            ", which is a guess, as the file does not tell; --prediction sets it"
        } else {
            ""
        };
        format!("{objective}{end}{doubt}")
    }
}
