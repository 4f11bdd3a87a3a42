//! Passes through a loaded model: forward, and backward with each stage kept or recomputed.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use lorakiln_shaders::{DType, DeviceError, Tensor, pointwise};
use rayon::prelude::*;

use super::buffers::ParameterBuffer;
use super::load::Executor;
use super::plan::Activations;
use super::prefetch::Prefetcher;
use crate::adapters::{Dropout, Trainable};
use crate::autograd::{Bindings, Gradients, Recording, Slot, Weight};
use crate::host_buffer::release;
use crate::models::Role;

/// What a stage left for the backward pass.
enum Saved {
    Recording(Recording),
    Inputs(Vec<Tensor>),
    /// Its inputs, on the host.
    Offloaded(Vec<Tensor>),
}

/// Passes that share one LoRA, such as the micro-batches of a step.
pub struct Run<'a> {
    executor: &'a Executor<'a>,
    lora: Option<Trainable<'a>>,
    gradient: Option<&'a mut [f32]>,
    /// The adapters that stay on the device.
    buffers: Vec<ParameterBuffer>,
    dropout: Option<(Tensor, [f32; 3])>,
    /// For each value, whether it depends on anything that is being trained.
    tracked: Vec<bool>,
    cached_tokens: usize,
    /// The last pass's gradients by the embeddings of any text encoder that is trained whole.
    pub embedding_gradients: Vec<(Role, Tensor)>,
    /// Whether no other pass will add to the gradient.
    pub is_last_pass: bool,
    /// Is told of parts of the host's gradient that are final, if the plan streams it.
    pub on_final: &'a dyn Fn(Vec<Range<usize>>),
    /// The buffers whose gradient the host has already.
    collected: Vec<usize>,
}

impl<'a> Run<'a> {
    pub fn new(
        executor: &'a Executor<'a>,
        lora: Option<Trainable<'a>>,
        gradient: Option<&'a mut [f32]>,
        buffers: Vec<ParameterBuffer>,
    ) -> Self {
        let trains = gradient.is_some();
        let is_trained = |role: &Role| {
            let mut weights = lora.iter().flat_map(|lora| &lora.adapters.full.weights);
            trains && weights.any(|(weight, _)| *role == Role::Embeddings(weight.part))
        };
        let mut run = Self {
            executor,
            lora,
            gradient,
            buffers,
            dropout: None,
            tracked: executor.model.inputs.iter().map(is_trained).collect(),
            cached_tokens: 0,
            embedding_gradients: Vec::new(),
            is_last_pass: false,
            on_final: &drop,
            collected: Vec::new(),
        };
        for (index, stage) in executor.model.stages.iter().enumerate() {
            let adapted = run.adapters(index).is_some() || run.trains_weights(index);
            let has_tracked_input = stage.inputs.iter().any(|input| run.tracked[*input]);
            run.tracked.push(trains && (adapted || has_tracked_input));
        }
        run
    }

    /// For a pass whose tokens follow so many that its key-value caches hold.
    pub fn after_cached(self, cached_tokens: usize) -> Self {
        Self { cached_tokens, ..self }
    }

    /// The model's outputs. The inputs may be on the host, and under a limit so may the outputs be.
    pub fn infer(&self, inputs: Vec<Tensor>) -> Vec<Tensor> {
        self.forward(inputs).0
    }

    /// The model's output, after a backward pass from what `output_gradient` makes of that output
    /// and of `targets`.
    pub fn differentiate(
        &mut self,
        inputs: Vec<Tensor>,
        targets: Tensor,
        output_gradient: fn(&Tensor, &Tensor) -> Tensor,
        dropouts: &[Dropout],
    ) -> Result<Tensor, DeviceError> {
        let Executor { device, graphs, .. } = self.executor;
        // They are sent even where nothing is dropped, so that a rehearsal need not know.
        let seeds = Vec::from_iter(dropouts.iter().map(|dropout| dropout.seed as f32));
        let seeds = Tensor::from_values(device, &[seeds.len()], DType::F32, &seeds);
        let rates = dropouts[0].rates;
        self.dropout = (rates != [0.0; 3]).then(|| (seeds.clone(), rates));

        let buffers =
            self.buffers.iter().flat_map(|buffer| buffer.gradient.iter().chain([&buffer.values]));
        // A pass that streams its gradient waits at other places, so it is recorded by itself.
        let mark = self.streams_gradient().then_some(&seeds);
        let uses =
            inputs.iter().chain([&targets, &seeds]).chain(buffers).chain(mark).cloned().collect();
        let out = graphs.run(device, uses, || {
            let (mut outputs, saved) = self.forward(inputs);
            let out = outputs.remove(0);
            let grad = output_gradient(&out, &targets);
            drop(targets);
            self.backward(saved, grad).map(|()| out)
        });
        self.dropout = None;
        out
    }

