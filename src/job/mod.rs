//! A run's settings joined with its model and its pictures, and what follows from them before any
//! step is taken. A [`Job`] only holds these together, and hands out the part that a caller needs.

mod calendar;
mod class_pictures;
pub mod clock;
pub mod duration;
mod encodings;
pub mod examples;
pub mod fingerprint;
pub mod forecast;
pub mod framing;
pub mod full;
mod model_files;
mod picture_cache;
pub mod pictures;
pub mod preservation;
pub mod previews;
pub mod scoring;
pub mod state;
pub mod workload;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use self::calendar::{Calendar, Lengths, Shift};
use self::class_pictures::ClassPictures;
pub use self::encodings::Encodings;
pub use self::fingerprint::Fingerprint;
pub use self::model_files::ModelFiles;
use self::picture_cache::PictureCache;
use self::previews::Previews;
use crate::adapters::Adapters;
use crate::checkpoint::{Checkpoint, lora};
use crate::config::{FlowOptions, Pictures, TrainConfig, check_side};
use crate::data::{Dataset, Item, LeftOut, Listing, Loader, Reader};
use crate::diffusion::Objective;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::families;
use crate::families::Architecture;
use crate::files::run::RunFiles;
use crate::models::Role;
use crate::sample::Drawing;
use crate::sample::references::{self, Fitted};
use crate::train::optimizer::{Optimizer, tensor_shapes};
use crate::train::{PeakRates, targets};
use crate::vision::Dinov2;

pub struct Job {
    pub config: TrainConfig,
    pub checkpoint: Checkpoint,
    pub dataset: Dataset,
    /// What an item's `folder` counts among.
    pub folders: Vec<Pictures>,
    pub adapters: Adapters,
    /// How the LoRA that it goes on from was read.
    lora_notices: Vec<String>,
    pub files: RunFiles,
    pub shift: Shift,
    /// What the dataset was made from, and a hash of the files that those were read from. A worker
    /// has neither.
    pub found: Vec<Item>,
    pub sources: Option<String>,
    /// It watches nothing in a job that is only planned.
    pub model_files: ModelFiles,
    /// The model that scores its sample pictures, if that is asked for and could be had.
    pub scorer: Option<Dinov2>,
    epoch_len: usize,
    /// Those of each sample prompt. They are read once, so their files may change during the run.
    sample_references: Vec<Vec<Fitted>>,
}

impl Job {
    /// Checks the settings, and reads the headers of the model and the pictures.
    pub fn open(config: &TrainConfig, report: &dyn Fn(Event)) -> Result<Self> {
        Self::read(config, report, None)
    }

    /// The same, with all that it takes to tell this run from another: the pictures are hashed, and
    /// damaged ones left out. An error from `check_stop` ends that.
    pub fn open_verified(
        config: &TrainConfig,
        report: &dyn Fn(Event),
        check_stop: &dyn Fn() -> Result,
    ) -> Result<Self> {
        Self::read(config, report, Some(check_stop))
    }

    fn read(
        config: &TrainConfig,
        report: &dyn Fn(Event),
        verifying: Option<&dyn Fn() -> Result>,
    ) -> Result<Self> {
        config.check()?;
        // A mistyped folder should not cost a download first, nor a wrong setting the reading of
        // every picture.
        let mut listings = Listing::all(config)?;
        let checkpoint = Checkpoint::open(&config.model, &config.model_options, report)?;
        let mut job = Self::new(config.clone(), checkpoint, Dataset::default())?;
        let side_multiple = job.checkpoint.architecture.side_multiple();
        config
            .resolution
            .map(|side| check_side("--resolution", side, side_multiple))
            .transpose()?;
        job.checkpoint.prepare_to_train(config, report)?;
        job.previews().report_limits(report);
        let naming = lora::naming_doubt(
            &job.adapters,
            &job.checkpoint.architecture,
            job.config.adapter.naming,
        );
        job.lora_notices.iter().chain(&naming).for_each(|notice| report(Event::notice(notice)));
        job.peak_rates().doubts().into_iter().for_each(|doubt| report(Event::notice(doubt)));
        let left_out = LeftOut::new(report);
        let skip = |path: &Path, flaw: &str| left_out.add(path, flaw);
        let reader = Reader { config, report, skip: &skip };
        if verifying.is_some() {
            job.model_files = ModelFiles::of(&job.checkpoint)?;
            job.sources = Some(pictures::sources(config, &listings));
        }
        let lines = job.checkpoint.architecture.family().caption_lines;
        let takes_references = job.checkpoint.architecture.networks.takes_references();
        listings.iter_mut().for_each(|listing| listing.ignores_references = !takes_references);
        let mut items = reader.scan(listings, job.resolution(), side_multiple, lines)?;
        if let Some(check_stop) = verifying {
            let cache = PictureCache::open(&job.checkpoint)?;
            items = reader.verify(items, |item| cache.knows(item), check_stop)?;
            job.found = items.clone();
        }
        job.make_dataset(items, &reader)?;
        drop(left_out);
        framing::warn(&job.dataset, &job.folders, report);
        job.scorer = scoring::open_model(config, report)?;
        scoring::report_limits(&job, report);
        Ok(job)
    }

