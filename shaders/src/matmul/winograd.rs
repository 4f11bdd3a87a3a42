//! 3 × 3 convolutions on the CPU in a quarter of the multiplications: F(4 × 4, 3 × 3) of Lavin and
//! Gray (2016).
//!
//! Each tile of 4 × 4 results comes from 6 × 6 pixels. Those and the kernel are each evaluated at
//! 36 points, where the convolution is 36 plain matmuls. The kernel is transformed as it is packed,
//! so that weights stay as small as they are stored.

use std::array::from_fn;
use std::ops::Range;
use std::sync::Mutex;

use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::cpu::pack;
use super::{Matmul, Matrix, Window};
use crate::cpu::gemm::{self, Panels, ROWS, Rows};
use crate::cpu::spans;

/// The points are 0, ±A, ±B and ∞. These round several times less than the usual 1 and 2.
const A: f32 = 0.625;
const B: f32 = 1.5;
const AA: f32 = A * A;
const BB: f32 = B * B;

pub const INPUT_MATRIX: [[f32; 6]; 6] = [
    [AA * BB, 0.0, -(AA + BB), 0.0, 1.0, 0.0],
    [0.0, -A * BB, -BB, A, 1.0, 0.0],
    [0.0, A * BB, -BB, -A, 1.0, 0.0],
    [0.0, -B * AA, -AA, B, 1.0, 0.0],
    [0.0, B * AA, -AA, -B, 1.0, 0.0],
    [0.0, AA * BB, 0.0, -(AA + BB), 0.0, 1.0],
];
pub const FILTER_MATRIX: [[f32; 3]; 6] = {
    const fn at(point: f32, other: f32) -> [f32; 3] {
        let norm = 2.0 * point * point * (point * point - other * other);
        [1.0 / norm, point / norm, point * point / norm]
    }
    [[1.0 / (AA * BB), 0.0, 0.0], at(A, B), at(-A, B), at(B, A), at(-B, A), [0.0, 0.0, 1.0]]
};
pub const OUTPUT_MATRIX: [[f32; 6]; 4] = [
    [1.0, 1.0, 1.0, 1.0, 1.0, 0.0],
    [0.0, A, -A, B, -B, 0.0],
    [0.0, AA, AA, BB, BB, 0.0],
    [0.0, A * AA, -A * AA, B * BB, -B * BB, 1.0],
];

/// Every vector's width divides this.
pub const LANES: usize = 16;
/// A task's outputs, and the most inputs that it packs at a time. They fit a second-level cache.
const COLUMNS: usize = 64;
const DEPTH: usize = 160;
/// The most tiles, and values, that are transformed at a time.
const TILES: usize = 264;
const SCRATCH: usize = 4 << 20;
/// With fewer, transforming the kernel would cost as much as is saved.
const MIN_PIXELS: usize = 200;
const MIN_CHANNELS: usize = 32;

#[derive(Clone, Copy)]
pub struct Winograd<'a> {
    matmul: &'a Matmul<'a>,
    window: Window,
    /// All there are, and how many are taken at a time.
    tiles: usize,
    at_once: usize,
    depth: usize,
}

/// What one thread works in.
#[derive(Default)]
struct Workspace {
    taps: [Panels; 9],
    /// The kernel at one row of points.
    points: [Panels; 6],
    /// [36, tiles, columns]
    sums: Vec<f32>,
}

impl<'a> Winograd<'a> {
    /// The way to a matmul's main term, if it is a convolution that gains by it.
    pub fn of(matmul: &'a Matmul) -> Option<Self> {
        let window = matmul
            .window
            .filter(|window| (window.size, window.stride, window.shift) == (3, 1, 0))?;
        let [height, width] = window.result;
        let inputs = matmul.a.columns;
        let outputs = matmul.b.rows;
        let depth = (MIN_CHANNELS..=DEPTH)
            .rev()
            .step_by(LANES)
            .find(|depth| inputs.is_multiple_of(*depth))?;
        let tiles = matmul.a.rows / (height * width) * height.div_ceil(4) * width.div_ceil(4);
        let rounds = tiles.div_ceil((SCRATCH / (36 * inputs)).clamp(ROWS, TILES));
        let at_once = tiles.div_ceil(rounds).next_multiple_of(ROWS);
        let gains = matmul.a.rows >= MIN_PIXELS.max(8 * tiles) && outputs >= MIN_CHANNELS;
        (gains && outputs.is_multiple_of(LANES) && matmul.scale == 1.0).then_some(Self {
            matmul,
            window,
            tiles,
            at_once,
            depth,
        })
    }

