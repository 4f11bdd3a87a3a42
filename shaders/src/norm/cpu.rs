//! The CPU twin. It works on whole rows of channels, so that narrow groups still fill vectors.

use rayon::prelude::*;

use super::{GroupNorm, Moments, Sets};
use crate::Tensor;
use crate::cpu::math::{fold, sigmoid, silu_derivative};
use crate::cpu::{each_row, vectorized};

/// Rows summed in f32 before their sum joins others in f64.
const ROWS: usize = 256;

pub fn measure(x: &[f32], sets: Sets, moments: &mut [f32]) {
    let width = sets.groups * sets.channels;
    let count = (sets.pixels * sets.channels) as f32;
    let pictures = x.par_chunks(sets.pixels * width).zip(moments.par_chunks_mut(3 * sets.groups));
    pictures.for_each(|(x, moments)| {
        let means: Vec<f32> =
            group_sums(x, sets, |_, value| value).iter().map(|sum| sum / count).collect();
        let centres = per_channel(&means, sets);
        let squares = group_sums(x, sets, |channel, value| (value - centres[channel]).powi(2));
        for (group, moments) in moments.chunks_mut(3).enumerate() {
            moments.copy_from_slice(&[count, means[group], squares[group]]);
        }
    });
}

/// The moments of all the parts in `moments` together.
pub fn merge(moments: &[f32]) -> [f32; 3] {
    let parts = || moments.as_chunks::<3>().0.iter().map(|part| part.map(f64::from));
    let count: f64 = parts().map(|[count, ..]| count).sum();
    let mean = parts().map(|[count, mean, _]| count * mean).sum::<f64>() / count;
    let squares = parts()
        .map(|[count, part_mean, squares]| squares + count * (part_mean - mean).powi(2))
        .sum();
    [count, mean, squares].map(|value| value as f32)
}

pub fn apply(norm: &GroupNorm, x: &[f32], sets: Sets, moments: &Moments, out: &mut [f32]) {
    each_picture(norm, sets, moments, out, |start, channels, out| {
        each_row(
            out,
            channels.width,
            #[inline(always)]
            |row, out| {
                let x = &x[start + row * out.len()..][..out.len()];
                let [centre, scale, weight, bias] = channels.rows(out.len());
                for c in 0..out.len() {
                    out[c] = (x[c] - centre[c]) * scale[c] * weight[c] + bias[c];
                }
                if norm.silu {
                    out.iter_mut().for_each(|value| *value *= sigmoid(*value));
                }
            },
        );
    });
}

pub fn backward(
    norm: &GroupNorm,
    x: &[f32],
    sets: Sets,
    moments: &Moments,
    grad: &[f32],
    out: &mut [f32],
) {
    let count = (sets.pixels * sets.channels) as f32;
    each_picture(norm, sets, moments, out, |start, channels, out| {
        let x = &x[start..][..out.len()];
        let grad = &grad[start..][..out.len()];
        // First the gradient of the normalized values, and its product with them.
        let mut grad_dots = vec![0.0; out.len()];
        each_row(
            out,
            channels.width,
            #[inline(always)]
            |row, out| {
                let [x, grad] = [x, grad].map(|all| &all[row * out.len()..][..out.len()]);
                let [centre, scale, weight, bias] = channels.rows(out.len());
                for c in 0..out.len() {
                    let before_silu = (x[c] - centre[c]) * scale[c] * weight[c] + bias[c];
                    out[c] = grad[c]
                        * weight[c]
                        * if norm.silu { silu_derivative(before_silu) } else { 1.0 };
                }
            },
        );
        each_row(
            &mut grad_dots,
            channels.width,
            #[inline(always)]
            |row, grad_dots| {
                let [x, out] = [x, out].map(|all| &all[row * grad_dots.len()..][..grad_dots.len()]);
                let [centre, scale, ..] = channels.rows(grad_dots.len());
                for c in 0..grad_dots.len() {
                    grad_dots[c] = out[c] * (x[c] - centre[c]) * scale[c];
                }
            },
        );
        let [grad_mean, grad_dot] = [&*out, &grad_dots]
            .map(|all| per_channel(&group_sums(all, sets, |_, value| value / count), sets));
        each_row(
            out,
            channels.width,
            #[inline(always)]
            |row, out| {
                let [x, grad_mean, grad_dot] =
                    [&x[row * out.len()..], &grad_mean, &grad_dot].map(|all| &all[..out.len()]);
                let [centre, scale, ..] = channels.rows(out.len());
                for c in 0..out.len() {
                    out[c] = scale[c]
                        * (out[c] - grad_mean[c] - grad_dot[c] * (x[c] - centre[c]) * scale[c]);
                }
            },
        );
    });
}

