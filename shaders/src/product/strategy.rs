//! Chooses how a GPU computes a product, from its shape and the card's limits.

use super::Product;
use crate::gpu::tile::{Tile, Units};

/// About this many cubes keep a large card busy.
const BUSY: usize = 256;

/// Such products, as an adapter's are, are bound by memory and not by arithmetic. They stay in f32.
pub fn is_narrow(shape: [usize; 2]) -> bool {
    shape.iter().any(|side| *side <= 32)
}

/// Into how many parts to cut the summed axis. A small result with a long sum, such as an
/// adapter's gradient or a convolution at 8 × 8, would otherwise leave most of the card idle.
/// Shapes alone decide, so a dry run allocates the same partial sums as every card.
pub fn splits(product: &Product) -> usize {
    let shape = [product.a.rows, product.b.rows];
    // A part must be deep enough to pay for the launch that joins the parts.
    let ([rows, columns], share) =
        if is_narrow(shape) { (narrow(shape), 1024) } else { ([64; 2], 512) };
    let cubes = shape[0].div_ceil(rows) * shape[1].div_ceil(columns);
    (BUSY / cubes).min(product.depth() / share).clamp(1, 32)
}

/// The largest tile that fits in shared memory, wastes little, and leaves enough cubes.
pub fn tile(
    shape @ [rows, columns]: [usize; 2],
    units: Option<Units>,
    shared_bytes: usize,
    forced: Option<[usize; 2]>,
) -> Tile {
    let pays = |&[down, across]: &[usize; 2]| {
        let cubes = rows.div_ceil(down) * columns.div_ceil(across);
        cubes >= BUSY / 2 && cubes * down * across * 8 <= rows * columns * 9
    };
    let usual = match is_narrow(shape) {
        true => vec![narrow(shape)],
        false => [[128, 128], [128, 64]].into_iter().filter(pays).chain([[64, 64]]).collect(),
    };
    let forced = forced.filter(|sides| is_narrow(*sides) == is_narrow(shape));
    let tiles = |units: Option<Units>| {
        forced.iter().chain(&usual).flat_map(move |&[rows, columns]| {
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

fn narrow([rows, columns]: [usize; 2]) -> [usize; 2] {
    [rows, columns].map(|side| if side >= 64 * 48 { 64 } else { 16 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_follow_shapes_and_shared_memory() {
        let sides = |rows, columns, kib: usize| {
            let tile = tile([rows, columns], None, kib << 10, None);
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
}
