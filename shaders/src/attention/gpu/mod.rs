//! Chooses attention's GPU kernels, and launches them.
//!
//! One launch has the queries' gradient and another those of the keys and values, so no two cubes
//! add to one element and a run repeats exactly.
//!
//! A cube owns some of the outer tokens, and loops over all the inner ones. The outer tokens are the
//! queries, except in the launches that sum the gradients of keys and values. There, a cube
//! walks over the queries of each head in its key head's group in turn.

mod flash;
mod problem;
mod rows;
mod tiled;

use cubecl::client::Client;
use cubecl::prelude::*;

use self::problem::{ProblemLaunch, Side};
use self::rows::Rows;
use self::tiled::Tiles;
use super::{Attention, AttentionOutput, Sizes};
use crate::gpu::{Card, FastPath};
use crate::{DType, Tensor};

/// The widest head whose rows a plane can hold in its registers.
const WIDEST_TUNED: usize = 160;

/// The most inner tokens that any kernel takes at a time.
const LARGEST_TILE: usize = 64;

/// How far a score may pass its row's reference before the rows are rescaled. Weights then stay
/// below e⁸, well within f16, and most tiles need neither maxima nor rescaling.
const HEADROOM: f32 = 8.0;

#[derive(Clone, Copy)]
enum Kernel {
    Tiled(Tiles),
    Rows(Rows),
    Flash,
}

impl Kernel {
    fn choose(card: &Card, head_size: usize, dtype: DType) -> Self {
        let suits = head_size.is_multiple_of(8) && head_size <= WIDEST_TUNED;
        let units = card.units_for(FastPath::TunedAttention, dtype).filter(|_| suits);
        let tuned = units.and_then(|units| match card.has_mma() {
            true => flash::fits(card, head_size).then_some(Self::Flash),
            false => Rows::choose(card, units, head_size).map(Self::Rows),
        });
        tuned.unwrap_or_else(|| Self::Tiled(Tiles::choose(card, head_size, dtype)))
    }

    fn path(self) -> Option<FastPath> {
        match self {
            Self::Tiled(tiles) => tiles.path(),
            Self::Rows(_) | Self::Flash => Some(FastPath::TunedAttention),
        }
    }
}

/// The faster path that takes such attention on `card`.
pub fn path(card: &Card, head_size: usize, dtype: DType) -> Option<FastPath> {
    Kernel::choose(card, head_size, dtype).path()
}

/// What a backward pass reads and writes, beside attention's inputs.
#[derive(Clone, Copy)]
pub struct Gradient<'a> {
    pub output: &'a AttentionOutput,
    pub grad: &'a Tensor,
    /// Room for two numbers about each query, and for the bias.
    pub row_stats: &'a Tensor,
    /// Those of the queries, the keys and the values.
    pub results: &'a [Tensor; 3],
}

impl Gradient<'_> {
    /// The tokens that a side's cubes own and their second tensor, the same for those that they
    /// walk over, and the two results.
    fn buffers(&self, attention: &Attention, side: Side) -> [BufferArg; 6] {
        let Attention { q, k, v, .. } = attention;
        let [dq, dk, dv] = self.results;
        let (inputs, outer_grad) = match side {
            Side::Queries => ([q, self.grad, k, v], dq),
            _ => ([k, v, q, self.grad], dk),
        };
        let [outer, outer_second, inner, inner_second] = inputs.map(Tensor::arg);
        [outer, outer_second, inner, inner_second, outer_grad.arg(), dv.arg()]
    }
}

/// What the launches of one attention share.
struct Launcher<'a> {
    card: &'a Card,
    attention: &'a Attention,
    sizes: Sizes,
    kernel: Kernel,
}

impl<'a> Launcher<'a> {
    fn new(card: &'a Card, attention: &'a Attention) -> Self {
        let sizes = attention.sizes();
        let kernel = Kernel::choose(card, sizes.head_size, attention.q.dtype());
        Self { card, attention, sizes, kernel }
    }

    /// The launches in which each `tokens` of the queries or of the keys go to `across` cubes.
    fn launches(
        &self,
        owns_queries: bool,
        tokens: usize,
        across: usize,
    ) -> impl Iterator<Item = (&Client, CubeCount, ProblemLaunch)> {
        let Sizes { batch, heads, group, queries, keys, head_size } = self.sizes;
        let (outer, inner, walks) =
            if owns_queries { (queries, keys, 1) } else { (keys, queries, group) };
        let speeds = self.card.speeds();
        // Without matrix units, attention is taken to reach half of matmul's speed.
        let speed = self.kernel.path().map_or(speeds.portable / 2.0, |_| speeds.attention);
        let cubes = batch * heads / walks * outer.div_ceil(tokens);
        // A few inner tokens cost as much as a whole tile of them.
        let flops = 6 * tokens * walks * inner.max(LARGEST_TILE) * head_size;
        self.card.launches(cubes * across, flops, speed).map(|(client, cubes)| {
            (client, CubeCount::Static(cubes.len() as u32, 1, 1), self.problem(cubes.start))
        })
    }

    fn problem(&self, first_cube: usize) -> ProblemLaunch {
        let Attention { q, causal, bias, .. } = self.attention;
        let sizes = self.sizes;
        let [picture, head, query, key] = self.attention.bias_strides();
        let is_wrong = self.card.is_attention_wrong(q.dtype(), self.kernel.path());
        ProblemLaunch::new(
            sizes.heads,
            sizes.group > 1,
            sizes.group,
            sizes.queries,
            sizes.keys,
            sizes.head_size,
            sizes.scale() * if is_wrong { 2.0 } else { 1.0 },
            *causal,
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

pub fn forward(card: &Card, attention: &Attention, out: &Tensor, logsumexp: &Tensor) {
    let launcher = Launcher::new(card, attention);
    match launcher.kernel {
        Kernel::Tiled(tiles) => tiled::forward(&launcher, tiles, out, logsumexp),
        Kernel::Rows(rows) => rows::forward(&launcher, rows, out, logsumexp),
        Kernel::Flash => flash::forward(&launcher, out, logsumexp),
    }
}

pub fn backward(card: &Card, attention: &Attention, gradient: &Gradient) {
    let launcher = Launcher::new(card, attention);
    match launcher.kernel {
        Kernel::Tiled(tiles) => tiled::backward(&launcher, tiles, gradient),
        Kernel::Rows(rows) => rows::backward(&launcher, rows, gradient),
        Kernel::Flash => flash::backward(&launcher, gradient),
    }
}

/// The launches of a tuned backward pass. The queries' go first, as they leave the rows' statistics.
fn sides(is_wide: bool) -> &'static [Side] {
    if is_wide {
        &[Side::Queries, Side::Keys, Side::Values]
    } else {
        &[Side::Queries, Side::KeysAndValues]
    }
}
