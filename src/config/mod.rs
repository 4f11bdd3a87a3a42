//! The settings of every command, typed. `docs/training.md` gives the reasons for the defaults.

pub(crate) mod any_path;
mod hardware;
mod sample;
pub(crate) mod size;
mod train;

pub use hardware::{Backend, DeviceName, Hardware, Precision};
pub use sample::SampleConfig;
pub use train::{Fallback, TrainConfig};

use crate::error::{Error, Result};

/// The longest side of a picture that is trained on or drawn.
const LONGEST_SIDE: usize = 4096;

/// Demands that `value`, which the flag `flag` sets, lie in `range`.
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

/// Demands that a picture's side be a whole number of latent cells of `factor` pixels.
pub(crate) fn check_side(flag: &str, side: usize, factor: usize) -> Result {
    check_range(flag, side, 2 * factor..=LONGEST_SIDE)?;
    if side.is_multiple_of(factor) {
        return Ok(());
    }
    Err(Error::input(
        format!("{flag} must be a multiple of {factor}, and {side} is not"),
        format!("try {}", side / factor * factor),
    ))
}
