//! A few rows times a large weight on the CPU, as when a language model writes one token. Packing
//! the weight would take longer than using it, so each result is a dot product with a stored row.

use std::ops::Range;

use pulp::{Simd, WithSimd};

use super::Matmul;
use crate::cpu::memory::prefetch_run;
use crate::cpu::sums::sum_runs;

/// With more rows, packing pays. With less depth, the sums across each vector cost too much.
const MAX_ROWS: usize = 8;
const MIN_DEPTH: usize = 256;
/// The rows and the columns of the result that are summed in registers at a time.
const ROWS: usize = 4;
const COLUMNS: usize = 3;

pub fn suits(Matmul { a, b, window, .. }: &Matmul) -> bool {
    a.rows <= MAX_ROWS
        && a.columns >= MIN_DEPTH
        && window.is_none()
        && !a.transposed
        && !b.transposed
}

/// Sets the rows `out` to some `columns` of the term for the rows `left`, or with `add` adds that.
pub fn multiply(
    term: &Matmul,
    left: &[&[f32]],
    columns: Range<usize>,
    out: &mut [&mut [f32]],
    add: bool,
) {
    pulp::Arch::new().dispatch(Product { term, left, columns, out, add });
}

struct Product<'a, 'b> {
    term: &'a Matmul<'a>,
    left: &'a [&'a [f32]],
    columns: Range<usize>,
    out: &'a mut [&'b mut [f32]],
    add: bool,
}

impl WithSimd for Product<'_, '_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Matmul { b, scale, .. } = *self.term;
        let dtype = b.tensor.dtype();
        let bytes = &b.tensor.bytes()[b.offset * dtype.size()..];
        let pitch = b.columns * dtype.size();
        let mut decoded = vec![0.0; COLUMNS * b.columns];
        for first in self.columns.clone().step_by(COLUMNS) {
            let count = COLUMNS.min(self.columns.end - first);
            let stored = &bytes[first * pitch..][..count * pitch];
            sum_runs(dtype, &[(1.0, stored)], &mut decoded[..count * b.columns]);
            prefetch_run(bytes, (first + 2 * COLUMNS) * pitch, COLUMNS * pitch);
            let weights = std::array::from_fn(|column| &decoded[column * b.columns..][..b.columns]);

            for (left, out) in self.left.chunks(ROWS).zip(self.out.chunks_mut(ROWS)) {
                let mut sums = [[0.0; COLUMNS]; ROWS];
                match *left {
                    [a] => sums[..1].copy_from_slice(&dots(simd, [a], weights)),
                    [a, b] => sums[..2].copy_from_slice(&dots(simd, [a, b], weights)),
                    [a, b, .., last] => sums = dots(simd, [a, b, left[2], last], weights),
                    [] => {}
                }
                for (out, sums) in out.iter_mut().zip(sums) {
                    for (out, sum) in
                        out[first - self.columns.start..][..count].iter_mut().zip(sums)
                    {
                        *out = scale * sum + if self.add { *out } else { 0.0 };
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn dots<S: Simd, const N: usize>(
    simd: S,
    left: [&[f32]; N],
    right: [&[f32]; COLUMNS],
) -> [[f32; COLUMNS]; N] {
    let depth = right[0].len();
    let len = depth / S::F32_LANES;
    let mut a = [&[][..]; N];
    let mut b = [&[][..]; COLUMNS];
    for row in 0..N {
        a[row] = &S::as_simd_f32s(left[row]).0[..len];
    }
    for column in 0..COLUMNS {
        b[column] = &S::as_simd_f32s(right[column]).0[..len];
    }

    let mut sums = [[simd.splat_f32s(0.0); COLUMNS]; N];
    for at in 0..len {
        for row in 0..N {
            for column in 0..COLUMNS {
                sums[row][column] =
                    simd.mul_add_e_f32s(a[row][at], b[column][at], sums[row][column]);
            }
        }
    }
    let mut dots = [[0.0; COLUMNS]; N];
    for row in 0..N {
        for column in 0..COLUMNS {
            let rest = (len * S::F32_LANES..depth).map(|at| left[row][at] * right[column][at]);
            dots[row][column] = simd.reduce_sum_f32s(sums[row][column]) + rest.sum::<f32>();
        }
    }
    dots
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::matmul::Matrix;
    use crate::{DType, Device, Tensor};

    #[test]
    fn it_is_exact_on_whole_numbers_for_every_count_of_rows_and_type() {
        let device = Device::cpu();
        let numbers = |count: usize| Vec::from_iter((0..count).map(|i| (i * i % 13) as f32 - 6.0));
        let (depth, columns, offset) = (MIN_DEPTH + 7, 131, 5);
        for (rows, dtype) in (1..=MAX_ROWS).flat_map(|rows| DType::ALL.map(|dtype| (rows, dtype))) {
            let [x, w, earlier] =
                [rows * depth, offset + columns * depth, rows * columns].map(numbers);
            let [a, b, mut out] =
                [(&x, DType::F32), (&w, dtype), (&earlier, DType::F32)].map(|(values, dtype)| {
                    Tensor::from_values(&device, &[values.len()], dtype, values)
                });
            let weight = Matrix::within(&b, offset, columns, depth);
            let matmul = Matmul::new(Matrix::within(&a, 0, rows, depth), weight.t()).scaled(2.0);
            assert!(suits(&matmul));
            matmul.add_to(&mut out, 0);

            let dot = |row: &[f32], column: &[f32]| {
                row.iter().zip(column).map(|(a, b)| 2.0 * a * b).sum()
            };
            let products = x
                .chunks(depth)
                .flat_map(|row| w[offset..].chunks(depth).map(move |column| dot(row, column)));
            let products: Vec<f32> = products.collect();
            assert_eq!(matmul.compute(&[rows, columns], DType::F32).read().unwrap(), products);
            assert_eq!(
                out.read().unwrap(),
                Vec::from_iter(products.iter().zip(earlier).map(|(a, b)| a + b))
            );
        }
    }
}
