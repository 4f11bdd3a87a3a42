//! The settings that say how timesteps are sampled in flow matching.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{check_positive, check_range, refuse_for, word};
use crate::error::Result;

/// The default is a sigmoid of a normal draw, shifted as suits the model.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct FlowOptions {
    /// How the share of noise is drawn, before it is shifted.
    pub timesteps: Timesteps,
    /// Moves it towards pure noise; 1 leaves it. `None` follows `shift_line` or
    /// `shift_root`, or else the model's own rule.
    pub shift: Option<f32>,
    /// Two points of a line that gives the shift's logarithm: each a picture's number of 16 × 16
    /// patches, and that logarithm.
    pub shift_line: Option<[[f32; 2]; 2]>,
    /// The patches at which a shift is 1 that grows as their square root (Esser et al., 2024).
    pub shift_root: Option<usize>,
    /// The deviation of the normal draw, 1 by default; for [`Timesteps::Mode`] its scale, 1.29.
    pub scale: Option<f32>,
    /// The mean of the normal draw.
    pub mean: f32,
    /// The number of levels of the draws that keep to levels. `None` is 1,000.
    pub levels: Option<usize>,
    /// Trains only this part of the draws, ranked from 0 for the least noise to 1 for the most.
    pub quantiles: Option<[f32; 2]>,
    /// How a draw is held to `loss.timesteps`.
    pub range: TimestepRange,
    /// Other draws, each of which sometimes takes this one's place.
    pub mixture: Vec<SigmoidDraw>,
}

/// How a flow's draw is held to a range of timesteps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum TimestepRange {
    /// It is squeezed into the range and then shifted, which may move it out again.
    #[default]
    BeforeShift,
    /// It is shifted and then squeezed into the range.
    AfterShift,
    /// It is drawn again until it falls in the range.
    Redraw,
}

/// The sigmoid of a normal draw, which is not shifted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SigmoidDraw {
    /// The chance that this draw is taken.
    pub chance: f32,
    /// The mean of the normal draw.
    pub mean: f32,
    /// Its deviation.
    pub scale: f32,
}

impl Default for SigmoidDraw {
    fn default() -> Self {
        Self { chance: 0.0, mean: 0.0, scale: 1.0 }
    }
}

/// How the share of noise is drawn. `Discrete`, `LogitNormal` and `Mode` keep to levels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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
    /// With a density of 2 − scale × (share − ½ − mean)², or 0 where that is negative.
    InvertedParabola,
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
        self.check_shift()?;
        self.check_mixture()?;
        if self.timesteps == Timesteps::InvertedParabola {
            check_range("the parabola's --timestep-mean", self.mean, -0.5..=0.5)?;
            check_range("the parabola's --timestep-scale", self.scale.unwrap_or(1.0), 0.0..=1e4)?;
        }

        let has_levels = matches!(
            self.timesteps,
            Timesteps::Discrete | Timesteps::LogitNormal | Timesteps::Mode
        );
        refuse_for(
            &format!("--timesteps {}", word(self.timesteps)),
            &[("`flow.levels`", self.levels.is_some() && !has_levels)],
        )
    }

    fn check_shift(&self) -> Result {
        check_range("`flow.shift_root`", self.shift_root.unwrap_or(1), 1..=1 << 20)?;
        let Some([[few, low], [many, high]]) = self.shift_line else { return Ok(()) };
        check_range("the first patches of `flow.shift_line`", few, 0.0..=1e6)?;
        check_range("the second patches of `flow.shift_line`", many, few + 1.0..=2e6)?;
        for logarithm in [low, high] {
            check_range("a logarithm in `flow.shift_line`", logarithm, -10.0..=10.0)?;
        }
        refuse_for("`flow.shift_line`", &[("`flow.shift_root`", self.shift_root.is_some())])
    }

    fn check_mixture(&self) -> Result {
        for draw in &self.mixture {
            check_positive("a chance in `flow.mixture`", draw.chance)?;
            check_positive("a scale in `flow.mixture`", draw.scale)?;
            check_range("a mean in `flow.mixture`", draw.mean, -10.0..=10.0)?;
        }
        let total = self.mixture.iter().map(|draw| draw.chance).sum();
        check_range("the sum of the chances in `flow.mixture`", total, 0.0..=1.0)
    }
}
