//! The settings that say how timesteps are sampled in flow matching.

use serde::{Deserialize, Serialize};

use super::{check_positive, check_range, refuse_for, word};
use crate::error::Result;

/// The default is a sigmoid of a normal draw, shifted to suit each picture's size.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct FlowOptions {
    /// How the share of noise is drawn, before it is shifted.
    pub timesteps: Timesteps,
    /// Moves it towards pure noise; 1 leaves it. `None` follows the picture's size.
    pub shift: Option<f32>,
    /// The deviation of the normal draw, 1 by default; for [`Timesteps::Mode`] its scale, 1.29.
    pub scale: Option<f32>,
    /// The mean of the normal draw.
    pub mean: f32,
    /// The number of levels of the draws that keep to levels. `None` is 1,000.
    pub levels: Option<usize>,
    /// Trains only this part of the draws, ranked from 0 for the least noise to 1 for the most.
    pub quantiles: Option<[f32; 2]>,
}

/// How the share of noise is drawn. `Discrete`, `LogitNormal` and `Mode` keep to levels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Timesteps {
    /// The sigmoid of a normal draw.
    #[default]
    Sigmoid,
    /// Evenly.
    Uniform,
    /// Each level as often as the others.
    Discrete,
    /// The level's number, counted from pure noise, by the sigmoid of a normal draw.
    LogitNormal,
    /// The level's number by the heavy-tailed mode sampling of Esser et al., 2024.
    Mode,
    /// A quarter evenly, and the rest by a log-normal draw that peaks near 0.69, as in ai-toolkit.
    LognormalBlend,
}

impl FlowOptions {
    pub(super) fn check(&self) -> Result {
        check_positive("--flow-shift", self.shift.unwrap_or(1.0))?;
        check_positive("--timestep-scale", self.scale.unwrap_or(1.0))?;
        check_range("--timestep-mean", self.mean, -10.0..=10.0)?;
        check_range("`flow.levels`", self.levels.unwrap_or(1), 1..=1000)?;
        let [low, high] = self.quantiles.unwrap_or([0.0, 1.0]);
        check_range("the second of `flow.quantiles`", high, 0.0..=1.0)?;
        check_range("the first of `flow.quantiles`", low, 0.0..=high)?;

        let has_levels = matches!(
            self.timesteps,
            Timesteps::Discrete | Timesteps::LogitNormal | Timesteps::Mode
        );
        refuse_for(
            &format!("--timesteps {}", word(self.timesteps)),
            &[("`flow.levels`", self.levels.is_some() && !has_levels)],
        )
    }
}
