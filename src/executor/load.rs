//! A model loaded as its plan says.

use std::cell::Cell;

use lorakiln_shaders::{DType, Device, GraphCache, Stream, Tensor};

use super::buffers::ParameterBuffer;
use super::passes::Run;
use super::plan::{Home, Plan};
use crate::adapters::{Adapters, Trainable};
use crate::autograd::{Base, Storage, Types, Weight, WeightSource};
use crate::models::Model;

/// Runs any model on any device, real or dry, and does all moving and recomputing.
pub struct Executor<'a> {
    pub device: &'a Device,
    pub types: Types,
    pub plan: &'a Plan,
    pub model: &'a Model,
    /// Called after each stage, forward or backward.
    pub tick: &'a dyn Fn(),
    source: Box<dyn WeightSource + 'a>,
    /// For each weight of each stage.
    pub storage: Vec<Vec<Storage>>,
    /// Each stage's share of any base LoRAs, whose tensor follows its weights.
    pub base: Vec<Option<Base>>,
    /// Each stage's weights, where they have a home on the device or the host.
    held: Vec<Option<Vec<Tensor>>>,
    bytes_read: Cell<u64>,
    pub graphs: GraphCache,
}

impl<'a> Executor<'a> {
    pub fn load(
        model: &'a Model,
        source: impl WeightSource + 'a,
        device: &'a Device,
        types: Types,
        plan: &'a Plan,
        tick: &'a dyn Fn(),
    ) -> Self {
        let stages = model.stages.iter();
        let storage = stages
            .map(|stage| stage.weights.iter().map(|weight| source.storage(weight, types)).collect())
            .collect();
        let base = model.stages.iter().map(|stage| source.base(&stage.weights)).collect();
        let mut executor = Self {
            device,
            types,
            plan,
            model,
            tick,
            source: Box::new(source),
            storage,
            base,
            held: Vec::new(),
            bytes_read: Cell::new(0),
            graphs: GraphCache::default(),
        };
        for (stage, plan) in plan.stages.iter().enumerate() {
            let weights = match plan.weights {
                Home::Device => Some(executor.on_device(stage)),
                Home::Host => Some(executor.weights(stage).collect()),
                Home::File => None,
            };
            executor.held.push(weights);
            tick();
        }
        executor.bytes_read.set(0);
        executor
    }

    /// Starts passes that share one LoRA.
    pub fn start<'r>(&'r self, lora: Option<Trainable<'r>>) -> Run<'r> {
        let buffers = lora.map_or(Vec::new(), |lora| ParameterBuffer::resident(self, lora, false));
        Run::new(self, lora, None, buffers)
    }

    /// Starts passes whose gradients by what is trained are added to `gradient`.
    pub fn start_training<'r>(&'r self, lora: Trainable<'r>, gradient: &'r mut [f32]) -> Run<'r> {
        Run::new(self, Some(lora), Some(gradient), ParameterBuffer::resident(self, lora, true))
    }

    /// Starts passes whose whole LoRA is in `buffers` already, where its gradient stays.
    pub fn continue_training<'r>(
        &'r self,
        adapters: &'r Adapters,
        buffers: Vec<ParameterBuffer>,
    ) -> Run<'r> {
        Run::new(self, Some(Trainable { adapters, values: &[] }), Some(&mut []), buffers)
    }

    /// What passes have read from the file so far.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.get()
    }

    /// The memory that a stage's weights take.
    pub fn weight_bytes(&self, stage: usize) -> u64 {
        let weights = self.model.stages[stage].weights.iter().zip(&self.storage[stage]);
        let of_base = self.base[stage].iter().map(Base::bytes);
        weights.map(|(weight, storage)| storage.bytes(weight.form)).chain(of_base).sum::<usize>()
            as u64
    }

    /// How many tensors those are.
    pub fn tensor_count(&self, stage: usize) -> usize {
        self.storage[stage].len() + usize::from(self.base[stage].is_some())
    }

    /// A stage's weights on the device, in order with its kernels.
    pub fn on_device(&self, stage: usize) -> Vec<Tensor> {
        if self.device.is_cpu() {
            return self.weights(stage).collect();
        }
        let mut slot = self.allocate(stage);
        self.send(stage, &mut slot, Stream::Main);
        slot
    }

    /// A slot on the device for a stage's weights. Resident weights are returned as they are.
    pub fn allocate(&self, stage: usize) -> Vec<Tensor> {
        if self.plan.stages[stage].weights == Home::Device && stage < self.held.len() {
            return self.weights(stage).collect();
        }
        let weights = self.model.stages[stage].weights.iter().zip(&self.storage[stage]);
        weights
            .map(|(weight, storage)| storage.tensor(weight.form))
            .chain(self.base[stage].iter().map(|base| (vec![base.len], DType::F32)))
            .map(|(shape, dtype)| Tensor::empty(self.device, &shape, dtype))
            .collect()
    }

    /// Starts copying a stage's weights into their slot: straight from the mapped file, where that
    /// has them as the device wants them.
    pub fn send(&self, stage: usize, slot: &mut [Tensor], stream: Stream) {
        if let Some(Some(held)) = self.held.get(stage) {
            for (tensor, weight) in slot.iter_mut().zip(held) {
                tensor.fill_from(weight, stream);
            }
            return;
        }
        let weights = self.model.stages[stage].weights.iter().zip(&self.storage[stage]);
        for (tensor, (weight, storage)) in slot.iter_mut().zip(weights) {
            // A dry run allows for the copy on the host that converting takes, and opens no file.
            let mut fill = |bytes: &[u8]| tensor.fill_with(bytes, stream);
            if !self.device.is_dry() && self.source.lend(weight, *storage, &mut fill) {
                self.count_read(weight);
            } else {
                tensor.fill_from(&self.read(weight, *storage), stream);
            }
        }
        if let Some((tensor, base)) = slot.last_mut().zip(self.base[stage].as_ref()) {
            tensor.fill_from(&self.read_base(stage, base), stream);
        }
    }

    /// A stage's weights one by one, from wherever they wait.
    fn weights(&self, stage: usize) -> impl Iterator<Item = Tensor> {
        let weights = &self.model.stages[stage].weights;
        (0..self.tensor_count(stage)).map(move |index| {
            match (self.held.get(stage), &self.base[stage]) {
                (Some(Some(held)), _) => held[index].clone(),
                (_, Some(base)) if index == weights.len() => self.read_base(stage, base),
                _ => self.read(&weights[index], self.storage[stage][index]),
            }
        })
    }

    pub fn read_ahead(&self, stage: usize) {
        if !self.device.is_dry() {
            self.source.read_ahead(&self.model.stages[stage].weights);
        }
    }

    fn count_read(&self, weight: &Weight) {
        self.bytes_read.update(|bytes| bytes + self.source.bytes_read(weight) as u64);
    }

    fn read_base(&self, stage: usize, base: &Base) -> Tensor {
        // Its file may hold the numbers in half of that.
        self.bytes_read.update(|bytes| bytes + base.bytes() as u64);
        let weights = &self.model.stages[stage].weights;
        let fill = |bytes: &mut [u8]| self.source.fill_base(weights, bytes);
        Tensor::from_bytes(self.device.host(), &[base.len], DType::F32, fill)
    }

    fn read(&self, weight: &Weight, storage: Storage) -> Tensor {
        self.count_read(weight);
        let (shape, dtype) = storage.tensor(weight.form);
        let size = storage.bytes(weight.form);
        let fill = |bytes: &mut [u8]| self.source.fill(weight, storage, &mut bytes[..size]);
        Tensor::from_bytes(self.device.host(), &shape, dtype, fill)
    }
}
