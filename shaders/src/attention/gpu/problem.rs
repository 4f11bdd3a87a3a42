//! What every attention kernel is told, and how it finds its head and masks its scores.

use cubecl::prelude::*;

use crate::attention::MASKED;
use crate::gpu::stage::View;

/// Where a tuned kernel starts each row's reference: above every masked score, so that those weigh
/// nothing without being tested, and below every other.
pub const FLOOR: f32 = MASKED / 2.0;

/// Whose gradient a tuned backward kernel sums. Its cubes own those tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Side {
    Queries,
    KeysAndValues,
    /// A wide head takes these two in turn, as both results would not fit a plane's registers.
    Keys,
    Values,
}

impl Side {
    /// Whether it sums the gradient of the queries or of the keys.
    pub fn has_outer_grad(self) -> bool {
        self != Self::Values
    }

    pub fn has_value_grad(self) -> bool {
        matches!(self, Self::KeysAndValues | Self::Values)
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Problem {
    pub heads: usize,
    /// Whether query heads share a key head, and how many do. Only [`group`] reads these.
    #[cube(comptime)]
    pub grouped: bool,
    pub group_size: usize,
    pub queries: usize,
    pub keys: usize,
    pub head_size: usize,
    pub scale: f32,
    #[cube(comptime)]
    pub causal: bool,
    #[cube(comptime)]
    pub biased: bool,
    pub bias_len: usize,
    pub bias_picture: usize,
    pub bias_head: usize,
    pub bias_query: usize,
    pub bias_key: usize,
    pub first_cube: usize,
}

/// What one cube works on.
#[derive(CubeType)]
pub struct Place {
    /// The query head, numbered through the whole batch. For a cube that owns keys, it is one of
    /// their group.
    pub head: usize,
    pub first_token: usize,
    pub first_channel: usize,
    /// The tokens of which it owns some, and those that it walks over.
    pub outer: View,
    pub inner: View,
}

/// For a kernel whose cubes each own whole rows of `tokens` tokens.
#[cube]
pub fn locate(
    problem: &Problem,
    #[comptime] owns_queries: bool,
    #[comptime] tokens: usize,
) -> Place {
    let cube = problem.first_cube + CUBE_POS_X as usize;
    let outer = if owns_queries { problem.queries } else { problem.keys };
    let down = outer.div_ceil(tokens);
    place_in(problem, cube / down, cube % down * tokens, 0usize, owns_queries)
}

/// The place of a cube that owns tokens of the query head or the key head `owner`.
#[cube]
pub fn place_in(
    problem: &Problem,
    owner: usize,
    first_token: usize,
    first_channel: usize,
    #[comptime] owns_queries: bool,
) -> Place {
    if owns_queries {
        let outer = query_view(problem, owner);
        let inner = key_view(problem, owner / group(problem));
        Place { head: owner, first_token, first_channel, outer, inner }
    } else {
        let head = owner * group(problem);
        let outer = key_view(problem, owner);
        let inner = query_view(problem, head);
        Place { head, first_token, first_channel, outer, inner }
    }
}

/// The query heads for each key head. A constant 1 spares the registers of a loop over them.
#[cube]
fn group(problem: &Problem) -> usize {
    if comptime!(problem.grouped) { problem.group_size } else { 1usize.runtime() }
}

/// The heads whose tokens a cube walks over: one key head, or a key head's group of query heads.
#[cube]
pub fn walks(problem: &Problem, #[comptime] owns_queries: bool) -> usize {
    if owns_queries { 1usize.runtime() } else { group(problem) }
}

/// A cube's place in one of those walks, from its place in the first.
#[cube]
pub fn in_walk(first: &Place, walk: usize) -> Place {
    Place {
        head: first.head + walk,
        first_token: first.first_token,
        first_channel: first.first_channel,
        outer: first.outer,
        inner: heads_later(first.inner, walk),
    }
}

/// The same tokens in a later head.
#[cube]
pub fn heads_later(view: View, heads: usize) -> View {
    let offset = view.offset + heads * view.depth;
    View { offset, rows: view.rows, depth: view.depth, pitch: view.pitch }
}

/// Whether any score with the inner tokens before `end` may be biased or masked.
#[cube]
pub fn needs_masking(problem: &Problem, place: &Place, end: usize) -> bool {
    end > place.inner.rows || comptime!(problem.causal || problem.biased)
}

#[cube]
pub fn query_view(problem: &Problem, head: usize) -> View {
    head_view(problem, head, problem.heads, problem.queries)
}

#[cube]
fn key_view(problem: &Problem, key_head: usize) -> View {
    head_view(problem, key_head, problem.heads / group(problem), problem.keys)
}

#[cube]
fn head_view(problem: &Problem, head: usize, heads: usize, tokens: usize) -> View {
    let pitch = heads * problem.head_size;
    let offset = head / heads * tokens * pitch + head % heads * problem.head_size;
    View { offset, rows: tokens, depth: problem.head_size, pitch }
}

/// A dot product made a score: scaled, biased and masked.
#[cube]
pub fn bias_and_mask(
    dot: f32,
    bias: &[f32],
    problem: &Problem,
    head: usize,
    query: usize,
    key: usize,
) -> f32 {
    let seen = query < problem.queries
        && key < problem.keys
        && (comptime!(!problem.causal) || key <= query);
    let mut score = select(seen, dot * problem.scale, MASKED);
    if comptime!(problem.biased) {
        let start =
            head / problem.heads * problem.bias_picture + head % problem.heads * problem.bias_head;
        let at = select(seen, start + query * problem.bias_query + key * problem.bias_key, 0);
        score += select(seen, max(bias[at], 2.0 * MASKED), 0.0f32);
    }
    score
}
