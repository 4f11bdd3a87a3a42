//! A command's work as tasks, each of which can be loaded and rehearsed.

use std::time::Instant;

use lorakiln_shaders::check::Needs;
use lorakiln_shaders::{Device, DeviceError};

use super::passes::{Example, Passes, Question};
use super::phases::Phase;
use crate::data::Size;
use crate::layers::Adapters;
use crate::memory::{Executor, Lora, Plan, Types};
use crate::models::Model;
use crate::weights::Checkpoint;

/// One use of one model. Only one is loaded at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    ReadText,
    Encode,
    Train,
    Denoise,
    Decode,
}

#[derive(Clone)]
pub struct Workload<'a> {
    pub checkpoint: &'a Checkpoint,
    /// Each task, with every size of picture that it will meet.
    pub tasks: Vec<(Task, Vec<Size>)>,
    pub batch: usize,
    pub unet_adapters: &'a Adapters,
    pub text_adapters: Option<&'a Adapters>,
    /// Host memory that the command holds for itself, such as a LoRA and its optimizer.
    pub held: u64,
}

impl<'a> Workload<'a> {
    /// One task, at one size.
    pub fn only(&self, task: Task, size: Size) -> Self {
        Self { tasks: vec![(task, vec![size])], ..self.clone() }
    }

    /// The same work on square pictures of another size.
    pub fn at_resolution(&self, side: usize) -> Self {
        Self {
            tasks: self.tasks.iter().map(|(task, _)| (*task, vec![[side; 2]])).collect(),
            ..self.clone()
        }
    }

    /// What the self-check must cover.
    pub fn needs(&self, phases: &[Phase], units: bool) -> Vec<Needs> {
        let mut all: Vec<Needs> = Vec::new();
        for Phase { task, types, .. } in phases {
            let (dtype, weights) = (types.activations, types.weights);
            let alike =
                all.iter().position(|needs| (needs.dtype, needs.weights) == (dtype, weights));
            let mut needs = alike
                .map_or(Needs { dtype, weights, head_sizes: Vec::new(), units }, |index| {
                    all.remove(index)
                });
            needs.head_sizes.extend(&self.model(*task).head_sizes);
            needs.head_sizes.sort_unstable();
            needs.head_sizes.dedup();
            all.push(needs);
        }
        all
    }

    pub fn load<'b>(
        &self,
        task: Task,
        types: Types,
        plan: &'b Plan,
        device: &'b Device,
        tick: &'b dyn Fn(),
    ) -> Passes<'b>
    where
        'a: 'b,
    {
        let executor = Executor::load(self.model(task), self.checkpoint, device, types, plan, tick);
        Passes { executor, architecture: &self.checkpoint.architecture }
    }

    /// Runs a task once on zeros, and returns the seconds that it took. Training takes `pictures`.
    pub fn rehearse(
        &self,
        task: Task,
        passes: &Passes,
        size: Size,
        pictures: usize,
    ) -> Result<f64, DeviceError> {
        let architecture = &self.checkpoint.architecture;
        let cells = size.map(|side| side / architecture.vae.factor());
        let latents = || vec![0.0; cells[0] * cells[1] * architecture.vae.channels];
        let text = || vec![0.0; architecture.clip.positions * architecture.clip.width];
        let question = || Question { size: cells, noisy: latents(), timestep: 500.0, text: text() };
        let adapters = self.adapters(task);
        let len = adapters.filter(|_| !passes.executor.device.is_dry()).map_or(0, Adapters::len);
        let (values, mut gradient) = (vec![0.0; len], vec![0.0; len]);
        let lora = adapters.map(|adapters| Lora { adapters, values: &values });

        let start = Instant::now();
        match task {
            Task::ReadText => drop(passes.read_text(lora, &text())?),
            Task::Encode => drop(passes.encode(size, &vec![0.0; size[0] * size[1] * 3])?),
            Task::Denoise => drop(passes.denoise(&passes.executor.start(lora), &question())?),
            Task::Decode => drop(passes.decode(cells, &latents())?),
            Task::Train => {
                let examples: Vec<_> = (0..pictures)
                    .map(|_| Example { question: question(), target: latents() })
                    .collect();
                passes.differentiate(
                    Lora { adapters: self.unet_adapters, values: &values },
                    &examples,
                    1.0,
                    &mut gradient,
                )?;
            }
        }
        Ok(start.elapsed().as_secs_f64())
    }

    pub(super) fn model(&self, task: Task) -> &'a Model {
        let models = &self.checkpoint.models;
        match task {
            Task::ReadText => &models.text,
            Task::Encode => &models.encoder,
            Task::Train | Task::Denoise => &models.unet,
            Task::Decode => &models.decoder,
        }
    }

    pub(super) fn adapters(&self, task: Task) -> Option<&'a Adapters> {
        match task {
            Task::ReadText => self.text_adapters,
            Task::Train | Task::Denoise => Some(self.unet_adapters),
            Task::Encode | Task::Decode => None,
        }
    }
}
