//! A model loaded as its plan says.

use lorakiln_shaders::{DType, Device, Tensor};

use super::plan::{Home, Plan};
use super::run::{Lora, Run};
use crate::layers::{Form, Weight};
use crate::models::{Model, Part};

/// Where frozen weights come from.
pub trait Source {
    /// Writes the weight as `dtype`, in its [`Form::device_shape`].
    fn fill(&self, part: Part, weight: &Weight, dtype: DType, bytes: &mut [u8]);
}

/// The types that a model runs in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Types {
    pub activations: DType,
    pub weights: DType,
}

impl Types {
    pub(super) fn of(self, weight: &Weight) -> DType {
        if matches!(weight.form, Form::Vector(_)) { DType::F32 } else { self.weights }
    }

    pub fn bytes(self, weight: &Weight) -> u64 {
        (weight.form.device_shape().iter().product::<usize>() * self.of(weight).size()) as u64
    }
}

/// Runs any model on any device, real or dry, and does all moving and recomputing.
pub struct Executor<'a> {
    pub device: &'a Device,
    pub types: Types,
    pub plan: &'a Plan,
    pub(super) model: &'a Model,
    /// Called after each stage, forward or backward.
    pub(super) tick: &'a dyn Fn(),
    source: &'a dyn Source,
    /// Each stage's weights, where they have a home on the device or the host.
    held: Vec<Option<Vec<Tensor>>>,
}

impl<'a> Executor<'a> {
    pub fn load(
        model: &'a Model,
        source: &'a dyn Source,
        device: &'a Device,
        types: Types,
        plan: &'a Plan,
        tick: &'a dyn Fn(),
    ) -> Self {
        let mut executor = Self { device, types, plan, model, tick, source, held: Vec::new() };
        for (stage, plan) in model.stages.iter().zip(&plan.stages) {
            let home = match plan.weights {
                Home::Device => Some(device),
                Home::Host => Some(device.host()),
                Home::File => None,
            };
            let weights = home.map(|home| {
                stage.weights.iter().map(|weight| executor.read(weight).to(home)).collect()
            });
            executor.held.push(weights);
            tick();
        }
        executor
    }

    /// Starts passes that share one LoRA.
    pub fn start<'r>(&'r self, lora: Option<Lora<'r>>) -> Run<'r> {
        Run::new(self, lora, None)
    }

    /// Starts passes whose gradients by the LoRA are added to `gradient`.
    pub fn start_training<'r>(&'r self, lora: Lora<'r>, gradient: &'r mut [f32]) -> Run<'r> {
        Run::new(self, Some(lora), Some(gradient))
    }

    /// A stage's weights one by one, from wherever they wait.
    pub(super) fn weights(&self, stage: usize) -> impl Iterator<Item = Tensor> {
        self.model.stages[stage].weights.iter().enumerate().map(move |(index, weight)| match &self
            .held[stage]
        {
            Some(held) => held[index].clone(),
            None => self.read(weight),
        })
    }

    fn read(&self, weight: &Weight) -> Tensor {
        let dtype = self.types.of(weight);
        let fill = |bytes: &mut [u8]| self.source.fill(self.model.part, weight, dtype, bytes);
        Tensor::from_bytes(self.device.host(), &weight.form.device_shape(), dtype, fill)
    }
}
