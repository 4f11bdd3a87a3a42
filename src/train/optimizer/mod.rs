//! The optimizers, on the host. Each follows its library in PyTorch, step for step.

mod adafactor;
mod eight_bit;
mod prodigy;
#[cfg(test)]
mod tests;

use std::ops::Range;

use lorakiln_shaders::optimizer::AdamW;
use rayon::prelude::*;

use crate::config::{OptimizerKind, OptimizerOptions};
use crate::layers::{Adapters, Form};
use crate::random;

/// The learning rate of each part of the flat list.
pub type Rates = [(Range<usize>, f32)];

/// A LoRA's values, and all that its optimizer remembers. `docs/formats.md` has each one's lists.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Optimizer {
    /// Steps taken.
    pub step: usize,
    pub values: Vec<f32>,
    pub first: Vec<f32>,
    pub second: Vec<f32>,
    pub extra: Vec<f32>,
    /// The values' moving average, if one is kept.
    pub average: Vec<f32>,
}

/// What would be one tensor in PyTorch: `groups` matrices, whose elements lie side by side.
#[derive(Clone, Copy)]
pub struct Shape {
    groups: usize,
    rows: usize,
    columns: usize,
}

impl Shape {
    fn len(self) -> usize {
        self.groups * self.rows * self.columns
    }

    /// A LoRA's tensors, in the order of its flat list. A kernel's matrices are its last two axes.
    pub fn all(adapters: &Adapters) -> Vec<Self> {
        let of_module = adapters.modules.iter().flat_map(|module| {
            let (form, rank) = (module.form(), module.choice.rank);
            let kernel = |groups, side| Self { groups, rows: side, columns: side };
            let matrix = |rows, columns| Self { groups: 1, rows, columns };
            let [down, up] = match form {
                Form::Matrix { inputs, as_convolution: false, .. } => {
                    [matrix(rank, inputs), matrix(module.outputs(), rank)]
                }
                _ => {
                    [kernel(rank * form.inputs(), form.taps().isqrt()), kernel(module.up.len(), 1)]
                }
            };
            [down, up, kernel(module.magnitudes.len(), 1)]
        });
        of_module.filter(|shape| shape.len() > 0).collect()
    }
}

/// One tensor's part of each list.
struct Tensor<'a> {
    shape: Shape,
    rate: f32,
    gradient: &'a [f32],
    values: &'a mut [f32],
    first: &'a mut [f32],
    second: &'a mut [f32],
}

/// A LoRA that changes nothing, but for DoRA's magnitudes. As in kohya's trainer, each down matrix
/// is uniform within ±1 ÷ √fan-in and each up matrix zero.
pub fn first_values(adapters: &Adapters, seed: u64) -> Vec<f32> {
    let mut values = vec![0.0; adapters.len()];
    for module in &adapters.modules {
        let generator = &mut random::generator(seed, module.layers[0].layer(), &[]);
        let bound = ((module.down.len() / module.choice.rank) as f32).sqrt().recip();
        values[module.down.clone()].copy_from_slice(&random::uniform(
            generator,
            module.down.len(),
            bound,
        ));
    }
    values
}

impl Optimizer {
    pub fn new(values: Vec<f32>, options: &OptimizerOptions, shapes: &[Shape]) -> Self {
        let [_, first, second, _, average] = Self::lengths(options, shapes);
        let is_prodigy = options.kind == OptimizerKind::Prodigy;
        Self {
            step: 0,
            first: vec![0.0; first],
            second: vec![0.0; second],
            extra: if is_prodigy { prodigy::first_extra(&values, options) } else { Vec::new() },
            average: values[..average].into(),
            values,
        }
    }

    pub fn lists(&self) -> [&[f32]; 5] {
        [&self.values, &self.first, &self.second, &self.extra, &self.average]
    }

    /// Those of [`Self::lists`].
    pub fn lengths(options: &OptimizerOptions, shapes: &[Shape]) -> [usize; 5] {
        let moment =
            |which: usize| shapes.iter().map(|shape| moments(options, *shape)[which]).sum();
        let count = shapes.iter().map(|shape| shape.len()).sum();
        let extra =
            if options.kind == OptimizerKind::Prodigy { prodigy::extra_len(count) } else { 0 };
        [count, moment(0), moment(1), extra, options.average.map_or(0, |_| count)]
    }

