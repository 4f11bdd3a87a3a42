//! What a journal says of its run. It reads on from where it left off.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::Value;

use super::{Mark, Order, VERSION};
use crate::config::TrainConfig;
use crate::containers::TensorFile;
use crate::error::Error;
use crate::event::{Event, Forecast, Outcome, Unit};
use crate::files;
use crate::size::describe;

const LONGEST_LINE: u64 = 16 << 20;
/// The time left follows the speed of so many steps.
const RECENT_STEPS: usize = 50;

#[derive(Default)]
pub struct History {
    pub path: PathBuf,
    /// The bytes that have been read, which are whole lines.
    pub read: u64,
    /// The first line, which tells this file from one that took its place.
    head: Vec<u8>,
    pub order: Option<Order>,
    /// When it was last queued, or begun without being queued.
    pub time: u64,
    /// Its output is beside the journal, wherever that has been moved to.
    pub config: Option<TrainConfig>,
    pub phase: Phase,
    /// Why the journal cannot be used.
    pub flaw: Option<Error>,
    /// How often the run has begun.
    pub attempt: usize,
    /// Whether it has been planned, and has stepped, since it was last ordered.
    pub has_plan: bool,
    has_stepped: bool,
    pub plan: Option<Forecast>,
    pub task: Option<Task>,
    pub outcome: Option<Outcome>,
    steps: Vec<Step>,
    /// Each of these ends in the attempt that it is from.
    pub held_out: BTreeMap<usize, (f32, usize)>,
    /// By step and by the prompt's number, the file's name.
    pub samples: BTreeMap<(usize, usize), (String, usize)>,
    /// By the file's name, its step.
    pub saves: BTreeMap<String, (usize, usize)>,
    pub notes: Vec<Note>,
}

#[derive(Default)]
pub enum Phase {
    #[default]
    Queued,
    Began,
    Ended(Option<Error>),
}

struct Step {
    step: usize,
    loss: f32,
    seconds: f32,
}

#[derive(Clone, Serialize)]
pub struct Task {
    name: String,
    done: u64,
    total: u64,
    unit: Unit,
}

/// Something that happened after `step` steps.
#[derive(Clone, Serialize)]
pub struct Note {
    pub step: usize,
    pub text: String,
    #[serde(skip)]
    attempt: usize,
}

/// The losses of some steps in a row, the last of which is `step`.
#[derive(Serialize)]
pub struct Point {
    pub step: usize,
    pub mean: f32,
    pub least: f32,
    pub most: f32,
}

impl History {
    pub fn new(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }

    pub fn catch_up(&mut self) {
        if let Err(error) = self.read_on() {
            *self = Self {
                flaw: Some(Error::reading(&self.path, &error)),
                ..Self::new(self.path.clone())
            };
        }
    }

