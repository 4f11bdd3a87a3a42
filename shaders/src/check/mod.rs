//! The self-check: every kernel against its reference, on the user's own device.
//!
//! Drivers have returned wrong gradients without a word, so no path is used before it has passed.

mod cases;
#[cfg(test)]
mod tests;
mod trial;

use std::fmt;

use self::cases::AttentionCase;
pub use self::trial::Fault;
use self::trial::Trial;
use crate::norm::Over;
use crate::packed::Format;
use crate::product::Convolution;
use crate::{DType, Device, Family};

/// The self-check never needs more of a device's memory than this.
pub const MEMORY: u64 = 4 << 20;

/// What a run is going to ask of the kernels.
#[derive(Clone, Debug)]
pub struct Needs {
    pub dtype: DType,
    /// The type of the frozen weights, which may be narrower.
    pub weights: DType,
    /// The formats that weights are unpacked from.
    pub formats: Vec<Format>,
    /// Attention is compiled for each head size.
    pub head_sizes: Vec<usize>,
    /// Whether to try the matrix units, where there are any.
    pub units: bool,
}

/// A path on matrix units that failed, and that the portable one replaces.
#[derive(Clone, Debug, PartialEq)]
pub struct Rejected {
    pub family: Family,
    pub fault: Fault,
}

impl fmt::Display for Rejected {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let family = match self.family {
            Family::Product => "matmul and convolution",
            Family::Attention => "attention",
        };
        write!(
            f,
            "the self-check found that on matrix units {}; using the portable {family}",
            self.fault
        )
    }
}

/// Checks the portable kernels, then turns on each path on matrix units that passes too.
///
/// An error means that the device is not to be trusted. `tick` is called after each kernel.
pub fn verify(device: &Device, needs: &Needs, tick: &dyn Fn()) -> Result<Vec<Rejected>, Fault> {
    let trial = |device| Trial::new(device, needs.dtype, 0).ticking(tick);
    for family in Family::ALL {
        check_family(&trial(device), family, needs)?;
    }
    check_the_rest(&trial(device))?;
    needs.formats.iter().try_for_each(|format| trial(device).unpacking(*format))?;

    let mut rejected = Vec::new();
    let Some(card) = device.card().filter(|card| needs.units && card.has_units(needs.dtype)) else {
        return Ok(rejected);
    };
    for family in Family::ALL {
        card.use_units(family, true);
        if let Err(fault) = check_family(&trial(device), family, needs) {
            card.use_units(family, false);
            // A kernel that did not compile spoils only its own results.
            device.forgive();
            rejected.push(Rejected { family, fault });
        }
    }
    Ok(rejected)
}

fn check_family(trial: &Trial, family: Family, needs: &Needs) -> Result<(), Fault> {
    if family == Family::Attention {
        return needs.head_sizes.iter().try_for_each(|&head_size| {
            let (causal, bias) = (true, None);
            trial.attention(AttentionCase {
                batch: 1,
                heads: 2,
                queries: 70,
                keys: 67,
                head_size,
                causal,
                bias,
            })
        });
    }
    let shape = Convolution { size: 3, stride: 2, padding: [1, 0], input: [9, 11], output: [5, 5] };
    // Large tiles are for large results, which have no room in `MEMORY`.
    for sides in [(128, 128), (128, 64), (64, 64)] {
        trial.with_tile(sides, || {
            trial.linear([133, 44, 136], needs.weights)?;
            trial.convolution(3, [20, 36], shape, needs.weights)
        })?;
    }
    trial.convolution(1, [3, 132], shape, needs.weights)?;
    trial.adapter([1030, 20, 24], 4)
}

fn check_the_rest(trial: &Trial) -> Result<(), Fault> {
    trial.norm([2, 700, 12], Over::Groups(2), [true; 4])?;
    trial.norm([2, 5, 77], Over::Token, [false, true, false, false])?;
    trial.norm([2, 5, 77], Over::Token, [false, false, true, false])?;
    trial.scaling([2, 70, 5], trial.dtype)?;
    trial.scaling([2, 70, 5], DType::F32)?;
    trial.pointwise([2, 7, 38])?;
    trial.layout([2, 3, 4, 5])
}
