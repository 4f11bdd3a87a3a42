//! Chooses how a GPU computes a matmul, from its shape and the card's limits.

use super::form::Form;
use super::gpu::{narrow, pipelined, wide};
use crate::DType;
use crate::gpu::tile::{Tile, Units};
use crate::gpu::{Card, FastPath};

/// About this many cubes keep a large card busy.
const BUSY: usize = 256;
/// Below this, the pass that adds an adapter and a bias would cost more than the library gains.
const MIN_FOR_CUBLAS: usize = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    Tiled(Tile),
    Narrow,
    Wide(Tile),
    /// By the rows and columns of its tile.
    Pipelined([usize; 2]),
    Cublas,
}

impl Kernel {
    /// The faster path that it belongs to.
    pub fn path(self) -> Option<FastPath> {
        match self {
            Self::Tiled(tile) => tile.units.map(|_| FastPath::MatmulUnits),
            Self::Narrow => Some(FastPath::Narrow),
            Self::Wide(_) | Self::Pipelined(_) => Some(FastPath::TunedMatmul),
            Self::Cublas => Some(FastPath::Cublas),
        }
    }
}

/// Such matmuls, as an adapter's are, are bound by memory and not by arithmetic. They stay in f32.
pub fn is_narrow(shape: [usize; 2]) -> bool {
    shape.iter().any(|side| *side <= 32)
}

/// Split-K: into how many parts to cut the summed axis. A small result with a long sum, such as an
/// adapter's gradient or a convolution at 8 × 8, would otherwise leave most of the card idle.
/// Shapes alone decide, so a dry run allocates the same partial sums as every card.
pub fn splits(forms: &[Form], summed: bool) -> usize {
    let form = forms[0];
    let shape = forms[0].shape();
    // A part must be deep enough to pay for the launch that joins the parts.
    let ([rows, columns], share) = match form.narrow() {
        Some(_) if !summed || forms.len() == 1 => ([narrow::SIDE; 2], 3072),
        _ if forms.len() > 1 => return 1,
        _ if is_narrow(shape) => (narrow_tile(shape), 1024),
        _ => ([64; 2], 512),
    };
    let cubes = forms.iter().map(|form| form.a.rows.div_ceil(rows) * form.b.rows.div_ceil(columns));
    (BUSY / cubes.sum::<usize>()).min(form.whole_depth() / share).clamp(1, 32)
}

/// The fastest kernel that can take the matmul, among the paths that are on.
pub fn kernel(card: &Card, form: &Form) -> Kernel {
    let is_large = 2 * form.a.rows * form.b.rows * form.depth >= MIN_FOR_CUBLAS;
    let suits_cublas = is_large && form.is_plain && form.is_in_lines() && form.window.is_none();
    let has_cublas = card.uses(FastPath::Cublas) && card.offers(FastPath::Cublas, form.a.dtype);
    // The library takes one matmul at a time, and its result is in the factors' type or in f32.
    if suits_cublas && form.splits == 1 && !is_narrow(form.shape()) && has_cublas {
        return Kernel::Cublas;
    }
    kernel_without_cublas(card, form)
}

pub fn kernel_without_cublas(card: &Card, form: &Form) -> Kernel {
    let shape = form.shape();
    let dtype = form.a.dtype;
    if form.narrow().is_some() && card.uses(FastPath::Narrow) {
        return Kernel::Narrow;
    }
    let suits = form.is_in_lines() && !is_narrow(shape);
    if let Some(units) = card.units_for(FastPath::TunedMatmul, dtype).filter(|_| suits) {
        let sides = sides(shape, form.parts * form.splits, card.multiprocessors());
        if card.has_mma() && pipelined::shared_bytes(sides) <= card.shared_bytes() {
            return Kernel::Pipelined(sides);
        }
        let mut tiles = [sides, [64; 2]].into_iter().filter_map(|sides| wide::tile(sides, units));
        if let Some(tile) = tiles.find(|tile| wide::shared_bytes(*tile) <= card.shared_bytes()) {
            return Kernel::Wide(tile.rolled(card.is_emulated()));
        }
    }
    let units = card.units_for(FastPath::MatmulUnits, dtype).filter(|_| form.b.dtype != DType::F32);
    Kernel::Tiled(tile(shape, units, card.shared_bytes()).rolled(card.is_emulated()))
}

