//! The product of two tiles in shared memory, on which matmul, convolution and attention stand.
//!
//! A cube has 16 × 16 units. The unit at (x, y) owns the cells at rows y, y + 16, … and columns
//! x, x + 16, … of the result. On the portable path it sums them in registers. On matrix units the
//! sums are fragments, whose layout is the driver's secret, so they reach their units through
//! shared memory. Planes may be narrower than a tile was laid out for, and fragments of any shape.

use cubecl::prelude::*;

use crate::DType;

pub const SIDE: usize = 16;
pub const UNITS: usize = SIDE * SIDE;

/// Four neighbours along the axis that is summed over.
pub type Quad<S> = Vector<S, Const<4>>;

#[cube]
pub fn splat(value: f32) -> Quad<f32> {
    Vector::cast_from(value)
}

/// A card's fragment shape, and the width of plane that a kernel is laid out for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Units {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub width: usize,
    /// Whether the driver chooses among several widths, as it compiles each kernel.
    pub varies: bool,
}

impl Units {
    pub fn new(shape: [u32; 3], width: usize, varies: bool) -> Option<Self> {
        let [m, n, k] = shape.map(|side| side as usize);
        let usable = [8, 16].contains(&m) && [8, 16].contains(&n) && [8, 16, 32].contains(&k);
        (usable && (1..=UNITS).contains(&width)).then_some(Self { m, n, k, width, varies })
    }
}

/// The width that the driver gave this kernel's planes. The built-ins for it and for a plane's
/// number are not used, as CubeCL declares them in a way that is not valid SPIR-V. Planes are
/// taken to be runs of neighbouring units, which the self-check proves.
#[cube]
pub fn plane_width(#[comptime] units: Units) -> usize {
    if comptime!(units.varies) {
        // A sum of ones would be simpler, but CubeCL marks it as uniform in a way that is invalid.
        (plane_max(UNIT_POS) - plane_min(UNIT_POS) + 1) as usize
    } else {
        comptime!(units.width).runtime()
    }
}

/// The shape of one cube's result, and how it is summed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tile {
    pub rows: usize,
    pub columns: usize,
    /// How much of the summed axis is in shared memory at a time.
    pub depth: usize,
    pub units: Option<Units>,
    /// Whether short loops are hidden from the driver: see [`loop_count`].
    pub rolled: bool,
    /// On matrix units, the planes form a grid of this many rows and columns of fragments.
    planes: (usize, usize),
}

impl Tile {
    /// All sides are multiples of 16, and on matrix units the depth is one of 32. `None` if the
    /// planes cannot be laid over them.
    pub fn new([rows, columns, depth]: [usize; 3], units: Option<Units>) -> Option<Self> {
        let Some(Units { m, n, width, .. }) = units else {
            return Some(Self { rows, columns, depth, units, rolled: false, planes: (1, 1) });
        };
        let grids =
            (1..=rows / m).flat_map(|down| (1..=columns / n).map(move |across| (down, across)));
        let covers =
            |span: usize, side: usize| span.is_multiple_of(SIDE) && side.is_multiple_of(span);
        grids
            .filter(|&(down, across)| down * across <= UNITS / width)
            .filter(|&(down, across)| covers(down * m, rows) && covers(across * n, columns))
            .map(|planes| Self { rows, columns, depth, units, rolled: false, planes })
            .min_by_key(|tile| {
                let (down, across) = tile.fragments();
                (down * across, down + across)
            })
    }

    pub fn rolled(self, rolled: bool) -> Self {
        Self { rolled, ..self }
    }

    /// The type in shared memory, for tensors of `dtype`.
    pub fn staged(self, dtype: DType) -> DType {
        if self.units.is_some() { dtype } else { DType::F32 }
    }

    pub fn quads(self) -> usize {
        self.depth / 4
    }

    /// Quads from one staged row to the next. The spare 16 bytes spread rows over the banks.
    pub fn pitch(self) -> usize {
        self.quads() + if self.units.is_some() { 2 } else { 1 }
    }

    /// The rows and columns of cells that each unit owns.
    pub fn cells(self) -> (usize, usize) {
        (self.rows / SIDE, self.columns / SIDE)
    }

    /// The floats through which one fragment of each plane reaches the units.
    pub fn drain_len(self) -> usize {
        self.span().0 * self.drain_pitch()
    }

    /// The spare floats spread a fragment's rows over the banks.
    fn drain_pitch(self) -> usize {
        self.span().1 + 8
    }

    pub fn stage_bytes(self) -> usize {
        (self.rows + self.columns) * self.pitch() * if self.units.is_some() { 8 } else { 16 }
    }

    pub fn shape(self) -> (usize, usize, usize) {
        self.units.map_or((1, 1, 1), |units| (units.m, units.n, units.k))
    }

