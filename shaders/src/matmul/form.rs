//! All that decides which kernel takes a matmul, and small matmuls that stand in for large ones.

use super::gpu::{Job, window};
use super::strategy::{self, Kernel};
use super::{Convolution, Matmul, Matrix, add_each, compute_each, compute_sum};
use crate::gpu::{Card, FastPath};
use crate::{DType, Tensor};

/// A matmul without its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Form {
    pub(super) a: Factor,
    pub(super) b: Factor,
    /// For one tap.
    pub(super) depth: usize,
    /// A convolution's taps along a side.
    pub(super) window: Option<usize>,
    pub(super) out: DType,
    /// The greatest of 1, 2, 4 and 8 that divides the result's offset.
    pub(super) out_alignment: usize,
    /// Whether nothing but the result's own earlier values is added to it.
    pub(super) is_bare: bool,
    /// Whether it is not scaled, and its factors and result all start their tensors.
    pub(super) is_plain: bool,
    pub(super) splits: usize,
    /// How many results the launch has.
    pub(super) parts: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Factor {
    pub dtype: DType,
    pub rows: usize,
    pub transposed: bool,
    /// The greatest of 1, 2, 4 and 8 that divides the start of every stored row.
    pub alignment: usize,
}

/// A variant of the adapters' kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Narrow {
    pub long: DType,
    pub out: DType,
    /// For the long factor, and for the short one.
    pub transposed: [bool; 2],
    pub lanes: [usize; 2],
}

impl Form {
    pub(super) fn of(&Job { matmul, out, offset, .. }: &Job) -> Self {
        let Matmul { a, b, window, scale, lora, bias, addend, .. } = matmul;
        let factor = |matrix: Matrix| Factor {
            dtype: matrix.tensor.dtype(),
            rows: matrix.rows,
            transposed: matrix.transposed,
            alignment: alignment(matrix.offset | matrix.pitch()),
        };
        Self {
            a: factor(a),
            b: factor(b),
            depth: a.columns,
            window: window.map(|window| window.size),
            out: out.dtype(),
            out_alignment: alignment(offset),
            is_bare: lora.is_none() && bias.or(addend).is_none(),
            is_plain: (a.offset, b.offset, offset, scale) == (0, 0, 0, 1.0),
            splits: 1,
            parts: 1,
        }
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        [self.a.rows, self.b.rows]
    }

    /// The whole length of the summed axis.
    pub(super) fn whole_depth(&self) -> usize {
        self.window.map_or(1, |side| side * side) * self.depth
    }

    /// Whether the adapters' kernel takes `a` for its short factor, which is in f32.
    pub(super) fn is_swapped(&self) -> bool {
        self.a.dtype == DType::F32 && (self.b.dtype != DType::F32 || self.a.rows < self.b.rows)
    }

    /// The long factor and the short one.
    pub(super) fn sides(&self) -> [Factor; 2] {
        if self.is_swapped() { [self.b, self.a] } else { [self.a, self.b] }
    }

    /// The variant of the adapters' kernel that can take it, if one can.
    pub(super) fn narrow(&self) -> Option<Narrow> {
        let sides @ [long, short] = self.sides();
        let suits = self.is_bare && self.window.is_none() && short.dtype == DType::F32;
        (suits && strategy::is_narrow(self.shape())).then(|| Narrow {
            long: long.dtype,
            out: self.out,
            transposed: sides.map(|side| side.transposed),
            lanes: sides.map(|side| if side.alignment >= 4 { 4 } else { 1 }),
        })
    }

    /// Whether both factors are rows of whole 16-byte lines, of one half-precision type.
    pub(super) fn is_in_lines(&self) -> bool {
        self.a.dtype == self.b.dtype
            && self.a.dtype != DType::F32
            && [self.a.alignment, self.b.alignment] == [8; 2]
            && alignment(self.b.rows).min(self.out_alignment) >= 4
            && self.window.is_none_or(|side| side <= window::MAX_SIDE)
    }

    /// A small matmul that `card` computes with the same compiled kernels.
    pub(crate) fn sample(&self, card: &Card) -> Sample {
        let kernel = strategy::kernel(card, self);
        // Each size keeps its alignment, and ends within a tile.
        let ragged = |size: usize, base: usize| base + alignment(size);
        let shrink = |factor: Factor, is_aligned: bool| {
            let size = if is_aligned { factor.rows } else { 1 };
            Factor { rows: ragged(size, if factor.rows <= 32 { 16 } else { 128 }), ..factor }
        };
        let mut form = Self {
            a: shrink(self.a, self.a.transposed),
            b: shrink(self.b, true),
            depth: ragged(self.depth, if self.window.is_some() { 32 } else { 144 }),
            splits: self.splits.min(2),
            parts: 1,
            ..*self
        };
        if form.is_swapped() != self.is_swapped() {
            // Among two factors in f32, the shorter stays the shorter.
            (if self.is_swapped() { &mut form.b } else { &mut form.a }).rows += 16;
        }
        Sample { form, kernel }
    }

