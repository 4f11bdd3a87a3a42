//! The GPU kernel, with one unit for each value.

use cubecl::prelude::*;

use super::{Format, IQ4, NF4};
use crate::Tensor;
use crate::gpu::{Card, elementwise_grid};

#[cube(launch)]
fn dequantize_value<T: Float>(
    words: &[u32],
    out: &mut [T],
    first: usize,
    scale: f32,
    #[comptime] format: Format,
    #[define(T)] _type: ElemType,
) {
    if ABSOLUTE_POS < out.len() {
        let (count, size) = comptime!(format.block());
        let block = (first + ABSOLUTE_POS) / count * size;
        let i = (first + ABSOLUTE_POS) % count;
        out[ABSOLUTE_POS] = T::cast_from(scale * decode(words, block, i, format));
    }
}

/// Value `i` of the block that starts at byte `at`.
#[cube]
fn decode(words: &[u32], at: usize, i: usize, #[comptime] format: Format) -> f32 {
    if comptime!(format == Format::F16) {
        half(words, at)
    } else if comptime!(format == Format::BF16) {
        f32::reinterpret(bits(words, at, 0, 0xFFFFu32) << 16)
    } else if comptime!(format == Format::E4M3) {
        let byte = bits(words, at, 0, 255u32);
        let moved = (byte & 0x80) << 8 | (byte & 0x7F) << 7;
        256.0 * from_half(select(byte & 0x7F == 0x7F, 0x7E00u32, moved))
    } else if comptime!(format == Format::E5M2) {
        from_half(bits(words, at, 0, 255u32) << 8)
    } else if comptime!(format == Format::Q8_0) {
        half(words, at) * signed(words, at + 2 + i)
    } else if comptime!(format == Format::Q4_0) {
        half(words, at) * (f32::cast_from(nibble(words, at + 2, i)) - 8.0)
    } else if comptime!(format == Format::Q4_1) {
        half(words, at) * f32::cast_from(nibble(words, at + 4, i)) + half(words, at + 2)
    } else if comptime!(format == Format::Q5_0) {
        half(words, at) * (f32::cast_from(five_bit_level(words, at + 2, i)) - 16.0)
    } else if comptime!(format == Format::Q5_1) {
        half(words, at) * f32::cast_from(five_bit_level(words, at + 4, i)) + half(words, at + 2)
    } else if comptime!(format == Format::Q2K) {
        let scale = half(words, at + 80) * f32::cast_from(bits(words, at + i / 16, 0, 15u32));
        let least = half(words, at + 82) * f32::cast_from(bits(words, at + i / 16, 4, 15u32));
        scale * f32::cast_from(two_bit_level(words, at + 16, i)) - least
    } else if comptime!(format == Format::Q3K) {
        let group = i / 16;
        let low = bits(words, at + 96 + group % 8, group / 8 * 4, 15u32);
        let high = bits(words, at + 104 + group % 4, group / 4 * 2, 3u32);
        let scale = half(words, at + 108) * (f32::cast_from(low | high << 4) - 32.0);
        let level = two_bit_level(words, at + 32, i) | bits(words, at + i % 32, i / 32, 1u32) << 2;
        scale * (f32::cast_from(level) - 4.0)
    } else if comptime!(format == Format::Iq4Nl) {
        half(words, at) * look_up(nibble(words, at + 2, i), format)
    } else if comptime!(format == Format::Iq4Xs) {
        let group = i / 32;
        let low = bits(words, at + 4 + group / 2, group % 2 * 4, 15u32);
        let high = bits(words, at + 2, group * 2, 3u32);
        let scale = half(words, at) * (f32::cast_from(low | high << 4) - 32.0);
        scale * look_up(nibble(words, at + 8 + 16 * group, i % 32), format)
    } else if comptime!(format == Format::Q6K) {
        let side = i / 128;
        let place = i % 128;
        let low = bits(words, at + 64 * side + place % 64, place / 64 * 4, 15u32);
        let high = bits(words, at + 128 + 32 * side + place % 32, place / 32 * 2, 3u32);
        half(words, at + 208)
            * signed(words, at + 192 + i / 16)
            * (f32::cast_from(low | high << 4) - 32.0)
    } else if comptime!(format == Format::Nf4) {
        let index = bits(words, at + 4 + i / 2, 4 - i % 2 * 4, 15u32);
        f32::reinterpret(words[at / 4]) * look_up(index, format)
    } else {
        with_minima(words, at, i, comptime!(format == Format::Q5K))
    }
}

