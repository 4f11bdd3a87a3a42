//! One function for each use of a model. Dry runs, rehearsals and real runs all go through these,
//! which is why a forecast holds.

use std::collections::BTreeMap;

use lorakiln_shaders::{DType, Device, DeviceError, Tensor};

use super::current::Current;
use super::inputs::{Question, Text};
use crate::data::Size;
use crate::layers::{Dropout, Part};
use crate::memory::{Executor, Lora, Plan, Run, Types};
use crate::models::{Model, Role, Tokens};
use crate::weights::Checkpoint;

type Result<T> = std::result::Result<T, DeviceError>;

/// A question, what the denoiser should answer, and how an error counts.
#[derive(Clone)]
pub struct Example {
    pub question: Question,
    pub target: Vec<f32>,
    /// For each element. Without any, all count once.
    pub weights: Vec<f32>,
    /// With s for this, an error e costs 2e² ÷ (√(1 + s e²) + 1): its square at 0, and otherwise
    /// the pseudo-Huber loss whose knee is at 1 ÷ √s.
    pub stiffness: f32,
    pub dropout: Dropout,
}

impl Example {
    /// With the plain mean squared error.
    pub fn new(question: Question, target: Vec<f32>) -> Self {
        Self { question, target, weights: Vec::new(), stiffness: 0.0, dropout: Dropout::default() }
    }

    pub fn loss(&self, answer: &[f32]) -> f64 {
        let cost = |((answer, target), weight): ((&f32, &f32), f32)| {
            let square = f64::from(answer - target).powi(2);
            2.0 * f64::from(weight) * square
                / ((1.0 + f64::from(self.stiffness) * square).sqrt() + 1.0)
        };
        answer.iter().zip(&self.target).zip(self.each_weight()).map(cost).sum::<f64>()
            / answer.len() as f64
    }

    /// For [`lorakiln_shaders::pointwise::loss_gradient`] of `scale` times the loss, with each list
    /// of the latents' shape put in `order`.
    pub fn aims(&self, scale: f32, order: impl Fn(&[f32]) -> Vec<f32>) -> Vec<f32> {
        let (slope, weights) =
            (2.0 * scale / self.target.len() as f32, Vec::from_iter(self.each_weight()));
        let pairs = order(&self.target).into_iter().zip(order(&weights));
        pairs.flat_map(|(target, weight)| [target, slope * weight, self.stiffness]).collect()
    }

    fn each_weight(&self) -> impl Iterator<Item = f32> {
        self.weights.iter().copied().chain(std::iter::repeat(1.0)).take(self.target.len())
    }
}

/// A model's passes, on one executor.
pub struct Passes<'a> {
    pub executor: Executor<'a>,
    pub checkpoint: &'a Checkpoint,
    pub(super) weights: Current<'a>,
}

