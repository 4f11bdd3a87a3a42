//! A command's work as tasks, each of which can be loaded and rehearsed.

use std::time::Instant;

use lorakiln_shaders::check::Needs;
use lorakiln_shaders::optimizer::OptimizerSpec;
use lorakiln_shaders::{Device, DeviceError, FastPath};

use super::needs::needs;
use super::phases::Phase;
use super::shape::Shape;
use super::spill::Lists;
use crate::adapters::{Adapters, Trainable};
use crate::autograd::{Types, WeightSource};
use crate::checkpoint::Checkpoint;
use crate::config::Quantize;
use crate::diffusion::Example;
use crate::executor::Plan;
use crate::models::{DenoiserInput, Model, Reference, Size};
use crate::pipeline::{DeviceOptimizer, LiveWeights, Pipeline};
use crate::vision::Encoder;

/// One use of one model. Only one is loaded at a time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    EncodeText,
    EncodeImage,
    Train,
    Denoise,
    Decode,
    /// A vision transformer looks at a picture.
    See,
    /// A language model writes captions.
    Write,
}

#[derive(Clone)]
pub struct Workload<'a> {
    pub checkpoint: &'a Checkpoint,
    /// Each task, with the shapes that it is planned for.
    pub tasks: Vec<(Task, Vec<Shape>)>,
    pub batch: usize,
    /// Whether training predicts each picture without the LoRA too, and learns it a second time.
    pub preserves: bool,
    /// Whether training leaves out the denoiser's embedding of the guidance.
    pub bypasses_guidance: bool,
    pub adapters: &'a Adapters,
    /// The layouts of the LoRAs that take turns with that one on the loaded model.
    pub other_adapters: &'a [&'a Adapters],
    pub quantize: Option<Quantize>,
    /// Host memory that the command holds for itself, such as a LoRA and its optimizer.
    pub held: u64,
    /// What it holds besides, in memory or else on the disk.
    pub lists: Lists,
    /// Training's optimizer, if it can run on a GPU.
    pub device_optimizer: Option<OptimizerSpec>,
    /// Whether other devices train beside this one, each on a share of the batch.
    pub is_replica: bool,
    /// The network that scores sample pictures. Its task follows the others.
    pub scorer: Option<&'a Encoder>,
}

impl<'a> Workload<'a> {
    /// One picture at a time, with nothing held.
    pub fn new(
        checkpoint: &'a Checkpoint,
        adapters: &'a Adapters,
        tasks: &[Task],
        sizes: &[Size],
    ) -> Self {
        let shapes = Vec::from_iter(sizes.iter().copied().map(Shape::from));
        let tasks = tasks.iter().map(|task| (*task, shapes.clone())).collect();
        Self {
            checkpoint,
            tasks,
            batch: 1,
            preserves: false,
            bypasses_guidance: false,
            adapters,
            other_adapters: &[],
            quantize: checkpoint.options.quantize,
            held: 0,
            lists: Lists::default(),
            device_optimizer: None,
            is_replica: false,
            scorer: None,
        }
    }

    /// One task, at one shape.
    pub fn only(&self, task: Task, shape: &Shape) -> Self {
        Self { tasks: vec![(task, vec![shape.clone()])], scorer: None, ..self.clone() }
    }

    /// The same work on square pictures and references of another size.
    pub fn at_resolution(&self, side: usize) -> Self {
        let square = |(task, shapes): &(Task, Vec<Shape>)| {
            let count = shapes.iter().map(|shape| shape.references.len()).max().unwrap_or(0);
            (*task, vec![Shape::new([side; 2], vec![[side; 2]; count])])
        };
        Self { tasks: self.tasks.iter().map(square).collect(), ..self.clone() }
    }

    /// What the self-check must cover.
    pub fn needs(&self, phases: &[Phase], paths: &[FastPath]) -> Vec<Needs> {
        let weights = self.weights(&[]);
        let scorer = self.scorer.map(|encoder| &encoder.network);
        let models = phases.iter().map(|Phase { task, types, .. }| {
            let source: &dyn WeightSource = match (task, &scorer) {
                (Task::See, Some(network)) => network,
                _ => &weights,
            };
            (self.model(*task), source, *types)
        });
        needs(models, paths)
    }

