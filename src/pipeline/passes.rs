//! One function for each use of a model. Dry runs, rehearsals and real runs all go through these,
//! which is why a forecast holds.

use std::collections::BTreeMap;

use lorakiln_shaders::{DType, DeviceError, Tensor, pointwise};

use crate::data::Size;
use crate::memory::{Executor, Lora, Run};
use crate::models::Architecture;

type Result<T> = std::result::Result<T, DeviceError>;

/// What the denoiser is given for one picture. Latents are [h, w, C].
pub struct Question {
    /// In latent cells.
    pub size: Size,
    pub noisy: Vec<f32>,
    pub timestep: f32,
    pub text: Vec<f32>,
}

/// A question, and the noise that the denoiser should find.
pub struct Example {
    pub question: Question,
    pub target: Vec<f32>,
}

/// A model's passes, on one executor.
pub struct Passes<'a> {
    pub executor: Executor<'a>,
    pub architecture: &'a Architecture,
}

impl Passes<'_> {
    /// The text encoder's states for one caption's embeddings.
    pub fn read_text(&self, lora: Option<Lora>, embeddings: &[f32]) -> Result<Vec<f32>> {
        let clip = &self.architecture.clip;
        self.infer(
            &self.executor.start(lora),
            vec![self.input(&[1, clip.positions, clip.width], embeddings)],
        )
    }

    /// For each latent cell of one picture, its means and then its deviations, as the denoiser
    /// sees them.
    pub fn encode(&self, [height, width]: Size, pixels: &[f32]) -> Result<Vec<f32>> {
        let vae = &self.architecture.vae;
        let mut moments = self
            .infer(&self.executor.start(None), vec![self.input(&[1, height, width, 3], pixels)])?;
        for cell in moments.chunks_mut(2 * vae.channels) {
            let (means, spreads) = cell.split_at_mut(vae.channels);
            means.iter_mut().for_each(|mean| *mean = (*mean - vae.shift) * vae.scale);
            spreads
                .iter_mut()
                .for_each(|spread| *spread = (0.5 * spread.clamp(-30.0, 20.0)).exp() * vae.scale);
        }
        Ok(moments)
    }

    /// The pixels of one picture, from latents of `size` cells.
    pub fn decode(&self, [height, width]: Size, latents: &[f32]) -> Result<Vec<f32>> {
        let vae = &self.architecture.vae;
        let unscaled: Vec<f32> =
            latents.iter().map(|value| value / vae.scale + vae.shift).collect();
        self.infer(
            &self.executor.start(None),
            vec![self.input(&[1, height, width, vae.channels], &unscaled)],
        )
    }

    /// The noise that the denoiser finds.
    pub fn denoise(&self, run: &Run, question: &Question) -> Result<Vec<f32>> {
        self.infer(run, self.ask(&[question]))
    }

    /// Adds to `gradient` that of `scale` times the examples' mean squared error, and returns the
    /// denoiser's answers.
    pub fn differentiate(
        &self,
        lora: Lora,
        examples: &[Example],
        scale: f32,
        gradient: &mut [f32],
    ) -> Result<Vec<Vec<f32>>> {
        let mut answers = vec![Vec::new(); examples.len()];
        let mut run = self.executor.start_training(lora, gradient);
        for group in micro_batches(examples, self.executor.plan.micro_batch) {
            let questions: Vec<_> = group.iter().map(|index| &examples[*index].question).collect();
            let targets: Vec<f32> =
                group.iter().flat_map(|index| &examples[*index].target).copied().collect();
            let each = targets.len() / group.len();
            let slope = 2.0 * scale / (each * examples.len()) as f32;
            let out = run.differentiate(self.ask(&questions), |out| {
                let targets = Tensor::from_values(out.device(), out.shape(), DType::F32, &targets);
                pointwise::combine(slope, out, -slope, &targets, out.dtype())
            })?;
            for (index, answer) in group.into_iter().zip(out.read()?.chunks(each)) {
                answers[index] = answer.to_vec();
            }
        }
        run.finish()?;
        Ok(answers)
    }

    /// The denoiser's inputs, for questions of one size.
    fn ask(&self, questions: &[&Question]) -> Vec<Tensor> {
        let Architecture { clip, unet, .. } = self.architecture;
        let (count, [height, width]) = (questions.len(), questions[0].size);
        let all = |part: &dyn Fn(&Question) -> Vec<f32>| {
            questions.iter().map(|question| part(question)).collect::<Vec<_>>().concat()
        };
        let inputs = [
            self.input(
                &[count, height, width, unet.channels],
                &all(&|question| question.noisy.clone()),
            ),
            self.input(
                &[count, unet.widths[0]],
                &all(&|question| unet.time_features(question.timestep)),
            ),
            self.input(
                &[count, clip.positions, clip.width],
                &all(&|question| question.text.clone()),
            ),
        ];
        inputs.map(|input| input.to(self.executor.device)).into()
    }

    fn input(&self, shape: &[usize], values: &[f32]) -> Tensor {
        Tensor::from_values(
            self.executor.device.host(),
            shape,
            self.executor.types.activations,
            values,
        )
    }

    fn infer(&self, run: &Run, inputs: Vec<Tensor>) -> Result<Vec<f32>> {
        let values = run.infer(inputs).read();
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