    fn read_on(&mut self) -> io::Result<()> {
        let len = self.path.metadata()?.len();
        if len == self.read {
            return Ok(());
        }
        let mut file = BufReader::new(File::open(&self.path)?);
        let mut line = Vec::new();
        file.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)?;
        if len < self.read || line != self.head {
            *self = Self { head: line.clone(), ..Self::new(self.path.clone()) };
        }
        file.seek(SeekFrom::Start(self.read))?;
        loop {
            line.clear();
            let len = file.by_ref().take(LONGEST_LINE).read_until(b'\n', &mut line)? as u64;
            // The rest is still being written.
            if !line.ends_with(b"\n") && len < LONGEST_LINE {
                return Ok(());
            }
            self.read += len;
            self.take(&line);
        }
    }

    fn take(&mut self, line: &[u8]) {
        if let Ok(event) = serde_json::from_slice(line) {
            return self.follow(event);
        }
        let Ok(value) = serde_json::from_slice::<Value>(line) else {
            let text = "a line of the journal is damaged, and is passed over";
            if self.notes.last().is_none_or(|last| last.text != text) {
                self.note(text.into());
            }
            return;
        };
        if value["lorakiln_journal_version"].as_u64().is_some_and(|version| version > VERSION) {
            self.flaw = Some(Error::file(
                &self.path,
                "was written by a newer lorakiln",
                "use that version",
            ));
            return;
        }
        match serde_json::from_value(value) {
            Ok(Mark::Queued(order)) => self.begin(order, Phase::Queued),
            Ok(Mark::Began(order)) => {
                self.attempt += 1;
                self.begin(order, Phase::Began);
            }
            Ok(Mark::Ended { error }) => (self.phase, self.task) = (Phase::Ended(error), None),
            // Later releases may add events.
            Err(_) => {}
        }
    }

    fn begin(&mut self, order: Order, phase: Phase) {
        if self.order.is_none() || !matches!(self.phase, Phase::Queued) {
            self.time = order.time;
        }
        let config = order.read().map(|config| TrainConfig {
            out: self.path.with_file_name(config.out.file_name().unwrap_or_default()),
            ..config
        });
        self.flaw = config.as_ref().err().map(|error| {
            let cause = format!("holds a config that cannot be read: {error}");
            Error::file(&self.path, cause, "delete it, and run the command again")
        });
        self.config = config.ok();
        self.order = Some(order);
        self.phase = phase;
        self.has_plan = false;
        self.has_stepped = false;
        self.task = None;
        self.outcome = None;
    }

    fn follow(&mut self, event: Event) {
        match event {
            Event::Plan(plan) => {
                if self.has_plan {
                    let peak = if plan.vram_bytes > 0 { plan.vram_bytes } else { plan.ram_bytes };
                    self.note(format!(
                        "the run goes on with a new plan, on {} in {}",
                        plan.device,
                        describe(peak)
                    ));
                }
                self.plan = Some(plan);
                self.has_plan = true;
            }
            Event::Notice { message } => self.note(message),
            Event::Progress { task, done, total, unit } => {
                self.task = (done != total).then_some(Task { name: task, done, total, unit });
            }
            Event::Step { step, loss, seconds, .. } => {
                if !self.has_stepped {
                    self.forget_from(step);
                }
                self.has_stepped = true;
                self.task = None;
                self.steps.push(Step { step, loss, seconds: seconds as f32 });
            }
            Event::HeldOut { step, loss } => _ = self.held_out.insert(step, (loss, self.attempt)),
            Event::Saved { path } => self.keep(&path),
            Event::Done(outcome) => self.outcome = Some(outcome),
        }
    }

    /// Drops what earlier attempts did from `step` on, which this one does again. One that starts
    /// afresh keeps nothing of them.
    fn forget_from(&mut self, step: usize) {
        let now = self.attempt;
        let stays = |own: usize, attempt: usize| attempt == now || step > 1 && own < step;
        self.steps.retain(|own| own.step < step);
        self.held_out.retain(|own, (_, attempt)| stays(*own, *attempt));
        self.samples.retain(|(own, _), (_, attempt)| stays(*own, *attempt));
        self.saves.retain(|_, (own, attempt)| stays(*own, *attempt));
        self.notes.retain(|own| own.attempt == now || step > 1);
        // The notices before its first step were put after the last of the earlier attempt.
        let own = self.notes.iter_mut().filter(|own| own.attempt == now);
        own.for_each(|own| own.step = step.saturating_sub(1));
    }

    /// Only a file's name counts, so a journal can name nothing outside its own folder.
    fn keep(&mut self, path: &Path) {
        let Some(name) = path.file_name().map(|name| name.to_string_lossy().into_owned()) else {
            return;
        };
        let numbers = |name: &str| {
            let (step, prompt) =
                name.strip_prefix("step")?.strip_suffix(".png")?.split_once('-')?;
            step.parse().ok().zip(prompt.parse().ok())
        };
        if let Some(place) = numbers(&name) {
            self.samples.insert(place, (name, self.attempt));
        } else if files::extension(path) != "png" {
            let step = self.step_of(&name).unwrap_or(self.step());
            self.saves.insert(name, (step, self.attempt));
        }
    }

    /// The step of a save before the last. It may be reported before its step is.
    fn step_of(&self, save: &str) -> Option<usize> {
        let ending = save.strip_prefix(&self.name())?.strip_prefix('-')?;
        if let Some(step) = ending.strip_prefix("step") {
            return step.split('.').next()?.parse().ok();
        }
        // A save by epochs is not named for its step.
        let path = self.path.with_file_name(save);
        let file = path.symlink_metadata().ok()?.is_file().then(|| TensorFile::open(&path))?;
        file.ok()?.metadata("ss_steps")?.parse().ok()
    }

    fn note(&mut self, text: String) {
        self.notes.push(Note { step: self.step(), text, attempt: self.attempt });
    }

    pub fn name(&self) -> String {
        self.path.file_stem().unwrap_or_default().to_string_lossy().into()
    }

    pub fn step(&self) -> usize {
        self.steps.last().map_or(0, |last| last.step)
    }

    pub fn seconds_spent(&self) -> f64 {
        self.steps.iter().map(|own| f64::from(own.seconds)).sum()
    }

    /// The median of the latest steps, since a worker's first also compiles kernels.
    pub fn seconds_per_step(&self) -> Option<f32> {
        let mut recent: Vec<_> =
            self.steps.iter().rev().take(RECENT_STEPS).map(|own| own.seconds).collect();
        recent.sort_by(f32::total_cmp);
        recent.get(recent.len().checked_sub(1)? / 2).copied()
    }

    /// The training loss in at most `most` points. Their width is a power of two, so that the early
    /// ones hold still as the run goes on.
    pub fn curve(&self, most: usize) -> Vec<Point> {
        let point = |steps: &[Step]| {
            let losses = || steps.iter().map(|own| own.loss);
            Point {
                step: steps[steps.len() - 1].step,
                mean: losses().sum::<f32>() / steps.len() as f32,
                least: losses().fold(f32::MAX, f32::min),
                most: losses().fold(f32::MIN, f32::max),
            }
        };
        self.steps.chunks(self.steps.len().div_ceil(most).next_power_of_two()).map(point).collect()
    }

    /// The prompts of the sample pictures, as they are drawn.
    pub fn prompts(&self) -> Vec<String> {
        let Some(config) = &self.config else { return Vec::new() };
        let all = config
            .sample_prompts
            .iter()
            .chain(config.samples.prompts.iter().map(|own| &own.prompt));
        let trigger = config.trigger.as_deref().unwrap_or("[trigger]");
        all.map(|text| text.replace("[trigger]", trigger)).collect()
    }

    pub fn sample_path(&self, name: &str) -> PathBuf {
        files::beside(&self.path, "-samples").join(name)
    }

    /// Whether the run's saves are whole models.
    pub fn is_full(&self) -> bool {
        self.config.as_ref().is_some_and(|config| config.full)
    }

    /// What drew the pictures of step 0.
    pub fn origin(&self) -> &'static str {
        match self.config.as_ref().is_some_and(|config| config.adapter.from.is_some()) {
            true => "Starting LoRA",
            false => "Base model",
        }
    }
}
