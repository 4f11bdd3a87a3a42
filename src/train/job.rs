//! A run's settings joined with its model and its pictures.

use std::collections::{BTreeMap, BTreeSet};

use super::gradient::LossScale;
use super::optimizer::{Optimizer, first_values};
use super::outputs::samples_folder;
use super::snapshot::Snapshot;
use super::state::State;
use super::targets;
use crate::config::{FlowOptions, Naming, TrainConfig, check_side};
use crate::data::{self, Buckets, Dataset};
use crate::error::{Error, Result};
use crate::event::{Event, Forecast};
use crate::layers::{Adapters, Part};
use crate::models::{Family, Role};
use crate::pipeline::{Placement, Request, Task, Workload};
use crate::weights::{Checkpoint, lora};

pub struct Job {
    pub config: TrainConfig,
    pub checkpoint: Checkpoint,
    pub dataset: Dataset,
    pub adapters: Adapters,
}

impl Job {
    /// Checks the settings, and reads the headers of the model and the pictures.
    pub fn open(config: &TrainConfig, report: &dyn Fn(Event)) -> Result<Self> {
        config.check()?;
        // A mistyped folder should not cost a download first.
        let listing = data::list(&config.data, &samples_folder(&config.out))?;
        let checkpoint = Checkpoint::open(&config.model, &config.model_options, report)?;
        let (resolution, factor) = (
            config.resolution.unwrap_or(checkpoint.architecture.resolution),
            checkpoint.architecture.granule(),
        );
        check_side("--resolution", resolution, factor)?;
        let dataset = Dataset::scan(listing, config, &Buckets::new(resolution, factor), report)?;
        Self::new(config.clone(), checkpoint, dataset)
    }

    pub fn new(config: TrainConfig, checkpoint: Checkpoint, dataset: Dataset) -> Result<Self> {
        let (options, family) = (&config.adapter, checkpoint.architecture.family);
        if config.flow != FlowOptions::default() && family != Family::Flux {
            return Err(Error::input(
                format!("--timesteps and --flow-shift are not for {}", family.name()),
                "leave them out: they are for FLUX",
            ));
        }
        let adapters = match &options.from {
            Some(path) => {
                let loaded = lora::read(path, &checkpoint)?;
                loaded.check_trainable(path)?;
                if options.text_learning_rate.is_some() && loaded.adapters.text_start().is_none() {
                    return Err(Error::file(
                        path,
                        "adapts no text encoder, so --text-lr has nothing to train",
                        "leave --text-lr out",
                    ));
                }
                loaded.adapters
            }
            None => targets::choose(&config, &checkpoint)?,
        };
        if options.naming == Naming::Diffusers
            && adapters.modules.iter().any(|module| module.choice.dora)
        {
            return Err(Error::input(
                "diffusers' naming has no place for a DoRA along the input axis",
                "leave --naming out",
            ));
        }
        Ok(Self { config, checkpoint, dataset, adapters })
    }

    /// The text encoders' peak rate, if they are trained.
    pub fn text_learning_rate(&self) -> Option<f32> {
        self.adapters.text_start().map(|_| {
            self.config.adapter.text_learning_rate.unwrap_or(self.config.learning_rate / 2.0)
        })
    }

    /// Whether a step takes anything from the text encoders that it does not compute itself.
    pub fn caches_text(&self) -> bool {
        self.adapters.text_start().is_none()
            || self.checkpoint.models.joint.inputs.contains(&Role::Context)
    }

    pub fn steps(&self) -> usize {
        self.config.steps(self.dataset.epoch_len())
    }

    pub fn resolution(&self) -> usize {
        self.config.resolution.unwrap_or(self.checkpoint.architecture.resolution)
    }

    /// Whether sample pictures are drawn after `step` steps.
    pub fn samples_at(&self, step: usize) -> bool {
        let due = step == 0
            || step == self.steps()
            || self.config.sample_every.is_some_and(|every| step.is_multiple_of(every));
        due && !self.config.sample_prompts.is_empty()
    }

