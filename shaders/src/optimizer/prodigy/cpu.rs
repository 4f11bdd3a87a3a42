//! The twins of the two passes.

use rayon::prelude::*;

use super::{Descent, MomentUpdate};

const PART: usize = 1 << 15;

type Part<'a> = &'a mut [f32];

/// Returns the progress and the length.
pub fn update_moments(
    MomentUpdate { grad_scale, weight_decay, betas, weights }: MomentUpdate,
    [first, second, sums]: [&mut [f32]; 3],
    [values, origins, gradient]: [&[f32]; 3],
) -> [f64; 2] {
    // Parts of a fixed size, summed in order, give one result on any number of threads.
    let parts =
        (first.par_chunks_mut(PART), second.par_chunks_mut(PART), sums.par_chunks_mut(PART))
            .into_par_iter();
    let measure = |(part, (first, second, sums)): (usize, (Part, Part, Part))| {
        let mut progress = 0.0;
        let mut length = 0.0;
        for (in_part, place) in (0..sums.len()).zip(part * PART..) {
            let grad = gradient[place] * grad_scale + weight_decay * values[place];
            first[in_part] = betas[0] * first[in_part] + weights[0] * grad;
            second[in_part] = betas[1] * second[in_part] + weights[1] * grad * grad;
            sums[in_part] = betas[2] * sums[in_part] + weights[2] * grad;
            progress += f64::from(grad * (origins[place] - values[place]));
            length += f64::from(sums[in_part].abs());
        }
        [progress, length]
    };
    let parts: Vec<_> = parts.enumerate().map(measure).collect();
    [0, 1].map(|which| parts.iter().map(|part| part[which]).sum())
}

pub fn descend(
    Descent { size, epsilon, weight_decay }: Descent,
    values: &mut [f32],
    [first, second]: [&[f32]; 2],
) {
    let all = (values, first, second).into_par_iter().with_min_len(PART);
    all.for_each(|(value, first, second)| {
        *value -= size * (weight_decay * *value + first / (second.sqrt() + epsilon));
    });
}
