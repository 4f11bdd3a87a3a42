//! A run's settings joined with its model and its pictures, and what follows from them before any
//! step is taken. A [`Job`] only holds these together, and hands out the part that a caller needs.

mod calendar;
mod class_pictures;
pub mod duration;
mod encodings;
pub mod examples;
pub mod fingerprint;
pub mod forecast;
pub mod full;
mod previews;
pub mod workload;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use self::calendar::Calendar;
use self::class_pictures::ClassPictures;
pub use self::encodings::{Encodings, PictureCache};
pub use self::fingerprint::Fingerprint;
use self::previews::Previews;
use crate::adapters::Adapters;
use crate::checkpoint::{Checkpoint, lora};
use crate::config::{FlowOptions, OptimizerKind, Pictures, TrainConfig, check_side};
use crate::data::{Dataset, Item, Listing, Loader, Reader};
use crate::diffusion::Objective;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::families;
use crate::models::Role;
use crate::sample::Drawing;
use crate::train::optimizer::{Optimizer, tensor_shapes};
use crate::train::{PeakRates, targets};

pub struct Job {
    pub config: TrainConfig,
    pub checkpoint: Checkpoint,
    pub dataset: Dataset,
    /// What an item's `folder` counts among.
    pub folders: Vec<Pictures>,
    pub adapters: Adapters,
    epoch_len: usize,
}

impl Job {
    /// Checks the settings, and reads the headers of the model and the pictures.
    pub fn open(config: &TrainConfig, report: &dyn Fn(Event)) -> Result<Self> {
        Self::open_sifted(config, report, |_, _, items| Ok(items))
    }

    /// The same, with the pictures that `sift` leaves.
    pub fn open_sifted(
        config: &TrainConfig,
        report: &dyn Fn(Event),
        sift: impl FnOnce(&Checkpoint, &Reader, Vec<Item>) -> Result<Vec<Item>>,
    ) -> Result<Self> {
        config.check()?;
        // A mistyped folder should not cost a download first, nor a wrong setting the reading of
        // every picture.
        let listings = Listing::all(config)?;
        let checkpoint = Checkpoint::open(&config.model, &config.model_options, report)?;
        let job = Self::new(config.clone(), checkpoint, Dataset::default())?;
        let side_multiple = job.checkpoint.architecture.side_multiple();
        config
            .resolution
            .map(|side| check_side("--resolution", side, side_multiple))
            .transpose()?;
        job.previews().report_limits(report);
        if config.optimizer.kind == OptimizerKind::Prodigy && config.learning_rate < 0.1 {
            report(Event::notice("Prodigy finds its own step, and is meant to have a rate near 1"));
        }
        let skip = |path: &Path, flaw: &str| {
            report(Event::notice(format!("leaving out `{}`, which {flaw}", path.display())))
        };
        let reader = Reader { config, report, skip: &skip };
        let items = reader.scan(listings, job.resolution(), side_multiple)?;
        let mut items = sift(&job.checkpoint, &reader, items)?;
        job.class_pictures().add_to(&mut items);
        let dataset = Dataset::new(items, &reader)?;
        Ok(Self { epoch_len: dataset.epoch_len(), dataset, ..job })
    }

