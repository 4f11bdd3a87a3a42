//! Launches the GPU kernels. A cube owns 64 tokens of one head and walks over the others 64 at a
//! time. A head wider than one tile is shared between cubes, which each compute the scores.

mod backward;
mod forward;
mod steps;

use cubecl::prelude::*;

use self::backward::{Gradient, differentiate, summarize};
use self::forward::attend;
use self::steps::ProblemLaunch;
use super::{Attended, Attention};
use crate::gpu::tile::{SIDE, Tile, UNITS};
use crate::gpu::{Card, Family, launches, spread};
use crate::{DType, Tensor};

/// Tokens along each side of a tile of scores.
const TOKENS: usize = 64;
/// The rows, and the columns, of scores that each unit owns.
const OWN: usize = TOKENS / SIDE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiles {
    scores: Tile,
    result: Tile,
}

impl Tiles {
    /// The widest tiles that fit, cut so that a head's last one is not mostly padding.
    fn choose(card: &Card, head_size: usize, dtype: DType) -> Self {
        let tiles = |columns: usize, units| {
            Some(Self {
                scores: Tile::new(TOKENS, TOKENS, units)?,
                result: Tile::new(TOKENS, columns, units)?,
            })
        };
        let widths = (head_size.div_ceil(128)..=head_size)
            .map(|parts| head_size.div_ceil(parts).next_multiple_of(SIDE));
        [card.units_for(Family::Attention, dtype), None]
            .into_iter()
            .flat_map(|units| widths.clone().filter_map(move |columns| tiles(columns, units)))
            .find(|tiles| {
                tiles.widest().stage_bytes() + 4 * tiles.scratch_len() <= card.shared_bytes()
            })
            .expect("64 portable columns fit the 16 KiB that every API guarantees")
    }

    fn widest(self) -> Tile {
        if self.result.columns > TOKENS { self.result } else { self.scores }
    }

    fn scratch_len(self) -> usize {
        (TOKENS * SIDE).max(self.scores.drain_len()).max(self.result.drain_len())
    }
}

/// What the launches of one attention share.
struct Launcher<'a> {
    attention: &'a Attention,
    tiles: Tiles,
    lanes: usize,
    types: [ElemType; 2],
    scale: f32,
}

impl<'a> Launcher<'a> {
    fn new(card: &Card, attention: &'a Attention) -> Self {
        let (sizes, dtype) = (attention.sizes(), attention.q.dtype());
        let tiles = Tiles::choose(card, sizes.head_size, dtype);
        let scale = sizes.scale();
        #[cfg(test)]
        let scale =
            if card.sabotaged && tiles.scores.units.is_some() { 2.0 * scale } else { scale };
        let lanes = if sizes.head_size.is_multiple_of(4) { 4 } else { 1 };
        Self {
            attention,
            tiles,
            lanes,
            types: [dtype, tiles.scores.staged(dtype)].map(DType::elem),
            scale,
        }
    }

    /// The launches in which cubes own `own` tokens and walk over `others`.
    fn launches(
        &self,
        own: usize,
        others: usize,
    ) -> impl Iterator<Item = (CubeCount, ProblemLaunch)> {
        let sizes = self.attention.sizes();
        let across = sizes.head_size.div_ceil(self.tiles.result.columns);
        let cubes = sizes.batch * sizes.heads * own.div_ceil(TOKENS) * across;
        launches(cubes, 6 * TOKENS * others * sizes.head_size)
            .map(|cubes| (CubeCount::Static(cubes.len() as u32, 1, 1), self.problem(cubes.start)))
    }

    fn problem(&self, first_cube: usize) -> ProblemLaunch {
        let Attention { causal, bias, .. } = self.attention;
        let (sizes, [picture, head, query, key]) =
            (self.attention.sizes(), self.attention.bias_strides());
        ProblemLaunch::new(
            sizes.heads,
            sizes.queries,
            sizes.keys,
            sizes.head_size,
            self.scale,
            (*causal).into(),
            bias.is_some(),
            picture,
            head,
            query,
            key,
            first_cube,
        )
    }

    fn bias(&self) -> BufferArg {
        self.attention.bias.as_ref().map_or_else(|| self.attention.q.unread_arg(), Tensor::arg)
    }
}

pub fn forward(card: &Card, attention: &Attention, out: &Tensor, log_sums: &Tensor) {
    let (launcher, sizes) = (Launcher::new(card, attention), attention.sizes());
    for (count, problem) in launcher.launches(sizes.queries, sizes.keys) {
        // SAFETY: the kernel checks tokens and channels against sizes taken from these tensors.
        unsafe {
            attend::launch_unchecked(
                &card.client,
                count,
                CubeDim::new_1d(UNITS as u32),
                launcher.lanes,
                attention.q.arg(),
                attention.k.arg(),
                attention.v.arg(),
                launcher.bias(),
                out.arg(),
                log_sums.arg(),
                problem,
                launcher.tiles,
                launcher.types,
            );
        }
    }
}

pub fn backward(
    card: &Card,
    attention: &Attention,
    attended: &Attended,
    grad: &Tensor,
    summaries: &Tensor,
    [dq, dk, dv]: &[Tensor; 3],
) {
    let (launcher, sizes) = (Launcher::new(card, attention), attention.sizes());
    let (count, dim) = spread(attended.log_sums.count());
    summarize::launch(
        &card.client,
        count,
        dim,
        attended.out.arg(),
        grad.arg(),
        attended.log_sums.arg(),
        summaries.arg(),
        launcher.problem(0),
        launcher.types[0],
    );
    for (gradient, out, own, others) in [
        (Gradient::Query, dq, sizes.queries, sizes.keys),
        (Gradient::Key, dk, sizes.keys, sizes.queries),
        (Gradient::Value, dv, sizes.keys, sizes.queries),
    ] {
        for (count, problem) in launcher.launches(own, others) {
            // SAFETY: as in `forward`.
            unsafe {
                differentiate::launch_unchecked(
                    &card.client,
                    count,
                    CubeDim::new_1d(UNITS as u32),
                    launcher.lanes,
                    attention.q.arg(),
                    attention.k.arg(),
                    attention.v.arg(),
                    grad.arg(),
                    launcher.bias(),
                    summaries.arg(),
                    out.arg(),
                    problem,
                    gradient,
                    launcher.tiles,
                    launcher.types,
                );
            }
        }
    }
}
