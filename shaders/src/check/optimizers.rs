//! One step of each optimizer against its twin, which is tested against its library in PyTorch.

use super::trial::{Fault, Trial};
use crate::optimizer::{
    self, Adafactor, AdamW, Algorithm, Lion, OptimizerSpec, ParamBuffer, Prodigy, Shape, State,
    Step, eight_bit,
};
use crate::{DType, Device, Tensor, pointwise, scaling};

const ADAMW: AdamW = AdamW { betas: [0.8, 0.9], epsilon: 0.1, weight_decay: 0.2 };

const ADAFACTOR: Adafactor = Adafactor {
    beta1: None,
    epsilon: 1e-30,
    weight_decay: 0.2,
    relative_step: false,
    scale_parameter: false,
    warmup_init: false,
    clip_threshold: 4.0,
    decay_rate: -0.8,
    min_scale: 0.1,
};

/// Its d is large and grows at the second step, so that an error in any list or sum shows.
const PRODIGY: Prodigy = Prodigy {
    betas: [0.8, 0.9],
    beta3: Some(0.7),
    epsilon: 0.1,
    weight_decay: 0.2,
    decouple: true,
    use_bias_correction: false,
    safeguard_warmup: false,
    d0: 1.0,
    d_coef: 2000.0,
    growth_rate: None,
};

const ALGORITHMS: [(&str, Algorithm); 7] = [
    ("AdamW", Algorithm::AdamW(ADAMW)),
    ("8-bit AdamW", Algorithm::AdamW8bit(ADAMW)),
    ("Lion", Algorithm::Lion(Lion { betas: [0.8, 0.9], weight_decay: 0.2 })),
    ("Adafactor", Algorithm::Adafactor(ADAFACTOR)),
    (
        "Adafactor",
        Algorithm::Adafactor(Adafactor {
            beta1: Some(0.6),
            epsilon: 0.01,
            scale_parameter: true,
            clip_threshold: 0.5,
            ..ADAFACTOR
        }),
    ),
    ("Prodigy", Algorithm::Prodigy(PRODIGY)),
    ("Prodigy", Algorithm::Prodigy(Prodigy { decouple: false, ..PRODIGY })),
];

/// So many values at the end have a gradient of zeros, as every down matrix has at the first step.
/// A driver that reorders a quotient may then divide zero by zero.
const IDLE: usize = 4096;

const GRAD_SCALE: f32 = 0.5;
/// The first tensor has the first rate, and the others the second.
const RATES: [f32; 2] = [0.3, 0.2];

/// The values, and then the four lists of a [`State`].
type Lists = [Vec<f32>; 5];

impl Trial<'_> {
    /// A gradient's norm, and each optimizer's second step, on a vector of `len` values and on
    /// tensors with long rows, long columns and many small matrices.
    pub fn optimizer(&self, len: usize) -> Result<(), Fault> {
        self.gradient_norm(len)?;
        let shapes =
            [(1, 1, len), (1, 3, 1403), (1, 830, 5), (70, 3, 3), (9, 1, 1), (1, 16, IDLE / 16)]
                .map(|(groups, rows, columns)| Shape { groups, rows, columns });
        ALGORITHMS.into_iter().try_for_each(|(name, algorithm)| {
            self.second_step(
                name,
                &OptimizerSpec { algorithm, ema_decay: Some(0.7), shapes: shapes.into() },
            )
        })
    }

    fn gradient_norm(&self, len: usize) -> Result<(), Fault> {
        let name = "a gradient's norm";
        let mut sums = pointwise::zeros(self.device, &[optimizer::PARTIAL_SUMS], DType::F32);
        let mut squares = 0.0;
        for _ in 0..2 {
            let gradient = self.random_list(name, len)?;
            optimizer::add_squares(&list_on(self.device, &gradient), GRAD_SCALE, &mut sums);
            squares +=
                gradient.iter().map(|value| f64::from(GRAD_SCALE * value).powi(2)).sum::<f64>();
        }
        let total = scaling::sum_rows(&sums.reshape(&[optimizer::PARTIAL_SUMS, 1]), None, 1);
        self.compare_values(name, &total, &[squares as f32])
    }

    /// The twin takes the first step alone, so that both start from the very same bytes.
    fn second_step(&self, name: &'static str, spec: &OptimizerSpec) -> Result<(), Fault> {
        let host = self.device.host();
        let count = spec.shapes.iter().map(|shape| shape.count()).sum();
        let fresh = first_lists(spec, self.random_list(name, count)?);
        let next_gradient =
            || Ok([self.random_list(name, count - IDLE)?, vec![0.0; IDLE]].concat());
        let before = step(name, host, spec, 1, fresh, &next_gradient()?)?;
        let gradient = next_gradient()?;
        let mut ours = step(name, self.device, spec, 2, before.clone(), &gradient)?;
        let mut plain = step(name, host, spec, 2, before.clone(), &gradient)?;
        for [_, first, second, extra, _] in [&mut ours, &mut plain] {
            match spec.algorithm {
                Algorithm::AdamW8bit(adamw) => {
                    let exact = unrounded(adamw, &spec.shapes, &before, &gradient);
                    let stored = unpacked(&spec.shapes, [first, second]);
                    [*first, *second] = [0, 1].map(|which| gaps(&stored[which], &exact[which]));
                }
                Algorithm::Prodigy(_) => narrow_estimate(extra, count),
                _ => {}
            }
        }
        // Prodigy's estimate is compared apart, as its size would hide the errors of the rest.
        let estimates = [&mut ours, &mut plain]
            .map(|[_, _, _, extra, _]| extra.split_off(extra.len().min(2 * count)));
        let numbers = estimates[0].chunks(1).zip(estimates[1].chunks(1));
        let lists = ours.iter().zip(&plain).map(|(ours, plain)| (&ours[..], &plain[..]));
        for (ours, plain) in lists.chain(numbers).filter(|(ours, _)| !ours.is_empty()) {
            self.compare_values(name, &list_on(host, ours), plain)?;
        }
        Ok(())
    }

    fn random_list(&self, kernel: &'static str, len: usize) -> Result<Vec<f32>, Fault> {
        self.input_as([len], DType::F32).0.read().map_err(|error| Fault::Failed { kernel, error })
    }
}