    /// Whether an extra LoRA is saved after `step` steps.
    pub fn saves_at(&self, step: usize) -> bool {
        step < self.steps()
            && self.config.save_every.is_some_and(|every| step.is_multiple_of(every))
    }

    pub fn request<'a>(&'a self, report: &'a dyn Fn(Event)) -> Request<'a> {
        let (buckets, square) = (self.dataset.buckets(), vec![[self.resolution(); 2]]);
        let samples = !self.config.sample_prompts.is_empty();
        let tasks = [
            (self.caches_text() || samples).then(|| (Task::ReadText, square.clone())),
            Some((Task::Encode, buckets.clone())),
            Some((Task::Train, buckets)),
            samples.then(|| (Task::Denoise, square.clone())),
            samples.then_some((Task::Decode, square)),
        ];
        let workload = Workload {
            tasks: tasks.into_iter().flatten().collect(),
            batch: self.config.batch,
            held: self.held(),
            device_optimizer: true,
            ..Workload::new(&self.checkpoint, &self.adapters, &[], &[])
        };
        Request {
            fallback: self.config.fallback,
            ..Request::new(workload, &self.config.hardware, report)
        }
    }

    pub fn forecast(&self, request: &Request, placement: &Placement) -> Forecast {
        let batch = self.config.batch;
        let (pictures, buckets, steps) =
            (self.dataset.items.len(), self.dataset.buckets().len(), self.steps());
        let plural = |count: usize, noun: &str| {
            format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
        };
        let about = vec![
            format!(
                "Data: {} in {}, at {} px.",
                plural(pictures, "picture"),
                plural(buckets, "bucket"),
                self.resolution()
            ),
            format!(
                "Run: {} of batch {batch}, for {}.",
                plural(steps, "step"),
                self.describe_lora()
            ),
        ];
        placement.forecast(request, steps, about)
    }

    fn describe_lora(&self) -> String {
        let modules = &self.adapters.modules;
        let ranks: BTreeSet<_> = modules.iter().map(|module| module.choice.rank).collect();
        let ranks: Vec<_> = ranks.iter().map(usize::to_string).collect();
        let kind = if modules.iter().any(|module| module.choice.dora) { "DoRA" } else { "LoRA" };
        let in_text = modules.iter().filter(|module| module.part() != Part::Denoiser).count();
        let text = self
            .text_learning_rate()
            .map(|rate| format!(", {in_text} of them in the text encoder at a rate of {rate}"));
        let from = self
            .config
            .adapter
            .from
            .as_ref()
            .map(|path| format!(", going on from `{}`", path.display()));
        format!(
            "a {kind} of rank {} on {} layers{}{}",
            ranks.join(" or "),
            modules.len(),
            text.unwrap_or_default(),
            from.unwrap_or_default()
        )
    }

    /// The state before the first step.
    pub fn first_state(&self, settings: BTreeMap<String, String>) -> Result<State> {
        let values = match &self.config.adapter.from {
            Some(path) => lora::read(path, &self.checkpoint)?.values,
            None => {
                let mut values = first_values(&self.adapters, self.config.seed);
                for module in self.adapters.modules.iter().filter(|module| module.choice.dora) {
                    values[module.magnitudes.clone()]
                        .copy_from_slice(&self.checkpoint.column_norms(&module.layers[0]));
                }
                values
            }
        };
        Ok(State {
            settings,
            started: super::metadata::now(),
            scale: LossScale::default(),
            optimizer: Optimizer::new(values),
        })
    }

    /// Host memory outside tensors.
    fn held(&self) -> u64 {
        let optimizer = Snapshot::memory(self.adapters.len());
        // Decoding, flattening and scaling hold up to 16 bytes for each pixel of the largest picture.
        let picture = self
            .dataset
            .items
            .iter()
            .map(|item| 16 * item.size[0] * item.size[1])
            .max()
            .unwrap_or(0);
        let samples = 3 * self.resolution().pow(2) * self.config.sample_prompts.len();
        (optimizer + picture + samples) as u64
    }
}
