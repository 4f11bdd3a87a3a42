//! Chooses how a GPU computes a product, from its shape and the card's limits.

use super::Product;
use crate::gpu::tile::{Tile, Units};

/// About this many cubes keep a large card busy.
const BUSY: usize = 256;
/// The least depth that is worth a cube of its own.
const SHARE: usize = 512;

/// Into how many parts to cut the summed axis. A small result with a long sum, such as an
/// adapter's gradient or a convolution at 8 × 8, would otherwise leave most of the card idle.
/// Shapes alone decide, so a dry run allocates the same partial sums as every card.
pub fn splits(product: &Product) -> usize {
    let cubes = product.a.rows.div_ceil(64) * product.b.rows.div_ceil(64);
    (BUSY / cubes).min(product.depth() / SHARE).clamp(1, 32)
}

/// The largest tile that fits in shared memory, wastes little, and leaves enough cubes.
pub fn tile(
    [rows, columns]: [usize; 2],
    units: Option<Units>,
    shared_bytes: usize,
    forced: Option<(usize, usize)>,
) -> Tile {
    let portable =
        |rows, columns| Tile::new(rows, columns, None).expect("any portable tile exists");
    // These are bound by memory, not arithmetic, and stay in f32 as adapters should.
    if columns <= 16 {
        return portable(64, 16);
    }
    if rows <= 16 {
        return portable(16, 64);
    }
    let pays = |&(down, across): &(usize, usize)| {
        let cubes = rows.div_ceil(down) * columns.div_ceil(across);
        cubes >= BUSY / 2 && cubes * down * across * 8 <= rows * columns * 9
    };
    let sides = forced
        .into_iter()
        .chain([(128, 128), (128, 64)].into_iter().filter(pays))
        .chain([(64, 64)]);
    sides
        .filter_map(|(rows, columns)| Tile::new(rows, columns, units))
        .find(|tile| tile.stage_bytes() + 4 * tile.drain_len() <= shared_bytes)
        .unwrap_or_else(|| portable(64, 64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_follow_shapes_and_shared_memory() {
        let sides = |rows, columns, kib: usize| {
            let tile = tile([rows, columns], None, kib << 10, None);
            (tile.rows, tile.columns)
        };
        assert_eq!(sides(4096, 2560, 48), (128, 128));
        assert_eq!(sides(4096, 2560, 16), (128, 64));
        assert_eq!(sides(4096, 320, 48), (128, 64));
        assert_eq!(sides(256, 1280, 48), (64, 64));
        assert_eq!(sides(4096, 16, 48), (64, 16));
        assert_eq!(sides(1, 1280, 48), (16, 64));
    }
}
