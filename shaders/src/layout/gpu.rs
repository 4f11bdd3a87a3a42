//! The GPU kernels, with one unit for each element or vector written.

use cubecl::prelude::*;

use super::Block;
use crate::Tensor;
use crate::gpu::{Card, elementwise_grid};

#[derive(CubeType, CubeLaunch)]
struct Runs {
    start: usize,
    pitch: usize,
}

#[derive(CubeType, CubeLaunch)]
struct Sides {
    height: usize,
    width: usize,
}

/// A number for each of four axes, the outermost first.
#[derive(CubeType, CubeLaunch)]
struct Axes {
    first: usize,
    second: usize,
    third: usize,
    fourth: usize,
}

#[cube(launch)]
fn gather_element<T: Float>(
    x: &[T],
    out: &mut [T],
    shape: &Axes,
    strides: &Axes,
    #[define(T)] _type: ElemType,
) {
    if ABSOLUTE_POS < out.len() {
        let row = ABSOLUTE_POS / shape.fourth;
        let plane = row / shape.third;
        out[ABSOLUTE_POS] = x[plane / shape.second * strides.first
            + plane % shape.second * strides.second
            + row % shape.third * strides.third
            + ABSOLUTE_POS % shape.fourth * strides.fourth];
    }
}

#[cube(launch)]
fn copy_vector<T: Float, N: Size>(
    source: &[Vector<T, N>],
    target: &mut [Vector<T, N>],
    from: &Runs,
    to: &Runs,
    rows: usize,
    len: usize,
    #[define(T)] _type: ElemType,
) {
    let row = ABSOLUTE_POS / len;
    let column = ABSOLUTE_POS % len;
    if row < rows {
        target[to.start + row * to.pitch + column] = source[from.start + row * from.pitch + column];
    }
}

#[cube(launch)]
fn resize_element<T: Float>(
    x: &[T],
    out: &mut [T],
    from: &Sides,
    to: &Sides,
    channels: usize,
    #[comptime] shrink: bool,
    #[define(T)] _type: ElemType,
) {
    if ABSOLUTE_POS < out.len() {
        let pixel = ABSOLUTE_POS / channels;
        let channel = ABSOLUTE_POS % channels;
        let picture = pixel / to.width / to.height;
        let row = pixel / to.width % to.height;
        let column = pixel % to.width;
        let mut sum = 0.0f32;
        #[unroll]
        for corner in 0..comptime!(if shrink { 4usize } else { 1usize }) {
            let (row, column) = if shrink {
                (2 * row + corner / 2, 2 * column + corner % 2)
            } else {
                (row / 2, column / 2)
            };
            if row < from.height && column < from.width {
                sum += f32::cast_from(
                    x[((picture * from.height + row) * from.width + column) * channels + channel],
                );
            }
        }
        out[ABSOLUTE_POS] = T::cast_from(sum);
    }
}

pub fn copy(card: &Card, source: &Tensor, target: &Tensor, block: Block, lanes: usize) {
    let (count, dim) = elementwise_grid(block.rows * block.len / lanes);
    let dtype = source.dtype().elem();
    let [from, to] = [block.source, block.target]
        .map(|(start, pitch)| RunsLaunch::new(start / lanes, pitch / lanes));
    copy_vector::launch(
        card.launch(),
        count,
        dim,
        lanes,
        source.arg(),
        target.arg(),
        from,
        to,
        block.rows,
        block.len / lanes,
        dtype,
    );
}

pub fn gather(card: &Card, x: &Tensor, shape: [usize; 4], strides: [usize; 4], out: &Tensor) {
    let (count, dim) = elementwise_grid(out.count());
    let dtype = x.dtype().elem();
    let [shape, strides] = [shape, strides]
        .map(|[first, second, third, fourth]| AxesLaunch::new(first, second, third, fourth));
    gather_element::launch(card.launch(), count, dim, x.arg(), out.arg(), shape, strides, dtype);
}

pub fn resize(card: &Card, x: &Tensor, shrink: bool, out: &Tensor) {
    let (count, dim) = elementwise_grid(out.count());
    let dtype = x.dtype().elem();
    let [from, to] =
        [x, out].map(|picture| SidesLaunch::new(picture.shape()[1], picture.shape()[2]));
    resize_element::launch(
        card.launch(),
        count,
        dim,
        x.arg(),
        out.arg(),
        from,
        to,
        x.width(),
        shrink,
        dtype,
    );
}
