//! What each optimizer keeps on the host, and its rule for one step there.

use lorakiln_shaders::optimizer::{Algorithm, Prodigy, Step};

use super::shape::TensorShape;
use super::shard::Gather;
use super::spec::algorithm;
use super::{came, dadapt, prodigy_plus, schedule_free};
use crate::config::{OptimizerKind, OptimizerOptions};

/// One tensor's part of the lists.
pub struct Lists<'a> {
    pub shape: TensorShape,
    /// A step spends it.
    pub gradient: &'a mut [f32],
    pub values: &'a mut [f32],
    pub first: &'a mut [f32],
    pub second: &'a mut [f32],
    pub extra: &'a mut [f32],
}

/// What an optimizer that finds its own step size measures of a tensor: the numerator and the
/// denominator of its estimate.
pub type Measures = [f64; 2];

/// An optimizer, with what it has worked out for the whole of one step.
#[derive(Clone, Copy)]
pub enum Rule {
    /// The twin of a GPU kernel.
    Twin(Algorithm),
    ScheduleFree(schedule_free::Averaging),
    ProdigyPlus,
    Came,
    DAdapt(dadapt::Estimate),
}

impl Rule {
    /// How much a tensor takes of the first moments, the second, and the extra list.
    pub fn lengths(options: &OptimizerOptions, shape: TensorShape) -> [usize; 3] {
        if let Some(algorithm) = algorithm(options) {
            let [first, second] = algorithm.moments(shape.matrices());
            return [first, second, 0];
        }
        let count = shape.count();
        match options.kind {
            OptimizerKind::ProdigyScheduleFree => prodigy_plus::lengths(options, shape),
            OptimizerKind::Came => came::lengths(shape),
            OptimizerKind::DAdaptAdam => [count; 3],
            _ => [count, count, 0],
        }
    }

    /// The length of the end of the extra list, which is for all `count` values together.
    pub fn shared_len(kind: OptimizerKind, count: usize) -> usize {
        match kind {
            OptimizerKind::Prodigy => Prodigy::extra_len(count),
            OptimizerKind::AdamWScheduleFree => schedule_free::SHARED,
            OptimizerKind::DAdaptAdam => dadapt::SHARED,
            _ => 0,
        }
    }

    /// Whether a tensor cannot be stepped in pieces.
    pub fn needs_whole_tensors(kind: OptimizerKind) -> bool {
        use OptimizerKind::*;
        matches!(kind, Adafactor | Came | ProdigyScheduleFree)
    }

    /// `step` has the greatest of the rates.
    pub fn begin(options: &OptimizerOptions, step: Step, shared: &mut [f32]) -> Self {
        if let Some(algorithm) = algorithm(options) {
            return Self::Twin(algorithm);
        }
        match options.kind {
            OptimizerKind::ProdigyScheduleFree => Self::ProdigyPlus,
            OptimizerKind::Came => Self::Came,
            OptimizerKind::DAdaptAdam => Self::DAdapt(dadapt::Estimate::read(options, shared)),
            _ => Self::ScheduleFree(schedule_free::Averaging::advance(options, step, shared)),
        }
    }

    pub fn apply(self, options: &OptimizerOptions, step: Step, lists: Lists) -> Measures {
        match self {
            Self::Twin(algorithm) => {
                let Lists { shape, gradient, values, first, second, .. } = lists;
                algorithm.apply_on_host(step, shape.matrices(), [values, first, second], gradient)
            }
            Self::ScheduleFree(averaging) => averaging.apply(options, step, lists),
            Self::Came => came::apply(options, step, lists),
            Self::ProdigyPlus => return prodigy_plus::apply(options, step, lists),
            Self::DAdapt(estimate) => return estimate.apply(options, step, lists),
        }
        Measures::default()
    }

    /// Revises the step size, from each stepped tensor's shape, measures and extra list.
    pub fn finish<'a>(
        self,
        options: &OptimizerOptions,
        number: usize,
        tensors: impl Iterator<Item = (TensorShape, Measures, &'a mut [f32])>,
        shared: &mut [f32],
        gather: Gather,
    ) {
        match self {
            Self::ProdigyPlus => prodigy_plus::revise(options, number, tensors, gather),
            Self::DAdapt(estimate) => {
                let own = tensors.fold(Measures::default(), |sum, (_, own, _)| add(sum, own));
                estimate.revise(options, total(own, gather), shared)
            }
            Self::Twin(_) | Self::ScheduleFree(_) | Self::Came => {}
        }
    }
}

pub fn add(total: Measures, more: Measures) -> Measures {
    [total[0] + more[0], total[1] + more[1]]
}

/// The sum of every shard's measures.
pub fn total(own: Measures, gather: Gather) -> Measures {
    gather(&own).as_chunks().0.iter().copied().fold(Measures::default(), add)
}

/// The f64 that the end of a list holds, each in two of its words.
pub fn read_numbers<const N: usize>(list: &[f32]) -> [f64; N] {
    let (pairs, _) = list[list.len() - 2 * N..].as_chunks::<2>();
    std::array::from_fn(|place| bytemuck::cast(pairs[place]))
}

pub fn write_numbers<const N: usize>(list: &mut [f32], numbers: [f64; N]) {
    let start = list.len() - 2 * N;
    list[start..].copy_from_slice(bytemuck::cast_slice(&numbers));
}
