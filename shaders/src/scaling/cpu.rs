//! The CPU twins.

use super::{Pairing, SHARE};
use crate::Tensor;
use crate::cpu::{broadcast_map, each_row, zip_map};

pub fn multiply(x: &Tensor, y: &Tensor, out: &mut [f32]) {
    broadcast_map(out, x, y, |x, y| x * y);
}

pub fn sum_rows(x: &Tensor, y: Option<&Tensor>, groups: usize, out: &mut [f32]) {
    let width = x.width();
    let run = x.rows() / groups;
    let parts = run.div_ceil(SHARE);
    let x = x.values();
    let y = y.map(Tensor::values);
    each_row(
        out,
        width,
        #[inline(always)]
        |part, out| {
            let first = part % parts * SHARE;
            for row in first..run.min(first + SHARE) {
                let start = (part / parts * run + row) * width;
                let sums = out.iter_mut().zip(&x[start..]);
                match &y {
                    Some(y) => sums.zip(&y[start..]).for_each(|((sum, x), y)| *sum += x * y),
                    None => sums.for_each(|(sum, x)| *sum += x),
                }
            }
        },
    );
}

pub fn rsqrt(x: &Tensor, out: &mut [f32]) {
    let x = x.values();
    zip_map(out, &x, &x, |x, _| x.max(1e-20).sqrt().recip());
}

pub fn rotate(x: &Tensor, cos_sin: &Tensor, pairing: Pairing, sign: f32, out: &mut [f32]) {
    let [tokens, head_size] = cos_sin.dims();
    let heads = x.width() / cos_sin.width();
    let x = x.values();
    let cos_sin = cos_sin.values();
    let turn = |[a, b]: [f32; 2], [cos, sin]: [f32; 2]| {
        [a * cos - sign * b * sin, b * cos + sign * a * sin]
    };
    each_row(
        out,
        head_size,
        #[inline(always)]
        |head, out| {
            let x = &x[head * head_size..][..head_size];
            let cos_sin = cos_sin[head / heads % tokens * head_size..].as_chunks::<2>().0;
            match pairing {
                Pairing::Adjacent => {
                    let inputs = x.as_chunks().0.iter().zip(cos_sin);
                    for (out, (pair, cos_sin)) in out.as_chunks_mut().0.iter_mut().zip(inputs) {
                        *out = turn(*pair, *cos_sin);
                    }
                }
                Pairing::Halves => {
                    let (firsts, seconds) = out.split_at_mut(head_size / 2);
                    let inputs = x.iter().zip(&x[head_size / 2..]).zip(cos_sin);
                    for ((first, second), ((a, b), cos_sin)) in
                        firsts.iter_mut().zip(seconds).zip(inputs)
                    {
                        [*first, *second] = turn([*a, *b], *cos_sin);
                    }
                }
            }
        },
    );
}
