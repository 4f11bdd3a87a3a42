//! A run's settings joined with its model and its pictures.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use super::optimizer::{Optimizer, first_values, recipe, tensor_shapes};
use super::snapshot::Snapshot;
use super::state::State;
use super::{examples, rate, targets};
use crate::config::{FlowOptions, Naming, OptimizerKind, Pictures, TrainConfig, check_side, word};
use crate::data::{Dataset, Item, Listing, Reader};
use crate::error::{Error, Result};
use crate::event::{Event, Forecast};
use crate::layers::{Adapters, Part};
use crate::models::{Family, Objective, Role};
use crate::pipeline::{Lists, Placement, Request, Task, Workload};
use crate::weights::{Checkpoint, lora};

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
        let granule = job.checkpoint.architecture.granule();
        config.resolution.map(|side| check_side("--resolution", side, granule)).transpose()?;
        job.report_prompts(report);
        if config.optimizer.kind == OptimizerKind::Prodigy && config.learning_rate < 0.1 {
            report(Event::notice("Prodigy finds its own step, and is meant to have a rate near 1"));
        }
        let skip = |path: &Path, flaw: &str| {
            report(Event::notice(format!("leaving out `{}`, which {flaw}", path.display())))
        };
        let reader = Reader { config, report, skip: &skip };
        let items = reader.scan(listings, job.resolution(), granule)?;
        let mut items = sift(&job.checkpoint, &reader, items)?;
        job.add_class_pictures(&mut items);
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
        let (options, family) = (&config.adapter, checkpoint.architecture.family);
        if config.flow != FlowOptions::default() && family != Family::Flux {
            return Err(Error::input(
                format!("--timesteps and --flow-shift are not for {}", family.name()),
                "leave them out: they are for FLUX",
            ));
        }
        let is_velocity = checkpoint.architecture.schedule.objective == Objective::Velocity;
        config.loss.check_for(family.name(), family == Family::Flux, is_velocity)?;
        let adapters = match &options.from {
            Some(path) => {
                let loaded = lora::read(path, &checkpoint)?;
                loaded.check_trainable(path)?;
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
        let (folders, epoch_len) = (config.all_pictures(), dataset.epoch_len());
        let job = Self { config, checkpoint, dataset, folders, adapters, epoch_len };
        job.check_adapters().map(|()| job)
    }

    fn check_adapters(&self) -> Result {
        let (options, rates) = (&self.config.adapter, self.peak_rates());
        let is_dora = self.adapters.modules.iter().any(|module| module.choice.dora);
        let has_second = self.adapters.start_of(|part| part == Part::Clip(1)).is_some();
        let conflicts = [
            (
                is_dora && options.naming == Naming::Diffusers,
                "diffusers' naming has no place for a DoRA along the input axis",
                "leave --naming out",
            ),
            (
                is_dora && options.dropouts() != [0.0; 3],
                "a DoRA has no dropout",
                "leave one of them out",
            ),
            (
                options.second_text_learning_rate.is_some() && !has_second,
                "no second text encoder is trained, so it has no rate",
                "give one rate",
            ),
            (
                self.config.optimizer.kind == OptimizerKind::Prodigy
                    && rates.iter().any(|(_, rate)| *rate != rates[0].1),
                "Prodigy has one step size, so its rates cannot differ",
                "give --lr and --text-lr the same",
            ),
        ];
        match conflicts.into_iter().find(|(holds, ..)| *holds) {
            Some((_, message, remedy)) => Err(Error::input(message, remedy)),
            None => Ok(()),
        }
    }

    /// The text encoders' peak rate, if they are trained.
    pub fn text_learning_rate(&self) -> Option<f32> {
        let (config, own) = (&self.config, &self.config.adapter);
        let share = if config.optimizer.kind == OptimizerKind::Prodigy || own.text_only {
            1.0
        } else {
            0.5
        };
        self.adapters
            .text_start()
            .map(|_| own.text_learning_rate.unwrap_or(share * config.learning_rate))
    }

    /// The rate of each part of the flat list at `step`. There is at least one.
    pub fn rates(&self, step: usize) -> Vec<(Range<usize>, f32)> {
        let share =
            rate::share(&self.config.schedule, self.config.learning_rate, step, self.steps());
        self.peak_rates().into_iter().map(|(range, peak)| (range, peak * share)).collect()
    }

    fn peak_rates(&self) -> Vec<(Range<usize>, f32)> {
        let (len, first) = (self.adapters.len(), self.text_learning_rate().unwrap_or(0.0));
        let [text, second] =
            [self.adapters.text_start(), self.adapters.start_of(|part| part == Part::Clip(1))]
                .map(|start| start.unwrap_or(len));
        let second_rate = self.config.adapter.second_text_learning_rate.unwrap_or(first);
        let parts = [
            (0..text, self.config.learning_rate),
            (text..second, first),
            (second..len, second_rate),
        ];
        parts.into_iter().filter(|(range, _)| !range.is_empty()).collect()
    }

    /// Whether a step takes anything from the text encoders that it does not compute itself.
    pub fn caches_text(&self) -> bool {
        self.adapters.text_start().is_none()
            || self.checkpoint.models.joint.inputs.contains(&Role::Context)
    }

    pub fn steps(&self) -> usize {
        self.config.steps(self.epoch_len)
    }

    pub fn epoch_steps(&self) -> usize {
        self.epoch_len.div_ceil(self.config.batch)
    }

    /// The side of the run's square: as it is set, or the largest of its folders', or the model's.
    pub fn resolution(&self) -> usize {
        let (usual, granule) =
            (self.checkpoint.architecture.resolution, self.checkpoint.architecture.granule());
        let side = |own: &Pictures| {
            own.resolution
                .map_or(usual, |[width, height]| (width * height).isqrt() / granule * granule)
        };
        self.config.resolution.or(self.folders.iter().map(side).max()).unwrap_or(usual)
    }

    /// The steps from one time to the next, for something that is due by steps or by epochs.
    fn periods(&self, steps: Option<usize>, epochs: Option<usize>) -> [Option<usize>; 2] {
        [steps, epochs.map(|epochs| epochs * self.epoch_steps())]
    }

    /// Those of the saves.
    pub fn save_periods(&self) -> [Option<usize>; 2] {
        self.periods(self.config.save_every, self.config.saving.every_epochs)
    }

    /// Whether sample pictures are drawn after `step` steps.
    pub fn samples_at(&self, step: usize) -> bool {
        let (config, own) = (&self.config, &self.config.samples);
        let periods = self.periods(config.sample_every, own.every_epochs);
        let is_due = if step == 0 {
            !own.skip_first
        } else {
            step == self.steps() || divides(periods, step)
        };
        is_due && !(config.sample_prompts.is_empty() && own.prompts.is_empty())
    }

    /// Whether the held-out pictures are measured then.
    pub fn measures_at(&self, step: usize) -> bool {
        let own = &self.config.held_out;
        let usual = own.every_epochs.is_none().then(|| self.steps().div_ceil(10));
        let is_due = step == self.steps()
            || divides(self.periods(own.every.or(usual), own.every_epochs), step);
        is_due && !self.dataset.held_out.is_empty()
    }

    /// Whether an extra LoRA is saved then.
    pub fn saves_at(&self, step: usize) -> bool {
        step < self.steps() && divides(self.save_periods(), step)
    }

    pub fn request<'a>(&'a self, report: &'a dyn Fn(Event)) -> Request<'a> {
        let mut drawn: BTreeSet<_> =
            self.drawings().iter().map(|(drawing, _)| drawing.size).collect();
        drawn.extend(self.missing_class_pictures().iter().map(|(_, drawing)| drawing.size));
        let (drawn, measured) = (Vec::from_iter(drawn), Dataset::buckets(&*self.dataset.held_out));
        let reads_text = self.caches_text() || !drawn.is_empty() || !measured.is_empty();
        let tasks = [
            (Task::ReadText, Vec::from_iter(reads_text.then_some([self.resolution(); 2]))),
            (Task::Encode, Dataset::buckets(self.dataset.all())),
            (Task::Train, Dataset::buckets(&*self.dataset.items)),
            (Task::Denoise, [&drawn[..], &measured].concat()),
            (Task::Decode, drawn),
        ];
        let workload = Workload {
            tasks: tasks.into_iter().filter(|(_, sizes)| !sizes.is_empty()).collect(),
            batch: self.config.batch,
            held: self.held(),
            lists: if self.config.full { self.full_memory().0 } else { Lists::default() },
            device_optimizer: (self.config.optimizer.runs_on_gpus() && !self.config.full)
                .then(|| recipe(&self.config.optimizer, &self.adapters)),
            ..Workload::new(&self.checkpoint, &self.adapters, &[], &[])
        };
        Request {
            fallback: self.config.fallback,
            ..Request::new(workload, &self.config.hardware, report)
        }
    }

    pub fn forecast(&self, request: &Request, placement: &Placement) -> Forecast {
        let (config, Dataset { items, held_out }) = (&self.config, &self.dataset);
        let plural = |count: usize, noun: &str| {
            format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
        };
        let aside = |count: usize, what: &str| {
            if count == 0 { String::new() } else { format!("; {count} {what}") }
        };
        let prior = items.iter().filter(|item| self.folders[item.folder].regularization).count();
        let resolution = |own: &Pictures| match own.resolution.unwrap_or([self.resolution(); 2]) {
            [width, height] if width == height => width.to_string(),
            [width, height] => format!("{width}x{height}"),
        };
        let resolutions: BTreeSet<_> = self.folders.iter().map(resolution).collect();
        let accumulated = config.accumulated.map(|times| {
            format!(" (the config's {} times {times} accumulated)", config.batch / times)
        });
        let mut about = vec![
            format!(
                "Data: {} in {}, at {} px{}{}.",
                plural(items.len(), "picture"),
                plural(Dataset::buckets(&**items).len(), "bucket"),
                Vec::from_iter(resolutions).join(" and "),
                aside(prior, "of them for regularization"),
                aside(held_out.len(), "more held out"),
            ),
            format!(
                "Run: {} of batch {}{}, with {} at a rate of {}, for {}.",
                plural(self.steps(), "step"),
                config.batch,
                accumulated.unwrap_or_default(),
                word(config.optimizer.kind),
                config.learning_rate,
                if config.full { self.describe_whole() } else { self.describe_lora() }
            ),
        ];
        let missing = self.missing_class_pictures().len();
        about.extend(
            (missing > 0)
                .then(|| format!("First the model draws {}.", plural(missing, "class picture"))),
        );
        let mut forecast = placement.forecast(request, self.steps(), about);
        if let Some([step, whole]) = self.estimate(&request.workload, placement) {
            forecast.seconds = Some(whole);
            forecast.description.push(format!(
                "At the speeds that the self-check measured, a step takes about {step:.2} s and the run about {:.2} hours ({}).",
                whole / 3600.0,
                indicatif::HumanDuration(std::time::Duration::from_secs_f64(whole))
            ));
        }
        forecast
    }

    fn describe_whole(&self) -> String {
        let (all, millions) = (self.adapters.len(), |count: usize| count as f64 / 1e6);
        let text =
            self.adapters.text_start().zip(self.text_learning_rate()).map(|(start, rate)| {
                format!(
                    ", {:.1} million of them in the text encoder at a rate of {rate}",
                    millions(all - start)
                )
            });
        let narrow = if self.config.optimizer.bf16_weights { " in bf16" } else { "" };
        format!("{:.1} million weights{narrow}{}", millions(all), text.unwrap_or_default())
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

    /// The state before the first step, or for a full fine-tune its outline.
    pub fn first_state(&self, settings: BTreeMap<String, String>) -> Result<State> {
        let outline = State { settings, started: super::metadata::now(), ..State::default() };
        if self.config.full {
            return Ok(outline);
        }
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
        let optimizer =
            Optimizer::new(values, &self.config.optimizer, &tensor_shapes(&self.adapters));
        Ok(State { optimizer, ..outline })
    }

    /// The bytes of the run's state.
    pub fn state_bytes(&self) -> usize {
        4 * Optimizer::lengths(&self.config.optimizer, &tensor_shapes(&self.adapters))
            .iter()
            .sum::<usize>()
    }

    /// Host memory outside tensors.
    fn held(&self) -> u64 {
        let (architecture, all) = (&self.checkpoint.architecture, || self.dataset.all());
        let stored = self.config.saving.lora_precision().dtype();
        let states = match self.config.full {
            true => self.full_memory().1,
            false => Snapshot::memory(self.state_bytes(), self.adapters.len(), stored),
        };
        // Decoding, flattening and scaling hold up to 16 bytes for each pixel of the largest picture.
        let picture = all().map(|item| 16 * item.size[0] * item.size[1]).max().unwrap_or(0);
        // Both processes have the list, and the worker an order and what is still to encode.
        let list: usize = all()
            .map(|item| 3 * (size_of::<Item>() + item.path.as_os_str().len() + item.caption.len()))
            .sum();
        let samples: usize =
            self.drawings().iter().map(|(drawing, _)| 3 * drawing.size[0] * drawing.size[1]).sum();
        let measured = self.dataset.held_out.iter().take(examples::HELD);
        let text = architecture.text.context().iter().product::<usize>();
        let measured: usize =
            measured.map(|item| 5 * (text + architecture.latents(item.bucket))).sum();
        (states + picture + list + 32 * self.epoch_len + samples + self.class_memory() + measured)
            as u64
    }
}

fn divides(periods: [Option<usize>; 2], step: usize) -> bool {
    periods.into_iter().flatten().any(|period| step.is_multiple_of(period))
}
