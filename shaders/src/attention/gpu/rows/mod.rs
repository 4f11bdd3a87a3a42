//! Attention on fragments whose layout is secret: for Vulkan, Metal, and CUDA before Ampere.
//!
//! Each plane owns whole rows of scores. They reach its lanes through shared memory of its own, so
//! the cube meets only to stage the next tokens, at two barriers for each tile.

mod backward;
mod forward;
mod steps;

use cubecl::prelude::*;

use self::backward::attention_backward_rows;
use self::forward::attention_forward_rows;
use super::problem::Side;
use super::{Gradient, Launcher, sides};
use crate::Tensor;
use crate::gpu::Card;
use crate::gpu::tile::Units;

const PLANES: usize = 4;
/// The inner tokens that are staged at a time.
const TILE: usize = 32;
/// Quads from one row of a plane's scores to the next, and the same for its weights. The spare 16
/// bytes spread rows over the banks.
const SCORES_PITCH: usize = TILE / 4 + 1;
const WEIGHTS_PITCH: usize = TILE / 4 + 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rows {
    units: Units,
    head_size: usize,
    rolled: bool,
    /// Whether the second of a cube's outer tensors stays in shared memory, and not in fragments.
    parks: bool,
    is_emulated: bool,
    is_cuda: bool,
}

impl Rows {
    /// `None` if the card's planes or its shared memory do not suit.
    pub fn choose(card: &Card, units: Units, head_size: usize) -> Option<Self> {
        let is_emulated = card.is_emulated();
        let is_cuda = card.cuda().is_some();
        // The cards whose planes vary are AMD's and Intel's, where a wide head's fragments would
        // spill. Software Vulkan goes their way, so that it is tested.
        let is_tight = head_size > 64 && (units.varies || is_emulated);
        let rows = |parks| Self {
            units,
            head_size,
            rolled: is_tight || is_emulated,
            parks,
            is_emulated,
            is_cuda,
        };
        let suits = rows(false).rows().is_multiple_of(units.m) && units.width <= 64;
        let fits = |rows: &Self| suits && rows.shared_bytes() <= card.shared_bytes();
        [is_tight, false].map(rows).into_iter().find(fits)
    }

    fn shared_bytes(self) -> usize {
        8 * self.staged() * self.pitch() + self.tokens() * (16 * SCORES_PITCH + 8 * WEIGHTS_PITCH)
    }

    /// The tokens in shared memory: a tile of each of two tensors, and then those that are parked.
    fn staged(self) -> usize {
        if self.parks { 4 * TILE } else { 2 * TILE }
    }

    /// The tokens that a plane owns.
    fn rows(self) -> usize {
        self.units.width.min(16)
    }

    /// The lanes that share a row.
    fn sharers(self) -> usize {
        self.units.width / self.rows()
    }

    /// The quads of a row of scores that each of them takes.
    fn quads(self) -> usize {
        TILE / 4 / self.sharers()
    }

    /// The head, with zeros up to whole fragments.
    fn channels(self) -> usize {
        self.head_size.next_multiple_of(self.units.k.max(self.units.n))
    }

    /// Quads from one staged token to the next.
    fn pitch(self) -> usize {
        self.channels() / 4 + 2
    }

    /// The fragments in a plane's rows.
    fn down(self) -> usize {
        self.rows() / self.units.m
    }

    fn tokens(self) -> usize {
        PLANES * self.rows()
    }

    fn dim(self) -> CubeDim {
        CubeDim::new_1d((PLANES * self.units.width) as u32)
    }
}

pub(super) fn forward(launcher: &Launcher, rows: Rows, out: &Tensor, logsumexp: &Tensor) {
    let attention = launcher.attention;
    let rows = Rows { parks: false, ..rows };
    for (client, count, problem) in launcher.launches(true, rows.tokens(), 1) {
        // SAFETY: the kernel checks tokens and channels against sizes taken from these tensors.
        unsafe {
            attention_forward_rows::launch_unchecked(
                client,
                count,
                rows.dim(),
                attention.q.arg(),
                attention.k.arg(),
                attention.v.arg(),
                launcher.bias(),
                out.arg(),
                logsumexp.arg(),
                problem,
                rows,
                out.dtype().elem(),
            );
        }
    }
}

pub(super) fn backward(launcher: &Launcher, rows: Rows, gradient: &Gradient) {
    for &side in sides(rows.head_size > 80) {
        let rows = Rows { parks: rows.parks && side.has_outer_grad(), ..rows };
        for (client, count, problem) in launcher.launches(side == Side::Queries, rows.tokens(), 1) {
            let [outer, outer_second, inner, inner_second, outer_grad, value_grad] =
                gradient.buffers(launcher.attention, side);
            // SAFETY: as in `forward`.
            unsafe {
                attention_backward_rows::launch_unchecked(
                    client,
                    count,
                    rows.dim(),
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
                    rows,
                    gradient.grad.dtype().elem(),
                );
            }
        }
    }
}