fn list_on(device: &Device, list: &[f32]) -> Tensor {
    Tensor::from_values(device, &[list.len()], DType::F32, list)
}

fn first_lists(spec: &OptimizerSpec, values: Vec<f32>) -> Lists {
    let [first, second] = [0, 1].map(|which| {
        vec![0.0; spec.shapes.iter().map(|shape| spec.algorithm.moments(*shape)[which]).sum()]
    });
    let mut extra = Vec::new();
    if let Algorithm::Prodigy(prodigy) = spec.algorithm {
        extra.resize(Prodigy::extra_len(values.len()), 0.0);
        prodigy.init(&values, &mut extra);
    }
    [values.clone(), first, second, extra, values]
}

/// The lists after the step with this `number`, taken on `device` in one buffer.
fn step(
    kernel: &'static str,
    device: &Device,
    spec: &OptimizerSpec,
    number: usize,
    mut lists: Lists,
    gradient: &[f32],
) -> Result<Lists, Fault> {
    let failed = |error| Fault::Failed { kernel, error };
    let [values, stored @ ..] = &mut lists;
    let buffer = 0..values.len();
    let border = spec.shapes[0].count();
    let rates = [(0..border, RATES[0]), (border..buffer.end, RATES[1])];
    let sent = stored.each_ref().map(Vec::as_slice);
    let mut state = State::upload(device, spec, &[buffer], Some(sent));
    let mut on_device = list_on(device, values);
    let gradient = list_on(device, gradient);
    let weights = ParamBuffer { values: &mut on_device, gradient: &gradient };
    state.step(&mut [weights], number, GRAD_SCALE, &rates).map_err(failed)?;
    *values = on_device.read().map_err(failed)?;
    state.read_into(stored.each_mut().map(Vec::as_mut_slice)).map_err(failed)?;
    Ok(lists)
}

/// 8-bit AdamW's two lists of moments, in f32.
fn unpacked(shapes: &[Shape], stored: [&[f32]; 2]) -> [Vec<f32>; 2] {
    let mut all = [Vec::new(), Vec::new()];
    let mut start = 0;
    for shape in shapes {
        let end = start + eight_bit::words(shape.count());
        let moments = eight_bit::unpack(stored.map(|list| &list[start..end]), shape.count());
        all.iter_mut().zip(moments).for_each(|(all, moment)| all.extend(moment));
        start = end;
    }
    all
}

/// 8-bit AdamW's moments after the second step, before they are rounded to bytes.
fn unrounded(adamw: AdamW, shapes: &[Shape], before: &Lists, gradient: &[f32]) -> [Vec<f32>; 2] {
    let [values, first, second, ..] = before;
    let [mut first, mut second] = unpacked(shapes, [first, second]);
    let step = Step { number: 2, learning_rate: 0.0, grad_scale: GRAD_SCALE };
    adamw.apply_on_host(step, [&mut values.clone(), &mut first, &mut second], gradient);
    [first, second]
}

/// A moment halfway between two levels may take either, so what is compared is how far each lands.
fn gaps(rounded: &[f32], exact: &[f32]) -> Vec<f32> {
    rounded.iter().zip(exact).map(|(rounded, exact)| (rounded - exact).abs()).collect()
}

/// Turns the f64 at the end of Prodigy's extra list for `count` values into f32.
fn narrow_estimate(extra: &mut Vec<f32>, count: usize) {
    let halves = extra.split_off(2 * count);
    let (numbers, _) = halves.as_chunks::<2>();
    extra.extend(numbers.iter().map(|halves| bytemuck::cast::<_, f64>(*halves) as f32));
}