    /// Adds each row of `values` to the gradient of one of a table's `rows`.
    pub fn add_rows(&mut self, table: &Weight, rows: impl Iterator<Item = usize>, values: &[f32]) {
        let range = self.place_of(table);
        let width = table.form.inputs();
        let is_real = !self.executor.device.is_dry();
        let Some((range, sum)) = range.zip(self.gradient.as_mut()).filter(|_| is_real) else {
            return;
        };
        for (row, values) in rows.zip(values.chunks(width)) {
            let pairs = sum[range.start + row * width..].iter_mut().zip(values);
            pairs.for_each(|(sum, value)| *sum += value);
        }
        release(&sum[range]);
    }

    /// Adds the gradients that were summed on the device to the host's.
    pub fn finish(mut self) -> Result<(), DeviceError> {
        for (number, buffer) in std::mem::take(&mut self.buffers).into_iter().enumerate() {
            if !self.collected.contains(&number) {
                self.collect(buffer)?;
            }
        }
        self.executor.device.status()
    }

    pub fn into_buffers(self) -> Vec<ParameterBuffer> {
        self.buffers
    }

    fn forward(&self, inputs: Vec<Tensor>) -> (Vec<Tensor>, Vec<(usize, Saved)>) {
        let Executor { model, plan, device, tick, .. } = *self.executor;
        let mut last_use = HashMap::new();
        for (index, stage) in model.stages.iter().enumerate() {
            last_use.extend(stage.inputs.iter().map(|value| (*value, index)));
        }
        last_use.extend(model.outputs.iter().map(|(_, value)| (*value, usize::MAX)));

        let mut values: Vec<_> = inputs.into_iter().map(Some).collect();
        // Values on the host, so that one that several stages need is copied once.
        let mut offloaded = HashMap::new();
        let mut saved = Vec::new();
        let mut prefetcher = Prefetcher::new(
            self.executor,
            (0..model.stages.len()).map(|stage| (stage, Vec::new())),
        );

        for (index, stage) in model.stages.iter().enumerate() {
            let take = |&value: &usize| {
                if last_use[&value] == index { values[value].take() } else { values[value].clone() }
            };
            let inputs: Vec<_> = stage
                .inputs
                .iter()
                .map(take)
                .map(|input| input.expect("a value lives until its last use"))
                .collect();

            let choice =
                self.tracked[model.inputs.len() + index].then_some(plan.stages[index].activations);
            let mut offload = |inputs: &[Tensor], copy: &dyn Fn(&Tensor) -> Tensor| {
                let once = |(value, input): (&usize, &Tensor)| {
                    offloaded.entry(*value).or_insert_with(|| copy(input)).clone()
                };
                Saved::Offloaded(stage.inputs.iter().zip(inputs).map(once).collect())
            };
            let mut leaving = None;
            match choice {
                Some(Activations::Recompute) => saved.push((index, Saved::Inputs(inputs.clone()))),
                Some(Activations::Offload) if prefetcher.overlaps(index) => {
                    leaving = Some(inputs.clone())
                }
                Some(Activations::Offload) => {
                    saved.push((index, offload(&inputs, &|input| input.to(device.host()))))
                }
                Some(Activations::Keep) | None => {}
            }

            let out = prefetcher.with(index, |weights, _| {
                let streamed = self.stream(index, false);
                let buffer =
                    streamed.as_ref().or(self.buffer_of(index).map(|buffer| &self.buffers[buffer]));
                let bound = self.bind(
                    index,
                    weights,
                    buffer.map(|buffer| (&buffer.values, buffer.range.start)),
                );
                if choice != Some(Activations::Keep) {
                    return bound.run(inputs, &*stage.forward);
                }
                let (out, recording) = self.record(index, bound, inputs);
                saved.push((index, Saved::Recording(recording)));
                out
            });
            if let Some(inputs) = leaving {
                saved.push((index, offload(&inputs, &Tensor::download_async)));
            }
            values.push(Some(out));
            tick();
        }

        let outputs = model.outputs.iter().map(|(_, value)| values[*value].take());
        (outputs.map(|output| output.expect("an output lives to the end")).collect(), saved)
    }

