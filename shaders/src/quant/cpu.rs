//! The CPU twin, a block at a time. It is the GPU's reference, and is itself tested against the
//! values of each format's own library.

use std::sync::LazyLock;

use half::{bf16, f16};
use rayon::prelude::*;

use super::{Format, IQ4, NF4};
use crate::DType;

/// Values in one task. Every format's block divides it.
const TASK: usize = 1 << 14;

static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| {
    // Moved into an f16's fields, the exponent's bias is 8 too large.
    std::array::from_fn(|byte| match byte as u16 {
        0x7F | 0xFF => f32::NAN,
        byte => 256.0 * f16::from_bits((byte & 0x80) << 8 | (byte & 0x7F) << 7).to_f32(),
    })
});

pub fn dequantize(format: Format, bytes: &[u8], scale: f32, dtype: DType, out: &mut [u8]) {
    let tasks = bytes.par_chunks(format.bytes(TASK).expect("whole blocks"));
    tasks.zip(out.par_chunks_mut(TASK * dtype.size())).for_each_init(
        Vec::new,
        |values, (bytes, out)| {
            values.resize(out.len() / dtype.size(), 0.0);
            decode(format, bytes, scale, values);
            dtype.encode(values, out);
        },
    );
}

pub fn decode(format: Format, bytes: &[u8], scale: f32, values: &mut [f32]) {
    assert_eq!(format.bytes(values.len()), Some(bytes.len()));
    let e4m3 = &*E4M3;
    match format {
        Format::F16 => blocks(bytes, values, |b: &[u8; 2], [v]| *v = half(b, 0)),
        Format::BF16 => blocks(bytes, values, |b, [v]| *v = bf16::from_le_bytes(*b).to_f32()),
        Format::E4M3 => blocks(bytes, values, |[b], [v]| *v = e4m3[usize::from(*b)]),
        Format::E5M2 => blocks(bytes, values, |[b], [v]| *v = half(&[0, *b], 0)),
        Format::Q8_0 => blocks(bytes, values, |b: &[u8; 34], v: &mut [f32; 32]| {
            let d = half(b, 0);
            *v = std::array::from_fn(|i| d * f32::from(b[2 + i] as i8));
        }),
        Format::Q4_0 => blocks(bytes, values, |b: &[u8; 18], v: &mut [f32; 32]| {
            let d = half(b, 0);
            *v = std::array::from_fn(|i| d * (f32::from(nibble(&b[2..], i)) - 8.0));
        }),
        Format::Q4_1 => blocks(bytes, values, |b: &[u8; 20], v: &mut [f32; 32]| {
            let (d, least) = (half(b, 0), half(b, 2));
            *v = std::array::from_fn(|i| d * f32::from(nibble(&b[4..], i)) + least);
        }),
        Format::Q5_0 => blocks(bytes, values, |b: &[u8; 22], v: &mut [f32; 32]| {
            let d = half(b, 0);
            *v = std::array::from_fn(|i| d * (f32::from(five_bits(&b[2..], i)) - 16.0));
        }),
        Format::Q5_1 => blocks(bytes, values, |b: &[u8; 24], v: &mut [f32; 32]| {
            let (d, least) = (half(b, 0), half(b, 2));
            *v = std::array::from_fn(|i| d * f32::from(five_bits(&b[4..], i)) + least);
        }),
        Format::Q2K => blocks(bytes, values, |b: &[u8; 84], v: &mut [f32; 256]| {
            let (d, dmin) = (half(b, 80), half(b, 82));
            *v = std::array::from_fn(|i| {
                let scale = d * f32::from(b[i / 16] & 15);
                let least = dmin * f32::from(b[i / 16] >> 4);
                scale * f32::from(two_bits(&b[16..], i)) - least
            });
        }),
        Format::Q3K => blocks(bytes, values, |b: &[u8; 110], v: &mut [f32; 256]| {
            let d = half(b, 108);
            let scales: [f32; 16] = std::array::from_fn(|g| {
                let low = b[96 + g % 8] >> (g / 8 * 4) & 15;
                let high = b[104 + g % 4] >> (g / 4 * 2) & 3;
                d * (f32::from(low | high << 4) - 32.0)
            });
            *v = std::array::from_fn(|i| {
                let high = b[i % 32] >> (i / 32) & 1;
                scales[i / 16] * (f32::from(two_bits(&b[32..], i) | high << 2) - 4.0)
            });
        }),
        Format::Iq4Nl => blocks(bytes, values, |b: &[u8; 18], v: &mut [f32; 32]| {
            let d = half(b, 0);
            *v = std::array::from_fn(|i| d * IQ4[usize::from(nibble(&b[2..], i))]);
        }),
        Format::Iq4Xs => blocks(bytes, values, |b: &[u8; 136], v: &mut [f32; 256]| {
            let d = half(b, 0);
            for (g, values) in v.as_chunks_mut::<32>().0.iter_mut().enumerate() {
                let low = b[4 + g / 2] >> (g % 2 * 4) & 15;
                let high = b[2 + g / 4] >> (g % 4 * 2) & 3;
                let scale = d * (f32::from(low | high << 4) - 32.0);
                let nibbles = &b[8 + 16 * g..];
                *values = std::array::from_fn(|i| scale * IQ4[usize::from(nibble(nibbles, i))]);
            }
        }),
        Format::Q4K => {
            blocks(bytes, values, |b: &[u8; 144], v| with_minima(b, &[0; 32], &b[16..], v))
        }
        Format::Q5K => {
            blocks(bytes, values, |b: &[u8; 176], v| with_minima(b, &b[16..48], &b[48..], v))
        }
        Format::Q6K => blocks(bytes, values, |b: &[u8; 210], v: &mut [f32; 256]| {
            let d = half(b, 208);
            *v = std::array::from_fn(|i| {
                let side = i / 128;
                let at = i % 128;
                let low = b[64 * side + at % 64] >> (at / 64 * 4) & 15;
                let high = b[128 + 32 * side + at % 32] >> (at / 32 * 2) & 3;
                d * f32::from(b[192 + i / 16] as i8) * (f32::from(low | high << 4) - 32.0)
            });
        }),
        Format::Nf4 => blocks(bytes, values, |b: &[u8; 36], v: &mut [f32; 64]| {
            let largest = f32::from_le_bytes([b[0], b[1], b[2], b[3]]);
            *v = std::array::from_fn(|i| {
                largest * NF4[usize::from(b[4 + i / 2] >> (4 - i % 2 * 4) & 15)]
            });
        }),
    }
    if scale != 1.0 {
        values.iter_mut().for_each(|value| *value *= scale);
    }
}