    /// Trains on `items` in place of what was found. Any class pictures stay as they are.
    pub fn replace_pictures(&mut self, items: Vec<Item>) -> Result {
        let config = self.config.clone();
        let earlier = self.dataset.items.clone();
        self.found = items.clone();
        self.make_dataset(items, &Reader { config: &config, report: &|_| (), skip: &|_, _| () })?;
        let class = self.class_pictures();
        let drawn = earlier.iter().filter(|item| class.is_class(item));
        let mut items = Vec::clone(&self.dataset.items);
        for (item, drawn) in items.iter_mut().filter(|item| class.is_class(item)).zip(drawn) {
            *item = Item { repeats: item.repeats, ..drawn.clone() };
        }
        self.dataset.items = items.into();
        Ok(())
    }

    fn make_dataset(&mut self, mut items: Vec<Item>, reader: &Reader) -> Result {
        self.class_pictures().add_to(&mut items);
        Dataset::new(items, reader).map(|dataset| self.take_dataset(dataset))
    }

    pub fn take_dataset(&mut self, dataset: Dataset) {
        self.epoch_len = dataset.epoch_len();
        self.dataset = dataset;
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
        let folders = config.all_pictures();
        if folders.iter().any(|folder| !folder.references.is_empty()) {
            references::check_taken(architecture, "--references")?;
        }

        let options = &config.adapter;
        let mut lora_notices = Vec::new();
        let adapters = match &options.from {
            Some(path) => {
                let loaded = state::trained::read_lora(path, &checkpoint)?;
                loaded.check_trainable(path, &checkpoint.architecture)?;
                if options.text_learning_rate.is_some() && loaded.adapters.text_start().is_none() {
                    return Err(Error::file(
                        path,
                        "adapts no text encoder, so --text-lr has nothing to train",
                        "leave --text-lr out, or with kohya's config add --network_train_unet_only",
                    ));
                }
                lora_notices = loaded.notices;
                lora_notices.extend(options.overruled());
                targets::for_training(loaded.adapters, &config, &checkpoint)?
            }
            None if config.full => targets::whole(&config, &checkpoint)?,
            None => targets::choose(&config, &checkpoint)?,
        };
        let epoch_len = dataset.epoch_len();
        let mut job = Self {
            files: RunFiles::of(&config.out),
            shift: Shift::default(),
            found: Vec::new(),
            sources: None,
            model_files: ModelFiles::default(),
            scorer: None,
            config,
            checkpoint,
            dataset,
            folders,
            adapters,
            lora_notices,
            epoch_len,
            sample_references: Vec::new(),
        };
        job.adapters.check(&job.config.adapter)?;
        job.peak_rates().check()?;
        job.sample_references = job.previews().read_references()?;
        Ok(job)
    }

    /// Whether a step takes anything from the text encoders that it does not compute itself.
    pub fn caches_text(&self) -> bool {
        self.adapters.text_start().is_none()
            || self.checkpoint.models.joint.inputs.contains(&Role::Context)
    }

    /// Whether its result and its saves are folders.
    pub fn saves_folders(&self) -> bool {
        self.config.full && self.checkpoint.path.is_dir()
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
            shift: self.shift,
        }
    }

    pub fn peak_rates(&self) -> PeakRates<'_> {
        PeakRates { config: &self.config, adapters: &self.adapters }
    }

    pub fn loader(&self) -> Loader<'_> {
        Loader::new(&self.config, &self.dataset, &self.folders, self.shift.in_epochs)
    }

    pub fn previews(&self) -> Previews<'_> {
        Previews {
            config: &self.config,
            architecture: &self.checkpoint.architecture,
            resolution: self.resolution(),
            files: &self.files,
            references: &self.sample_references,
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

    pub fn resolution(&self) -> usize {
        resolution(&self.config, &self.checkpoint.architecture)
    }

    /// The width and the height that the run is set to: those of its largest folder, or its square's.
    pub fn sides(&self) -> [usize; 2] {
        let side = self.resolution();
        let of_folders = self.folders.iter().map(|folder| folder.resolution.unwrap_or([side; 2]));
        of_folders.max_by_key(|[width, height]| width * height).unwrap_or([side; 2])
    }

    /// The bytes of the run's state.
    pub fn state_bytes(&self) -> usize {
        4 * Optimizer::lengths(&self.config.optimizer, &tensor_shapes(&self.adapters))
            .iter()
            .sum::<usize>()
    }
}

/// The side of a run's square: as it is set, or the largest of its folders', or the model's.
pub fn resolution(config: &TrainConfig, architecture: &Architecture) -> usize {
    let side_multiple = architecture.side_multiple();
    let side = |folder: &Pictures| {
        folder.resolution.map_or(architecture.resolution, |[width, height]| {
            (width * height).isqrt() / side_multiple * side_multiple
        })
    };
    let of_folders = config.all_pictures().iter().map(side).max();
    config.resolution.or(of_folders).unwrap_or(architecture.resolution)
}
