//! lorakiln's kernels, and the tensors and devices that they work on. This crate is internal to
//! lorakiln, and its interface may change in any release.
//!
//! Each family of kernels is a folder. Its `mod.rs` checks shapes and allocates, `gpu.rs` holds
//! the CubeCL kernels, `cpu.rs` their twin, and `reference.rs` the same maths in plain Burn
//! operations, differentiated by Burn's autodiff. `plain.rs` runs those references on the Burn
//! engine. Tensors are dense, with channels last, and all arithmetic is in f32 whatever the stored
//! type.
//!
//! The GPU kernels use CubeCL's words. A cube is a CUDA thread block or a workgroup, a plane is a
//! warp or a subgroup, and a unit is a thread. Matrix units are tensor cores, or cooperative
//! matrices.
//!
//! Kernels return tensors, not results. A device remembers its first failure, stops computing,
//! and reports the failure when any tensor is read.

mod arena;
pub mod attention;
pub mod check;
mod cpu;
mod device;
pub mod dropout;
mod dtype;
mod gpu;
pub mod layout;
pub mod matmul;
pub mod norm;
pub mod optimizer;
pub mod plain;
pub mod pointwise;
mod profile;
pub mod quant;
pub mod scaling;
mod tensor;
mod variant;

pub use cpu::describe_simd;
pub use cpu::math::dot;
pub use device::{Device, DeviceError, Work};
pub use dtype::DType;
pub use gpu::{
    Card, FastPath, GraphCache, InjectedFault, Speeds, Stream, cache_kernels, open_wgsl,
};
pub use profile::{Profile, Totals};
pub use tensor::Tensor;
pub use variant::Variant;