    /// The values that are saved and drawn with.
    pub fn result(&self) -> &[f32] {
        if self.average.is_empty() { &self.values } else { &self.average }
    }

    /// Takes a step down a gradient of this `norm`, which is clipped first.
    pub fn apply(
        &mut self,
        options: &OptimizerOptions,
        shapes: &[Shape],
        mut gradient: Vec<f32>,
        norm: f32,
        rates: &Rates,
    ) {
        self.step += 1;
        let (step, clip) = (self.step, clipping(options, norm));
        gradient.par_iter_mut().with_min_len(1 << 16).for_each(|slope| *slope *= clip);
        if options.kind == OptimizerKind::Prodigy {
            prodigy::apply(self, options, &gradient, rates[0].1);
        } else {
            self.tensors(options, shapes, &gradient, rates).into_par_iter().for_each(|tensor| {
                let adamw = adamw(options, step, tensor.rate, 1.0);
                match options.kind {
                    OptimizerKind::Adafactor => adafactor::apply(tensor, options, step),
                    OptimizerKind::Lion => lion(tensor, options),
                    OptimizerKind::AdamW8bit if eight_bit::suits(tensor.shape) => {
                        eight_bit::apply(tensor, adamw)
                    }
                    _ => adamw.apply_on_host(
                        [tensor.values, tensor.first, tensor.second],
                        tensor.gradient,
                    ),
                }
            });
        }
        if let Some(decay) = options.average {
            let pairs = (&mut self.average, &self.values).into_par_iter().with_min_len(1 << 16);
            pairs.for_each(|(average, value)| *average += (1.0 - decay) * (value - *average));
        }
    }

    fn tensors<'a>(
        &'a mut self,
        options: &OptimizerOptions,
        shapes: &[Shape],
        gradient: &'a [f32],
        rates: &Rates,
    ) -> Vec<Tensor<'a>> {
        let (mut lists, mut start) = ([&mut self.values[..], &mut self.first, &mut self.second], 0);
        let tensor = |&shape: &Shape| {
            let (own, [first, second]) = (start..start + shape.len(), moments(options, shape));
            let [values, first, second] =
                [(0, shape.len()), (1, first), (2, second)].map(|(list, len)| {
                    lists[list].split_off_mut(..len).expect("the lists were made for these shapes")
                });
            let (_, rate) = rates
                .iter()
                .find(|(range, _)| range.contains(&start))
                .expect("every value has a rate");
            start = own.end;
            Tensor { shape, rate: *rate, gradient: &gradient[own], values, first, second }
        };
        shapes.iter().map(tensor).collect()
    }
}

/// What a gradient of this norm is multiplied by.
pub fn clipping(options: &OptimizerOptions, norm: f32) -> f32 {
    if options.largest_norm == 0.0 { 1.0 } else { (options.largest_norm / (norm + 1e-6)).min(1.0) }
}

pub fn adamw(options: &OptimizerOptions, step: usize, rate: f32, factor: f32) -> AdamW {
    AdamW {
        rate,
        betas: options.betas(),
        epsilon: options.epsilon(),
        decay: options.weight_decay(),
        step,
        factor,
    }
}

/// How much of the lists `first` and `second` a tensor takes.
fn moments(options: &OptimizerOptions, shape: Shape) -> [usize; 2] {
    match options.kind {
        OptimizerKind::AdamW8bit if eight_bit::suits(shape) => [eight_bit::words(shape); 2],
        OptimizerKind::Adafactor => {
            [options.beta1.map_or(0, |_| shape.len()), shape.groups * (shape.rows + shape.columns)]
        }
        OptimizerKind::Lion => [shape.len(), 0],
        _ => [shape.len(); 2],
    }
}

/// Chen et al., 2023.
fn lion(Tensor { rate, gradient, values, first, .. }: Tensor, options: &OptimizerOptions) {
    let ([ahead, behind], decay) = (options.betas(), options.weight_decay());
    for ((value, mean), slope) in values.iter_mut().zip(first).zip(gradient) {
        let direction = ahead * *mean + (1.0 - ahead) * slope;
        *value = *value * (1.0 - rate * decay)
            - if direction == 0.0 { 0.0 } else { rate.copysign(direction) };
        *mean = behind * *mean + (1.0 - behind) * slope;
    }
}
