//! A command's work as tasks, each of which can be loaded and rehearsed.

use std::time::Instant;

use lorakiln_shaders::check::Needs;
use lorakiln_shaders::optimizer::Recipe;
use lorakiln_shaders::{Device, DeviceError, Path};

use super::current::Current;
use super::inputs::{Question, Text};
use super::passes::{Example, Passes};
use super::phases::Phase;
use super::resident::Resident;
use super::spill::Lists;
use crate::config::Quantize;
use crate::data::Size;
use crate::layers::{Adapters, Form, Storage};
use crate::memory::{Lora, Plan, Source, Types};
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
    pub adapters: &'a Adapters,
    pub quantize: Option<Quantize>,
    /// Host memory that the command holds for itself, such as a LoRA and its optimizer.
    pub held: u64,
    /// What it holds besides, in memory or else on the disk.
    pub lists: Lists,
    /// Training's optimizer, if it can run on a GPU.
    pub device_optimizer: Option<Recipe>,
}

impl<'a> Workload<'a> {
    /// One picture at a time, with nothing held.
    pub fn new(
        checkpoint: &'a Checkpoint,
        adapters: &'a Adapters,
        tasks: &[Task],
        sizes: &[Size],
    ) -> Self {
        let tasks = tasks.iter().map(|task| (*task, sizes.to_vec())).collect();
        Self {
            checkpoint,
            tasks,
            batch: 1,
            adapters,
            quantize: checkpoint.options.quantize,
            held: 0,
            lists: Lists::default(),
            device_optimizer: None,
        }
    }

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
    pub fn needs(&self, phases: &[Phase], paths: &[Path]) -> Vec<Needs> {
        let mut all: Vec<Needs> = Vec::new();
        for Phase { task, types, .. } in phases {
            let (model, dtype) = (self.model(*task), types.activations);
            for weight in model.weights().filter(|weight| !matches!(weight.form, Form::Vector(_))) {
                let (weights, format) = match self.weights(&[]).storage(weight, *types) {
                    Storage::Plain(weights) => (weights, None),
                    Storage::Packed { format, .. } => (dtype, Some(format)),
                };
                let alike =
                    all.iter().position(|needs| (needs.dtype, needs.weights) == (dtype, weights));
                let needs = match alike {
                    Some(index) => &mut all[index],
                    None => all.push_mut(Needs {
                        dtype,
                        weights,
                        formats: Vec::new(),
                        paths: paths.to_vec(),
                    }),
                };
                include(&mut needs.formats, format);
            }
        }
        all
    }

    /// The model's weights, with `values` for those that are trained whole.
    pub(super) fn weights<'b>(&self, values: &'b [f32]) -> Current<'b>
    where
        'a: 'b,
    {
        Current { checkpoint: self.checkpoint, tuned: &self.adapters.tuned, values }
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
        Passes::load(self.weights(&[]), self.model(task), types, plan, device, tick)
    }

    /// Runs a task once on zeros, and returns the seconds that it took. Training takes `pictures`,
    /// and adds to `gradient`.
    pub fn rehearse(
        &self,
        task: Task,
        passes: &Passes,
        size: Size,
        pictures: usize,
        gradient: &mut [f32],
    ) -> Result<f64, DeviceError> {
        let architecture = &self.checkpoint.architecture;
        // A dry run never looks at values.
        let zeros =
            |count: usize| vec![0.0; if passes.executor.device.is_dry() { 0 } else { count }];
        let (latents, text) = (|| zeros(architecture.latents(size)), &architecture.text);
        let question = || {
            let (context, pooled) = (zeros(text.context().iter().product()), zeros(text.pooled()));
            let text = Text { tokens: text.pad([0; 2], &[], &[]), context, pooled };
            let picture = if architecture.is_depth() { latents() } else { Vec::new() };
            Question { noisy: latents(), picture, timestep: 500.0, ..Question::new(size, text) }
        };
        let has_lora =
            !matches!(task, Task::Encode | Task::Decode) && self.adapters.tuned.is_empty();
        let values = zeros(if has_lora { self.adapters.len() } else { 0 });
        let mut resident = self
            .device_optimizer
            .as_ref()
            .and_then(|recipe| Resident::place(passes, self.adapters, recipe, &values, None));
        let lora = Lora { adapters: self.adapters, values: &values };
        if resident.is_some() {
            // Placing is not part of a step.
            passes.executor.device.take_work();
        }

        let start = Instant::now();
        match task {
            Task::ReadText => drop(passes.read_text(Some(lora), question().text.tokens)?),
            Task::Encode => drop(passes.encode(size, &zeros(size[0] * size[1] * 3))?),
            Task::Denoise => drop(passes.denoise(&passes.executor.start(Some(lora)), &question())?),
            Task::Decode => drop(passes.decode(size, &latents())?),
            Task::Train => {
                let examples: Vec<_> =
                    (0..pictures).map(|_| Example::new(question(), latents())).collect();
                match &mut resident {
                    Some(resident) => {
                        resident.differentiate(&examples, 1.0)?;
                        resident.update(1, 1.0, &[(0..self.adapters.len(), 1e-4)])?;
                    }
                    None => drop(passes.differentiate(lora, &examples, 1.0, gradient)?),
                }
            }
        }
        Ok(start.elapsed().as_secs_f64())
    }

    pub fn model(&self, task: Task) -> &'a Model {
        let models = &self.checkpoint.models;
        match task {
            Task::ReadText => &models.text,
            Task::Encode => &models.encoder,
            Task::Train if self.adapters.text_start().is_some() => &models.joint,
            Task::Train | Task::Denoise => &models.denoiser,
            Task::Decode => &models.decoder,
        }
    }
}

/// Adds to a sorted list what it lacks.
fn include<T: Ord>(list: &mut Vec<T>, items: impl IntoIterator<Item = T>) {
    for item in items {
        if let Err(place) = list.binary_search(&item) {
            list.insert(place, item);
        }
    }
}