    fn backward(
        &mut self,
        mut saved: Vec<(usize, Saved)>,
        grad: Tensor,
    ) -> Result<(), DeviceError> {
        let Executor { model, tick, .. } = *self.executor;
        let mut gradients: Vec<Option<Tensor>> = vec![None; self.tracked.len() - 1];
        gradients.push(Some(grad));
        let mut finals = self.finals(saved.iter().map(|(index, _)| *index));
        let order = saved.iter_mut().rev().map(|(index, saved)| match saved {
            Saved::Offloaded(inputs) => (*index, std::mem::take(inputs)),
            _ => (*index, Vec::new()),
        });
        let mut prefetcher = Prefetcher::new(self.executor, order);

        for (index, saved) in saved.into_iter().rev() {
            let grad = gradients[model.inputs.len() + index]
                .take()
                .expect("every stage leads to the output");
            let mut streamed = self.stream(index, true);
            let resident = self.buffer_of(index);
            let mut buffers = std::mem::take(&mut self.buffers);
            let mut weight_gradients = vec![None; model.stages[index].weights.len()];
            let input_gradients = prefetcher.with(index, |weights, returned| {
                let buffer = streamed.as_mut().or(resident.map(|number| &mut buffers[number]));
                let (values, sum) = buffer
                    .map(|buffer| ((&buffer.values, buffer.range.start), buffer.gradient.as_mut()))
                    .unzip();
                let bound = self.bind(index, weights, values);
                let recording = match saved {
                    Saved::Recording(recording) => recording,
                    Saved::Inputs(inputs) => self.record(index, bound, inputs).1,
                    Saved::Offloaded(_) => self.record(index, bound, returned).1,
                };
                recording.backward(
                    grad,
                    bound,
                    Gradients { adapters: sum.flatten(), weights: &mut weight_gradients },
                )
            });

            for (&value, gradient) in model.stages[index].inputs.iter().zip(input_gradients) {
                gradients[value] = match (gradients[value].take(), gradient) {
                    (Some(earlier), Some(gradient)) => Some(pointwise::add(&earlier, &gradient)),
                    (earlier, gradient) => earlier.or(gradient),
                };
            }
            self.buffers = buffers;
            if let Some(buffer) = streamed {
                self.collect(buffer)?;
            }
            for (weight, gradient) in model.stages[index].weights.iter().zip(weight_gradients) {
                if let Some((range, gradient)) = self.place_of(weight).zip(gradient) {
                    self.add_to_host(range, &gradient)?;
                }
            }
            if let Some(parts) = finals.remove(&index) {
                self.hand_over(parts)?;
            }
            tick();
        }

        let input_gradients = model.inputs.iter().zip(gradients);
        self.embedding_gradients =
            input_gradients.filter_map(|(role, gradient)| Some((*role, gradient?))).collect();
        Ok(())
    }

    fn streams_gradient(&self) -> bool {
        self.is_last_pass && self.executor.plan.streams_gradient
    }

    /// For each of the `stages`, the parts of the denoiser's gradient that its backward step is the
    /// last to add to. A text encoder's come last in any case.
    fn finals(&self, stages: impl Iterator<Item = usize>) -> HashMap<usize, Vec<Range<usize>>> {
        let mut finals = HashMap::<_, Vec<_>>::new();
        let Some(lora) = self.lora.filter(|_| self.streams_gradient()) else { return finals };
        let end = lora.adapters.text_start().unwrap_or(usize::MAX);
        let mut seen = HashSet::new();
        for stage in stages {
            let resident = self.buffer_of(stage).map(|number| self.buffers[number].range.clone());
            let adapters = resident.or(self.adapters(stage).map(|(range, _)| range));
            let weights = self.executor.model.stages[stage].weights.iter();
            for part in weights.filter_map(|weight| self.place_of(weight)).chain(adapters) {
                if part.end <= end && seen.insert(part.clone()) {
                    finals.entry(stage).or_default().push(part);
                }
            }
        }
        finals
    }

