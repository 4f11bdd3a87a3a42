//! Moves of values that the compiler does not make fast by itself.

/// In f32 values.
pub const CACHE_LINE: usize = 16;

/// Asks for the line that holds `values[index]` to be brought into the cache, and does not wait for
/// it. The index may lie past the end.
#[inline(always)]
pub fn prefetch<T>(values: &[T], index: usize) {
    let address = values.as_ptr().wrapping_add(index);
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has SSE, and a prefetch of any address is harmless.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T1>(address.cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = address;
}

/// The same for `len` bytes from `start` on.
#[inline(always)]
pub fn prefetch_run(bytes: &[u8], start: usize, len: usize) {
    let line = 4 * CACHE_LINE;
    for index in 0..=len.div_ceil(line) {
        prefetch(bytes, start + (index * line).min(len - 1));
    }
}

/// Writes the transpose of `rows`, which have `len` values each, to `out`. Their number is even.
pub fn transpose(rows: &[f32], len: usize, out: &mut [f32]) {
    let count = rows.len() / len;
    let done = transpose_whole_blocks(rows, len, out);
    for (pair, rows) in rows.chunks_exact(2 * len).enumerate() {
        let (even, odd) = rows.split_at(len);
        let pairs = even[done..].iter().zip(&odd[done..]);
        for (out, (even, odd)) in out[done * count..].chunks_exact_mut(count).zip(pairs) {
            out[2 * pair..][..2].copy_from_slice(&[*even, *odd]);
        }
    }
}

/// Transposes as many columns as this processor can in blocks of 8 × 4, and returns their number.
fn transpose_whole_blocks(rows: &[f32], len: usize, out: &mut [f32]) -> usize {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") && (rows.len() / len).is_multiple_of(8) {
        // SAFETY: the processor has just been found to have AVX.
        return unsafe { transpose_with_avx(rows, len, out) };
    }
    let _ = (rows, len, out);
    0
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn transpose_with_avx(rows: &[f32], len: usize, out: &mut [f32]) -> usize {
    use std::arch::x86_64::{__m256, _mm256_set_m128, _mm256_unpackhi_ps, _mm256_unpacklo_ps};
    let count = rows.len() / len;
    let zip = |[a, b, c, d]: [__m256; 4]| {
        [
            _mm256_unpacklo_ps(a, c),
            _mm256_unpackhi_ps(a, c),
            _mm256_unpacklo_ps(b, d),
            _mm256_unpackhi_ps(b, d),
        ]
    };
    for (eighth, rows) in rows.chunks_exact(8 * len).enumerate() {
        let rows: [_; 8] =
            std::array::from_fn(|row| &rows[row * len..].as_chunks::<4>().0[..len / 4]);
        for (quad, out) in (0..len / 4).zip(out.chunks_exact_mut(4 * count)) {
            // Each half of a vector transposes four of the rows.
            let load = |row: usize| {
                _mm256_set_m128(
                    bytemuck::cast(rows[row + 4][quad]),
                    bytemuck::cast(rows[row][quad]),
                )
            };
            for (column, values) in
                zip(zip([load(0), load(1), load(2), load(3)])).into_iter().enumerate()
            {
                out[column * count + 8 * eighth..][..8]
                    .copy_from_slice(&bytemuck::cast::<_, [f32; 8]>(values));
            }
        }
    }
    len / 4 * 4
}
