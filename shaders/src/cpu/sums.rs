//! Signed sums of runs of stored values, decoded and added in one pass.

use crate::DType;

/// A factor, and the bytes of the values that it multiplies.
pub type Run<'a> = (f32, &'a [u8]);

/// Sets `out` to the sum of the runs, each of which has as many values of `dtype`.
pub fn sum_runs(dtype: DType, runs: &[Run], out: &mut [f32]) {
    let done = sum_whole_vectors(dtype, runs, out);
    let mut decoded = [0.0; 64];
    for (start, out) in (done..).step_by(64).zip(out[done..].chunks_mut(64)) {
        out.fill(0.0);
        let decoded = &mut decoded[..out.len()];
        for (factor, bytes) in runs {
            dtype.decode(&bytes[start * dtype.size()..][..out.len() * dtype.size()], decoded);
            out.iter_mut().zip(&*decoded).for_each(|(sum, value)| *sum += factor * value);
        }
    }
}

/// Sums as many values as this processor can in registers, and returns their number.
fn sum_whole_vectors(dtype: DType, runs: &[Run], out: &mut [f32]) -> usize {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("f16c") {
        // SAFETY: the processor has just been found to have both.
        return unsafe { avx::sum(dtype, runs, out) };
    }
    let _ = (dtype, runs, out);
    0
}

#[cfg(target_arch = "x86_64")]
mod avx {
    use std::arch::x86_64::*;

    use bytemuck::{cast, pod_read_unaligned};

    use super::{DType, Run};

    #[target_feature(enable = "avx2,f16c")]
    pub fn sum(dtype: DType, runs: &[Run], out: &mut [f32]) -> usize {
        match dtype {
            DType::F32 => sum_as::<32>(runs, out, pod_read_unaligned),
            DType::F16 => {
                sum_as::<16>(runs, out, |bytes| _mm256_cvtph_ps(pod_read_unaligned(bytes)))
            }
            DType::BF16 => sum_as::<16>(runs, out, |bytes| {
                cast(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(pod_read_unaligned(bytes))))
            }),
        }
    }

    /// `decode` makes a vector of `BYTES` bytes.
    #[target_feature(enable = "avx2,f16c")]
    fn sum_as<const BYTES: usize>(
        runs: &[Run],
        out: &mut [f32],
        decode: impl Fn(&[u8]) -> __m256,
    ) -> usize {
        const VECTORS: usize = 4;
        let (pieces, _) = out.as_chunks_mut::<{ 8 * VECTORS }>();
        for (index, piece) in pieces.iter_mut().enumerate() {
            let mut sums = [_mm256_setzero_ps(); VECTORS];
            for (factor, bytes) in runs {
                let factor = _mm256_set1_ps(*factor);
                let bytes = &bytes[index * VECTORS * BYTES..][..VECTORS * BYTES];
                for (sum, bytes) in sums.iter_mut().zip(bytes.chunks_exact(BYTES)) {
                    *sum = _mm256_add_ps(*sum, _mm256_mul_ps(factor, decode(bytes)));
                }
            }
            *piece = cast(sums);
        }
        pieces.len() * 8 * VECTORS
    }
}
