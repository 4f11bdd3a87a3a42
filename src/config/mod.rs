//! The settings of every command, typed. `docs/training.md` gives the reasons for the defaults.

mod adapter;
pub mod aliases;
mod base_lora;
mod corrections;
mod document;
mod extent;
pub mod file;
mod flow;
pub mod foreign;
pub mod given;
mod kinds;
mod loss;
pub mod marks;
mod model;
pub mod native;
mod optimizer;
mod parts;
mod pictures;
mod presets;
mod reports;
mod sample;
pub mod schema;
pub mod spelling;
#[cfg(test)]
mod tests;
mod train;
pub mod walk;

use std::path::Path;

pub use self::adapter::{
    AdapterKind, AdapterOptions, DoraAxis, LayerGroup, LayerPreset, LokrOptions, Naming,
};
pub use self::base_lora::BaseLora;
pub use self::file::Sources;
pub use self::flow::{FlowOptions, SigmoidDraw, TimestepRange, Timesteps};
pub use self::kinds::Prior;
pub use self::loss::{HuberSchedule, LossKind, LossOptions, TimestepBias, Weighting};
pub use self::model::{ModelOptions, Prediction, Quantize};
pub use self::optimizer::{LrSchedule, OptimizerKind, OptimizerOptions, ScheduleOptions};
pub use self::pictures::{CaptionLines, Conventions, Pictures, ReferenceFit, Subfolders};
pub use self::presets::{PRESETS, RunPreset};
pub use self::reports::{HeldOut, SamplePrompt, Samples, SavePrecision, Saving};
pub use self::sample::{SampleConfig, Sampler};
pub use self::train::{Fallback, Start, TrainConfig};
use crate::error::{Error, Result};

/// The longest side of a picture that is trained on or drawn.
pub(crate) const MAX_SIDE: usize = 4096;
/// The most references that one picture may have.
pub(crate) const MAX_REFERENCES: usize = 10;

/// Fails unless `value` lies in `range`. `flag` names the setting in the message.
pub(crate) fn check_range<T: PartialOrd + std::fmt::Display>(
    flag: &str,
    value: T,
    range: std::ops::RangeInclusive<T>,
) -> Result {
    if range.contains(&value) {
        return Ok(());
    }
    Err(Error::input(
        format!("{flag} cannot be {value}"),
        format!("give a number from {} to {}", range.start(), range.end()),
    ))
}

fn check_positive(flag: &str, value: f32) -> Result {
    if value.is_finite() && value > 0.0 {
        return Ok(());
    }
    Err(Error::input(format!("{flag} cannot be {value}"), "give a number above 0"))
}

/// How a setting's value is spelled on the command line.
pub(crate) fn word(value: impl serde::Serialize) -> String {
    match serde_json::to_value(value) {
        Ok(serde_json::Value::String(word)) => word,
        _ => String::new(),
    }
}

/// The name of the first entry whose condition holds.
fn first_that_holds<'a>(conditions: &[(&'a str, bool)]) -> Option<&'a str> {
    conditions.iter().find(|(_, holds)| *holds).map(|(name, _)| *name)
}

/// Refuses the first of `settings` that is set, as it would have no effect on `subject`.
fn refuse_for(subject: &str, settings: &[(&str, bool)]) -> Result {
    match first_that_holds(settings) {
        Some(name) => Err(Error::input(format!("{name} is not for {subject}"), "leave it out")),
        None => Ok(()),
    }
}

/// Adds to a message the config file that it is about.
fn in_file(path: &Path, error: Error) -> Error {
    Error::input(format!("in `{}`, {error}", path.display()), error.remedy())
}

/// Fails unless a picture's side is within the limits and a multiple of `factor`.
pub(crate) fn check_side(flag: &str, side: usize, factor: usize) -> Result {
    check_range(flag, side, 2 * factor..=MAX_SIDE)?;
    if side.is_multiple_of(factor) {
        return Ok(());
    }
    Err(Error::input(
        format!("{flag} must be a multiple of {factor}, and {side} is not"),
        format!("try {}", side / factor * factor),
    ))
}
