//! What the CPU twins share: a safe matrix product, and maths that compiles to vector code.

pub mod gemm;
pub mod math;
pub mod memory;
pub mod pool;
pub mod sums;

use std::ops::Range;

use rayon::prelude::*;

use crate::Tensor;

/// Elements in one task of element-wise work.
const TASK: usize = 1 << 14;

/// Runs `work` compiled for the widest vectors that this processor has. Only code that is inlined
/// into it gains, so pass an `#[inline(always)]` closure.
#[inline(always)]
pub fn vectorized<R>(work: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(work)
}

/// Calls `work` with each row's number and the row, in parallel and [`vectorized`].
#[inline(always)]
pub fn each_row(out: &mut [f32], width: usize, work: impl Fn(usize, &mut [f32]) + Sync) {
    let rows = TASK.div_ceil(width);
    out.par_chunks_mut(rows * width).enumerate().for_each(|(task, chunk)| {
        vectorized(
            #[inline(always)]
            || {
                for (i, row) in chunk.chunks_mut(width).enumerate() {
                    work(task * rows + i, row);
                }
            },
        );
    });
}

/// `out[i] = f(x[i], y[i])`, in parallel and [`vectorized`].
#[inline(always)]
pub fn zip_map(out: &mut [f32], x: &[f32], y: &[f32], f: impl Fn(f32, f32) -> f32 + Sync) {
    each_row(
        out,
        TASK,
        #[inline(always)]
        |task, out| {
            let inputs = x[task * TASK..].iter().zip(&y[task * TASK..]);
            for (out, (x, y)) in out.iter_mut().zip(inputs) {
                *out = f(*x, *y);
            }
        },
    );
}

/// The same where each of `y`'s rows serves an equal run of `x`'s.
#[inline(always)]
pub fn broadcast_map(out: &mut [f32], x: &Tensor, y: &Tensor, f: impl Fn(f32, f32) -> f32 + Sync) {
    let width = x.width();
    let run = x.count() / y.count();
    let x = x.values();
    let y = y.values();
    each_row(
        out,
        width,
        #[inline(always)]
        |row, out| {
            let inputs = x[row * width..].iter().zip(&y[row / run * width..]);
            out.iter_mut().zip(inputs).for_each(|(out, (x, y))| *out = f(*x, *y));
        },
    );
}

/// Cuts `all` into ranges of `len`. The last may be shorter.
pub fn spans(all: Range<usize>, len: usize) -> impl Iterator<Item = Range<usize>> {
    all.clone().step_by(len).map(move |start| start..all.end.min(start + len))
}

/// The width of the vectors that the CPU's kernels have picked on this processor.
pub fn describe_simd() -> String {
    struct Bits;
    impl pulp::WithSimd for Bits {
        type Output = usize;
        fn with_simd<S: pulp::Simd>(self, _: S) -> usize {
            8 * size_of::<S::f32s>()
        }
    }
    format!("vectors of {} bits", pulp::Arch::new().dispatch(Bits))
}
