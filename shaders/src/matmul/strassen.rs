//! Large matmuls on the CPU in 7 ÷ 8 of the multiplications: Strassen's method (1969), arranged as
//! by Huang et al. (2016). Applying it twice costs more in sums than it saves.
//!
//! Each matrix is cut into 2 × 2 blocks. A product of a sum of left blocks and a sum
//! of right blocks then goes to several blocks of the result. The right sum is formed as it is
//! packed, so that weights stay as small as they are stored.
//!
//! Rows are added to each other, so each one's rounding error goes by the size of the largest.

use std::ops::Range;
use std::sync::Mutex;

use bytemuck::cast_slice;
use rayon::prelude::*;

use super::{Matmul, Matrix};
use crate::DType;
use crate::cpu::gemm::{self, Panels, Rows, Target};
use crate::cpu::memory::prefetch_run;
use crate::cpu::sums::{Run, sum_runs};
use crate::cpu::{each_row, spans};

/// A block's sign, and its row and column among the blocks.
type Term = (f32, usize, usize);

/// The left sum, the right sum and the blocks of the result, for each product.
#[rustfmt::skip]
const PRODUCTS: [[&[Term]; 3]; 7] = [
    [&[(1.0, 0, 0), (1.0, 1, 1)], &[(1.0, 0, 0), (1.0, 1, 1)], &[(1.0, 0, 0), (1.0, 1, 1)]],
    [&[(1.0, 1, 0), (1.0, 1, 1)], &[(1.0, 0, 0)], &[(1.0, 1, 0), (-1.0, 1, 1)]],
    [&[(1.0, 0, 0)], &[(1.0, 0, 1), (-1.0, 1, 1)], &[(1.0, 0, 1), (1.0, 1, 1)]],
    [&[(1.0, 1, 1)], &[(1.0, 1, 0), (-1.0, 0, 0)], &[(1.0, 0, 0), (1.0, 1, 0)]],
    [&[(1.0, 0, 0), (1.0, 0, 1)], &[(1.0, 1, 1)], &[(-1.0, 0, 0), (1.0, 0, 1)]],
    [&[(1.0, 1, 0), (-1.0, 0, 0)], &[(1.0, 0, 0), (1.0, 0, 1)], &[(1.0, 1, 1)]],
    [&[(1.0, 0, 1), (-1.0, 1, 1)], &[(1.0, 1, 0), (1.0, 1, 1)], &[(1.0, 0, 0)]],
];

/// The most blocks in a sum.
const MAX_TERMS: usize = 2;
/// The least rows, and the least depth and columns, with which halving gains more than its sums cost.
const THRESHOLDS: [usize; 2] = [500, 768];
/// The most rows and depths of a block that are taken at a time.
const ROWS: usize = 1026;
const DEPTH: usize = 1024;
/// The most columns of a task. Their packed weights fit a small second-level cache.
const COLUMNS: usize = 96;
/// Weights that are stored depth by depth lie in short runs, which the processor does not fetch
/// ahead by itself. It is asked for the run that comes so many depths later.
const AHEAD: usize = 10;

#[derive(Clone, Copy)]
pub struct Strassen<'a> {
    matmul: &'a Matmul<'a>,
    /// The rows of the result that are taken at a time.
    band: usize,
    /// The depth of a block, and how much of that is taken at a time.
    depth: usize,
    at_once: usize,
}

/// The same few columns of each block of the result.
struct Task<'a> {
    columns: Range<usize>,
    /// The rows of each block. The lowest blocks may lack their last rows.
    blocks: Vec<Vec<&'a mut [f32]>>,
}

impl<'a> Strassen<'a> {
    /// The way to a matmul's main term, if it is large enough to gain by it.
    pub fn of(matmul: &'a Matmul) -> Option<Self> {
        let Matmul { a, b, window, .. } = matmul;
        let [rows, side] = THRESHOLDS;
        let suits = |len: usize| len >= side && len.is_multiple_of(2);
        let gains = a.rows >= rows && suits(a.columns) && suits(b.rows);
        (gains && window.is_none() && !a.transposed).then(|| Self::new(matmul))
    }

    fn new(matmul: &'a Matmul) -> Self {
        let Matrix { rows, columns, .. } = matmul.a;
        let depth = columns / 2;
        let band = rows.div_ceil(rows.div_ceil(2 * ROWS));
        let at_once = depth.div_ceil(depth.div_ceil(DEPTH));
        Self { matmul, band, depth, at_once }
    }

    pub fn scratch_len(self) -> usize {
        self.band.div_ceil(2) * self.at_once
    }