    /// The result's rows and columns and the depth, for a plain matmul in one type.
    pub(crate) fn plain([rows, columns, depth]: [usize; 3], dtype: DType) -> Self {
        let factor = |rows| Factor { dtype, rows, transposed: false, alignment: alignment(depth) };
        Self {
            a: factor(rows),
            b: factor(columns),
            depth,
            window: None,
            out: dtype,
            out_alignment: 8,
            is_bare: false,
            is_plain: true,
            splits: 1,
            parts: 1,
        }
    }
}

fn alignment(size: usize) -> usize {
    1 << size.trailing_zeros().min(3)
}

/// A small matmul, with the kernel of the large ones that it stands in for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sample {
    form: Form,
    kernel: Kernel,
}

impl Sample {
    pub fn path(&self) -> Option<FastPath> {
        self.kernel.path()
    }

    pub fn name(&self) -> &'static str {
        if self.form.window.is_some() { "convolution" } else { "matmul" }
    }

    /// Computes it from what `random` gives: alone, and then in each way that matmuls are batched.
    pub fn exercise(&self, random: &dyn Fn(&[usize], DType) -> Tensor) -> Vec<Tensor> {
        let Form { a, b, depth, out: dtype, is_bare, is_plain, .. } = self.form;
        // An offset gives a factor its alignment where the length of its rows does not.
        let offset = |alignment: usize| if is_plain { 0 } else { alignment };
        let shape = self.convolution();
        let [lefts, rights] = [(a, true), (b, false)].map(|(factor, is_left)| {
            let dims = match (shape, is_left) {
                (None, _) => vec![offset(factor.alignment) + factor.rows * depth],
                (Some(shape), true) => {
                    let [height, width] = if b.transposed { shape.output } else { shape.input };
                    vec![2, height, width, depth]
                }
                (Some(_), false) if b.transposed => vec![self.taps(), depth, b.rows],
                (Some(_), false) => vec![self.taps(), b.rows, depth],
            };
            [(); 2].map(|()| random(&dims, factor.dtype))
        });
        let matrix = |tensor, factor: Factor| match factor.transposed {
            true => Matrix::within(tensor, offset(factor.alignment), depth, factor.rows).t(),
            false => Matrix::within(tensor, offset(factor.alignment), factor.rows, depth),
        };
        let bare = [0, 1].map(|part| {
            let left = &lefts[part];
            let right = &rights[part];
            let matmul = match shape {
                None => Matmul::new(matrix(left, a), matrix(right, b).t()),
                Some(shape) if b.transposed => Matmul::input_gradient(left, right, shape),
                Some(shape) => Matmul::convolution(left, right, shape),
            };
            Matmul { forced: Some((self.kernel, self.form.splits)), ..matmul }
        });
        let dims @ [rows, columns] = [bare[0].a.rows, b.rows];
        let [hidden, up, down, bias] =
            [&[rows, 18][..], &[columns, 18], &[18, columns], &[columns]]
                .map(|dims| random(dims, DType::F32));
        let addend = random(&dims, dtype);
        let start = offset(self.form.out_alignment);
        let mut sum = random(&[start + rows * columns], dtype);
        let scaled = bare[0].scaled(if is_plain { 1.0 } else { 0.5 });
        add_each(&[(scaled, start)], &mut sum);
        let mut results = vec![sum];
        if is_bare {
            results.extend(compute_each(&bare, &dims, dtype));
            return results;
        }
        let forward = bare.map(|matmul| {
            matmul.with_lora(Some((&hidden, Matrix::of(&up).t()))).with_bias(Some(&bias))
        });
        results.extend(compute_each(&forward, &dims, dtype));
        let [first, second] =
            bare.map(|matmul| matmul.with_lora(Some((&hidden, Matrix::of(&down)))));
        results.push(compute_sum(&[first.with_addend(Some(&addend)), second], &dims, dtype));
        results.push(bare[1].with_addend(Some(&addend)).compute(&dims, dtype));
        results
    }

    fn taps(&self) -> usize {
        self.form.whole_depth() / self.form.depth
    }

    /// At stride 2 and with uneven padding. Either way its result has a little over 128 rows.
    fn convolution(&self) -> Option<Convolution> {
        let size = self.form.window?;
        let input = if self.form.b.transposed { [9, 8] } else { [17, 15] };
        let padding = [size / 2, 0];
        let output = input.map(|side: usize| side.div_ceil(2));
        Some(Convolution { size, stride: 2, padding, input, output })
    }
}