pub fn encode(format: Format, values: &[f32], bytes: &mut [u8]) {
    assert_eq!(format.bytes(values.len()), Some(bytes.len()));
    let (count, size) = format.block();
    let borders: [f32; 15] = std::array::from_fn(|i| NF4[i].midpoint(NF4[i + 1]));
    for (values, bytes) in values.chunks(count).zip(bytes.chunks_mut(size)) {
        let largest = values.iter().fold(0.0f32, |largest, value| largest.max(value.abs()));
        // A value that is not finite must spoil its block, and not vanish.
        let largest = if values.iter().any(|value| value.is_nan()) { f32::NAN } else { largest };
        let inverse = |step: f32| if step > 0.0 { step.recip() } else { 0.0 };
        match format {
            Format::Q8_0 => {
                let step = largest / 127.0;
                bytes[..2].copy_from_slice(&f16::from_f32(step).to_le_bytes());
                for (byte, value) in bytes[2..].iter_mut().zip(values) {
                    *byte = (value * inverse(step)).round() as i8 as u8;
                }
            }
            Format::Nf4 => {
                bytes[..4].copy_from_slice(&largest.to_le_bytes());
                let nearest = |value: f32| {
                    let value = value * inverse(largest);
                    borders.iter().map(|border| u8::from(value > *border)).sum::<u8>()
                };
                for (byte, [high, low]) in bytes[4..].iter_mut().zip(values.as_chunks().0) {
                    *byte = nearest(*high) << 4 | nearest(*low);
                }
            }
            _ => panic!("{format} is only read"),
        }
    }
}

fn blocks<const BYTES: usize, const VALUES: usize>(
    bytes: &[u8],
    values: &mut [f32],
    decode: impl Fn(&[u8; BYTES], &mut [f32; VALUES]),
) {
    bytes
        .as_chunks()
        .0
        .iter()
        .zip(values.as_chunks_mut().0)
        .for_each(|(from, to)| decode(from, to));
}

/// Q4_K and Q5_K: eight groups, each with a 6-bit scale and a 6-bit minimum.
fn with_minima(block: &[u8], fifth_bits: &[u8], nibbles: &[u8], values: &mut [f32; 256]) {
    let d = half(block, 0);
    let dmin = half(block, 2);
    let b = &block[4..16];
    for (g, values) in values.chunks_mut(32).enumerate() {
        let (scale, least) = match g {
            ..4 => (b[g] & 63, b[g + 4] & 63),
            _ => (b[g + 4] & 15 | b[g - 4] >> 6 << 4, b[g + 4] >> 4 | b[g] >> 6 << 4),
        };
        let scale = d * f32::from(scale);
        let least = dmin * f32::from(least);
        for ((value, low), high) in values.iter_mut().zip(&nibbles[g / 2 * 32..]).zip(fifth_bits) {
            *value = scale * f32::from(low >> (g % 2 * 4) & 15 | (high >> g & 1) << 4) - least;
        }
    }
}

/// Level `i` of 32. The first 16 are the bytes' low nibbles.
#[inline]
fn nibble(bytes: &[u8], i: usize) -> u8 {
    bytes[i % 16] >> (i / 16 * 4) & 15
}

/// The same, where four bytes of fifth bits come before the nibbles.
#[inline]
fn five_bits(bytes: &[u8], i: usize) -> u8 {
    nibble(&bytes[4..], i) | (bytes[i / 8] >> (i % 8) & 1) << 4
}

/// Level `i` of 256. Each 32 bytes hold 128 levels, from their lowest bits up.
#[inline]
fn two_bits(bytes: &[u8], i: usize) -> u8 {
    bytes[i / 128 * 32 + i % 32] >> (i % 128 / 32 * 2) & 3
}

fn half(bytes: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([bytes[at], bytes[at + 1]]).to_f32()
}
