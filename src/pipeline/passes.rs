//! One function for each use of a model. Dry runs, rehearsals and real runs all go through these,
//! which is why a forecast holds.

use std::collections::BTreeMap;

use lorakiln_shaders::{DType, Device, DeviceError, Tensor};

use super::weights::LiveWeights;
use crate::adapters::Trainable;
use crate::autograd::Types;
use crate::checkpoint::Checkpoint;
use crate::diffusion::{Example, loss};
use crate::executor::{Executor, Plan, Run};
use crate::models::{DenoiserInput, Extent, Model, Role, Scaling, Size, Text, Tokens};

type Result<T> = std::result::Result<T, DeviceError>;

/// A model's passes, on one executor.
pub struct Pipeline<'a> {
    pub executor: Executor<'a>,
    pub checkpoint: &'a Checkpoint,
    pub weights: LiveWeights<'a>,
}

impl<'a> Pipeline<'a> {
    pub fn load(
        weights: LiveWeights<'a>,
        model: &'a Model,
        types: Types,
        plan: &'a Plan,
        device: &'a Device,
        tick: &'a dyn Fn(),
    ) -> Self {
        let executor = Executor::load(model, weights, device, types, plan, tick);
        Self { executor, checkpoint: weights.checkpoint, weights }
    }

    /// What the text encoders make of one text.
    pub fn encode_text(&self, lora: Option<Trainable>, tokens: Vec<Tokens>) -> Result<Text> {
        let mut input = DenoiserInput::new([0; 2], Text { tokens, ..Text::default() });
        let outputs = self.infer(&self.executor.start(lora), self.tensors(&[&input]))?;
        for ((role, _), values) in self.executor.model.outputs.iter().zip(outputs) {
            match role {
                Role::Context => input.text.context = values,
                _ => input.text.pooled = values,
            }
        }
        Ok(input.text)
    }

    /// For each latent cell of one picture, its means and then its deviations, as the denoiser
    /// sees them.
    pub fn encode(&self, [height, width]: Size, pixels: &[f32]) -> Result<Vec<f32>> {
        let vae = &self.checkpoint.architecture.vae;
        let mut moments = self.through_vae(&[1, height, width, 3], pixels)?;
        let mut scalings = vae.scalings(self.checkpoint.architecture.cells([height, width]));
        for cell in moments.chunks_mut(2 * vae.channels) {
            let (means, deviations) = cell.split_at_mut(vae.channels);
            for ((mean, value), Scaling { shift, scale }) in
                means.iter_mut().zip(deviations).zip(&mut scalings)
            {
                *mean = (*mean - shift) * scale;
                let log_variance = value.clamp(-30.0, 20.0);
                *value = (0.5 * log_variance).exp() * scale;
            }
        }
        Ok(moments)
    }

    /// The pixels of one picture of `size`.
    pub fn decode(&self, size: Size, latents: &[f32]) -> Result<Vec<f32>> {
        let vae = &self.checkpoint.architecture.vae;
        let [height, width] = self.checkpoint.architecture.cells(size);
        let scaled = latents.iter().zip(vae.scalings([height, width]));
        let unscaled =
            Vec::from_iter(scaled.map(|(value, Scaling { shift, scale })| value / scale + shift));
        self.through_vae(&[1, height, width, vae.channels], &unscaled)
    }

    /// The denoiser's prediction.
    pub fn denoise(&self, run: &Run, input: &DenoiserInput) -> Result<Vec<f32>> {
        let outputs = self.infer(run, self.tensors(&[input]))?;
        Ok(self.to_cell_order(input.size, &outputs[0]))
    }

    /// Adds to `gradient` that of `scale` times the examples' mean loss, and returns the
    /// denoiser's predictions.
    pub fn differentiate(
        &self,
        lora: Trainable,
        examples: &[Example],
        scale: f32,
        gradient: &mut [f32],
    ) -> Result<Vec<Vec<f32>>> {
        let mut run = self.executor.start_training(lora, gradient);
        let predictions = self.accumulate(&mut run, examples, scale)?;
        run.finish().map(|()| predictions)
    }

    /// The same, with the gradient left in `run`.
    pub fn accumulate(
        &self,
        run: &mut Run,
        examples: &[Example],
        scale: f32,
    ) -> Result<Vec<Vec<f32>>> {
        let mut predictions = vec![Vec::new(); examples.len()];
        let extents = examples.iter().map(|one| self.checkpoint.architecture.extent(&one.input));
        let mut groups = micro_batches(extents, self.executor.plan.micro_batch).into_iter();
        while let Some(group) = groups.next() {
            run.is_last_pass = groups.len() == 0;
            let inputs: Vec<_> = group.iter().map(|index| &examples[*index].input).collect();
            let size = inputs[0].size;
            let each = self.checkpoint.architecture.latents(size);
            let shape = [group.len(), each, loss::NUMBERS_PER_TARGET];
            let targets = self.stacked(&shape, DType::F32, group.len(), &|place| {
                examples[group[place]].packed_targets(scale / examples.len() as f32, |list| {
                    self.to_denoiser_order(size, list)
                })
            });
            let dropouts: Vec<_> = group.iter().map(|index| examples[*index].dropout).collect();

            let out =
                run.differentiate(self.tensors(&inputs), targets, loss::gradient, &dropouts)?;
            self.pass_to_tables(run, &inputs)?;
            for (index, prediction) in group.into_iter().zip(out.read()?.chunks(each)) {
                predictions[index] = self.to_cell_order(size, prediction);
            }
        }
        Ok(predictions)
    }

    /// Takes the gradient of any embeddings on to the rows that they were summed from.
    fn pass_to_tables(&self, run: &mut Run, inputs: &[&DenoiserInput]) -> Result<()> {
        let encoders = self.checkpoint.architecture.networks.text_encoders();
        for (role, gradient) in std::mem::take(&mut run.embedding_gradients) {
            let index = role.text_encoder().expect("only embeddings are trained among the inputs");
            let ids: Vec<_> =
                inputs.iter().flat_map(|input| &input.text.tokens[index].ids).copied().collect();
            let values = gradient.read()?;
            for (table, rows) in encoders[index].summed_rows(&ids) {
                run.add_rows(&table, rows.into_iter(), &values);
            }
        }
        Ok(())
    }

    /// The input stays on the host, as it may have to go in bands.
    fn through_vae(&self, shape: &[usize], values: &[f32]) -> Result<Vec<f32>> {
        let input = Tensor::from_values(
            self.executor.device.host(),
            shape,
            self.executor.types.activations,
            values,
        );
        Ok(self.infer(&self.executor.start(None), vec![input])?.remove(0))
    }

    fn infer(&self, run: &Run, inputs: Vec<Tensor>) -> Result<Vec<Vec<f32>>> {
        let values = run.infer(inputs).iter().map(Tensor::read).collect();
        // An output in bands is on the host, which knows nothing of the device's failures.
        self.executor.device.status().and(values)
    }
}

/// Groups examples of one extent. What does not fill a group goes singly, so that a plan has only
/// two micro-batch sizes to allow for.
fn micro_batches(extents: impl Iterator<Item = Extent>, size: usize) -> Vec<Vec<usize>> {
    let mut by_extent = BTreeMap::<Extent, Vec<usize>>::new();
    for (index, extent) in extents.enumerate() {
        by_extent.entry(extent).or_default().push(index);
    }
    let groups = by_extent
        .values()
        .flat_map(|all| all.chunks_exact(size).chain(all.chunks_exact(size).remainder().chunks(1)));
    groups.map(<[usize]>::to_vec).collect()
}
