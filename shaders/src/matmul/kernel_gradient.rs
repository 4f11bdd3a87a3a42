//! The gradient of a 3 × 3 kernel that moves without padding.

use std::ops::Range;

use pulp::{Simd, WithSimd};
use rayon::prelude::*;

use super::winograd::{FILTER_MATRIX, INPUT_MATRIX, LANES, OUTPUT_MATRIX, both_ways, square};
use super::{Convolution, Matmul, Matrix, unfold, unfold_tap};
use crate::cpu::gemm::{self, Panels, Rows};
use crate::cpu::{spans, vectorized};
use crate::device::Runner;
use crate::{DType, Tensor, layout};

/// With so few outputs, all nine taps are laid out at once.
const NARROW: usize = 8;
/// The tiles that are transformed at a time, and the most channels.
const TILES: usize = 32;
const CHANNELS: usize = 512;
/// The tiles that are worth a sum of their own, and the most such sums. Their number does not go by
/// the threads, so that every machine rounds alike.
const PART: usize = 256;
const MAX_PARTS: usize = 16;

/// [9, O, I] in f32, from the convolution's input `x` and the gradient of its result.
pub fn kernel_gradient(x: &Tensor, grad: &Tensor) -> Tensor {
    let [_, height, width, inputs] = x.dims();
    let outputs = grad.width();
    let shape = Convolution::unpadded([height - 2, width - 2]);
    if outputs <= NARROW {
        let unfolded = unfold(grad, shape);
        let matmul = Matmul::new(Matrix::of(&unfolded).t(), Matrix::of(x));
        return matmul.compute(&[9, outputs, inputs], DType::F32);
    }
    let is_wide = |channels: usize| channels.is_multiple_of(LANES) && channels <= CHANNELS;
    let is_native_cpu = x.device().is_cpu() && !x.device().is_on_burn();
    if is_native_cpu && is_wide(inputs) && is_wide(outputs) {
        return by_winograd(x, grad);
    }
    // Once `grad` is padded to the sides of `x`, each tap pairs it with `x` at a fixed offset.
    let padded = unfold_tap(grad, shape, 0);
    let pixels = x.rows() - 2 * width - 2;
    let of_tap = |tap: usize| {
        let shifted = Matrix::within(x, (tap / 3 * width + tap % 3) * inputs, pixels, inputs);
        let matmul = Matmul::new(Matrix::within(&padded, 0, pixels, outputs).t(), shifted);
        matmul.compute(&[1, outputs, inputs], DType::F32)
    };
    // One tap's result is too small to share between the CPU's threads. Burn's pieces are shared.
    let taps: Vec<_> = match is_native_cpu {
        true => (0..9).into_par_iter().map(of_tap).collect(),
        false => (0..9).map(of_tap).collect(),
    };
    layout::concatenate(&taps, 0)
}

