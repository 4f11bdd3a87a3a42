//! A run's settings joined with its model and its pictures.

use std::collections::BTreeMap;

use super::gradient::LossScale;
use super::optimizer::Optimizer;
use super::outputs::samples_folder;
use super::state::State;
use crate::config::{TrainConfig, check_side};
use crate::data::{self, Buckets, Dataset};
use crate::error::Result;
use crate::event::{Event, Forecast};
use crate::layers::Adapters;
use crate::models::UnetConfig;
use crate::pipeline::{Placement, Request, Task, Workload};
use crate::weights::Checkpoint;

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
        let checkpoint = Checkpoint::open(&config.model, report)?;
        let (resolution, factor) = (
            config.resolution.unwrap_or(checkpoint.architecture.resolution),
            checkpoint.architecture.vae.factor(),
        );
        check_side("--resolution", resolution, factor)?;
        let dataset = Dataset::scan(listing, config, &Buckets::new(resolution, factor), report)?;
        Ok(Self::new(config.clone(), checkpoint, dataset))
    }

    pub fn new(config: TrainConfig, checkpoint: Checkpoint, dataset: Dataset) -> Self {
        let adapters = UnetConfig::adapters(&checkpoint.models.unet, config.rank, config.alpha());
        Self { config, checkpoint, dataset, adapters }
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
        let mut tasks = vec![
            (Task::ReadText, square.clone()),
            (Task::Encode, buckets.clone()),
            (Task::Train, buckets),
        ];
        if !self.config.sample_prompts.is_empty() {
            tasks.extend([(Task::Denoise, square.clone()), (Task::Decode, square)]);
        }
        let workload = Workload {
            checkpoint: &self.checkpoint,
            tasks,
            batch: self.config.batch,
            unet_adapters: &self.adapters,
            text_adapters: None,
            held: self.held(),
        };
        Request {
            fallback: self.config.fallback,
            ..Request::new(workload, &self.config.hardware, report)
        }
    }

    pub fn forecast(&self, request: &Request, placement: &Placement) -> Forecast {
        let TrainConfig { batch, rank, .. } = self.config;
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
                "Run: {} of batch {batch}, for a LoRA of rank {rank} on {} layers.",
                plural(steps, "step"),
                self.adapters.modules.len()
            ),
        ];
        placement.forecast(request, steps, about)
    }

    /// The state before the first step.
    pub fn first_state(&self) -> State {
        let mut pictures = blake3::Hasher::new();
        for item in &self.dataset.items {
            pictures.update(&item.digest).update(
                format!("{} {} {}", item.repeats, item.caption.len(), item.caption).as_bytes(),
            );
        }
        let model = self
            .checkpoint
            .models
            .all()
            .map(|model| self.checkpoint.digest(model, 4096).to_hex()[..16].to_owned());
        // All that decides what a run learns, but for its length.
        let settings = [
            ("the model", model.concat()),
            ("the pictures or captions", pictures.finalize().to_string()),
            ("--resolution", self.resolution().to_string()),
            ("--batch", self.config.batch.to_string()),
            ("--rank", self.config.rank.to_string()),
            ("--alpha", self.config.alpha().to_string()),
            ("--lr", self.config.learning_rate.to_string()),
            ("--seed", self.config.seed.to_string()),
        ];
        State {
            settings: BTreeMap::from(settings.map(|(name, value)| (name.to_owned(), value))),
            started: super::metadata::now(),
            scale: LossScale::default(),
            optimizer: Optimizer::new(&self.adapters, self.config.seed),
        }
    }

    /// Host memory outside tensors.
    fn held(&self) -> u64 {
        // The worker has the LoRA, its gradient and two moments. While a state travels, there are
        // two copies of it in the worker and three in the supervisor, of three numbers a weight.
        let optimizer = 4 * (4 + 5 * 3) * self.adapters.len();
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