    /// Sets `out` to the main term, or with `add` adds that to it.
    pub fn multiply(self, out: &mut [f32], add: bool, scratch: &mut [f32]) {
        let Matmul { a, b, .. } = self.matmul;
        if !add {
            each_row(out, b.rows, |_, row| row.fill(0.0));
        }
        let left = a.tensor.values();
        let left = &left[a.offset..][..a.rows * a.columns];
        let workspaces: Vec<Mutex<Panels>> =
            (0..rayon::current_num_threads()).map(|_| Mutex::default()).collect();
        for (left, out) in
            left.chunks(self.band * a.columns).zip(out.chunks_mut(self.band * b.rows))
        {
            let height = (out.len() / b.rows).div_ceil(2);
            let mut tasks = self.tasks(out, height);
            for depths in spans(0..self.depth, self.at_once) {
                let sum = &mut scratch[..height * depths.len()];
                for [lefts, rights, results] in PRODUCTS {
                    self.sum_left(left, lefts, &depths, sum);
                    let rows: Vec<_> = sum.chunks(depths.len()).collect();
                    tasks.par_iter_mut().with_max_len(1).for_each(|task| {
                        let thread = rayon::current_thread_index().unwrap_or(0);
                        let panels = &mut *workspaces[thread].lock().expect("no task panics");
                        self.pack_right(rights, &task.columns, &depths, panels);
                        let mut targets = self.targets(task, results);
                        gemm::spread(&mut targets, true, Rows { starts: &rows, step: 1 }, panels);
                    });
                }
            }
        }
    }

    /// The columns of a block of the result.
    fn width(self) -> usize {
        self.matmul.b.rows / 2
    }

    /// Whole panels of columns, shared out so that every thread has as many as the others.
    fn columns(self) -> Vec<Range<usize>> {
        let panel = gemm::panel_width();
        let panels = self.width().div_ceil(panel);
        let threads = rayon::current_num_threads();
        let count = self.width().div_ceil(COLUMNS).next_multiple_of(threads).min(panels);
        let start = |task: usize| self.width().min(task * panels / count * panel);
        (0..count).map(|task| start(task)..start(task + 1)).collect()
    }

