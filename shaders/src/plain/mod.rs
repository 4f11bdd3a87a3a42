//! Work in plain Burn operations on this crate's tensors: the Burn engine, and layers that have no
//! kernel of their own.
//!
//! Burn cannot run dry, so all such work declares an allowance for what Burn allocates on its way.
//! A dry device counts the allowances and a real one [reserves](crate::Device::reserve_pools) their
//! peak in Burn's pools. Results go back into ordinary tensors.

mod bridge;
mod extension;
mod graph;
mod operations;
pub(crate) mod pieces;
mod piecewise;
mod pools;

pub use burn::tensor::Tensor as Plain;

pub(crate) use self::bridge::{Region, Target, fill, read, read_as_stored, view, zeros};
pub(crate) use self::extension::differentiate;
pub use self::extension::{Kernels, Operation};
pub use self::graph::{Allowance, Graph};
pub use self::pieces::PIECE_BYTES;
pub use self::piecewise::{Cut, Operand, Piecewise};
pub(crate) use self::pools::Pools;
pub use self::pools::pool_bytes;

/// The tensors that a layer was given, each by itself.
pub fn each<const D: usize, const N: usize>(tensors: Vec<Plain<D>>) -> [Plain<D>; N] {
    tensors.try_into().unwrap_or_else(|_| unreachable!("a layer is given the inputs that it named"))
}
