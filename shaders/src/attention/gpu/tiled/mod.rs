//! The kernels that take any head, with or without matrix units. A cube owns 64 tokens of one head
//! and walks over the inner tokens 64 at a time. A head wider than one tile is shared between cubes,
//! which each compute the scores.

mod backward;
mod forward;
mod steps;

use cubecl::client::Client;
use cubecl::prelude::*;

use self::backward::{attention_backward_tiled, compute_row_stats};
use self::forward::attention_forward_tiled;
use super::problem::{ProblemLaunch, Side};
use super::{Gradient, Launcher};
use crate::gpu::tile::{SIDE, Tile, UNITS, Units};
use crate::gpu::{Card, FastPath, elementwise_grid, stage};
use crate::{DType, Tensor};

/// Tokens along each side of a tile of scores.
const TOKENS: usize = 64;
/// The rows, and the columns, of scores that each unit owns.
const CELLS: usize = TOKENS / SIDE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiles {
    scores: Tile,
    result: Tile,
}

impl Tiles {
    /// The widest tiles that fit, cut so that a head's last one is not mostly padding.
    pub fn choose(card: &Card, head_size: usize, dtype: DType) -> Self {
        let tiles = |columns: usize, units: Option<Units>| {
            // Twice the depth halves the barriers, unless it only adds padding.
            let least = if units.is_some() { 32 } else { 16 };
            let pays = move |depth: &usize| {
                head_size.next_multiple_of(*depth) == head_size.next_multiple_of(least)
            };
            [2 * least, least].into_iter().filter(pays).filter_map(move |depth| {
                Some(Self {
                    scores: Tile::new([TOKENS, TOKENS, depth], units)?.rolled(card.is_emulated()),
                    result: Tile::new([TOKENS, columns, depth], units)?.rolled(card.is_emulated()),
                })
            })
        };
        let widths = (head_size.div_ceil(128)..=head_size)
            .map(|parts| head_size.div_ceil(parts).next_multiple_of(SIDE));
        [card.units_for(FastPath::AttentionUnits, dtype), None]
            .into_iter()
            .flat_map(|units| widths.clone().flat_map(move |columns| tiles(columns, units)))
            .find(|tiles| {
                // The forward kernel's mark is aligned like the rest.
                tiles.widest().stage_bytes() + 4 * tiles.scratch_len() + 32 <= card.shared_bytes()
            })
            .expect("64 portable columns fit the 16 KiB that every API guarantees")
    }

    pub fn path(self) -> Option<FastPath> {
        self.scores.units.map(|_| FastPath::AttentionUnits)
    }

    fn types(self, dtype: DType) -> [ElemType; 2] {
        [dtype, self.scores.staged(dtype)].map(DType::elem)
    }

    fn launches<'a>(
        self,
        launcher: &'a Launcher,
        owns_queries: bool,
    ) -> impl Iterator<Item = (&'a Client, CubeCount, ProblemLaunch)> {
        let across = launcher.sizes.head_size.div_ceil(self.result.columns);
        launcher.launches(owns_queries, TOKENS, across)
    }

    fn widest(self) -> Tile {
        if self.result.columns > TOKENS { self.result } else { self.scores }
    }

    fn scratch_len(self) -> usize {
        (TOKENS * SIDE).max(self.scores.drain_len()).max(self.result.drain_len())
    }
}

pub(super) fn forward(launcher: &Launcher, tiles: Tiles, out: &Tensor, logsumexp: &Tensor) {
    let attention = launcher.attention;
    for (client, count, problem) in tiles.launches(launcher, true) {
        // SAFETY: the kernel checks tokens and channels against sizes taken from these tensors.
        unsafe {
            attention_forward_tiled::launch_unchecked(
                client,
                count,
                CubeDim::new_1d(UNITS as u32),
                stage::lanes([launcher.sizes.head_size]),
                attention.q.arg(),
                attention.k.arg(),
                attention.v.arg(),
                launcher.bias(),
                out.arg(),
                logsumexp.arg(),
                problem,
                tiles,
                tiles.types(out.dtype()),
            );
        }
    }
}

pub(super) fn backward(launcher: &Launcher, tiles: Tiles, gradient: &Gradient) {
    let Gradient { output, grad, row_stats, .. } = *gradient;
    let (count, dim) =
        elementwise_grid(output.logsumexp.count().max(launcher.attention.bias_len()));
    compute_row_stats::launch(
        launcher.card.launch(),
        count,
        dim,
        output.out.arg(),
        grad.arg(),
        output.logsumexp.arg(),
        launcher.bias(),
        row_stats.arg(),
        launcher.problem(0),
        grad.dtype().elem(),
    );
    for side in [Side::Queries, Side::KeysAndValues] {
        for (client, count, problem) in tiles.launches(launcher, side == Side::Queries) {
            let [outer, outer_second, inner, inner_second, outer_grad, value_grad] =
                gradient.buffers(launcher.attention, side);
            // SAFETY: as in `forward`.
            unsafe {
                attention_backward_tiled::launch_unchecked(
                    client,
                    count,
                    CubeDim::new_1d(UNITS as u32),
                    stage::lanes([launcher.sizes.head_size]),
                    outer,
                    outer_second,
                    inner,
                    inner_second,
                    row_stats.arg(),
                    outer_grad,
                    value_grad,
                    problem,
                    side == Side::Queries,
                    tiles,
                    tiles.types(grad.dtype()),
                );
            }
        }
    }
}
