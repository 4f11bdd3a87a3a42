//! FlashAttention-2 (Dao, 2023) on `mma.sync`, for CUDA from Ampere on.
//!
//! A plane keeps its outer tokens, their scores and its result in registers. The inner tokens come
//! into shared memory a tile ahead, so a tile has one barrier.

mod backward;
mod forward;
mod steps;

use cubecl::prelude::*;

use self::backward::attention_backward_flash;
use self::forward::attention_forward_flash;
use super::problem::Side;
use super::{Gradient, Launcher, sides};
use crate::Tensor;
use crate::gpu::Card;
use crate::gpu::mma::LANES;

/// The inner tokens that are staged at a time.
const TILE: usize = 64;

/// How one kernel divides its work, which the 255 registers of a unit decide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    head_size: usize,
    planes: usize,
    /// The blocks of 16 tokens that a plane owns.
    down: usize,
    /// The blocks of 16 inner tokens whose scores it holds at a time.
    across: usize,
}

impl Shape {
    /// A wide head leaves room for one cube on a multiprocessor, so that cube is twice as large.
    fn new(head_size: usize, down: usize, across: usize) -> Self {
        Self { head_size, planes: if head_size > 80 { 8 } else { 4 }, down, across }
    }

    fn forward(head_size: usize) -> Self {
        Self::new(head_size, if head_size <= 64 { 2 } else { 1 }, 4)
    }

    fn backward(head_size: usize, side: Side) -> Self {
        match (head_size, side) {
            (..=64, Side::Queries) => Self::new(head_size, 2, 1),
            (..=80, _) => Self::new(head_size, 1, 2),
            (_, Side::KeysAndValues) => Self::new(head_size, 1, 1),
            _ => Self::new(head_size, 1, 2),
        }
    }

    /// The head's blocks of 16 channels. The last may be half zeros.
    fn pieces(self) -> usize {
        self.head_size.div_ceil(16)
    }

    /// Lines from one staged token to the next. It is odd, which spreads tokens over the banks.
    fn pitch(self) -> usize {
        2 * self.pieces() + 1
    }

    /// The lines of one tensor's tile. A stage has two tensors', and there are two stages.
    fn tile_lines(self) -> usize {
        TILE * self.pitch()
    }

    fn tokens(self) -> usize {
        16 * self.down * self.planes
    }

    fn dim(self) -> CubeDim {
        CubeDim::new_1d((self.planes * LANES) as u32)
    }
}

pub fn fits(card: &Card, head_size: usize) -> bool {
    4 * 16 * Shape::forward(head_size).tile_lines() <= card.shared_bytes()
}

pub(super) fn forward(launcher: &Launcher, out: &Tensor, logsumexp: &Tensor) {
    let attention = launcher.attention;
    let shape = Shape::forward(launcher.sizes.head_size);
    for (client, count, problem) in launcher.launches(true, shape.tokens(), 1) {
        // SAFETY: the kernel checks tokens and channels against sizes taken from these tensors.
        unsafe {
            attention_forward_flash::launch_unchecked(
                client,
                count,
                shape.dim(),
                attention.q.arg(),
                attention.k.arg(),
                attention.v.arg(),
                launcher.bias(),
                out.arg(),
                logsumexp.arg(),
                problem,
                shape,
                out.dtype().elem(),
            );
        }
    }
}

pub(super) fn backward(launcher: &Launcher, gradient: &Gradient) {
    let head_size = launcher.sizes.head_size;
    for &side in sides(head_size > 128) {
        let shape = Shape::backward(head_size, side);
        for (client, count, problem) in launcher.launches(side == Side::Queries, shape.tokens(), 1)
        {
            let [outer, outer_second, inner, inner_second, outer_grad, value_grad] =
                gradient.buffers(launcher.attention, side);
            // SAFETY: as in `forward`.
            unsafe {
                attention_backward_flash::launch_unchecked(
                    client,
                    count,
                    shape.dim(),
                    outer,
                    outer_second,
                    inner,
                    inner_second,
                    gradient.output.out.arg(),
                    gradient.output.logsumexp.arg(),
                    launcher.bias(),
                    gradient.row_stats.arg(),
                    outer_grad,
                    value_grad,
                    problem,
                    side,
                    shape,
                    gradient.grad.dtype().elem(),
                );
            }
        }
    }
}