/// One picture's numbers for each channel.
struct Channels<'a> {
    width: usize,
    centre: Vec<f32>,
    scale: Vec<f32>,
    weight: &'a [f32],
    bias: &'a [f32],
}

impl Channels<'_> {
    /// Cutting all four to the caller's length lets the compiler drop its bounds checks.
    #[inline(always)]
    fn rows(&self, len: usize) -> [&[f32]; 4] {
        [&self.centre[..len], &self.scale[..len], &self.weight[..len], &self.bias[..len]]
    }
}

/// Calls `work` with each picture's first element, its channels, and its part of `out`.
fn each_picture(
    norm: &GroupNorm,
    sets: Sets,
    moments: &Moments,
    out: &mut [f32],
    work: impl Fn(usize, &Channels, &mut [f32]) + Sync,
) {
    let width = sets.groups * sets.channels;
    let moments = moments.0.values();
    let [weight, bias] = [&norm.weight, &norm.bias].map(Tensor::values);
    let pictures = out.par_chunks_mut(sets.pixels * width).zip(moments.par_chunks(3 * sets.groups));
    pictures.enumerate().for_each(|(picture, (out, moments))| {
        let statistics = |[count, mean, squares]: &[f32; 3]| {
            (*mean, (squares / count + norm.epsilon).sqrt().recip())
        };
        let (means, scales): (Vec<_>, Vec<_>) =
            moments.as_chunks().0.iter().map(statistics).unzip();
        let centre = per_channel(&means, sets);
        let scale = per_channel(&scales, sets);
        let channels = Channels { width, centre, scale, weight: &weight, bias: &bias };
        work(picture * out.len(), &channels, out);
    });
}

/// The sum of `f(channel, value)` over each group of one picture.
#[inline(always)]
fn group_sums(x: &[f32], sets: Sets, f: impl Fn(usize, f32) -> f32 + Sync) -> Vec<f32> {
    let width = sets.groups * sets.channels;
    let sum_rows = |rows: &[f32]| -> Vec<f32> {
        vectorized(
            #[inline(always)]
            || {
                let mut sums = vec![0.0; width];
                for row in rows.chunks(width) {
                    for (channel, (sum, value)) in sums.iter_mut().zip(row).enumerate() {
                        *sum += f(channel, *value);
                    }
                }
                sums.chunks(sets.channels).map(|group| fold(group, 0.0, |a, b| a + b)).collect()
            },
        )
    };
    if sets.pixels <= ROWS {
        return sum_rows(x);
    }
    let parts: Vec<_> = x.par_chunks(ROWS * width).map(sum_rows).collect();
    (0..sets.groups)
        .map(|group| parts.iter().map(|part| f64::from(part[group])).sum::<f64>() as f32)
        .collect()
}

fn per_channel(groups: &[f32], sets: Sets) -> Vec<f32> {
    let mut channels = vec![0.0; sets.groups * sets.channels];
    channels
        .chunks_mut(sets.channels)
        .zip(groups)
        .for_each(|(channels, value)| channels.fill(*value));
    channels
}
