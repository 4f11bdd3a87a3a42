//! Products of elements, and the sums that are their gradients: modulation, gates, rotary
//! positions and DoRA's magnitudes.

mod cpu;
mod gpu;
pub(crate) mod reference;

use crate::device::Engine;
use crate::{DType, Tensor};

/// The rows that one of a GPU's units adds up.
const SHARE: usize = 64;

/// `x * (offset + y) + z`, as `dtype`. `y` and `z` are alike, and each of their rows serves an
/// equal run of `x`'s rows: one, a picture's, or all.
pub fn multiply(x: &Tensor, offset: f32, y: &Tensor, z: Option<&Tensor>, dtype: DType) -> Tensor {
    assert!(y.width() == x.width() && x.rows().is_multiple_of(y.rows()));
    assert!(z.is_none_or(|z| z.count() == y.count() && z.dtype() == y.dtype()));
    let mut out = Tensor::empty(x.device(), x.shape(), dtype);
    match x.device().run(0, x.byte_size() + y.byte_size() + out.byte_size()) {
        Engine::Cpu => out.update(|out| cpu::multiply(x, offset, y, z, out)),
        Engine::Gpu(card) => gpu::multiply(card, x, offset, y, z, &out),
        Engine::Idle => {}
    }
    out
}

/// [groups, C] in f32: the sum over each equal run of rows, of `x` or of `x * y`.
pub fn sum_rows(x: &Tensor, y: Option<&Tensor>, groups: usize) -> Tensor {
    assert!(x.rows().is_multiple_of(groups) && y.is_none_or(|y| y.count() == x.count()));
    let parts = (x.rows() / groups).div_ceil(SHARE);
    let mut out = Tensor::empty(x.device(), &[groups * parts, x.width()], DType::F32);
    match x.device().run(0, x.byte_size() + y.map_or(0, Tensor::byte_size)) {
        Engine::Cpu => out.update(|out| cpu::sum_rows(x, y, groups, out)),
        Engine::Gpu(card) => gpu::sum_rows(card, x, y, groups, &out),
        Engine::Idle => {}
    }
    if parts == 1 { out } else { sum_rows(&out, None, groups) }
}

/// 1 ÷ √x of an f32 tensor. Values under 1e-20 count as that.
pub fn inverse_root(x: &Tensor) -> Tensor {
    assert_eq!(x.dtype(), DType::F32);
    let mut out = x.empty_like();
    match x.device().run(0, 2 * x.byte_size()) {
        Engine::Cpu => out.update(|out| cpu::inverse_root(x, out)),
        Engine::Gpu(card) => gpu::inverse_root(card, x, &out),
        Engine::Idle => {}
    }
    out
}

/// Turns each pair of neighbouring channels of `x`, [B, T, H × D], by its token's angle.
/// `turns`, [T, D] in f32, has each pair's cosine and sine. Turning `back` is the gradient.
pub fn rotate(x: &Tensor, turns: &Tensor, back: bool) -> Tensor {
    let ([_, tokens, width], [places, head_size]) = (x.dims(), turns.dims());
    assert!(tokens == places && width.is_multiple_of(head_size) && turns.dtype() == DType::F32);
    let (mut out, sign) = (x.empty_like(), if back { -1.0 } else { 1.0 });
    match x.device().run(0, 2 * x.byte_size()) {
        Engine::Cpu => out.update(|out| cpu::rotate(x, turns, sign, out)),
        Engine::Gpu(card) => gpu::rotate(card, x, turns, sign, &out),
        Engine::Idle => {}
    }
    out
}
