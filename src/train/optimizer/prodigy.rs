//! Prodigy (Mishchenko and Defazio, 2024), as prodigyopt has it. It finds its own step size, d.

use rayon::prelude::*;

use super::Optimizer;
use crate::config::OptimizerOptions;

/// `extra` has the weighted sum of the gradients, the first values, and then four f64: d, its
/// greatest estimate, that estimate's numerator, and the steps that have counted.
const NUMBERS: usize = 8;
const PART: usize = 1 << 15;

type Part<'a> = &'a mut [f32];

pub fn extra_len(count: usize) -> usize {
    2 * count + NUMBERS
}

pub fn begin(Optimizer { values, extra, .. }: &mut Optimizer, options: &OptimizerOptions) {
    let d = f64::from(options.prodigy.d0);
    let (origins, numbers) = extra[values.len()..].split_at_mut(values.len());
    origins.copy_from_slice(values);
    numbers.copy_from_slice(&bytemuck::cast::<_, [f32; NUMBERS]>([d, d, 0.0, 0.0]));
}

pub fn apply(optimizer: &mut Optimizer, options: &OptimizerOptions, gradient: &[f32], rate: f32) {
    let (Optimizer { values, first, second, extra, .. }, own) = (optimizer, &options.prodigy);
    let (lists, numbers) =
        extra.split_last_chunk_mut::<NUMBERS>().expect("the list was made for Prodigy");
    let ((sums, origins), [d, greatest, numerator, count]) =
        (lists.split_at_mut(values.len()), bytemuck::cast::<_, [f64; 4]>(*numbers));
    if rate == 0.0 {
        return;
    }
    let (betas, decay, d0) = (options.betas(), options.weight_decay(), f64::from(own.d0));
    let [first_bias, second_bias] = betas.map(|beta| 1.0 - f64::from(beta).powf(count + 1.0));
    let size = d
        * f64::from(rate)
        * if own.use_bias_correction { second_bias.sqrt() / first_bias } else { 1.0 };
    let (beta3, weight) = (
        own.beta3.unwrap_or(betas[1].sqrt()),
        (d / d0 * if own.safeguard_warmup { d } else { size }) as f32,
    );
    let shares = [d * f64::from(1.0 - betas[0]), d * d * f64::from(1.0 - betas[1])]
        .map(|share| share as f32);

    // Parts of a fixed size, summed in order, give one result on any number of threads.
    let parts =
        (first.par_chunks_mut(PART), second.par_chunks_mut(PART), sums.par_chunks_mut(PART))
            .into_par_iter();
    let measure = |(part, (first, second, sums)): (usize, (Part, Part, Part))| {
        let (mut progress, mut length) = (0.0, 0.0);
        for (own_place, place) in (0..sums.len()).zip(part * PART..) {
            let slope = gradient[place] + if own.decouple { 0.0 } else { decay * values[place] };
            first[own_place] = betas[0] * first[own_place] + shares[0] * slope;
            second[own_place] = betas[1] * second[own_place] + shares[1] * slope * slope;
            sums[own_place] = beta3 * sums[own_place] + weight * slope;
            progress += f64::from(slope * (origins[place] - values[place]));
            length += f64::from(sums[own_place].abs());
        }
        [progress, length]
    };
    let parts: Vec<_> = parts.enumerate().map(measure).collect();
    let [progress, length] = [0, 1].map(|which| parts.iter().map(|part| part[which]).sum::<f64>());
    if length == 0.0 {
        return;
    }
    let numerator = f64::from(beta3) * numerator + d / d0 * size * progress;
    let estimate = f64::from(own.d_coef) * numerator / length;
    let (d, greatest) = (if d == d0 { d.max(estimate) } else { d }, greatest.max(estimate));
    let d = own.growth_rate.map_or(greatest, |growth| greatest.min(d * f64::from(growth)));
    *numbers = bytemuck::cast([d, greatest, numerator, count + 1.0]);

    let (size, epsilon, decay) =
        (size as f32, d as f32 * options.epsilon(), if own.decouple { decay } else { 0.0 });
    (&mut values[..], &first[..], &second[..]).into_par_iter().with_min_len(PART).for_each(
        |(value, first, second)| {
            *value -= size * (decay * *value + first / (second.sqrt() + epsilon));
        },
    );
}