    /// The buffers stay on the device, so that every pass takes the same memory there.
    fn hand_over(&mut self, parts: Vec<Range<usize>>) -> Result<(), DeviceError> {
        for number in 0..self.buffers.len() {
            let ParameterBuffer { range, gradient, .. } = &self.buffers[number];
            if let Some(gradient) = gradient.clone().filter(|_| parts.contains(range)) {
                self.add_to_host(range.clone(), &gradient)?;
                self.collected.push(number);
            }
        }
        (self.on_final)(parts);
        Ok(())
    }

    fn record(&self, index: usize, bound: Bindings, inputs: Vec<Tensor>) -> (Tensor, Recording) {
        let stage = &self.executor.model.stages[index];
        let tracked = stage.inputs.iter().map(|value| self.tracked[*value]);
        bound.record(inputs.into_iter().zip(tracked).collect(), &*stage.forward)
    }

    fn bind<'b>(
        &'b self,
        stage: usize,
        weights: &'b [Tensor],
        buffer: Option<(&'b Tensor, usize)>,
    ) -> Bindings<'b> {
        let within = |((flat, start), (range, slots)): (_, (Range<usize>, _))| {
            (flat, range.start - start, slots)
        };
        Bindings {
            device: self.executor.device,
            dtype: self.executor.types.activations,
            storage: &self.executor.storage[stage],
            further_runs: &self.executor.further_runs[stage],
            weights,
            adapters: buffer.zip(self.adapters(stage)).map(within),
            freezes_adapters: false,
            base: weights.last().zip(self.executor.base[stage].as_ref()),
            trains_weights: self.gradient.is_some() && self.trains_weights(stage),
            limit: self.executor.plan.limit,
            dropout: self.dropout.as_ref().map(|(seeds, rates)| (seeds, *rates)),
            chunk: None,
            cached_tokens: self.cached_tokens,
        }
    }

    fn adapters(&self, stage: usize) -> Option<(Range<usize>, &'a [Option<Slot>])> {
        self.lora?.adapters.of_stage(self.executor.model.stages[stage].number?)
    }

    fn place_of(&self, weight: &Weight) -> Option<Range<usize>> {
        self.lora?.adapters.full.range(weight)
    }

    /// A stage's weights are all trained, or none is.
    fn trains_weights(&self, stage: usize) -> bool {
        let first = self.executor.model.stages[stage].weights.first();
        first.is_some_and(|weight| self.place_of(weight).is_some())
    }

    fn buffer_of(&self, stage: usize) -> Option<usize> {
        let (range, _) = self.adapters(stage)?;
        self.buffers.iter().position(|buffer| buffer.range.contains(&range.start))
    }

    /// Sends a stage's adapters to the device, if it has any that are not there.
    fn stream(&self, stage: usize, trains: bool) -> Option<ParameterBuffer> {
        let (range, _) = self.adapters(stage).filter(|_| self.buffer_of(stage).is_none())?;
        Some(ParameterBuffer::place(self.executor.device, self.lora?.values, range, trains))
    }

    fn collect(
        &mut self,
        ParameterBuffer { range, gradient, .. }: ParameterBuffer,
    ) -> Result<(), DeviceError> {
        gradient.map_or(Ok(()), |gradient| self.add_to_host(range, &gradient))
    }

    /// Adds a gradient on the device to the host's.
    fn add_to_host(&mut self, range: Range<usize>, gradient: &Tensor) -> Result<(), DeviceError> {
        let device = self.executor.device;
        let gradient = gradient.to(device.host());
        device.status()?;
        if let Some(sum) = &mut self.gradient
            && !device.is_dry()
        {
            let sum = &mut sum[range];
            let values = gradient.values();
            let pairs = (&mut *sum, &*values).into_par_iter().with_min_len(1 << 16);
            pairs.for_each(|(sum, value)| *sum += value);
            release(sum);
        }
        Ok(())
    }
}
