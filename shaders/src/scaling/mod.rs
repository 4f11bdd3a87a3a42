//! Products of elements, and the sums that are their gradients: gates, RoPE (rotary position
//! embeddings) and DoRA's magnitudes.

mod cpu;
mod gpu;
mod plain;
pub(crate) mod reference;

use crate::device::Runner;
use crate::gpu::stage::lanes;
use crate::{DType, Tensor, Variant};

/// The rows that one of a GPU's units adds up.
const SHARE: usize = 64;

/// `x * y`, as `dtype`. Each of `y`'s rows serves an equal run of `x`'s: one, a picture's, or all.
pub fn multiply(x: &Tensor, y: &Tensor, dtype: DType) -> Tensor {
    assert!(y.width() == x.width() && x.rows().is_multiple_of(y.rows()));
    let mut out = Tensor::empty(x.device(), x.shape(), dtype);
    let lanes = lanes([x.width()]);
    x.device().note(Variant::Multiply { types: [x.dtype(), y.dtype(), dtype], lanes });
    match x.device().run("scaling", 0, x.byte_size() + y.byte_size() + out.byte_size()).runner {
        Runner::Cpu => out.update(|out| cpu::multiply(x, y, out)),
        Runner::Gpu(card) => gpu::multiply(card, x, y, &out, lanes),
        Runner::Burn => plain::multiply(x, y, &mut out),
        Runner::Idle => {}
    }
    out
}

/// [groups, C] in f32: the sum over each equal run of rows, of `x` or of `x * y`.
pub fn sum_rows(x: &Tensor, y: Option<&Tensor>, groups: usize) -> Tensor {
    assert!(x.rows().is_multiple_of(groups) && y.is_none_or(|y| y.count() == x.count()));
    let parts = if x.device().is_on_burn() { 1 } else { (x.rows() / groups).div_ceil(SHARE) };
    let mut out = Tensor::empty(x.device(), &[groups * parts, x.width()], DType::F32);
    x.device().note(Variant::SumRows { dtype: x.dtype(), weights: y.map(Tensor::dtype) });
    match x.device().run("sums of rows", 0, x.byte_size() + y.map_or(0, Tensor::byte_size)).runner {
        Runner::Cpu => out.sum_into(|out| cpu::sum_rows(x, y, groups, out)),
        Runner::Gpu(card) => gpu::sum_rows(card, x, y, groups, &out),
        Runner::Burn => plain::sum_rows(x, y, groups, &mut out),
        Runner::Idle => {}
    }
    if parts == 1 { out } else { sum_rows(&out, None, groups) }
}

/// 1 ÷ √x of an f32 tensor. Values under 1e-20 count as that.
pub fn rsqrt(x: &Tensor) -> Tensor {
    assert_eq!(x.dtype(), DType::F32);
    let mut out = x.empty_like();
    match x.device().run("scaling", 0, 2 * x.byte_size()).runner {
        Runner::Cpu => out.update(|out| cpu::rsqrt(x, out)),
        Runner::Gpu(card) => gpu::rsqrt(card, x, &out),
        Runner::Burn => plain::rsqrt(x, &mut out),
        Runner::Idle => {}
    }
    out
}

/// Which of a head's channels RoPE rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// Channel 2i with channel 2i + 1.
    Adjacent,
    /// Channel i with channel i + D ÷ 2.
    Halves,
}

/// [`rotate`] with [`Pairing::Adjacent`].
pub fn apply_rope(x: &Tensor, cos_sin: &Tensor, back: bool) -> Tensor {
    rotate(x, cos_sin, Pairing::Adjacent, back)
}

/// Rotates each pair of channels of `x`, [B, T, H × D], by its token's angle. `cos_sin`, [T, D] in
/// f32, has the first pair's cosine and sine, then the second's, and so on. Rotating `back` is the
/// gradient.
pub fn rotate(x: &Tensor, cos_sin: &Tensor, pairing: Pairing, back: bool) -> Tensor {
    let [_, tokens, width] = x.dims();
    let [places, head_size] = cos_sin.dims();
    assert!(tokens == places && width.is_multiple_of(head_size) && cos_sin.dtype() == DType::F32);
    let mut out = x.empty_like();
    let sign = if back { -1.0 } else { 1.0 };
    let dtype = x.dtype();
    let lanes = match pairing {
        Pairing::Adjacent => lanes([head_size]).max(2),
        Pairing::Halves => lanes([head_size / 2]),
    };
    x.device().note(match pairing {
        Pairing::Adjacent => Variant::Rotate { dtype, lanes },
        Pairing::Halves => Variant::RotateHalves { dtype, lanes },
    });
    match (x.device().run("rotary positions", 0, 2 * x.byte_size()).runner, pairing) {
        (Runner::Cpu, _) => out.update(|out| cpu::rotate(x, cos_sin, pairing, sign, out)),
        (Runner::Gpu(card), Pairing::Adjacent) => {
            gpu::rotate_adjacent(card, x, cos_sin, sign, &out, lanes)
        }
        (Runner::Gpu(card), Pairing::Halves) => {
            gpu::rotate_halves(card, x, cos_sin, sign, &out, lanes)
        }
        (Runner::Burn, _) => plain::rotate(x, cos_sin, pairing, back, &mut out),
        (Runner::Idle, _) => {}
    }
    out
}
