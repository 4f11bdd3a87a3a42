//! Lays out a convolution's output by tap (im2col), which makes a kernel's gradient a plain matmul.

use cubecl::prelude::*;

use super::gpu::window::{Taps, source_pixel, taps};
use super::{Convolution, Window, cpu, plain};
use crate::cpu::each_row;
use crate::device::Runner;
use crate::gpu::elementwise_grid;
use crate::{Tensor, Variant};

/// From `grad`, [B, H′, W′, O], to [B, H, W, size² × O]: for each pixel of the convolution's
/// input and each tap, the output pixel that read it with that tap, or zeros.
pub fn unfold(grad: &Tensor, shape: Convolution) -> Tensor {
    gather(grad, Window::backward(shape))
}

/// One tap's part of [`unfold`], [B, H, W, O], for channels too many to lay out nine times.
pub fn unfold_tap(grad: &Tensor, shape: Convolution, tap: usize) -> Tensor {
    let window = Window::backward(shape);
    let taps = [tap / shape.size, tap % shape.size];
    let start = [0, 1].map(|axis| window.start[axis] - taps[axis] as i32);
    gather(grad, Window { size: 1, start, ..window })
}

fn gather(grad: &Tensor, window: Window) -> Tensor {
    let [batch, .., channels] = grad.dims::<4>();
    assert_eq!(grad.shape()[1..3], window.source);
    let count = window.size * window.size;
    let [height, width] = window.result;
    let mut out =
        Tensor::empty(grad.device(), &[batch, height, width, count * channels], grad.dtype());
    grad.device().note(Variant::Unfold(grad.dtype()));
    match grad.device().run("unfolding", 0, 2 * out.byte_size()).runner {
        Runner::Cpu => out.sum_into(|out| {
            let grad = grad.values();
            each_row(out, channels, |row, out| {
                if let Some(pixel) = cpu::source_pixel(&window, row / count, row % count) {
                    out.copy_from_slice(&grad[pixel * channels..][..channels]);
                }
            });
        }),
        Runner::Gpu(card) => {
            let (cubes, dim) = elementwise_grid(out.count());
            let dtype = grad.dtype().elem();
            unfold_element::launch(
                card.launch(),
                cubes,
                dim,
                grad.arg(),
                out.arg(),
                taps(Some(window)),
                channels,
                dtype,
            );
        }
        Runner::Burn => plain::unfold(grad, &window, &mut out),
        Runner::Idle => {}
    }
    out
}

#[cube(launch)]
fn unfold_element<T: Float>(
    grad: &[T],
    out: &mut [T],
    taps: &Taps,
    channels: usize,
    #[define(T)] _type: ElemType,
) {
    if ABSOLUTE_POS < out.len() {
        let row = ABSOLUTE_POS / channels;
        let count = taps.size * taps.size;
        let (pixel, inside) = source_pixel(taps, row / count, row % count);
        let mut value = T::cast_from(0.0f32);
        if inside {
            value = grad[pixel * channels + ABSOLUTE_POS % channels];
        }
        out[ABSOLUTE_POS] = value;
    }
}
