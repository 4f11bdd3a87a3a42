//! AdamW with each moment in a byte (Dettmers et al., 2022), as bitsandbytes has it.

mod code;
mod gpu;

use code::CODES;
pub(super) use gpu::Tables;

use super::{AdamW, Step};

/// The values that share a scale. A block is stored as that scale and then their bytes.
const BLOCK: usize = 256;
const WORDS: usize = 1 + BLOCK / 4;

/// A tensor with fewer values keeps its moments in f32.
const MIN_VALUES: usize = 4096;

/// The 32-bit words that one moment of a tensor of `count` values takes.
pub fn words(count: usize) -> usize {
    if count < MIN_VALUES { count } else { count.div_ceil(BLOCK) * WORDS }
}

/// The two moments of a tensor of `count` values, in f32.
pub fn unpack(stored: [&[f32]; 2], count: usize) -> [Vec<f32>; 2] {
    if count < MIN_VALUES {
        return stored.map(<[f32]>::to_vec);
    }
    [0, 1].map(|which| CODES[which].unpack(stored[which], count))
}

pub fn apply_on_host(adamw: AdamW, step: Step, lists: [&mut [f32]; 3], gradient: &[f32]) {
    if gradient.len() < MIN_VALUES {
        return adamw.apply_on_host(step, lists, gradient);
    }
    let [values, first, second] = lists;
    let [mut means, mut squares] = unpack([first, second], values.len());
    adamw.apply_on_host(step, [values, &mut means, &mut squares], gradient);
    CODES[0].pack(&means, first);
    CODES[1].pack(&squares, second);
}