    pub fn new(
        mut config: TrainConfig,
        mut checkpoint: Checkpoint,
        dataset: Dataset,
    ) -> Result<Self> {
        if config.is_depth() {
            checkpoint.turn_to_depth()?;
            config.loss.anneal_by_default();
        } else if checkpoint.architecture.is_depth() {
            return Err(Error::file(
                &checkpoint.path,
                "is a depth model",
                "add --depth with the pictures' depth maps",
            ));
        }
        let architecture = &checkpoint.architecture;
        let name = architecture.preset.name;
        let is_flow = architecture.family().is_flow;
        if config.flow != FlowOptions::default() && !is_flow {
            return Err(Error::input(
                format!("--timesteps and --flow-shift are not for {name}"),
                format!(
                    "leave them out: they are for {}",
                    families::names(|family| family.is_flow)
                ),
            ));
        }
        let is_velocity = architecture.schedule.objective == Objective::Velocity;
        config.loss.check_for(name, is_flow, is_velocity, architecture.is_classifier_free())?;

        let options = &config.adapter;
        let adapters = match &options.from {
            Some(path) => {
                let loaded = lora::read(path, &checkpoint)?;
                loaded.check_trainable(path, &checkpoint.architecture)?;
                if options.text_learning_rate.is_some() && loaded.adapters.text_start().is_none() {
                    return Err(Error::file(
                        path,
                        "adapts no text encoder, so --text-lr has nothing to train",
                        "leave --text-lr out, or with kohya's config add --network_train_unet_only",
                    ));
                }
                loaded.adapters
            }
            None if config.full => targets::whole(&config, &checkpoint)?,
            None => targets::choose(&config, &checkpoint)?,
        };
        let folders = config.all_pictures();
        let epoch_len = dataset.epoch_len();
        let job = Self { config, checkpoint, dataset, folders, adapters, epoch_len };
        job.adapters.kind().check(&job.config.adapter)?;
        job.peak_rates().check()?;
        Ok(job)
    }

    /// Whether a step takes anything from the text encoders that it does not compute itself.
    pub fn caches_text(&self) -> bool {
        self.adapters.text_start().is_none()
            || self.checkpoint.models.joint.inputs.contains(&Role::Context)
    }

    /// The optimizer steps in the whole run.
    pub fn steps(&self) -> usize {
        self.calendar().steps()
    }

    pub fn calendar(&self) -> Calendar<'_> {
        Calendar {
            config: &self.config,
            epoch_len: self.epoch_len,
            holds_out: !self.dataset.held_out.is_empty(),
        }
    }

    pub fn peak_rates(&self) -> PeakRates<'_> {
        PeakRates { config: &self.config, adapters: &self.adapters }
    }

    pub fn loader(&self) -> Loader<'_> {
        Loader::new(&self.config, &self.dataset, &self.folders)
    }

    pub fn previews(&self) -> Previews<'_> {
        Previews {
            config: &self.config,
            architecture: &self.checkpoint.architecture,
            resolution: self.resolution(),
        }
    }

    pub fn class_pictures(&self) -> ClassPictures<'_> {
        ClassPictures {
            config: &self.config,
            checkpoint: &self.checkpoint,
            resolution: self.resolution(),
            folder: self.folders.len().saturating_sub(1),
        }
    }

    /// Each class picture that is still to be drawn.
    pub fn missing_class_pictures(&self) -> Vec<(PathBuf, Drawing)> {
        self.class_pictures().missing(&self.dataset.items)
    }

    /// Hashes the class pictures, once all are drawn.
    pub fn read_class_pictures(&mut self, report: &dyn Fn(Event)) -> Result {
        let Some(options) = self.config.class_folder() else { return Ok(()) };
        let last = self.folders.len() - 1;
        let items =
            Arc::make_mut(&mut self.dataset.items).iter_mut().filter(|item| item.folder == last);
        class_pictures::read(&options.folder, items, report)
    }

    /// The side of the run's square: as it is set, or the largest of its folders', or the model's.
    pub fn resolution(&self) -> usize {
        let default = self.checkpoint.architecture.resolution;
        let side_multiple = self.checkpoint.architecture.side_multiple();
        let side = |folder: &Pictures| {
            folder.resolution.map_or(default, |[width, height]| {
                (width * height).isqrt() / side_multiple * side_multiple
            })
        };
        self.config.resolution.or(self.folders.iter().map(side).max()).unwrap_or(default)
    }

    /// The bytes of the run's state.
    pub fn state_bytes(&self) -> usize {
        4 * Optimizer::lengths(&self.config.optimizer, &tensor_shapes(&self.adapters))
            .iter()
            .sum::<usize>()
    }
}