    pub fn scratch_len(self) -> usize {
        if self.is_narrow() { 0 } else { 36 * self.at_once * self.matmul.a.columns }
    }

    /// Whether the whole kernel, transformed, stays in a core's cache.
    fn is_narrow(self) -> bool {
        self.matmul.a.columns.max(self.matmul.b.rows) <= COLUMNS
    }

    /// With few channels the transforms cost as much as the matmuls, unless their results stay in
    /// the cache. So each thread takes a few tiles at a time all the way.
    fn multiply_narrow(self, source: &[f32], out: &Mutex<&mut [f32]>) {
        let Self { depth, .. } = self;
        let outputs = self.matmul.b.rows;
        let mut taps = Default::default();
        self.pack_taps(&(0..outputs), &(0..depth), &mut taps);
        let kernel = FILTER_MATRIX.map(|factors| {
            let mut points = Default::default();
            pulp::Arch::new().dispatch(FilterTransform(&taps, factors, &mut points));
            points
        });
        let each = self.tiles.div_ceil(rayon::current_num_threads()).next_multiple_of(ROWS);
        Vec::from_iter(spans(0..self.tiles, each)).into_par_iter().for_each(|part| {
            let mut points = vec![0.0; 36 * ROWS * depth];
            let mut sums = vec![0.0; 36 * ROWS * outputs];
            for tiles in spans(part, ROWS) {
                let count = tiles.len();
                let transform = InputTransform(self, source, tiles.clone(), 0, &mut points);
                pulp::Arch::new().dispatch(transform);
                let mut lines = Vec::from_iter(sums.chunks_mut(outputs).take(36 * count));
                for (point, out) in lines.chunks_mut(count).enumerate() {
                    let starts: [_; ROWS] = from_fn(|row| &points[(point * ROWS + row) * depth..]);
                    let rows = Rows { starts: &starts[..count], step: 1 };
                    gemm::multiply(out, false, 1.0, rows, &kernel[point / 6][point % 6]);
                }
                pulp::Arch::new().dispatch(OutputTransform(self, &sums, tiles, 0..outputs, out));
            }
        });
    }

    fn pack_taps(self, columns: &Range<usize>, depths: &Range<usize>, taps: &mut [Panels; 9]) {
        let b = self.matmul.b;
        for (place, panels) in taps.iter_mut().enumerate() {
            let tap = if self.window.direction > 0 { place } else { 8 - place };
            let weights = Matrix { offset: b.offset + tap * b.rows * b.columns, ..b };
            pack(&weights, columns, depths, panels);
        }
    }

    pub fn multiply(self, out: &mut [f32], scratch: &mut [f32]) {
        let source = self.matmul.a.tensor.values();
        let out = Mutex::new(out);
        if self.is_narrow() {
            return self.multiply_narrow(&source, &out);
        }
        let chunks = self.matmul.a.columns / self.depth;
        let outputs = self.matmul.b.rows;
        for tiles in spans(0..self.tiles, self.at_once) {
            // [groups of tiles, chunks of inputs, 36, ROWS, depth], as the matmuls will read it.
            let blocks = scratch.par_chunks_mut(36 * ROWS * self.depth).enumerate();
            blocks.for_each(|(block, to)| {
                let first = tiles.start + block / chunks * ROWS;
                let tiles = first..tiles.end.min(first + ROWS);
                let channel = block % chunks;
                pulp::Arch::new().dispatch(InputTransform(
                    self,
                    &source,
                    tiles,
                    channel * self.depth,
                    to,
                ));
            });
            let across = outputs.div_ceil(COLUMNS);
            let threads = rayon::current_num_threads();
            // Each part transforms the kernel again, so there are only as many as keep threads even.
            let is_even = |parts: &usize| {
                (parts * across).next_multiple_of(threads) * 10 <= parts * across * 11
            };
            let most = tiles.len().div_ceil(4 * ROWS);
            let each = tiles.len().div_ceil((1..most).find(is_even).unwrap_or(most));
            let tasks: Vec<_> = spans(0..tiles.len(), each.next_multiple_of(ROWS))
                .flat_map(|part| {
                    spans(0..outputs, COLUMNS).map(move |columns| (part.clone(), columns))
                })
                .collect();
            tasks.into_par_iter().for_each_init(
                Workspace::default,
                |workspace, (part, columns)| {
                    self.sum(scratch, &part, &columns, workspace);
                    let tiles = tiles.start + part.start..tiles.start + part.end;
                    pulp::Arch::new().dispatch(OutputTransform(
                        self,
                        &workspace.sums,
                        tiles,
                        columns,
                        &out,
                    ));
                },
            );
        }
    }

