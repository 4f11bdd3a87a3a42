//! Kernels that move elements: cutting, joining, permuting and upsampling.

mod cpu;
mod gpu;
mod plain;
pub(crate) mod reference;

use std::ops::Range;

use crate::device::Runner;
use crate::gpu::stage::lanes;
use crate::plain::Plain;
use crate::{Card, Tensor, Variant};

/// `rows` runs of `len` elements, each with a start and a pitch in the source and in the target.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub rows: usize,
    pub len: usize,
    pub source: (usize, usize),
    pub target: (usize, usize),
}

/// Part of `x` along one axis.
pub fn narrow(x: &Tensor, axis: usize, range: Range<usize>) -> Tensor {
    assert!(range.end <= x.shape()[axis]);
    let mut shape = x.shape().to_vec();
    shape[axis] = range.len();
    let mut out = Tensor::empty(x.device(), &shape, x.dtype());
    let (rows, inner) = around(x, axis);
    let pitch = x.shape()[axis];
    let len = range.len() * inner;
    copy(
        x,
        &mut out,
        Block { rows, len, source: (range.start * inner, pitch * inner), target: (0, len) },
    );
    out
}

/// Writes `part` into `whole`, from `start` on along one axis.
pub fn slice_assign(whole: &mut Tensor, axis: usize, start: usize, part: &Tensor) {
    let (rows, inner) = around(whole, axis);
    let pitch = whole.shape()[axis];
    assert!(around(part, axis) == (rows, inner) && start + part.shape()[axis] <= pitch);
    assert_eq!(part.dtype(), whole.dtype());
    let len = part.shape()[axis] * inner;
    copy(
        part,
        whole,
        Block { rows, len, source: (0, len), target: (start * inner, pitch * inner) },
    );
}

/// `parts`, one after another along an axis.
pub fn concatenate(parts: &[Tensor], axis: usize) -> Tensor {
    let mut shape = parts[0].shape().to_vec();
    shape[axis] = parts.iter().map(|part| part.shape()[axis]).sum();
    let mut whole = Tensor::empty(parts[0].device(), &shape, parts[0].dtype());
    let mut end = 0;
    for part in parts {
        slice_assign(&mut whole, axis, end, part);
        end += part.shape()[axis];
    }
    whole
}

/// `x`, taken to have the axes `dims`, with those axes in another `order`.
pub fn permute(x: &Tensor, dims: [usize; 4], order: [usize; 4]) -> Tensor {
    assert_eq!(dims.iter().product::<usize>(), x.count());
    let shape = order.map(|axis| dims[axis]);
    if order.iter().filter(|axis| dims[**axis] > 1).is_sorted() {
        return x.clone().reshape(&shape);
    }
    let strides = order.map(|axis| dims[axis + 1..].iter().product());
    gather(x, shape, strides, &|row| row.reshape(dims).permute(order))
}

/// Each of `x`'s rows `each` times over, and all of those `times` times: [times × rows × each, C].
pub fn repeat_rows(x: &Tensor, times: usize, each: usize) -> Tensor {
    let shape = [times, x.rows(), each, x.width()];
    let repeat = |row: Plain<4>| row.reshape([1, x.rows(), 1, x.width()]).expand(shape);
    gather(x, shape, [0, x.width(), 0, 1], &repeat).reshape(&[times * x.rows() * each, x.width()])
}

/// A step along an axis of `shape` is a step of its stride in `x`. `arrange` does the same in Burn.
fn gather(
    x: &Tensor,
    shape: [usize; 4],
    strides: [usize; 4],
    arrange: &dyn Fn(Plain<4>) -> Plain<4>,
) -> Tensor {
    let mut out = Tensor::empty(x.device(), &shape, x.dtype());
    x.device().note(Variant::Gather(x.dtype()));
    match x.device().run("permuting", 0, 2 * out.byte_size()).runner {
        Runner::Cpu => cpu::gather(x, shape, strides, &mut out),
        Runner::Gpu(card) => gpu::gather(card, x, shape, strides, &out),
        Runner::Burn => plain::rearrange(x, &mut out, arrange),
        Runner::Idle => {}
    }
    out
}

/// Doubles each pixel of [B, H, W, C] both ways. A side of `size` may be one less than double.
pub fn upsample_nearest(x: &Tensor, size: [usize; 2]) -> Tensor {
    assert_eq!(size.map(|side| side.div_ceil(2)), x.shape()[1..3]);
    resize(x, size, false)
}

/// The gradient of [`upsample_nearest`]'s input: the sum of each 2 × 2 pixels of `grad`.
pub fn upsample_nearest_gradient(grad: &Tensor) -> Tensor {
    resize(grad, [grad.shape()[1].div_ceil(2), grad.shape()[2].div_ceil(2)], true)
}

fn resize(x: &Tensor, [height, width]: [usize; 2], shrink: bool) -> Tensor {
    let shape = [x.shape()[0], height, width, x.width()];
    let mut out = Tensor::empty(x.device(), &shape, x.dtype());
    match x.device().run("resizing", 0, x.byte_size() + out.byte_size()).runner {
        Runner::Cpu => out.sum_into(|out| cpu::resize(x, shape, shrink, out)),
        Runner::Gpu(card) => gpu::resize(card, x, shrink, &out),
        Runner::Burn => plain::resize(x, shrink, &mut out),
        Runner::Idle => {}
    }
    out
}

fn copy(source: &Tensor, target: &mut Tensor, block: Block) {
    let Block { len, source: from, target: to, .. } = block;
    let is_on_burn = source.device().is_on_burn();
    let lanes = if is_on_burn { 1 } else { lanes([len, from.0, from.1, to.0, to.1]) };
    source.device().note(Variant::Copy { dtype: source.dtype(), lanes });
    match source
        .device()
        .run_own("cutting and joining", 0, 2 * block.rows * block.len * source.dtype().size())
        .runner
    {
        Runner::Cpu => cpu::copy(source, target, block),
        Runner::Gpu(card) => gpu::copy(card, source, target, block, lanes),
        Runner::Burn | Runner::Idle => {}
    }
}

/// The simplest form of the copy, which takes Burn's tensors out of the arena and into it.
pub(crate) fn copy_singly(card: &Card, source: &Tensor, target: &Tensor, block: Block) {
    gpu::copy(card, source, target, block, 1);
}

/// The products of the axes before and after `axis`.
fn around(x: &Tensor, axis: usize) -> (usize, usize) {
    (x.shape()[..axis].iter().product(), x.shape()[axis + 1..].iter().product())
}