    /// The rows and columns that the grid of planes covers at a time.
    pub fn span(self) -> (usize, usize) {
        (self.planes.0 * self.shape().0, self.planes.1 * self.shape().1)
    }

    /// The rows and columns of fragments that each plane owns.
    pub fn fragments(self) -> (usize, usize) {
        match self.units {
            Some(_) => (self.rows / self.span().0, self.columns / self.span().1),
            None => (0, 0),
        }
    }
}

/// Shared memory for both factors, each a row of quads for each row or column of the result.
#[derive(CubeType)]
pub struct Stage<S: Float> {
    pub a: Shared<[Quad<S>]>,
    pub b: Shared<[Quad<S>]>,
    /// Free for the kernel's own use while no [`Sum`] is being finished.
    pub scratch: Shared<[f32]>,
    /// On matrix units, the number of this unit's plane.
    plane: usize,
}

#[cube]
impl<S: Float> Stage<S> {
    pub fn new(#[comptime] tile: Tile, #[comptime] scratch: usize) -> Self {
        let mut plane = 0usize;
        if comptime!(tile.units.is_some()) {
            plane = UNIT_POS as usize / plane_width(comptime!(tile.units.unwrap()));
        }
        Stage::<S> {
            plane,
            a: Shared::new_aligned_slice(comptime!(tile.rows * tile.pitch()), 32usize),
            b: Shared::new_aligned_slice(comptime!(tile.columns * tile.pitch()), 32usize),
            scratch: Shared::new_aligned_slice(scratch, 32usize),
        }
    }
}

/// `count` accumulator fragments of zeros, for matrix units of the shape (m, n, k).
#[cube]
pub fn accumulators(
    #[comptime] count: usize,
    #[comptime] shape: (usize, usize, usize),
) -> Sequence<cmma::Matrix<f32>> {
    let mut fragments = Sequence::new();
    #[unroll]
    for _ in 0..count {
        fragments.push(cmma::Matrix::<f32>::from_value(
            cmma::MatrixIdent::Accumulator,
            comptime!(shape.0),
            comptime!(shape.1),
            comptime!(shape.2),
            cmma::MatrixLayout::Undefined,
            0.0,
        ));
    }
    fragments
}

/// A tile of sums in f32.
#[derive(CubeType)]
pub struct Sum {
    /// This unit's cells, row by row. On matrix units they lag until [`Sum::finish`].
    pub cells: Array<f32>,
    fragments: Sequence<cmma::Matrix<f32>>,
    #[cube(comptime)]
    tile: Tile,
}

#[cube]
impl Sum {
    pub fn new(#[comptime] tile: Tile) -> Self {
        let count = comptime!(tile.cells().0 * tile.cells().1);
        let mut cells = Array::<f32>::new(count);
        #[unroll]
        for i in 0..count {
            cells[i] = 0.0;
        }
        let fragments = accumulators(
            comptime!(tile.fragments().0 * tile.fragments().1),
            comptime!(tile.shape()),
        );
        Sum { cells, fragments, tile }
    }

    /// Adds the product of the staged factors. Every unit of the cube must call this.
    pub fn add<S: Float>(&mut self, stage: &Stage<S>) {
        sync_cube();
        if comptime!(self.tile.units.is_some()) {
            self.add_on_units(stage);
        } else {
            self.add_in_registers(stage);
        }
        sync_cube();
    }

    fn add_in_registers<S: Float>(&mut self, stage: &Stage<S>) {
        let tile = comptime!(self.tile);
        let (rows, columns) = comptime!(tile.cells());
        let pitch = comptime!(tile.pitch());
        // A small tile takes several quads a turn, or the loop would cost more than its work.
        let each = comptime!(if rows * columns == 1 { 4usize } else { 1usize });
        for turn in 0..loop_count(comptime!(tile.quads() / each), comptime!(tile.rolled)) {
            #[unroll]
            for next in 0..each {
                let quad = turn * each + next;
                let mut b = Array::<Quad<f32>>::new(columns);
                #[unroll]
                for j in 0..columns {
                    b[j] = Vector::cast_from(stage.b[cell_column(j) * pitch + quad]);
                }
                #[unroll]
                for i in 0..rows {
                    let a = Quad::<f32>::cast_from(stage.a[cell_row(i) * pitch + quad]);
                    #[unroll]
                    for j in 0..columns {
                        let mut cell = self.cells[i * columns + j];
                        #[unroll]
                        for lane in 0..4usize {
                            cell += a.extract(lane) * b[j].extract(lane);
                        }
                        self.cells[i * columns + j] = cell;
                    }
                }
            }
        }
    }

