//! One thread's matrix product, after Goto and van de Geijn (2008).
//!
//! The `gemm` crate wants both factors as f32 matrices in memory, and reached half of the
//! processor's peak in a step. Here the right factor is packed straight from its stored type, and
//! the left one's rows may lie anywhere, as a convolution's do.

use pulp::{Simd, WithSimd};

use super::memory::{CACHE_LINE, prefetch, transpose};

/// The result's rows that are summed in registers at a time, each in [`VECTORS`] vectors.
pub const ROWS: usize = 6;
const VECTORS: usize = if cfg!(target_arch = "aarch64") { 4 } else { 2 };

/// A right factor, as panels of a few vectors' width in which each depth's values are together.
#[derive(Default)]
pub struct Panels {
    values: Vec<f32>,
    /// Where the first panel starts, on a cache line.
    start: usize,
    depth: usize,
    columns: usize,
    lines: Vec<f32>,
}

/// A left factor. A row's elements are `step` apart.
pub struct Rows<'a, 'b> {
    pub starts: &'b [&'a [f32]],
    pub step: usize,
}

/// Rows that receive `scale` times a product. They may end before the product's do.
pub struct Target<'a, 'b> {
    pub rows: &'a mut [&'b mut [f32]],
    pub scale: f32,
}

impl Panels {
    /// The dense matrix `values`, whose rows have `width` elements, or its transpose.
    pub fn of(values: &[f32], width: usize, transposed: bool) -> Self {
        let mut panels = Self::default();
        let lines = values.len() / width;
        let read =
            |line: usize, to: &mut [f32]| to.copy_from_slice(&values[line * width..][..width]);
        match transposed {
            true => panels.pack_columns([width, lines], read),
            false => panels.pack_rows([lines, width], read),
        }
        panels.lines = Vec::new();
        panels
    }

    /// Packs the matrix whose rows `read` gives.
    pub fn pack_rows(&mut self, shape: [usize; 2], read: impl Fn(usize, &mut [f32])) {
        let [depth, columns] = shape;
        let width = panel_width();
        self.reshape(shape, columns.next_multiple_of(width));
        self.lines[columns..].fill(0.0);
        for row in 0..depth {
            read(row, &mut self.lines[..columns]);
            let panels = self.values[self.start..].chunks_exact_mut(depth * width);
            for (panel, part) in panels.zip(self.lines.chunks_exact(width)) {
                copy(part, &mut panel[row * width..][..width]);
            }
        }
    }

    /// Packs the matrix whose columns `read` gives.
    pub fn pack_columns(&mut self, shape: [usize; 2], read: impl Fn(usize, &mut [f32])) {
        let [depth, columns] = shape;
        let width = panel_width();
        self.reshape(shape, width * depth);
        let panels = self.values[self.start..].chunks_exact_mut(depth * width);
        for (first, panel) in (0..columns).step_by(width).zip(panels) {
            for (column, line) in (first..).zip(self.lines.chunks_exact_mut(depth)) {
                if column < columns { read(column, line) } else { line.fill(0.0) }
            }
            transpose(&self.lines, depth, panel);
        }
    }

    /// Its values, in the order of the panels.
    pub fn packed(&self) -> &[f32] {
        &self.values[self.start..][..self.values.len() - CACHE_LINE]
    }

    /// Room for values in the order of `other`'s.
    pub fn shaped_as(&mut self, other: &Self) -> &mut [f32] {
        self.reshape([other.depth, other.columns], 0);
        &mut self.values[self.start..][..other.packed().len()]
    }

    fn reshape(&mut self, [depth, columns]: [usize; 2], lines: usize) {
        self.values.resize(depth * columns.next_multiple_of(panel_width()) + CACHE_LINE, 0.0);
        self.start = self.values.as_ptr().align_offset(4 * CACHE_LINE).min(CACHE_LINE);
        self.lines.resize(lines, 0.0);
        self.depth = depth;
        self.columns = columns;
    }
}

/// Sets the rows `out` to `scale * a * b`, or with `add` adds that to them.
pub fn multiply(out: &mut [&mut [f32]], add: bool, scale: f32, a: Rows, b: &Panels) {
    assert_eq!(a.starts.len(), out.len());
    spread(&mut [Target { rows: out, scale }], add, a, b);
}

/// The same for several targets, for which the product is computed once.
pub fn spread(targets: &mut [Target], add: bool, a: Rows, b: &Panels) {
    assert!(targets.iter().all(|target| target.rows.iter().all(|row| row.len() == b.columns)));
    assert!(b.depth > 0 && a.starts.iter().all(|row| row.len() > (b.depth - 1) * a.step));
    pulp::Arch::new().dispatch(Block { targets, add, a, b });
}

/// The same, for dense matrices. With `transposed`, `a` is stored column by column.
pub fn gemm(out: &mut [f32], add: bool, scale: f32, (a, transposed): (&[f32], bool), b: &Panels) {
    let mut out: Vec<_> = out.chunks_mut(b.columns).collect();
    let (pitch, step) = if transposed { (1, out.len()) } else { (b.depth, 1) };
    let starts: Vec<_> = (0..out.len()).map(|row| &a[row * pitch..]).collect();
    multiply(&mut out, add, scale, Rows { starts: &starts, step }, b);
}

