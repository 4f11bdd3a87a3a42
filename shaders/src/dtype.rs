//! The three types that tensors are stored in.

use std::fmt;

use bytemuck::{cast_slice, cast_slice_mut};
use cubecl::ir::{ElemType, FloatKind};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

/// How a tensor's elements are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum DType {
    F32,
    F16,
    BF16,
}

impl DType {
    pub const ALL: [Self; 3] = [Self::F32, Self::F16, Self::BF16];

    /// Bytes in one element.
    pub fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Decodes `bytes`, which must be aligned for this type.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        match self {
            Self::F32 => values.copy_from_slice(cast_slice(bytes)),
            Self::F16 => decode_f16(cast_slice(bytes), values),
            Self::BF16 => {
                assert_eq!(bytes.len(), 2 * values.len());
                for (value, bits) in values.iter_mut().zip(cast_slice::<u8, u16>(bytes)) {
                    *value = f32::from_bits(u32::from(*bits) << 16);
                }
            }
        }
    }

    /// Encodes `values`, rounding to nearest. `bytes` must be aligned for this type.
    pub fn encode(self, values: &[f32], bytes: &mut [u8]) {
        match self {
            Self::F32 => bytes.copy_from_slice(cast_slice(values)),
            Self::F16 => cast_slice_mut::<u8, f16>(bytes).convert_from_f32_slice(values),
            Self::BF16 => cast_slice_mut::<u8, bf16>(bytes).convert_from_f32_slice(values),
        }
    }

    pub(crate) fn elem(self) -> ElemType {
        ElemType::Float(match self {
            Self::F32 => FloatKind::F32,
            Self::F16 => FloatKind::F16,
            Self::BF16 => FloatKind::BF16,
        })
    }
}

/// `half` makes a call for every eight values, which is several times slower.
fn decode_f16(halves: &[f16], values: &mut [f32]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("f16c") && is_x86_feature_detected!("avx") {
        #[target_feature(enable = "f16c,avx")]
        fn by_eights(halves: &[f16], values: &mut [f32]) {
            let (halves, odd) = halves.as_chunks::<8>();
            let (values, rest) = values.as_chunks_mut::<8>();
            assert_eq!(halves.len(), values.len());
            for (halves, values) in halves.iter().zip(values) {
                *values =
                    bytemuck::cast(std::arch::x86_64::_mm256_cvtph_ps(bytemuck::cast(*halves)));
            }
            odd.convert_to_f32_slice(rest);
        }
        // SAFETY: the processor has just been found to have both.
        return unsafe { by_eights(halves, values) };
    }
    halves.convert_to_f32_slice(values);
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
        })
    }
}
