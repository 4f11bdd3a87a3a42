//! The self-check: every kernel against its reference, on the user's own device.
//!
//! Drivers have returned wrong gradients without a word, so no path is used before it has passed.

mod cases;
pub mod heavy;
mod optimizers;
mod streams;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod translation;
mod trial;
mod tuning;
mod variants;

use std::fmt;

use self::cases::AttentionCase;
pub use self::streams::verify_arena;
pub use self::trial::Fault;
use self::trial::Trial;
pub use self::tuning::{Tuning, tune};
pub use self::variants::{path_of, verify_variants};
use crate::matmul::Convolution;
use crate::pointwise::Activation;
use crate::quant::Format;
use crate::{DType, Device, FastPath, Tensor, pointwise};

/// The self-check never needs more of a device's memory than this. Given more, it also tries its
/// heavy kernels at larger sizes.
pub const MEMORY: u64 = 4 << 20;

const CONVOLUTION: Convolution =
    Convolution { size: 3, stride: 2, padding: [1, 0], input: [9, 11], output: [5, 5] };

/// What a run is going to ask of the kernels.
#[derive(Clone, Debug)]
pub struct Needs {
    pub dtype: DType,
    /// The type of the frozen weights, which may be narrower.
    pub weights: DType,
    /// The formats that weights are unpacked from.
    pub formats: Vec<Format>,
    /// The faster paths to try, where the card has them.
    pub paths: Vec<FastPath>,
}

impl Needs {
    /// Those of its paths that `device` has.
    pub fn offered(&self, device: &Device) -> Vec<FastPath> {
        let has =
            |path: &FastPath| device.card().is_some_and(|card| card.offers(*path, self.dtype));
        self.paths.iter().copied().filter(has).collect()
    }
}

/// A faster path that failed, and that the plain one replaces.
#[derive(Clone, Debug, PartialEq)]
pub struct Rejected {
    pub path: FastPath,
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
    check_matmuls(&trial(), needs.weights)?;
    trial().convolution(1, [3, 132], CONVOLUTION, needs.weights)?;
    check_adapters(&trial())?;
    check_attention(&trial())?;
    check_the_rest(&trial())?;
    needs.formats.iter().try_for_each(|format| trial().unpacking(*format))?;

    // Barring one path may take others with it.
    let is_offered = |path: &FastPath| needs.offered(device).contains(path);
    let verify = |path| verify_path(device, path, needs.dtype, needs.weights, tick);
    Ok(needs.paths.iter().copied().filter(is_offered).filter_map(verify).collect())
}

/// Turns on a path that the card offers, or bars it if it is wrong.
pub fn verify_path(
    device: &Device,
    path: FastPath,
    dtype: DType,
    weights: DType,
    tick: &dyn Fn(),
) -> Option<Rejected> {
    let card = device.card()?;
    // The driver chooses the width of a plane without saying which. Laid out for a narrower one, a
    // kernel leaves sums undone, so the first width that passes is the driver's.
    let mut widths = card.plane_widths();
    widths.drain(..if FastPath::UNITS.contains(&path) { 0 } else { widths.len() - 1 });
    let mut result = Ok(());
    for width in widths {
        card.set(path, Some(width));
        // Each try has values of its own, so that a kernel which writes nothing cannot pass on the
        // results of the one before.
        let seed = 1000 * width as u64 + path as u64;
        result = check_path(path, &Trial::new(device, dtype, seed).ticking(tick), weights);
        if result.is_ok() && !card.is_compile_only() {
            break;
        }
        // A kernel that did not compile spoils only its own results.
        device.clear_driver_failure();
    }
    result.err().map(|fault| reject(device, path, fault))
}

/// Whether kernels run at all. Tools that only watch a card's memory leave them out.
pub fn computes(device: &Device) -> bool {
    let x = Tensor::from_values(device, &[1, 1], DType::F32, &[21.5]);
    pointwise::add(&x, &x).read() == Ok(vec![43.0])
}

/// Checks `step`, which is made of many kernels. While it fails, the faster kernels are barred one
/// after another. An error means that it failed without them too.
pub fn verify_whole(
    device: &Device,
    step: &dyn Fn() -> Result<(), Fault>,
) -> Result<Vec<Rejected>, Fault> {
    let mut rejected = Vec::new();
    while let Err(fault) = step() {
        let uses = |path: &FastPath| device.card().is_some_and(|card| card.uses(*path));
        let Some(path) = [FastPath::TiledAttention, FastPath::Narrow]
            .into_iter()
            .chain(FastPath::UNITS)
            .rfind(uses)
        else {
            return Err(fault);
        };
        rejected.push(reject(device, path, fault));
    }
    Ok(rejected)
}

/// Bars a path, and lets the device go on without it.
fn reject(device: &Device, path: FastPath, fault: Fault) -> Rejected {
    device.card().expect("only a GPU has faster paths").bar(path);
    device.clear_driver_failure();
    Rejected { path, fault }
}

fn check_path(path: FastPath, trial: &Trial, weights: DType) -> Result<(), Fault> {
    match path {
        FastPath::Narrow => check_adapters(trial),
        FastPath::MatmulUnits => check_matmuls(trial, weights),
        FastPath::TiledAttention | FastPath::AttentionUnits | FastPath::TunedAttention => {
            check_attention(trial)
        }
        FastPath::TunedMatmul => {
            trial.linear([133, 72, 136], trial.dtype)?;
            trial.convolution(3, [40, 48], CONVOLUTION, trial.dtype)
        }
        FastPath::Cublas => variants::check_large_matmul(trial),
        FastPath::Overlap => trial.overlap(),
        FastPath::Replay => trial.replay(),
    }
}

fn check_attention(trial: &Trial) -> Result<(), Fault> {
    let head_size = 40;
    let causal = false;
    let bias = None;
    trial.attention(AttentionCase {
        batch: 1,
        heads: 2,
        group: 1,
        queries: 70,
        keys: 67,
        head_size,
        causal,
        bias,
    })
}

/// At sizes that no tuned kernel takes.
fn check_matmuls(trial: &Trial, weights: DType) -> Result<(), Fault> {
    trial.linear([133, 44, 132], weights)?;
    if trial.device.is_on_burn() {
        // Small products take another of Burn's kernels.
        trial.linear([261, 132, 136], weights)?;
    }
    trial.convolution(3, [36, 44], CONVOLUTION, weights)
}

/// The second has sums long enough to be split.
fn check_adapters(trial: &Trial) -> Result<(), Fault> {
    trial.adapter([70, 20, 24], 4)?;
    trial.adapter([40, 6200, 24], 4)
}

fn check_the_rest(trial: &Trial) -> Result<(), Fault> {
    trial.group_norm([2, 700, 12], 2, true)?;
    trial.token_norm([2, 5, 300], [true; 4])?;
    trial.token_norm([2, 5, 76], [false, false, true, false])?;
    trial.loss([2, 150])?;
    // On Burn the optimizers step on the host.
    if !trial.device.is_on_burn() {
        trial.optimizer(700)?;
    }
    trial.dropout([30, 6])?;
    trial.scaling([2, 70, 5], trial.dtype)?;
    trial.scaling([2, 70, 5], DType::F32)?;
    trial.pointwise([2, 7, 38])?;
    trial.gate([2, 7, 38], Activation::Silu)?;
    trial.layout([2, 3, 4, 5])
}