struct Block<'a, 'b, 'c, 'd> {
    targets: &'b mut [Target<'c, 'd>],
    add: bool,
    a: Rows<'a, 'b>,
    b: &'b Panels,
}

impl WithSimd for Block<'_, '_, '_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let Self { a: Rows { starts, step }, b, .. } = self;
        let width = VECTORS * S::F32_LANES;
        for (top, starts) in (0..).step_by(ROWS).zip(starts.chunks(ROWS)) {
            // Past the last row, that one is summed again and not written.
            let starts = std::array::from_fn(|row| starts[row.min(starts.len() - 1)]);
            let panels = b.values[b.start..].chunks_exact(b.depth * width);
            for (first, panel) in (0..b.columns).step_by(width).zip(panels) {
                let panel = S::as_simd_f32s(panel).0;
                let columns = first..b.columns.min(first + width);
                // The targets' memory arrives while the tile is summed.
                for target in self.targets.iter_mut() {
                    for row in target.tile(top).iter() {
                        prefetch(row, columns.start);
                        prefetch(row, columns.end - 1);
                    }
                }
                // SAFETY: `spread` has checked that every row reaches the panel's depth.
                unsafe {
                    if columns.len() <= S::F32_LANES {
                        self.write(simd, sum_tile::<S, 1>(simd, starts, step, panel), top, columns);
                    } else {
                        self.write(
                            simd,
                            sum_tile::<S, VECTORS>(simd, starts, step, panel),
                            top,
                            columns,
                        );
                    }
                }
            }
        }
    }
}

impl Block<'_, '_, '_, '_> {
    #[inline(always)]
    fn write<S: Simd, const WIDTH: usize>(
        &mut self,
        simd: S,
        sums: [[S::f32s; WIDTH]; ROWS],
        top: usize,
        columns: std::ops::Range<usize>,
    ) {
        for target in self.targets.iter_mut() {
            let scale = simd.splat_f32s(target.scale);
            write_tile(simd, sums, target.tile(top), columns.clone(), self.add, scale);
        }
    }
}

impl<'b> Target<'_, 'b> {
    /// Those that it has of a tile's rows.
    #[inline(always)]
    fn tile(&mut self, top: usize) -> &mut [&'b mut [f32]] {
        let end = self.rows.len().min(top + ROWS);
        &mut self.rows[top.min(end)..end]
    }
}

/// # Safety
/// Each of `starts` must hold an element, `step` apart, for each depth of the panel.
#[inline(always)]
unsafe fn sum_tile<S: Simd, const WIDTH: usize>(
    simd: S,
    starts: [&[f32]; ROWS],
    step: usize,
    panel: &[S::f32s],
) -> [[S::f32s; WIDTH]; ROWS] {
    let mut sums = [[simd.splat_f32s(0.0); WIDTH]; ROWS];
    for (depth, right) in panel.as_chunks::<VECTORS>().0.iter().enumerate() {
        for row in 0..ROWS {
            // SAFETY: the caller's promise.
            let left = simd.splat_f32s(unsafe { *starts[row].get_unchecked(depth * step) });
            for column in 0..WIDTH {
                sums[row][column] = simd.mul_add_e_f32s(left, right[column], sums[row][column]);
            }
        }
    }
    sums
}

#[inline(always)]
fn write_tile<S: Simd, const WIDTH: usize>(
    simd: S,
    sums: [[S::f32s; WIDTH]; ROWS],
    out: &mut [&mut [f32]],
    columns: std::ops::Range<usize>,
    add: bool,
    scale: S::f32s,
) {
    let zero = simd.splat_f32s(0.0);
    if out.len() == ROWS && columns.len() == WIDTH * S::F32_LANES {
        for row in 0..ROWS {
            let whole = &mut S::as_mut_simd_f32s(&mut out[row][columns.clone()]).0[..WIDTH];
            for column in 0..WIDTH {
                let addend = if add { whole[column] } else { zero };
                whole[column] = simd.mul_add_e_f32s(sums[row][column], scale, addend);
            }
        }
        return;
    }
    for (row, sums) in out.iter_mut().zip(sums) {
        for (part, sum) in row[columns.clone()].chunks_mut(S::F32_LANES).zip(sums) {
            let addend = if add { simd.partial_load_f32s(part) } else { zero };
            simd.partial_store_f32s(part, simd.mul_add_e_f32s(sum, scale, addend));
        }
    }
}

pub fn panel_width() -> usize {
    struct Lanes;
    impl WithSimd for Lanes {
        type Output = usize;

        fn with_simd<S: Simd>(self, _: S) -> usize {
            S::F32_LANES
        }
    }
    VECTORS * pulp::Arch::new().dispatch(Lanes)
}

/// For runs so short that a call to `memcpy` would cost more than the copy.
#[inline(always)]
fn copy(from: &[f32], to: &mut [f32]) {
    match (from.as_chunks::<8>(), to.as_chunks_mut::<8>()) {
        (([a, b], []), ([c, d], [])) => (*c, *d) = (*a, *b),
        _ => to.copy_from_slice(from),
    }
}
