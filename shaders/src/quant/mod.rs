//! Quantized frozen weights. They stay packed on the host and on the device, and are dequantized
//! just before each use. A GPU reads them as words, so it needs no narrow type of its own.

mod cpu;
mod gpu;

use std::fmt;

use crate::device::Runner;
use crate::{DType, Tensor};

/// How a list of values is packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Format {
    /// For devices that lack the type.
    F16,
    BF16,
    /// The two kinds of fp8.
    E4M3,
    E5M2,
    /// GGUF's blocks. Q8_0 is also our int8.
    Q8_0,
    Q4_0,
    Q4K,
    Q5K,
    Q6K,
    /// An f32 scale, then 64 indices into `NF4`, high nibble first.
    Nf4,
    /// More of GGUF's blocks.
    Q4_1,
    Q5_0,
    Q5_1,
    Q2K,
    Q3K,
    /// GGUF's blocks of indices into `IQ4`.
    Iq4Nl,
    Iq4Xs,
}

/// The quantiles of a normal distribution, scaled to ±1 (Dettmers et al., 2023).
const NF4: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// The uneven levels of GGUF's IQ4 types.
const IQ4: [f32; 16] = [
    -127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0,
    89.0, 113.0,
];

impl Format {
    pub const ALL: [Self; 17] = {
        use Format::*;
        [
            F16, BF16, E4M3, E5M2, Q8_0, Q4_0, Q4K, Q5K, Q6K, Nf4, Q4_1, Q5_0, Q5_1, Q2K, Q3K,
            Iq4Nl, Iq4Xs,
        ]
    };

    /// The values in a block, and its bytes.
    pub const fn block(self) -> (usize, usize) {
        match self {
            Self::F16 | Self::BF16 => (1, 2),
            Self::E4M3 | Self::E5M2 => (1, 1),
            Self::Q8_0 => (32, 34),
            Self::Q4_0 | Self::Iq4Nl => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q2K => (256, 84),
            Self::Q3K => (256, 110),
            Self::Iq4Xs => (256, 136),
            Self::Q4K => (256, 144),
            Self::Q5K => (256, 176),
            Self::Q6K => (256, 210),
            Self::Nf4 => (64, 36),
        }
    }

    /// The bytes of `count` values, if they fill whole blocks.
    pub fn bytes(self, count: usize) -> Option<usize> {
        let (values, bytes) = self.block();
        (count / values).checked_mul(bytes).filter(|_| count.is_multiple_of(values))
    }

    /// Decodes whole blocks on the host, and multiplies them by `scale`.
    pub fn decode(self, bytes: &[u8], scale: f32, values: &mut [f32]) {
        cpu::decode(self, bytes, scale, values);
    }

    /// Encodes whole blocks on the host.
    ///
    /// # Panics
    /// For any format but Q8_0 and NF4.
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) {
        cpu::encode(self, values, bytes);
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let names = [
            "f16", "bf16", "fp8 e4m3", "fp8 e5m2", "Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K", "nf4",
            "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS",
        ];
        f.write_str(names[*self as usize])
    }
}

/// A tensor of `shape`: `scale` times the values from number `first` on, of those that `words`
/// holds in `format`. They must begin and end with a block.
pub fn dequantize(
    words: &Tensor,
    format: Format,
    scale: f32,
    first: usize,
    shape: &[usize],
    dtype: DType,
) -> Tensor {
    let mut out = Tensor::empty(words.device(), shape, dtype);
    let [start, end] =
        [first, first + out.count()].map(|count| format.bytes(count).expect("whole blocks"));
    assert!(end <= words.byte_size());
    match words.device().run_own("unpacking", 0, end - start + out.byte_size()).runner {
        Runner::Cpu => {
            cpu::dequantize(format, &words.bytes()[start..end], scale, dtype, out.bytes_mut())
        }
        Runner::Gpu(card) => gpu::dequantize(card, words, format, scale, first, &out),
        Runner::Burn | Runner::Idle => {}
    }
    out
}
