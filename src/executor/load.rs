//! A model loaded as its plan says.

use std::cell::Cell;

use lorakiln_shaders::{DType, Device, GraphCache, Stream, Tensor};

use super::buffers::ParameterBuffer;
use super::passes::Run;
use super::plan::{Home, Plan};
use crate::adapters::{Adapters, Trainable};
use crate::autograd::{Base, Form, Storage, Types, Weight, WeightSource};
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
    /// For each stage, as [`Bindings`](crate::autograd::Bindings) has them.
    pub further_runs: Vec<Vec<usize>>,
    /// Each stage's share of any base LoRAs, whose tensor follows its weights.
    pub base: Vec<Option<Base>>,
    /// Each stage's weights, where they have a home on the device or the host. On the host each
    /// is one tensor.
    held: Vec<Option<Vec<Tensor>>>,
    bytes_read: Cell<u64>,
    pub graphs: GraphCache,
}

/// The rows of a weight that one tensor on the device holds. Mostly they are all of its rows.
struct RowRun {
    weight: usize,
    form: Form,
    /// Its first byte within the weight.
    start: usize,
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
        device.limit_pieces(plan.piece_bytes);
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
            further_runs: Vec::new(),
            base,
            held: Vec::new(),
            bytes_read: Cell::new(0),
            graphs: GraphCache::default(),
        };
        for (stage, plan) in plan.stages.iter().enumerate() {
            let further = executor.runs(stage).into_iter().skip(executor.storage[stage].len());
            executor.further_runs.push(further.map(|run| run.weight).collect());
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

    /// How many tensors those are on the device.
    pub fn tensor_count(&self, stage: usize) -> usize {
        let of_weights = self.storage[stage].len() + self.further_runs[stage].len();
        of_weights + usize::from(self.base[stage].is_some())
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
        if let Some(resident) = self.resident(stage) {
            return resident.clone();
        }
        self.runs(stage)
            .into_iter()
            .map(|run| self.storage[stage][run.weight].tensor(run.form))
            .chain(self.base[stage].iter().map(|base| (vec![base.len], DType::F32)))
            .map(|(shape, dtype)| Tensor::empty(self.device, &shape, dtype))
            .collect()
    }

    /// Starts copying a stage's weights into their slot: straight from the mapped file, where that
    /// has them as the device wants them.
    pub fn send(&self, stage: usize, slot: &mut [Tensor], stream: Stream) {
        if self.resident(stage).is_some() {
            return;
        }
        let held = self.held.get(stage).and_then(Option::as_ref);
        let runs = self.runs(stage);
        let weights = self.model.stages[stage].weights.iter().zip(&self.storage[stage]);
        for (index, (weight, storage)) in weights.enumerate() {
            let own = slot.iter_mut().zip(&runs).filter(|(_, run)| run.weight == index);
            let mut own = Vec::from_iter(own);
            let mut fill = |bytes: &[u8]| {
                for (tensor, run) in &mut own {
                    tensor.fill_with(&bytes[run.start..][..storage.bytes(run.form)], stream);
                }
            };
            // A dry run allows for the copy on the host that converting takes, and opens no file.
            let may_lend = held.is_none() && !self.device.is_dry();
            if may_lend && self.source.lend(weight, *storage, &mut fill) {
                self.count_read(weight);
                continue;
            }
            let whole =
                held.map_or_else(|| self.read(weight, *storage), |held| held[index].clone());
            for (tensor, run) in own {
                tensor.fill_from_part(&whole, run.start / whole.dtype().size(), stream);
            }
        }
        if let Some((tensor, base)) = slot.last_mut().zip(self.base[stage].as_ref()) {
            let held = held.and_then(|held| held.last().cloned());
            tensor.fill_from(&held.unwrap_or_else(|| self.read_base(stage, base)), stream);
        }
    }

    /// A stage's tensors, if they stay on the device and have been loaded.
    fn resident(&self, stage: usize) -> Option<&Vec<Tensor>> {
        self.held.get(stage)?.as_ref().filter(|_| self.plan.stages[stage].weights == Home::Device)
    }

    /// Each weight's first run, and then any further ones.
    fn runs(&self, stage: usize) -> Vec<RowRun> {
        let weights = self.model.stages[stage].weights.iter().zip(&self.storage[stage]);
        let mut runs = Vec::new();
        for (weight, (Weight { form, .. }, storage)) in weights.enumerate() {
            let mut start = 0;
            for form in storage.runs(*form, self.device.largest_buffer()) {
                runs.push(RowRun { weight, form, start });
                start += storage.bytes(form);
            }
        }
        runs.sort_by_key(|run| run.start > 0);
        runs
    }

    /// A stage's weights on the host one by one, from wherever they wait.
    fn weights(&self, stage: usize) -> impl Iterator<Item = Tensor> {
        let weights = &self.model.stages[stage].weights;
        (0..weights.len() + usize::from(self.base[stage].is_some())).map(move |index| {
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