    fn add_on_units<S: Float>(&mut self, stage: &Stage<S>) {
        let tile = comptime!(self.tile);
        let (m, n, k) = comptime!(tile.shape());
        let (down, across) = comptime!(tile.fragments());
        let (span_rows, span_columns) = comptime!(tile.span());
        let pitch = comptime!(tile.pitch());
        let stride = comptime!(4 * pitch as u32);
        let (row, column) = plane_corner(stage.plane, tile);
        if row < span_rows {
            for turn in 0..loop_count(comptime!(tile.depth / 32), comptime!(tile.rolled)) {
                #[unroll]
                for step in 0..comptime!(32 / k) {
                    let quad = turn * 8 + step * k / 4;
                    let mut b = Sequence::<cmma::Matrix<Quad<S>>>::new();
                    #[unroll]
                    for j in 0..across {
                        let start = (j * span_columns + column) * pitch + quad;
                        b.push(cmma::Matrix::<Quad<S>>::from_slice(
                            cmma::MatrixIdent::B,
                            m,
                            n,
                            k,
                            cmma::MatrixLayout::ColMajor,
                            &stage.b[start..stage.b.len()],
                            stride,
                        ));
                    }
                    #[unroll]
                    for i in 0..down {
                        let start = (i * span_rows + row) * pitch + quad;
                        let a = cmma::Matrix::<Quad<S>>::from_slice(
                            cmma::MatrixIdent::A,
                            m,
                            n,
                            k,
                            cmma::MatrixLayout::RowMajor,
                            &stage.a[start..stage.a.len()],
                            stride,
                        );
                        #[unroll]
                        for j in 0..across {
                            let sum = &self.fragments[i * across + j];
                            cmma::execute(&a, &b[j], sum, sum);
                        }
                    }
                }
            }
        }
    }

    /// Brings `cells` up to date. Every unit of the cube must call this.
    pub fn finish<S: Float>(&mut self, stage: &mut Stage<S>) {
        let tile = comptime!(self.tile);
        let (down, across) = comptime!(tile.fragments());
        let (span_rows, span_columns) = comptime!(tile.span());
        let rows = comptime!(span_rows / SIDE);
        let columns = comptime!(span_columns / SIDE);
        let pitch = comptime!(tile.drain_pitch());
        #[unroll]
        for index in 0..comptime!(down * across) {
            let (row, column) = plane_corner(stage.plane, tile);
            if row < span_rows {
                let end = stage.scratch.len();
                cmma::store(
                    &mut stage.scratch[row * pitch + column..end],
                    &self.fragments[index],
                    comptime!(pitch as u32),
                    cmma::MatrixLayout::RowMajor,
                );
            }
            cmma::fill(&mut self.fragments[index], 0.0);
            sync_cube();
            #[unroll]
            for i in 0..rows {
                #[unroll]
                for j in 0..columns {
                    let cell = (index / across * rows + i) * comptime!(tile.cells().1)
                        + index % across * columns
                        + j;
                    self.cells[cell] += stage.scratch[cell_row(i) * pitch + cell_column(j)];
                }
            }
            sync_cube();
        }
    }
}

/// `count`, as the length of a loop. A software driver is kept from seeing it, as it would take
/// minutes to compile each unrolled kernel. No launch that uses this has a third axis.
#[cube]
pub fn loop_count(#[comptime] count: usize, #[comptime] rolled: bool) -> usize {
    if rolled { count * CUBE_COUNT_Z as usize } else { count.runtime() }
}

/// The tile's row that holds this unit's `i`th row of cells.
#[cube]
pub fn cell_row(i: usize) -> usize {
    UNIT_POS as usize / SIDE + i * SIDE
}

/// The tile's column that holds this unit's `j`th column of cells.
#[cube]
pub fn cell_column(j: usize) -> usize {
    UNIT_POS as usize % SIDE + j * SIDE
}

/// Where this plane's first fragment lies. Spare planes get a row past the span, and rest.
#[cube]
pub fn plane_corner(plane: usize, #[comptime] tile: Tile) -> (usize, usize) {
    let across = comptime!(tile.planes.1);
    (plane / across * comptime!(tile.shape().0), plane % across * comptime!(tile.shape().1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fragments_of_known_cards_cover_every_tile() {
        let cards = [
            ([16, 16, 16], 32),
            ([16, 16, 16], 64),
            ([8, 8, 8], 32),
            ([8, 16, 16], 32),
            ([8, 8, 8], 8),
        ];
        for (shape, plane) in cards {
            let units = Units::new(shape, plane, false).unwrap();
            for (rows, columns) in [(64, 48), (64, 64), (64, 80), (128, 64), (128, 128)] {
                let tile = Tile::new([rows, columns, 32], Some(units)).unwrap();
                let (down, across) = tile.fragments();
                assert_eq!((down * tile.span().0, across * tile.span().1), (rows, columns));
                assert!(tile.planes.0 * tile.planes.1 * plane <= UNITS);
            }
        }
    }
}
