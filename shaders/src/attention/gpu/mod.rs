//! Launches the GPU kernels. A cube owns 64 tokens of one head and walks over the others 64 at a
//! time. A head wider than one tile is shared between cubes, which each compute the scores.

mod backward;
mod forward;
mod steps;

use cubecl::prelude::*;

use self::backward::{differentiate, summarize};
use self::forward::attend;
use self::steps::ProblemLaunch;
use super::{Attended, Attention};
use crate::gpu::tile::{SIDE, Tile, UNITS, Units};
use crate::gpu::{Card, Path, launches, spread, stage};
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
        let tiles = |columns: usize, units: Option<Units>| {
            // Twice the depth halves the barriers, unless it only adds padding.
            let least = if units.is_some() { 32 } else { 16 };
            let pays = move |depth: &usize| {
                head_size.next_multiple_of(*depth) == head_size.next_multiple_of(least)
            };
            [2 * least, least].into_iter().filter(pays).filter_map(move |depth| {
                Some(Self {
                    scores: Tile::new([TOKENS, TOKENS, depth], units)?,
                    result: Tile::new([TOKENS, columns, depth], units)?,
                })
            })
        };
        let widths = (head_size.div_ceil(128)..=head_size)
            .map(|parts| head_size.div_ceil(parts).next_multiple_of(SIDE));
        [card.units_for(Path::AttentionUnits, dtype), None]
            .into_iter()
            .flat_map(|units| widths.clone().flat_map(move |columns| tiles(columns, units)))
            .find(|tiles| {
                // The forward kernel's mark is aligned like the rest.
                tiles.widest().stage_bytes() + 4 * tiles.scratch_len() + 32 <= card.shared_bytes()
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
        let is_wrong = card.is_attention_wrong(dtype, tiles.scores.units.is_some());
        let scale = sizes.scale() * if is_wrong { 2.0 } else { 1.0 };
        let lanes = stage::lanes([sizes.head_size]);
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
        launches(cubes, 8 * TOKENS * others * sizes.head_size)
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
            self.attention.bias_len(),
            picture,
            head,
            query,
            key,
            first_cube,
        )
    }

    fn bias(&self) -> BufferArg {
        self.attention.q.arg_of(self.attention.bias.as_ref())
    }
}

pub fn forward(card: &Card, attention: &Attention, out: &Tensor, log_sums: &Tensor) {
    let (launcher, sizes) = (Launcher::new(card, attention), attention.sizes());
    for (count, problem) in launcher.launches(sizes.queries, sizes.keys) {
        // SAFETY: the kernel checks tokens and channels against sizes taken from these tensors.
        unsafe {
            attend::launch_unchecked(
                card.launch(),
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
    let (count, dim) = spread(attended.log_sums.count().max(attention.bias_len()));
    summarize::launch(
        card.launch(),
        count,
        dim,
        attended.out.arg(),
        grad.arg(),
        attended.log_sums.arg(),
        launcher.bias(),
        summaries.arg(),
        launcher.problem(0),
        launcher.types[0],
    );
    let (queries, keys) =
        (([&attention.q, grad], sizes.queries), ([&attention.k, &attention.v], sizes.keys));
    for (owns_queries, out, (own, count), (others, other_count)) in
        [(true, dq, queries, keys), (false, dk, keys, queries)]
    {
        for (count, problem) in launcher.launches(count, other_count) {
            // SAFETY: as in `forward`.
            unsafe {
                differentiate::launch_unchecked(
                    card.launch(),
                    count,
                    CubeDim::new_1d(UNITS as u32),
                    launcher.lanes,
                    own[0].arg(),
                    own[1].arg(),
                    others[0].arg(),
                    others[1].arg(),
                    summaries.arg(),
                    out.arg(),
                    dv.arg(),
                    problem,
                    owns_queries,
                    launcher.tiles,
                    launcher.types,
                );
            }
        }
    }
}