#[cube]
fn with_minima(words: &[u32], at: usize, i: usize, #[comptime] five_bits: bool) -> f32 {
    let group = i / 32;
    let place = i % 32;
    let pair = at + 4 + group % 4;
    let mut scale = bits(words, pair, 0, 63u32);
    let mut least = bits(words, pair + 4, 0, 63u32);
    if group >= 4 {
        scale = bits(words, pair + 8, 0, 15u32) | bits(words, pair, 6, 3u32) << 4;
        least = bits(words, pair + 8, 4, 15u32) | bits(words, pair + 4, 6, 3u32) << 4;
    }
    let nibbles = at + comptime!(if five_bits { 48usize } else { 16usize });
    let mut level = bits(words, nibbles + group / 2 * 32 + place, group % 2 * 4, 15u32);
    if five_bits {
        level |= bits(words, at + 16 + place, group, 1u32) << 4;
    }
    half(words, at) * f32::cast_from(scale) * f32::cast_from(level)
        - half(words, at + 2) * f32::cast_from(least)
}

/// One of a format's 16 uneven levels.
#[cube]
fn look_up(index: u32, #[comptime] format: Format) -> f32 {
    let mut level = 0.0f32;
    #[unroll]
    for known in 0..16u32 {
        let value = comptime!((if format == Format::Nf4 { NF4 } else { IQ4 })[known as usize]);
        level = select(index == known, f32::new(value), level);
    }
    level
}

/// Level `i` of 32. The first 16 are the low nibbles of the bytes from `at` on.
#[cube]
fn nibble(words: &[u32], at: usize, i: usize) -> u32 {
    bits(words, at + i % 16, i / 16 * 4, 15u32)
}

/// The same, where four bytes of fifth bits come before the nibbles.
#[cube]
fn five_bit_level(words: &[u32], at: usize, i: usize) -> u32 {
    nibble(words, at + 4, i) | bits(words, at + i / 8, i % 8, 1u32) << 4
}

/// Level `i` of 256. Each 32 bytes hold 128 levels, from their lowest bits up.
#[cube]
fn two_bit_level(words: &[u32], at: usize, i: usize) -> u32 {
    bits(words, at + i / 128 * 32 + i % 32, i % 128 / 32 * 2, 3u32)
}

/// The bits under `mask`, from bit `shift` of byte `at` on. They lie in one word.
#[cube]
fn bits(words: &[u32], at: usize, shift: usize, mask: u32) -> u32 {
    (words[at / 4] >> (at % 4 * 8 + shift) as u32) & mask
}

#[cube]
fn signed(words: &[u32], at: usize) -> f32 {
    f32::cast_from(bits(words, at, 0, 255u32) ^ 128) - 128.0
}

#[cube]
fn half(words: &[u32], at: usize) -> f32 {
    from_half(bits(words, at, 0, 0xFFFFu32))
}

#[cube]
fn from_half(half: u32) -> f32 {
    let exponent = (half >> 10) & 31;
    let fraction = half & 1023;
    let widened = select(exponent == 31, 255u32, exponent + 112);
    let normal = f32::reinterpret(widened << 23 | fraction << 13);
    let size = select(exponent == 0, f32::cast_from(fraction) / 16_777_216.0, normal);
    select(half >= 0x8000, -size, size)
}

pub fn dequantize(
    card: &Card,
    words: &Tensor,
    format: Format,
    scale: f32,
    first: usize,
    out: &Tensor,
) {
    let (count, dim) = elementwise_grid(out.count());
    let dtype = out.dtype().elem();
    dequantize_value::launch(
        card.launch(),
        count,
        dim,
        words.arg(),
        out.arg(),
        first,
        scale,
        format,
        dtype,
    );
}