impl<'a> Passes<'a> {
    pub(super) fn load(
        weights: Current<'a>,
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
    pub fn read_text(&self, lora: Option<Lora>, tokens: Tokens) -> Result<Text> {
        let mut question = Question::new([0; 2], Text { tokens, ..Text::default() });
        let outputs = self.infer(&self.executor.start(lora), self.ask(&[&question]))?;
        for ((role, _), values) in self.executor.model.outputs.iter().zip(outputs) {
            *(if *role == Role::Context {
                &mut question.text.context
            } else {
                &mut question.text.pooled
            }) = values;
        }
        Ok(question.text)
    }

    /// For each latent cell of one picture, its means and then its deviations, as the denoiser
    /// sees them.
    pub fn encode(&self, [height, width]: Size, pixels: &[f32]) -> Result<Vec<f32>> {
        let vae = &self.checkpoint.architecture.vae;
        let mut moments = self.through_vae(&[1, height, width, 3], pixels)?;
        for cell in moments.chunks_mut(2 * vae.channels) {
            let (means, spreads) = cell.split_at_mut(vae.channels);
            means.iter_mut().for_each(|mean| *mean = (*mean - vae.shift) * vae.scale);
            spreads
                .iter_mut()
                .for_each(|spread| *spread = (0.5 * spread.clamp(-30.0, 20.0)).exp() * vae.scale);
        }
        Ok(moments)
    }

    /// The pixels of one picture of `size`.
    pub fn decode(&self, size: Size, latents: &[f32]) -> Result<Vec<f32>> {
        let (vae, [height, width]) =
            (&self.checkpoint.architecture.vae, self.checkpoint.architecture.cells(size));
        let unscaled: Vec<f32> =
            latents.iter().map(|value| value / vae.scale + vae.shift).collect();
        self.through_vae(&[1, height, width, vae.channels], &unscaled)
    }

    /// The denoiser's answer.
    pub fn denoise(&self, run: &Run, question: &Question) -> Result<Vec<f32>> {
        Ok(self.as_cells(question.size, &self.infer(run, self.ask(&[question]))?[0]))
    }

    /// Adds to `gradient` that of `scale` times the examples' mean loss, and returns the
    /// denoiser's answers.
    pub fn differentiate(
        &self,
        lora: Lora,
        examples: &[Example],
        scale: f32,
        gradient: &mut [f32],
    ) -> Result<Vec<Vec<f32>>> {
        let mut run = self.executor.start_training(lora, gradient);
        let answers = self.accumulate(&mut run, examples, scale)?;
        run.finish().map(|()| answers)
    }

    /// The same, with the gradient left in `run`.
    pub(super) fn accumulate(
        &self,
        run: &mut Run,
        examples: &[Example],
        scale: f32,
    ) -> Result<Vec<Vec<f32>>> {
        let mut answers = vec![Vec::new(); examples.len()];
        for group in micro_batches(examples, self.executor.plan.micro_batch) {
            let questions: Vec<_> = group.iter().map(|index| &examples[*index].question).collect();
            let size = questions[0].size;
            let each = self.checkpoint.architecture.latents(size);
            let aims = self.stacked(&[group.len(), each, 3], DType::F32, group.len(), &|place| {
                examples[group[place]]
                    .aims(scale / examples.len() as f32, |list| self.as_given(size, list))
            });
            let dropouts: Vec<_> = group.iter().map(|index| examples[*index].dropout).collect();
            let out = run.differentiate(self.ask(&questions), aims, &dropouts)?;
            self.pass_to_tables(run, &questions)?;
            for (index, answer) in group.into_iter().zip(out.read()?.chunks(each)) {
                answers[index] = self.as_cells(size, answer);
            }
        }
        Ok(answers)
    }

    /// Takes the gradient of any embeddings on to the rows that they were summed from.
    fn pass_to_tables(&self, run: &mut Run, questions: &[&Question]) -> Result<()> {
        let text = &self.checkpoint.architecture.text;
        for (role, gradient) in std::mem::take(&mut run.of_words) {
            let Role::Words(Part::Clip(index)) = role else { unreachable!("only CLIP is trained") };
            let ([words, places], values) = (text.clips[index].tables(index), gradient.read()?);
            let tokens = questions.iter().flat_map(|question| &question.text.tokens.clips[index]);
            run.add_rows(&words, tokens.copied(), &values);
            run.add_rows(&places, (0..text.places()).cycle(), &values);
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

/// Groups examples of one size. What does not fill a group goes singly, so that a plan has only
/// two micro-batch sizes to answer for.
fn micro_batches(examples: &[Example], size: usize) -> Vec<Vec<usize>> {
    let mut by_size = BTreeMap::<Size, Vec<usize>>::new();
    for (index, example) in examples.iter().enumerate() {
        by_size.entry(example.question.size).or_default().push(index);
    }
    let groups = by_size
        .values()
        .flat_map(|all| all.chunks_exact(size).chain(all.chunks_exact(size).remainder().chunks(1)));
    groups.map(<[usize]>::to_vec).collect()
}
