//! The self-check: every kernel against its reference, on the user's own device.
//!
//! Drivers have returned wrong gradients without a word, so no path is used before it has passed.

mod cases;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod translation;
mod trial;

use std::fmt;

use self::cases::AttentionCase;
pub use self::trial::Fault;
use self::trial::Trial;
use crate::gpu::Forced;
use crate::packed::Format;
use crate::product::Convolution;
use crate::{DType, Device, Path};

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
    /// The faster paths to try, where the card has them.
    pub paths: Vec<Path>,
}

impl Needs {
    /// Those of its paths that `device` has.
    pub fn offered(&self, device: &Device) -> Vec<Path> {
        let has = |path: &Path| device.card().is_some_and(|card| card.offers(*path, self.dtype));
        self.paths.iter().copied().filter(has).collect()
    }
}

/// A faster path that failed, and that the plain one replaces.
#[derive(Clone, Debug, PartialEq)]
pub struct Rejected {
    pub path: Path,
    pub fault: Fault,
}

impl fmt::Display for Rejected {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "the self-check found that {}; going on without {}", self.fault, self.path)
    }
}

/// Checks the portable kernels, then turns on each faster path that passes too.
///
/// An error means that the device is not to be trusted. `tick` is called after each kernel.
pub fn verify(device: &Device, needs: &Needs, tick: &dyn Fn()) -> Result<Vec<Rejected>, Fault> {
    let trial = || Trial::new(device, needs.dtype, 0).ticking(tick);
    check_products(&trial(), needs)?;
    check_attention(&trial(), needs)?;
    check_the_rest(&trial())?;
    needs.formats.iter().try_for_each(|format| trial().unpacking(*format))?;

    let mut rejected = Vec::new();
    let Some(card) = device.card() else { return Ok(rejected) };
    for path in needs.offered(device) {
        card.turn_on(path);
        let trial = trial();
        let result = match path {
            Path::ProductUnits => check_products(&trial, needs),
            Path::AttentionUnits => check_attention(&trial, needs),
            Path::Cublas => {
                trial.forcing(Forced::Cublas, || trial.linear([133, 48, 136], needs.dtype))
            }
            Path::Replay => trial.replay(),
        };
        if let Err(fault) = result {
            card.bar(path);
            // A kernel that did not compile spoils only its own results.
            device.forgive();
            rejected.push(Rejected { path, fault });
        }
    }
    Ok(rejected)
}

/// Checks `step`, which is made of many kernels. While it fails, the paths on matrix units are barred
/// one after another. An error means that it failed without them too.
pub fn verify_whole(
    device: &Device,
    step: &dyn Fn() -> Result<(), Fault>,
) -> Result<Vec<Rejected>, Fault> {
    let mut rejected = Vec::new();
    while let Err(fault) = step() {
        let Some(card) = device.card() else { return Err(fault) };
        let Some(path) = Path::UNITS.into_iter().rfind(|path| card.uses(*path)) else {
            return Err(fault);
        };
        card.bar(path);
        device.forgive();
        rejected.push(Rejected { path, fault });
    }
    Ok(rejected)
}

fn check_attention(trial: &Trial, needs: &Needs) -> Result<(), Fault> {
    needs.head_sizes.iter().try_for_each(|&head_size| {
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
    })
}

fn check_products(trial: &Trial, needs: &Needs) -> Result<(), Fault> {
    let shape = Convolution { size: 3, stride: 2, padding: [1, 0], input: [9, 11], output: [5, 5] };
    // Large tiles are for large results, which have no room in `MEMORY`.
    for (rows, columns) in [(128, 128), (128, 64), (64, 64)] {
        trial.forcing(Forced::Tile(rows, columns), || {
            trial.linear([133, 44, 136], needs.weights)?;
            trial.convolution(3, [36, 40], shape, needs.weights)
        })?;
    }
    trial.convolution(1, [3, 132], shape, needs.weights)?;
    trial.adapter([3100, 20, 24], 4)?;
    trial.adapter([40, 3100, 24], 4)
}

fn check_the_rest(trial: &Trial) -> Result<(), Fault> {
    trial.group_norm([2, 700, 12], 2, true)?;
    trial.token_norm([2, 5, 300], [true; 4])?;
    trial.token_norm([2, 5, 76], [false, false, true, false])?;
    trial.loss([2, 150])?;
    trial.optimizer(700)?;
    trial.dropout([30, 6])?;
    trial.scaling([2, 70, 5], trial.dtype)?;
    trial.scaling([2, 70, 5], DType::F32)?;
    trial.pointwise([2, 7, 38])?;
    trial.layout([2, 3, 4, 5])
}