    /// The 36 matmuls for some of the tiles in `scratch`, and some outputs.
    fn sum(
        self,
        scratch: &[f32],
        tiles: &Range<usize>,
        columns: &Range<usize>,
        workspace: &mut Workspace,
    ) {
        let Workspace { taps, points, sums } = workspace;
        let a = self.matmul.a;
        sums.resize(36 * tiles.len() * columns.len(), 0.0);
        let mut lines: Vec<_> = sums.chunks_mut(columns.len()).collect();
        for (chunk, depths) in spans(0..a.columns, self.depth).enumerate() {
            self.pack_taps(columns, &depths, taps);
            for (point, out) in lines.chunks_mut(tiles.len()).enumerate() {
                if point.is_multiple_of(6) {
                    pulp::Arch::new().dispatch(FilterTransform(
                        taps,
                        FILTER_MATRIX[point / 6],
                        points,
                    ));
                }
                let start = |tile: usize| {
                    let block = tile / ROWS * (a.columns / self.depth) + chunk;
                    &scratch[((block * 36 + point) * ROWS + tile % ROWS) * self.depth..]
                };
                let starts: Vec<_> = tiles.clone().map(start).collect();
                let rows = Rows { starts: &starts, step: 1 };
                gemm::multiply(out, chunk > 0, 1.0, rows, &points[point % 6]);
            }
        }
    }

    /// A tile's picture, and its first row and column.
    fn corner(self, tile: usize) -> [usize; 3] {
        let [down, across] = self.window.result.map(|side| side.div_ceil(4));
        [tile / across / down, tile / across % down * 4, tile % across * 4]
    }
}

/// The pixel that is `at` and `shift` from a tile's corner, in pictures of `size`.
#[inline(always)]
fn pixel(corner: [usize; 3], at: [usize; 2], shift: [i32; 2], size: [usize; 2]) -> Option<usize> {
    let along = |axis: usize| {
        let position = (corner[axis + 1] + at[axis]).checked_add_signed(shift[axis] as isize);
        position.filter(|position| *position < size[axis])
    };
    Some((corner[0] * size[0] + along(0)?) * size[1] + along(1)?)
}

/// The channels at each row and column of a square, as vectors.
#[inline(always)]
pub fn square<'a, S: Simd, const SIDE: usize>(
    channels: impl Fn([usize; 2]) -> &'a [f32],
) -> [[&'a [S::f32s]; SIDE]; SIDE] {
    let mut lines = [[&[][..]; SIDE]; SIDE];
    for (y, row) in lines.iter_mut().enumerate() {
        for (x, line) in row.iter_mut().enumerate() {
            *line = S::as_simd_f32s(channels([y, x])).0;
        }
    }
    lines
}

/// `matrix` times `x`. The matrices are constants, so their zeros and ones cost nothing.
#[inline(always)]
fn times<S: Simd, const FROM: usize, const TO: usize>(
    simd: S,
    matrix: &[[f32; FROM]; TO],
    x: [S::f32s; FROM],
) -> [S::f32s; TO] {
    let mut out = [simd.splat_f32s(0.0); TO];
    for row in 0..TO {
        for column in 0..FROM {
            if matrix[row][column] != 0.0 {
                let factor = simd.splat_f32s(matrix[row][column]);
                out[row] = simd.mul_add_e_f32s(factor, x[column], out[row]);
            }
        }
    }
    out
}

/// `matrix` times the square whose elements are the vector `at` of each of `lines`, times the
/// matrix's transpose.
#[inline(always)]
pub fn both_ways<S: Simd, const FROM: usize, const TO: usize>(
    simd: S,
    matrix: &[[f32; FROM]; TO],
    lines: &[[&[S::f32s]; FROM]; FROM],
    at: usize,
) -> [[S::f32s; TO]; TO] {
    let zero = simd.splat_f32s(0.0);
    let mut half = [[zero; FROM]; TO];
    let mut out = [[zero; TO]; TO];
    for column in 0..FROM {
        let mut line = [zero; FROM];
        for row in 0..FROM {
            line[row] = lines[row][column][at];
        }
        for (half, value) in half.iter_mut().zip(times(simd, matrix, line)) {
            half[column] = value;
        }
    }
    for (out, half) in out.iter_mut().zip(half) {
        *out = times(simd, matrix, half);
    }
    out
}

/// Transforms a group of tiles' pixels, from one channel on.
struct InputTransform<'a>(Winograd<'a>, &'a [f32], Range<usize>, usize, &'a mut [f32]);

