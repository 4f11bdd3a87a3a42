//! The steps that the kernels on `mma.sync`, `ldmatrix` and `cp.async` share. CUDA has them from
//! Ampere on.
//!
//! These fragments have a published layout, so sums are worked on where they lie. A lane holds a
//! pair of neighbours in row `lane / 4`, from column `2 * (lane % 4)` on, of each 8 × 8 quarter of
//! a block. A block's four quarters go down first and then across, but a right factor's across first.
//!
//! Shared memory is reached by its own 32-bit addresses. Through CubeCL's indices, every constant
//! offset would cost two instructions, where here it is part of the one that loads.

use cubecl::cmma::MmaDefinition;
use cubecl::prelude::*;
use cubecl_cpp::cuda::ptx::generic_to_shared;

use super::stage::{Order, Words};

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

/// The address of a kernel's shared memory, which holds this many lines.
#[cube]
pub fn stage<T: Float>(#[comptime] lines: usize) -> u32 {
    let stage = Shared::<[Line<T>]>::new_aligned_slice(lines, 128usize);
    generic_to_shared::<Line<T>>(stage[0..lines].as_ptr())
}

/// The bytes of some lines.
#[cube]
pub fn bytes(lines: usize) -> u32 {
    16 * lines as u32
}

/// Starts copying a line to `further` lines past the address `to`, or zeros where it is not
/// `present`.
#[cube]
pub fn copy_line<T: Float>(
    source: &[Line<T>],
    from: usize,
    present: bool,
    to: u32,
    #[comptime] further: usize,
) {
    let line = source[from..from + 1].as_ptr();
    let size = select(present, 16u32, 0u32);
    let offset = comptime!(16 * further);
    gpu_asm!(
        "cp.async.cg.shared.global [{to}+{offset}], [{line}], 16, {size};",
        to = mem_out(_) to, offset = const offset, line = mem_in(_) line, size = in(_) size,
        options(explicit_mem),
    );
}

/// Makes a group of the copies that have been started.
#[cube]
pub fn commit() {
    gpu_asm!("cp.async.commit_group;");
}

/// Waits until at most `pending` groups of copies are on their way, for the whole cube.
#[cube]
pub fn wait_for_copies(#[comptime] pending: usize) {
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

/// How a factor is staged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    /// In lines.
    pub pitch: usize,
    pub order: Order,
    pub is_left: bool,
}

/// 16 rows and 16 depths of a factor that is staged at the address `base`. They start at `row` past
/// `first_row`, and at `depth`, which are all multiples of 16.
#[cube]
pub fn block<T: Float>(
    base: u32,
    first_row: usize,
    #[comptime] row: usize,
    #[comptime] depth: usize,
    #[comptime] layout: Layout,
) -> Array<Pair<T>> {
    let pitch = comptime!(layout.pitch);
    let transposed = comptime!(layout.order != Order::KMajor);
    // Each eight lanes name the rows of one quarter.
    let (lane_row, lane_line) = if comptime!(transposed != layout.is_left) {
        (lane() % 16, lane() / 16)
    } else {
        (lane() / 16 * 8 + lane() % 8, lane() / 8 % 2)
    };
    let (rows, lines) = comptime!(if transposed { (depth, row / 8) } else { (row, depth / 8) });
    // Lines that are permuted cannot be passed over by an offset.
    let (within, beyond) =
        comptime!(if pitch % 2 == 1 { (0usize, lines) } else { (lines, 0usize) });
    let start = if transposed {
        place(lane_row, first_row / 8 + within + lane_line, pitch)
    } else {
        first_row * pitch + place(lane_row, within + lane_line, pitch)
    };
    let address = base + bytes(start);
    let offset = comptime!(16 * (rows * pitch + beyond));
    let turn = comptime!(if transposed { ".trans" } else { "" });
    let words: Words;
    gpu_asm!(
        "ldmatrix.sync.aligned.m8n8.x4{turn}.shared.b16 {words}, [{address}+{offset}];",
        turn = const turn, words = out(_) words, address = in(_) address, offset = const offset,
    );
    let mut block = Array::<Pair<T>>::new(4usize);
    #[unroll]
    for quarter in 0..4usize {
        block[quarter] = Pair::<T>::reinterpret(words.extract(quarter));
    }
    block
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
            rows[0] = right[2 * half];
            rows[1] = right[2 * half + 1];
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
