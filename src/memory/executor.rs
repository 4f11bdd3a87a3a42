//! A model loaded as its plan says.

use std::cell::Cell;

use lorakiln_shaders::packed::Format;
use lorakiln_shaders::{DType, Device, Replays, Tensor};

use super::banks::Bank;
use super::plan::{Home, Plan};
use super::run::{Lora, Run};
use crate::layers::{Adapters, Storage, Weight};
use crate::models::Model;

/// Where weights come from.
pub trait Source {
    /// How a model that runs in `types` holds the weight.
    fn storage(&self, weight: &Weight, types: Types) -> Storage;
    /// Writes the weight as the bytes of its [`Storage::tensor`].
    fn fill(&self, weight: &Weight, storage: Storage, bytes: &mut [u8]);
    /// The bytes of the file that filling reads.
    fn bytes_read(&self, weight: &Weight) -> usize;
    /// Starts bringing weights from the disk, without waiting for them.
    fn read_ahead(&self, weights: &[Weight]);
}

/// The types that a model runs in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Types {
    pub activations: DType,
    /// For each of [`DType::ALL`], whether the device has it.
    pub native: [bool; 3],
    /// What the user wants the denoiser's transformers packed to.
    pub quantize: Option<Format>,
}

/// Runs any model on any device, real or dry, and does all moving and recomputing.
pub struct Executor<'a> {
    pub device: &'a Device,
    pub types: Types,
    pub plan: &'a Plan,
    pub model: &'a Model,
    /// Called after each stage, forward or backward.
    pub(super) tick: &'a dyn Fn(),
    source: Box<dyn Source + 'a>,
    /// For each weight of each stage.
    pub(super) storage: Vec<Vec<Storage>>,
    /// Each stage's weights, where they have a home on the device or the host.
    held: Vec<Option<Vec<Tensor>>>,
    bytes_read: Cell<u64>,
    pub(super) replays: Replays,
}

impl<'a> Executor<'a> {
    pub fn load(
        model: &'a Model,
        source: impl Source + 'a,
        device: &'a Device,
        types: Types,
        plan: &'a Plan,
        tick: &'a dyn Fn(),
    ) -> Self {
        let stages = model.stages.iter();
        let storage = stages
            .map(|stage| stage.weights.iter().map(|weight| source.storage(weight, types)).collect())
            .collect();
        let mut executor = Self {
            device,
            types,
            plan,
            model,
            tick,
            source: Box::new(source),
            storage,
            held: Vec::new(),
            bytes_read: Cell::new(0),
            replays: Replays::default(),
        };
        for (stage, plan) in plan.stages.iter().enumerate() {
            let home = match plan.weights {
                Home::Device => Some(device),
                Home::Host => Some(device.host()),
                Home::File => None,
            };
            let weights =
                home.map(|home| executor.weights(stage).map(|weight| weight.to(home)).collect());
            executor.held.push(weights);
            tick();
        }
        executor.bytes_read.set(0);
        executor
    }

    /// Starts passes that share one LoRA.
    pub fn start<'r>(&'r self, lora: Option<Lora<'r>>) -> Run<'r> {
        Run::new(self, lora, None, lora.map_or(Vec::new(), |lora| Bank::staying(self, lora, false)))
    }

    /// Starts passes whose gradients by what is trained are added to `gradient`.
    pub fn start_training<'r>(&'r self, lora: Lora<'r>, gradient: &'r mut [f32]) -> Run<'r> {
        Run::new(self, Some(lora), Some(gradient), Bank::staying(self, lora, true))
    }

    /// Starts passes whose whole LoRA is in `banks` already, where its gradient stays.
    pub fn go_on_training<'r>(&'r self, adapters: &'r Adapters, banks: Vec<Bank>) -> Run<'r> {
        Run::new(self, Some(Lora { adapters, values: &[] }), Some(&mut []), banks)
    }

    /// What passes have read from the file so far.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.get()
    }

    /// The memory that a stage's weights take.
    pub fn weight_bytes(&self, stage: usize) -> u64 {
        let weights = self.model.stages[stage].weights.iter().zip(&self.storage[stage]);
        weights.map(|(weight, storage)| storage.bytes(weight.form) as u64).sum()
    }

    /// A stage's weights one by one, from wherever they wait.
    pub(super) fn weights(&self, stage: usize) -> impl Iterator<Item = Tensor> {
        let weights = self.model.stages[stage].weights.iter().zip(&self.storage[stage]);
        weights.enumerate().map(move |(index, (weight, storage))| match self.held.get(stage) {
            Some(Some(held)) => held[index].clone(),
            _ => self.read(weight, *storage),
        })
    }

    pub(super) fn read_ahead(&self, stage: usize) {
        if !self.device.is_dry() {
            self.source.read_ahead(&self.model.stages[stage].weights);
        }
    }

    fn read(&self, weight: &Weight, storage: Storage) -> Tensor {
        self.bytes_read.update(|bytes| bytes + self.source.bytes_read(weight) as u64);
        let ((shape, dtype), size) = (storage.tensor(weight.form), storage.bytes(weight.form));
        let fill = |bytes: &mut [u8]| self.source.fill(weight, storage, &mut bytes[..size]);
        Tensor::from_bytes(self.device.host(), &shape, dtype, fill)
    }
}
