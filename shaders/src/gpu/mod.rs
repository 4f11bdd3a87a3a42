//! What the GPU kernels share: the card, the tile product, and the shapes of launches.

mod cache;
mod card;
pub mod cublas;
mod paths;
pub mod reduce;
mod replay;
pub mod stage;
pub mod tile;
mod wgsl;

use std::ops::Range;

pub use cache::keep_kernels;
pub use card::{Card, Forced, Stream, Wrong};
use cubecl::prelude::{CubeCount, CubeDim};
pub use paths::Path;
pub use replay::Replays;
pub use wgsl::open_wgsl;

/// The most cubes along one axis that every API can launch.
const MOST_CUBES: usize = 65_535;

/// The most arithmetic in one launch. A 100 GFLOP/s integrated GPU takes a third of a second over
/// it, well under the two seconds after which Windows resets the driver.
const MOST_FLOPS: usize = 1 << 35;

/// At least `cubes` cubes, for a kernel that goes by `CUBE_POS`.
pub fn grid(cubes: usize) -> CubeCount {
    let rows = cubes.div_ceil(MOST_CUBES).max(1);
    CubeCount::Static(cubes.div_ceil(rows).max(1) as u32, rows as u32, 1)
}

/// At least `units` units, for a kernel that goes by `ABSOLUTE_POS`.
pub fn spread(units: usize) -> (CubeCount, CubeDim) {
    (grid(units.div_ceil(256)), CubeDim::new_1d(256))
}

/// Cuts `cubes` cubes of `flops` each into launches that are short and small enough.
pub fn launches(cubes: usize, flops: usize) -> impl Iterator<Item = Range<usize>> {
    let each = (MOST_FLOPS / flops.max(1)).clamp(1, MOST_CUBES);
    (0..cubes).step_by(each).map(move |first| first..cubes.min(first + each))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn launches_cover_every_cube_once_within_both_limits() {
        for (cubes, flops) in [(1, 1), (200_000, 1), (2048, 1 << 28), (3, 1 << 40)] {
            let ranges: Vec<_> = launches(cubes, flops).collect();
            assert!(ranges.iter().cloned().flatten().eq(0..cubes));
            assert!(ranges.iter().all(|range| range.len() <= MOST_CUBES));
            assert!(
                ranges.iter().all(|range| range.len() == 1 || range.len() * flops <= MOST_FLOPS)
            );
        }
    }
}