impl WithSimd for InputTransform<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self(winograd @ Winograd { matmul, window, depth, .. }, source, tiles, channel, to) =
            self;
        let to = S::as_mut_simd_f32s(to).0;
        let vectors = depth / S::F32_LANES;
        let shift = window.start.map(|start| start + (window.direction - 1));
        for (row, tile) in tiles.enumerate() {
            let corner = winograd.corner(tile);
            let lines = square::<S, 6>(
                #[inline(always)]
                |at| {
                    let inside =
                        |pixel: usize| &source[pixel * matmul.a.columns + channel..][..depth];
                    pixel(corner, at, shift, window.source).map_or(&[0.0; DEPTH][..depth], inside)
                },
            );
            for at in 0..vectors {
                let points = both_ways(simd, &INPUT_MATRIX, &lines, at);
                for (point, value) in points.as_flattened().iter().enumerate() {
                    to[(point * ROWS + row) * vectors + at] = *value;
                }
            }
        }
    }
}

/// Transforms packed taps for the row of points that has these factors.
struct FilterTransform<'a>(&'a [Panels; 9], [f32; 3], &'a mut [Panels; 6]);

impl WithSimd for FilterTransform<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self(taps, [top, middle, bottom], points) = self;
        let mut to =
            points.each_mut().map(|panels| S::as_mut_simd_f32s(panels.shaped_as(&taps[0])).0);
        let taps = taps.each_ref().map(|panels| S::as_simd_f32s(panels.packed()).0);
        let factors = [simd.splat_f32s(top), simd.splat_f32s(middle), simd.splat_f32s(bottom)];
        for at in 0..taps[0].len() {
            let mut row = [simd.splat_f32s(0.0); 3];
            for (tap, values) in taps.iter().enumerate() {
                row[tap % 3] = simd.mul_add_e_f32s(factors[tap / 3], values[at], row[tap % 3]);
            }
            for (to, value) in to.iter_mut().zip(times(simd, &FILTER_MATRIX, row)) {
                to[at] = value;
            }
        }
    }
}

/// Transforms some tiles' sums to their results, in some of the columns.
struct OutputTransform<'a, 'b>(
    Winograd<'a>,
    &'a [f32],
    Range<usize>,
    Range<usize>,
    &'a Mutex<&'b mut [f32]>,
);

impl WithSimd for OutputTransform<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self(winograd, sums, tiles, columns, out) = self;
        let count = tiles.len();
        let width = columns.len();
        let mut results = [[0.0; COLUMNS]; 16];
        for (row, tile) in tiles.enumerate() {
            let lines = square::<S, 6>(
                #[inline(always)]
                |[y, x]| &sums[((6 * y + x) * count + row) * width..][..width],
            );
            for at in 0..width / S::F32_LANES {
                let square = both_ways(simd, &OUTPUT_MATRIX, &lines, at);
                for (result, value) in results.iter_mut().zip(square.as_flattened()) {
                    S::as_mut_simd_f32s(result).0[at] = *value;
                }
            }
            let corner = winograd.corner(tile);
            let mut out = out.lock().expect("no task panics");
            for (place, result) in results.iter().enumerate() {
                if let Some(pixel) =
                    pixel(corner, [place / 4, place % 4], [0; 2], winograd.window.result)
                {
                    out[pixel * winograd.matmul.b.rows..][columns.clone()]
                        .copy_from_slice(&result[..width]);
                }
            }
        }
    }
}