/// The tile with which the busiest multiprocessor is done soonest. A smaller one reads more for
/// each sum, so it has to save more than that costs.
fn sides([rows, columns]: [usize; 2], results: usize, multiprocessors: usize) -> [usize; 2] {
    let cost = |&([down, across], penalty): &([usize; 2], usize)| {
        let cubes = results * rows.div_ceil(down) * columns.div_ceil(across);
        cubes.div_ceil(multiprocessors) * down * across * penalty
    };
    let tiles = [([128, 128], 10), ([128, 64], 11), ([64, 64], 13)];
    tiles.into_iter().min_by_key(cost).map_or([64; 2], |(sides, _)| sides)
}

/// The largest tile that fits in shared memory, wastes little, and leaves enough cubes.
fn tile(shape @ [rows, columns]: [usize; 2], units: Option<Units>, shared_bytes: usize) -> Tile {
    let pays = |&[down, across]: &[usize; 2]| {
        let cubes = rows.div_ceil(down) * columns.div_ceil(across);
        cubes >= BUSY / 2 && cubes * down * across * 8 <= rows * columns * 9
    };
    let usual = match is_narrow(shape) {
        true => vec![narrow_tile(shape)],
        false => [[128, 128], [128, 64]].into_iter().filter(pays).chain([[64, 64]]).collect(),
    };
    let tiles = |units: Option<Units>| {
        usual.iter().flat_map(move |&[rows, columns]| {
            // The smaller the tile, the deeper it must be for a step to outlast its two barriers.
            let depths: &[usize] = match (rows.max(columns), units) {
                (16, _) => &[128, 64],
                (64, Some(_)) => &[64, 32],
                (_, Some(_)) => &[32],
                (64, None) => &[32, 16],
                _ => &[16],
            };
            depths.iter().filter_map(move |depth| Tile::new([rows, columns, *depth], units))
        })
    };
    tiles(units.filter(|_| !is_narrow(shape)))
        .chain(tiles(None))
        .find(|tile| tile.stage_bytes() + 4 * tile.drain_len() <= shared_bytes)
        .expect("the smallest tiles fit the 16 KiB that every API guarantees")
}

fn narrow_tile([rows, columns]: [usize; 2]) -> [usize; 2] {
    [rows, columns].map(|side| if side >= 64 * 48 { 64 } else { 16 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_follow_shapes_and_shared_memory() {
        let sides = |rows, columns, kib: usize| {
            let tile = tile([rows, columns], None, kib << 10);
            (tile.rows, tile.columns, tile.depth)
        };
        assert_eq!(sides(4096, 2560, 48), (128, 128, 16));
        assert_eq!(sides(4096, 2560, 16), (128, 64, 16));
        assert_eq!(sides(4096, 320, 48), (128, 64, 16));
        assert_eq!(sides(256, 1280, 48), (64, 64, 32));
        assert_eq!(sides(256, 1280, 16), (64, 64, 16));
        assert_eq!(sides(4096, 16, 48), (64, 16, 32));
        assert_eq!(sides(1, 1280, 48), (16, 16, 128));
        assert_eq!(sides(1, 1280, 16), (16, 16, 64));
    }

    /// An RTX 3060 has 28, and an RTX 4090 128.
    #[test]
    fn tuned_tiles_follow_the_number_of_multiprocessors() {
        assert_eq!(sides([1024, 1280], 1, 28), [128, 128]);
        assert_eq!(sides([1024, 1280], 1, 128), [64, 64]);
        assert_eq!(sides([1024, 1280], 3, 128), [128, 128]);
        assert_eq!(sides([4608, 3072], 1, 128), [128, 128]);
        assert_eq!(sides([16384, 320], 1, 128), [128, 64]);
    }
}
