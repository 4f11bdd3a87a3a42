//! The steps that the kernels on `mma.sync`, `ldmatrix` and `cp.async` share. CUDA has them from
//! Ampere on.
//!
//! These fragments have a published layout, so sums are worked on where they lie. A lane holds a
//! pair of neighbours in row `lane / 4`, from column `2 * (lane % 4)` on, of each 8 × 8 quarter of
//! a block. A block's four quarters go down first, and then across.

use cubecl::cmma::{MatrixIdent, MmaDefinition};
use cubecl::prelude::barrier::copy_async_checked;
use cubecl::prelude::*;

use super::stage::Order;

pub const LANES: usize = 32;

/// Sixteen bytes: what `cp.async` copies, and `ldmatrix` takes as a row.
pub type Line<T> = Vector<T, Const<8>>;
pub type Pair<T> = Vector<T, Const<2>>;

/// How rows of lines lie in shared memory, so that eight rows reach every bank once. An odd pitch
/// does that by itself. Otherwise the pitch is a power of two, and each row's lines are permuted.
#[cube]
pub fn place(row: usize, line: usize, #[comptime] pitch: usize) -> usize {
    if comptime!(pitch % 2 == 1) {
        row * pitch + line
    } else {
        row * pitch + (line ^ (row / comptime!(8usize.div_ceil(pitch)) % comptime!(pitch.min(8))))
    }
}

/// Starts copying a line into shared memory, or zeros where it is not `present`.
#[cube]
pub fn copy_line<T: Float>(
    source: &[Line<T>],
    from: usize,
    present: bool,
    stage: &mut Shared<[Line<T>]>,
    to: usize,
) {
    let count = select(present, 1usize, 0usize);
    copy_async_checked(&source[from..from + count], &mut stage[to..to + 1], 8u32);
}

/// Makes a group of the copies that have been started.
#[cube]
pub fn commit() {
    gpu_asm!("cp.async.commit_group;");
}

/// Waits until at most `pending` groups of copies are on their way, for the whole cube.
#[cube]
pub fn arrive(#[comptime] pending: usize) {
    gpu_asm!("cp.async.wait_group {pending};", pending = const pending);
    sync_cube();
}

#[cube]
pub fn lane() -> usize {
    UNIT_POS as usize % LANES
}

/// The row and the first column, within a block, of this lane's pair in one quarter.
#[cube]
pub fn pair_at(quarter: usize) -> (usize, usize) {
    (quarter % 2 * 8 + lane() / 4, quarter / 2 * 8 + lane() % 4 * 2)
}

/// 16 rows and 16 depths of a factor that is staged from `base` on. `row` and `depth` are multiples
/// of 16.
#[cube]
pub fn block<T: Float>(
    stage: &Shared<[Line<T>]>,
    base: usize,
    row: usize,
    depth: usize,
    #[comptime] pitch: usize,
    #[comptime] order: Order,
) -> Array<Pair<T>> {
    let (lane, turned) = (lane(), comptime!(order != Order::Along));
    let at = if turned {
        base + depth * pitch + place(lane / 16 * 8 + lane % 8, row / 8 + lane / 8 % 2, pitch)
    } else {
        base + row * pitch + place(lane % 16, depth / 8 + lane / 16, pitch)
    };
    let mma = MmaDefinition::<T, T, f32>::new(16usize, 8usize, 16usize);
    mma.load_matrix::<Line<T>, Const<2>>(&stage[at..at + 1], MatrixIdent::A, 4usize, turned)
}

/// Blocks of 16 × 16 sums in f32.
#[derive(CubeType)]
pub struct Sums {
    /// The left and the right half of each block.
    halves: Sequence<Array<Pair<f32>>>,
}

#[cube]
impl Sums {
    pub fn new(#[comptime] blocks: usize) -> Self {
        let mut halves = Sequence::new();
        #[unroll]
        for _ in 0..2 * blocks {
            let mut half = Array::<Pair<f32>>::new(2usize);
            half[0] = Pair::<f32>::zeroed();
            half[1] = Pair::<f32>::zeroed();
            halves.push(half);
        }
        Sums { halves }
    }

    /// Adds `left * rightᵀ` to one block.
    pub fn add<T: Float>(
        &mut self,
        #[comptime] block: usize,
        left: &Array<Pair<T>>,
        right: &Array<Pair<T>>,
    ) {
        let mma = MmaDefinition::<T, T, f32>::new(16usize, 8usize, 16usize);
        #[unroll]
        for half in 0..2usize {
            let mut rows = Array::<Pair<T>>::new(2usize);
            rows[0] = right[half];
            rows[1] = right[half + 2];
            mma.execute_inplace(left, &rows, &mut self.halves[2 * block + half]);
        }
    }

    pub fn get(&self, #[comptime] block: usize, #[comptime] quarter: usize) -> Pair<f32> {
        get(&self.halves[comptime!(2 * block + quarter / 2)], comptime!(quarter % 2))
    }

    pub fn set(&mut self, #[comptime] block: usize, #[comptime] quarter: usize, pair: Pair<f32>) {
        set(&mut self.halves[comptime!(2 * block + quarter / 2)], comptime!(quarter % 2), pair);
    }

    /// One block as the left factor of a further product, whose layout it has already.
    pub fn factor<T: Float>(&self, #[comptime] block: usize) -> Array<Pair<T>> {
        let mut factor = Array::<Pair<T>>::new(4usize);
        #[unroll]
        for quarter in 0..4usize {
            factor[quarter] = Vector::cast_from(self.get(block, quarter));
        }
        factor
    }
}

#[cube]
fn get(half: &Array<Pair<f32>>, #[comptime] index: usize) -> Pair<f32> {
    half[index]
}

#[cube]
fn set(half: &mut Array<Pair<f32>>, #[comptime] index: usize, pair: Pair<f32>) {
    half[index] = pair;
}

#[cube]
pub fn exp2(x: f32) -> f32 {
    let power: f32;
    gpu_asm!("ex2.approx.ftz.f32 {}, {};", out(_) power, in(_) x, options(pure, nomem));
    power
}
