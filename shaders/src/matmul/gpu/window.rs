//! Finds, on a GPU, the pixels that a convolution's taps read.

use cubecl::prelude::*;

use crate::gpu::stage::{Order, TileLoader, View, read_quad, rounds, share};
use crate::gpu::tile::Tile;
use crate::matmul::Window;

/// [`Window`], as a kernel's argument.
#[derive(CubeType, CubeLaunch)]
pub struct Taps {
    pub size: usize,
    source_height: usize,
    source_width: usize,
    height: usize,
    width: usize,
    stride: i32,
    direction: i32,
    top: i32,
    left: i32,
    shift: i32,
}

pub fn taps(window: Option<Window>) -> TapsLaunch {
    match window {
        Some(Window { size, source, result, stride, direction, start, shift }) => {
            let [top, left] = start;
            let [height, width] = result;
            TapsLaunch::new(
                size, source[0], source[1], height, width, stride, direction, top, left, shift,
            )
        }
        None => TapsLaunch::new(1, 0, 0, 1, 1, 0, 0, 0, 0, 0),
    }
}

/// The pixel that `tap` reads for one of the result's, and whether there is one.
#[cube]
pub fn source_pixel(taps: &Taps, pixel: usize, tap: usize) -> (usize, bool) {
    let (first_line, y, x) = corner(taps, pixel);
    reach(taps, first_line, y, x, tap)
}

/// The first line of the pixel's picture in the source, and where its first tap falls.
#[cube]
fn corner(taps: &Taps, pixel: usize) -> (usize, i32, i32) {
    let line = pixel / taps.width;
    (
        line / taps.height * taps.source_height,
        (line % taps.height) as i32 * taps.stride + taps.top,
        (pixel % taps.width) as i32 * taps.stride + taps.left,
    )
}

#[cube]
fn reach(taps: &Taps, first_line: usize, y: i32, x: i32, tap: usize) -> (usize, bool) {
    let y = y + (tap / taps.size) as i32 * taps.direction;
    let x = x + (tap % taps.size) as i32 * taps.direction;
    let whole = y >= 0 && x >= 0 && ((y | x) & taps.shift) == 0;
    let y = (y >> taps.shift) as usize;
    let x = (x >> taps.shift) as usize;
    let inside = whole && y < taps.source_height && x < taps.source_width;
    ((first_line + y) * taps.source_width + x, inside)
}

/// The most taps along a side that [`TapOrigin::taps`] has bits for.
pub const MAX_SIDE: usize = 5;

/// What the taps read for one pixel of the result.
#[derive(CubeType)]
pub struct TapOrigin {
    /// The pixel that the first tap reads, which may lie outside the source.
    pub pixel: i32,
    /// A bit for each tap that reads inside it.
    pub taps: u32,
}

#[cube]
pub fn tap_origin(taps: &Taps, pixel: usize) -> TapOrigin {
    let (first_line, y, x) = corner(taps, pixel);
    let mut inside = 0u32;
    for tap in 0..taps.size * taps.size {
        let (_, reached) = reach(taps, first_line, y, x, tap);
        inside |= select(reached, 1u32 << tap as u32, 0u32);
    }
    let line = first_line as i32 + (y >> taps.shift);
    TapOrigin { pixel: line * taps.source_width as i32 + (x >> taps.shift), taps: inside }
}

/// How many pixels beyond the first tap's another one reads. It is the same for every pixel that
/// the tap reaches, at either stride.
#[cube]
pub fn tap_offset(taps: &Taps, down: usize, across: usize) -> i32 {
    let lines = (down as i32 >> taps.shift) * taps.source_width as i32;
    (lines + (across as i32 >> taps.shift)) * taps.direction
}

/// The corners of the pixels that this unit stages. Finding one takes four divisions, so it is
/// done once and not at each step.
#[derive(CubeType)]
pub struct Corners {
    lines: Array<usize>,
    ys: Array<i32>,
    xs: Array<i32>,
    #[cube(comptime)]
    tile: Tile,
}

#[cube]
impl Corners {
    pub fn new(taps: &Taps, first_pixel: usize, pixels: usize, #[comptime] tile: Tile) -> Self {
        let count = comptime!(rounds(tile.rows, Order::KMajor, tile));
        let mut lines = Array::<usize>::new(count);
        let mut ys = Array::<i32>::new(count);
        let mut xs = Array::<i32>::new(count);
        #[unroll]
        for round in 0..count {
            let (row, _) = share(round, Order::KMajor, tile);
            let (line, y, x) = corner(taps, first_pixel + row);
            lines[round] = line;
            // No tap of a pixel past the end reaches the picture.
            ys[round] = select(first_pixel + row < pixels, y, -64i32);
            xs[round] = x;
        }
        Corners { lines, ys, xs, tile }
    }

    /// Starts reading the channels that one tap takes from each pixel.
    pub fn fetch<T: Float, N: Size>(
        &self,
        loader: &mut TileLoader<T>,
        source: &[Vector<T, N>],
        view: View,
        taps: &Taps,
        tap: usize,
        first_depth: usize,
    ) {
        let tile = comptime!(self.tile);
        #[unroll]
        for round in 0..comptime!(rounds(tile.rows, Order::KMajor, tile)) {
            let (_, quad) = share(round, Order::KMajor, tile);
            let (pixel, inside) =
                reach(taps, self.lines[round], self.ys[round], self.xs[round], tap);
            let limit = select(inside, view.depth, 0);
            loader.quads[round] =
                read_quad::<T, N>(source, pixel * view.depth, first_depth + 4 * quad, limit);
        }
    }
}
