//! Launches the GPU kernels. Shapes are arguments, so all buckets share a few compiled variants.

mod cublas;
mod epilogue;
mod lines;
pub(super) mod narrow;
pub(super) mod pipelined;
mod tiled;
pub(super) mod wide;
pub(super) mod window;

use cubecl::prelude::*;

pub(super) use self::lines::MAX_PARTS;
pub(super) use self::narrow::MAX_PARTS as MAX_NARROW_PARTS;
use super::strategy::Kernel;
use super::{Matmul, Matrix};
use crate::Tensor;
use crate::gpu::Card;
use crate::gpu::stage::Order;

/// Cubes go down this many tiles before they go across, so that those that run together share
/// both factors in the card's cache.
const BAND: usize = 8;

/// A matmul, and where its result goes.
#[derive(Clone, Copy)]
pub(super) struct Job<'a> {
    pub matmul: Matmul<'a>,
    pub out: &'a Tensor,
    pub offset: usize,
    /// Whether it is added to what is there.
    pub adds: bool,
}

pub(super) struct Launch<'a> {
    pub card: &'a Card,
    /// Into how many parts each sum is cut, and with more than one, room for those parts.
    pub splits: usize,
    pub partial: Option<&'a Tensor>,
}

impl Launch<'_> {
    /// Takes the jobs in one launch if their kernel can, and otherwise in turn.
    pub fn run(&self, jobs: &[Job], kernels: &[Kernel], summed: bool) {
        let is_one_kernel = kernels.iter().all(|kernel| *kernel == kernels[0]);
        if !(is_one_kernel && self.together(jobs, kernels[0], summed)) {
            for (job, kernel) in jobs.chunks(1).zip(kernels) {
                assert!(self.together(job, *kernel, false), "every kernel takes a single product");
            }
        }
    }

    /// Returns whether it could.
    fn together(&self, jobs: &[Job], kernel: Kernel, summed: bool) -> bool {
        let launched = match (kernel, jobs) {
            (Kernel::Narrow, _) if !summed || jobs.len() == 1 => narrow::multiply(self, jobs),
            (Kernel::Pipelined(sides), _) => pipelined::multiply(self, jobs, summed, sides),
            (Kernel::Wide(tile), _) => wide::multiply(self, jobs, summed, tile),
            (Kernel::Tiled(tile), [job]) => Some(()).inspect(|()| tiled::multiply(self, job, tile)),
            (Kernel::Cublas, [job]) => Some(()).inspect(|()| cublas::multiply(self, job)),
            _ => None,
        };
        launched.is_some()
    }
}

impl Matrix<'_> {
    fn order(&self) -> Order {
        if self.transposed { Order::MnMajor } else { Order::KMajor }
    }

    /// From one row to the next, and from one column to the next.
    fn strides(&self) -> (usize, usize) {
        if self.transposed { (1, self.pitch()) } else { (self.pitch(), 1) }
    }
}

/// The row and the column of a cube's tile, among `down` by `across` tiles.
#[cube]
fn corner(cube: usize, down: usize, across: usize) -> (usize, usize) {
    let top = cube / (BAND * across) * BAND;
    let within = cube % (BAND * across);
    let band = min(BAND, down - top);
    (top + within % band, within / band)
}