    /// The model's weights, with `values` for those that are trained whole.
    pub fn weights<'b>(&self, values: &'b [f32]) -> LiveWeights<'b>
    where
        'a: 'b,
    {
        LiveWeights {
            checkpoint: self.checkpoint,
            full: &self.adapters.full,
            values,
            bypasses_guidance: false,
            mutes_base: false,
        }
    }

    pub fn load<'b>(
        &self,
        task: Task,
        types: Types,
        plan: &'b Plan,
        device: &'b Device,
        tick: &'b dyn Fn(),
    ) -> Pipeline<'b>
    where
        'a: 'b,
    {
        Pipeline::load(self.weights(&[]), self.model(task), types, plan, device, tick)
    }

    /// Runs a task once on zeros, and returns the seconds that it took. Training takes `pictures`,
    /// and adds to `gradient`.
    pub fn rehearse(
        &self,
        task: Task,
        pipeline: &Pipeline,
        shape: &Shape,
        pictures: usize,
        gradient: &mut [f32],
    ) -> Result<f64, DeviceError> {
        let architecture = &self.checkpoint.architecture;
        let size = shape.size;
        // A dry run never looks at values.
        let zeros =
            |count: usize| vec![0.0; if pipeline.executor.device.is_dry() { 0 } else { count }];
        let latents = || zeros(architecture.latents(size));
        let reference =
            |&size: &Size| Reference { size, latents: zeros(architecture.latents(size)) };
        let input = || {
            let text = architecture.made_up_text_of(shape.text, &[], |_, count| zeros(count));
            let picture = if architecture.is_depth() { latents() } else { Vec::new() };
            DenoiserInput {
                noisy: latents(),
                picture,
                references: shape.references.iter().map(reference).collect(),
                timestep: 500.0,
                ..DenoiserInput::new(size, text)
            }
        };
        let has_lora =
            !matches!(task, Task::EncodeImage | Task::Decode) && self.adapters.full.is_empty();
        let values = zeros(if has_lora { self.adapters.len() } else { 0 });
        let mut resident = self
            .device_optimizer
            .as_ref()
            .and_then(|spec| DeviceOptimizer::place(pipeline, self.adapters, spec, &values, None));
        let lora = Trainable { adapters: self.adapters, values: &values };
        if resident.is_some() {
            // Placing is not part of a step.
            pipeline.executor.device.take_work();
        }

        let start = Instant::now();
        match task {
            Task::EncodeText => drop(pipeline.encode_text(Some(lora), input().text.tokens)?),
            Task::EncodeImage => drop(pipeline.encode(size, &zeros(size[0] * size[1] * 3))?),
            Task::Denoise => {
                drop(pipeline.denoise(&pipeline.executor.start(Some(lora)), &input())?)
            }
            Task::Decode => drop(pipeline.decode(size, &latents())?),
            Task::See | Task::Write => unreachable!("a pipeline has only a checkpoint's networks"),
            Task::Train => {
                let preserved = if self.preserves { pictures } else { 0 };
                let examples: Vec<_> =
                    (0..pictures + preserved).map(|_| Example::new(input(), latents())).collect();
                match &mut resident {
                    Some(resident) => {
                        resident.differentiate(&examples, 1.0)?;
                        resident.update(1, 1.0, &[(0..self.adapters.len(), 1e-4)])?;
                    }
                    None => drop(pipeline.differentiate(lora, &examples, 1.0, gradient)?),
                }
                // These come last, as the planner takes each stage's costs from the first pass.
                for _ in 0..preserved {
                    pipeline.denoise(&pipeline.executor.start(None), &input())?;
                }
            }
        }
        Ok(start.elapsed().as_secs_f64())
    }

    /// `shapes`, with every length of text that `task` may meet.
    pub fn with_texts(&self, task: Task, shapes: &[Shape]) -> Vec<Shape> {
        match task {
            Task::EncodeImage | Task::Decode => shapes.to_vec(),
            _ => Shape::with_texts(shapes, &self.checkpoint.architecture.shorter_texts()),
        }
    }

    pub fn model(&self, task: Task) -> &'a Model {
        let models = &self.checkpoint.models;
        match task {
            Task::EncodeText => &models.text,
            Task::EncodeImage => &models.encoder,
            Task::Train if self.adapters.text_start().is_some() => &models.joint,
            Task::Train | Task::Denoise => &models.denoiser,
            Task::Decode => &models.decoder,
            Task::See | Task::Write => {
                &self.scorer.expect("only a scorer has such a task").network.model
            }
        }
    }
}