/// The transpose of [`super::winograd`]'s way from a kernel to the results. Both pictures' tiles
/// are evaluated at its 36 points, where the sum over the tiles is a plain matmul.
fn by_winograd(x: &Tensor, grad: &Tensor) -> Tensor {
    let device = x.device();
    let [batch, height, width, outputs] = grad.dims();
    let inputs = x.width();
    let grid = [height, width].map(|side| side.div_ceil(4));
    let tiles = batch * grid[0] * grid[1];
    // Points that lie a power of two apart would share the cache's sets.
    let pitch = 36 * (inputs + outputs) + LANES;
    let parts = (tiles / PART).next_power_of_two().clamp(2, MAX_PARTS);
    let each = tiles.div_ceil(parts);
    let lens = [TILES.min(each) * pitch, 36 * outputs * inputs];
    let mut scratch = Tensor::empty(device, &[parts, lens[0] + lens[1]], DType::F32);
    let mut out = Tensor::empty(device, &[9, outputs, inputs], DType::F32);
    let flops = 2 * grad.rows() * out.count();
    let running = device.run("convolution", flops, x.byte_size() + grad.byte_size());
    let Runner::Cpu = running.runner else { return out };

    let values = [x, grad].map(Tensor::values);
    let pictures = [(&values[0][..], x.dims()), (&values[1][..], grad.dims())];
    let of_part = |(scratch, part): (&mut [f32], Range<usize>)| {
        let (points, sums) = scratch.split_at_mut(lens[0]);
        let mut sums = Vec::from_iter(sums.chunks_mut(inputs));
        let mut panels = Panels::default();
        for tiles in spans(part.clone(), TILES) {
            for (to, tile) in points.chunks_mut(pitch).zip(tiles.clone()) {
                let [down, across] = grid;
                let corner = [tile / across / down, tile / across % down * 4, tile % across * 4];
                pulp::Arch::new().dispatch(Transform { pictures, corner, to });
            }
            for (point, sums) in sums.chunks_mut(outputs).enumerate() {
                panels.pack_rows([tiles.len(), inputs], |tile, to| {
                    to.copy_from_slice(&points[tile * pitch + point * inputs..][..inputs]);
                });
                let first = 36 * inputs + point * outputs;
                let starts = Vec::from_iter((0..outputs).map(|output| &points[first + output..]));
                let rows = Rows { starts: &starts, step: pitch };
                gemm::multiply(sums, tiles.start > part.start, 1.0, rows, &panels);
            }
        }
        vectorized(
            #[inline(always)]
            || to_taps(&sums),
        )
    };
    scratch.update(|scratch| {
        let parts = Vec::from_iter(spans(0..tiles, each));
        let taps: Vec<_> =
            scratch.par_chunks_mut(lens[0] + lens[1]).zip(parts).map(of_part).collect();
        out.sum_into(|out| {
            taps.iter().for_each(|part| out.iter_mut().zip(part).for_each(|(out, x)| *out += x));
        });
    });
    out
}

/// From the rows of the sums at each point to those at each tap.
#[inline(always)]
fn to_taps(sums: &[&mut [f32]]) -> Vec<f32> {
    let [outputs, inputs] = [sums.len() / 36, sums[0].len()];
    let mut taps = vec![0.0; 9 * outputs * inputs];
    for (row, sums) in sums.iter().enumerate() {
        let [point, output] = [row / outputs, row % outputs];
        for tap in 0..9 {
            let factor = FILTER_MATRIX[point / 6][tap / 3] * FILTER_MATRIX[point % 6][tap % 3];
            if factor != 0.0 {
                let to = &mut taps[(tap * outputs + output) * inputs..];
                to.iter_mut().zip(sums.iter()).for_each(|(to, sum)| *to += factor * sum);
            }
        }
    }
    taps
}

/// [`OUTPUT_MATRIX`], transposed.
const GRADIENT_MATRIX: [[f32; 4]; 6] = {
    let mut matrix = [[0.0; 4]; 6];
    let mut place = 0;
    while place < 24 {
        matrix[place / 4][place % 4] = OUTPUT_MATRIX[place % 4][place / 4];
        place += 1;
    }
    matrix
};

/// Evaluates one tile of the input and of the gradient, each to [36, channels].
struct Transform<'a> {
    pictures: [(&'a [f32], [usize; 4]); 2],
    /// The picture, the row and the column.
    corner: [usize; 3],
    to: &'a mut [f32],
}

impl WithSimd for Transform<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { pictures: [x, grad], corner, to } = self;
        let (of_x, of_grad) = to.split_at_mut(36 * x.1[3]);
        evaluate(simd, &INPUT_MATRIX, x, corner, of_x);
        evaluate(simd, &GRADIENT_MATRIX, grad, corner, of_grad);
    }
}

#[inline(always)]
fn evaluate<S: Simd, const SIDE: usize>(
    simd: S,
    matrix: &[[f32; SIDE]; 6],
    (values, [_, height, width, channels]): (&[f32], [usize; 4]),
    [picture, top, left]: [usize; 3],
    to: &mut [f32],
) {
    let lines = square::<S, SIDE>(
        #[inline(always)]
        |[y, x]| match (top + y, left + x) {
            (y, x) if y < height && x < width => {
                &values[((picture * height + y) * width + x) * channels..][..channels]
            }
            _ => &[0.0; CHANNELS][..channels],
        },
    );
    let to = S::as_mut_simd_f32s(to).0;
    let vectors = channels / S::F32_LANES;
    for at in 0..vectors {
        for (point, value) in both_ways(simd, matrix, &lines, at).as_flattened().iter().enumerate()
        {
            to[point * vectors + at] = *value;
        }
    }
}
