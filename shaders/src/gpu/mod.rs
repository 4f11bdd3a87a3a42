//! What the GPU kernels share: the card, the tile product, and the shapes of launches.

mod cache;
mod card;
pub mod cuda;
pub mod mma;
mod pace;
mod paths;
pub mod reduce;
mod replay;
pub mod span;
pub mod stage;
pub mod tile;
mod transfer;
mod wgsl;

pub use cache::cache_kernels;
pub use card::{Card, InjectedFault};
use cubecl::prelude::{CubeCount, CubeDim};
pub use pace::Speeds;
pub use paths::FastPath;
pub use replay::GraphCache;
pub use transfer::Stream;
pub(crate) use transfer::{copy as copy_bytes, part};
pub use wgsl::open_wgsl;

/// The most cubes along one axis that every API can launch.
const MAX_CUBES: usize = 65_535;

/// At least `cubes` cubes, for a kernel that goes by `CUBE_POS`.
pub fn grid(cubes: usize) -> CubeCount {
    let rows = cubes.div_ceil(MAX_CUBES).max(1);
    CubeCount::Static(cubes.div_ceil(rows).max(1) as u32, rows as u32, 1)
}

/// At least `units` units, for a kernel that goes by `ABSOLUTE_POS`.
pub fn elementwise_grid(units: usize) -> (CubeCount, CubeDim) {
    (grid(units.div_ceil(256)), CubeDim::new_1d(256))
}