    fn tasks(self, out: &mut [f32], height: usize) -> Vec<Task<'_>> {
        let blocks = || (0..4).map(|_| Vec::with_capacity(height)).collect();
        let empty = |columns| Task { columns, blocks: blocks() };
        let mut tasks: Vec<_> = self.columns().into_iter().map(empty).collect();
        for (index, mut line) in out.chunks_mut(self.width()).enumerate() {
            let block = index / 2 / height * 2 + index % 2;
            for task in &mut tasks {
                task.blocks[block].extend(line.split_off_mut(..task.columns.len()));
            }
        }
        tasks
    }

    /// Fills `sum` with some depths of a sum of left blocks. Rows past the last count as zeros.
    fn sum_left(self, left: &[f32], terms: &[Term], depths: &Range<usize>, sum: &mut [f32]) {
        let height = sum.len() / depths.len();
        let pitch = self.matmul.a.columns;
        each_row(sum, depths.len(), |row, sum| {
            let mut runs = [Run::default(); MAX_TERMS];
            let mut count = 0;
            for &(sign, down, across) in terms {
                let start = (down * height + row) * pitch + across * self.depth + depths.start;
                if let Some(values) = left.get(start..start + sum.len()) {
                    runs[count] = (sign, cast_slice(values));
                    count += 1;
                }
            }
            sum_runs(DType::F32, &runs[..count], sum);
        });
    }

    /// Packs some columns and depths of a sum of right blocks.
    fn pack_right(
        self,
        terms: &[Term],
        columns: &Range<usize>,
        depths: &Range<usize>,
        panels: &mut Panels,
    ) {
        let weights = self.matmul.b;
        let dtype = weights.tensor.dtype();
        let bytes = &weights.tensor.bytes()[weights.offset * dtype.size()..];
        let pitch = weights.pitch() * dtype.size();
        let as_stored =
            |column, depth| if weights.transposed { [depth, column] } else { [column, depth] };
        let [_, len] = as_stored(columns.len(), depths.len());
        let corner = |&(sign, down, across): &Term| {
            let [line, first] =
                as_stored(across * self.width() + columns.start, down * self.depth + depths.start);
            (sign, &bytes[line * pitch + first * dtype.size()..])
        };
        let corners: Vec<_> = terms.iter().map(corner).collect();
        let size = len * dtype.size();
        let read = |line: usize, values: &mut [f32]| {
            let mut runs = [Run::default(); MAX_TERMS];
            for (run, &(sign, corner)) in runs.iter_mut().zip(&corners) {
                if weights.transposed {
                    prefetch_run(corner, (line + AHEAD) * pitch, size);
                }
                *run = (sign, &corner[line * pitch..][..size]);
            }
            sum_runs(dtype, &runs[..terms.len()], values);
        };
        match weights.transposed {
            true => panels.pack_rows([depths.len(), columns.len()], read),
            false => panels.pack_columns([depths.len(), columns.len()], read),
        }
    }

    fn targets<'b, 'c>(self, task: &'b mut Task<'c>, terms: &[Term]) -> Vec<Target<'b, 'c>> {
        let target = |(block, rows): (usize, &'b mut Vec<&'c mut [f32]>)| {
            let is_here = |(_, down, across): &&Term| down * 2 + across == block;
            let (sign, ..) = terms.iter().find(is_here)?;
            Some(Target { rows, scale: sign * self.matmul.scale })
        };
        task.blocks.iter_mut().enumerate().filter_map(target).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Device, Tensor};

    /// Small whole numbers, with which every order of summing gives the same result.
    fn whole_numbers(count: usize, dtype: DType) -> Tensor {
        let values = Vec::from_iter((0..count).map(|i| (i * i % 1009 % 7) as f32 - 3.0));
        Tensor::from_values(&Device::cpu(), &[count], dtype, &values)
    }

    fn summed_directly(matmul: &Matmul, mut out: Vec<f32>) -> Vec<f32> {
        super::super::cpu::multiply(matmul, &mut out, true, false);
        out
    }

    /// The sizes leave blocks that lack rows, partial panels, and several bands and runs of depths.
    #[test]
    fn it_is_exact_on_whole_numbers_in_every_layout_and_type() {
        let sizes = [[1, 4, 4], [37, 280, 404], [4111, 8, 12], [9, 4108, 36]];
        let forms = DType::ALL.map(|dtype| [(dtype, false), (dtype, true)]).concat();
        for ([rows, depth, columns], (dtype, transposed)) in
            sizes.into_iter().flat_map(|size| forms.iter().map(move |form| (size, *form)))
        {
            let x = whole_numbers(3 + rows * depth, DType::F32);
            let weight = whole_numbers(5 + depth * columns, dtype);
            let right = match transposed {
                true => Matrix::within(&weight, 5, columns, depth).t(),
                false => Matrix::within(&weight, 5, depth, columns),
            };
            let matmul = Matmul::new(Matrix::within(&x, 3, rows, depth), right).scaled(0.5);
            for add in [false, true] {
                let strassen = Strassen::new(&matmul);
                let mut out = vec![1.0; rows * columns];
                strassen.multiply(&mut out, add, &mut vec![f32::NAN; strassen.scratch_len()]);
                let expected = summed_directly(&matmul, vec![f32::from(add); rows * columns]);
                assert!(out == expected, "{rows} × {depth} × {columns} in {dtype}");
            }
        }
    }

    #[test]
    fn only_large_matmuls_whose_sides_divide_are_halved() {
        let dry = Device::dry_gpu(1 << 31);
        let is_halved = |rows, depth, columns| {
            let [x, weight] =
                [rows, columns].map(|rows| Tensor::empty(&dry, &[rows, depth], DType::F32));
            let matmul = Matmul::new(Matrix::of(&x), Matrix::of(&weight).t());
            Strassen::of(&matmul).is_some()
        };
        assert!(!is_halved(77, 3072, 3072));
        assert!(!is_halved(1537, 3073, 3072));
        assert!(is_halved(1537, 3072, 3074));
    }

    #[test]
    fn a_layer_that_is_halved_gets_its_other_terms_once() {
        let [rows, side] = THRESHOLDS;
        let x = whole_numbers(rows * side, DType::F32).reshape(&[rows, side]);
        let weight = whole_numbers(side * side, DType::BF16).reshape(&[side, side]);
        let hidden = whole_numbers(rows, DType::F32).reshape(&[rows, 1]);
        let bias = whole_numbers(side, DType::F32);
        let matmul = Matmul::new(Matrix::of(&x), Matrix::of(&weight).t())
            .with_lora(Some((&hidden, Matrix::of(&bias))))
            .with_bias(Some(&bias))
            .with_addend(Some(&x));
        assert!(Strassen::of(&matmul).is_some());
        let ours = matmul.compute(&[rows, side], DType::F32);
        assert!(ours.values() == summed_directly(&matmul, vec![0.0; rows * side]));
    }
}
