//! A run's history, read from its journal. Each refresh reads only the lines that are new.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::Value;

use super::{Mark, RunSpec, VERSION};
use crate::config::TrainConfig;
use crate::containers::TensorFile;
use crate::error::{Error, ErrorKind};
use crate::event::{Event, Forecast, Outcome, Unit};
use crate::files;
use crate::files::run::{SAMPLES, without_old};
use crate::size::describe;

const MAX_LINE_BYTES: u64 = 16 << 20;
/// The estimate of the time left uses this many of the latest steps.
const RECENT_STEPS: usize = 50;
const MAX_POINTS: usize = 600;
/// The running mean is over at least so many steps, and a thirtieth of the run so far.
const MIN_SPAN: usize = 10;

#[derive(Default)]
pub struct History {
    pub path: PathBuf,
    /// The bytes that have been read, which are whole lines.
    pub bytes_read: u64,
    /// The first line, which tells this file from one that took its place.
    head: Vec<u8>,
    pub spec: Option<RunSpec>,
    /// When it was last queued, or begun without being queued.
    pub time: u64,
    /// Its output is beside the journal, wherever that has been moved to.
    pub config: Option<TrainConfig>,
    /// The folder of its output, as its config and its events spell it.
    folder: Option<PathBuf>,
    pub phase: Phase,
    /// Why the journal cannot be used.
    pub error: Option<Error>,
    /// How often the run has begun.
    pub attempt: usize,
    /// Whether it has been planned, and has stepped, since it was last queued or begun.
    pub has_plan: bool,
    has_stepped: bool,
    pub plan: Option<Forecast>,
    pub task: Option<Task>,
    pub outcome: Option<Outcome>,
    /// As the latest step estimated it.
    pub seconds_left: Option<f64>,
    steps: Vec<Step>,
    /// By step, the loss and the attempt that measured it.
    pub held_out: BTreeMap<usize, (f32, usize)>,
    /// The same of the samples' scores.
    pub scores: BTreeMap<usize, (Scored, usize)>,
    pub recommended: Option<Recommended>,
    /// By step and by the prompt's number, the file's name and the attempt that drew it.
    pub samples: BTreeMap<(usize, usize), (String, usize)>,
    /// The prompts that have pictures, and that the config no longer has.
    former_prompts: Vec<String>,
    /// By the file's name, its step and the attempt that saved it.
    pub saves: BTreeMap<String, (usize, usize)>,
    pub notes: Vec<Note>,
}

/// Its run's identity, its step, and the attempt that wrote it.
pub type SaveIdentity = (String, usize, usize);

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
    pub name: String,
    pub done: u64,
    pub total: u64,
    pub unit: Unit,
}

#[derive(Clone, Copy, Serialize)]
pub struct Scored {
    pub likeness: f32,
    pub copying: f32,
    pub copying_limit: f32,
}

#[derive(Serialize)]
pub struct Recommended {
    pub step: usize,
    /// The name of its file.
    pub save: String,
    pub reason: String,
}

/// Something that happened after `step` steps.
#[derive(Clone, Serialize)]
pub struct Note {
    pub step: usize,
    pub text: String,
    /// Such a note outlasts the attempts that follow it.
    pub is_failure: bool,
    #[serde(skip)]
    attempt: usize,
}

/// The losses of some steps in a row, the last of which is `step`.
#[derive(Serialize)]
pub struct Point {
    pub step: usize,
    pub mean: f32,
    /// The running mean, which is the loss that the page and the report give.
    pub smooth: f32,
    #[serde(rename = "least")]
    pub min: f32,
    #[serde(rename = "most")]
    pub max: f32,
}

impl History {
    pub fn new(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }

    pub fn catch_up(&mut self) {
        if let Err(error) = self.read_new_lines() {
            *self = Self {
                error: Some(Error::reading(&self.path, &error)),
                ..Self::new(self.path.clone())
            };
        }
    }

    fn read_new_lines(&mut self) -> io::Result<()> {
        let len = self.path.metadata()?.len();
        if len == self.bytes_read {
            return Ok(());
        }
        let mut file = BufReader::new(File::open(&self.path)?);
        let mut line = Vec::new();
        file.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)?;
        if len < self.bytes_read || line != self.head {
            *self = Self { head: line.clone(), ..Self::new(self.path.clone()) };
        }

        file.seek(SeekFrom::Start(self.bytes_read))?;
        loop {
            line.clear();
            let len = file.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? as u64;
            // The rest is still being written.
            if !line.ends_with(b"\n") && len < MAX_LINE_BYTES {
                return Ok(());
            }
            self.bytes_read += len;
            self.read_line(&line);
        }
    }

    fn read_line(&mut self, line: &[u8]) {
        if let Ok(event) = serde_json::from_slice(line) {
            return self.apply_event(event);
        }
        let Ok(value) = serde_json::from_slice::<Value>(line) else {
            let text = "a line of the journal is damaged, and is passed over";
            if self.notes.last().is_none_or(|last| last.text != text) {
                self.note(text.into());
            }
            return;
        };
        if value["lorakiln_journal_version"].as_u64().is_some_and(|version| version > VERSION) {
            self.error = Some(Error::file(
                &self.path,
                "was written by a newer lorakiln",
                "use that version",
            ));
            return;
        }
        match serde_json::from_value(value) {
            Ok(Mark::Queued(spec)) => self.begin(spec, Phase::Queued),
            Ok(Mark::Began(spec)) => {
                self.attempt += 1;
                self.begin(spec, Phase::Began);
            }
            Ok(Mark::Ended { error }) => {
                let failure = error.as_ref().filter(|error| error.kind() != ErrorKind::Interrupted);
                if let Some(failure) = failure {
                    self.note(format!("the run failed: {failure}")).is_failure = true;
                }
                self.phase = Phase::Ended(error);
                self.task = None;
            }
            // Later releases may add events.
            Err(_) => {}
        }
    }

    fn begin(&mut self, spec: RunSpec, phase: Phase) {
        if self.spec.is_none() || !matches!(self.phase, Phase::Queued) {
            self.time = spec.time;
        }
        let config = spec.read();
        self.folder = config.as_ref().ok().map(|config| files::folder(&config.out).into());
        let config = config.map(|config| TrainConfig {
            out: self.path.with_file_name(self.present_name(&config.out)),
            ..config
        });
        self.error = config.as_ref().err().map(|error| {
            let cause = format!("holds a config that cannot be read: {error}");
            Error::file(&self.path, cause, "delete it, and run the command again")
        });
        let earlier = self.prompts();
        self.config = config.ok();
        self.follow_prompts(&earlier);
        self.spec = Some(spec);
        self.phase = phase;
        self.has_plan = false;
        self.has_stepped = false;
        self.task = None;
        self.outcome = None;
    }

    /// Keeps each picture with its prompt, which had a row among `earlier`.
    fn follow_prompts(&mut self, earlier: &[String]) {
        self.former_prompts.clear();
        let mut free = Vec::from_iter(self.prompts().into_iter().map(Some));
        let drawn = BTreeSet::from_iter(self.samples.keys().map(|(_, number)| *number));
        let mut rows = BTreeMap::new();
        for (number, prompt) in (1..).zip(earlier).filter(|(number, _)| drawn.contains(number)) {
            let row =
                free.iter().position(|free| free.as_ref() == Some(prompt)).unwrap_or_else(|| {
                    self.former_prompts.push(prompt.clone());
                    free.push(None);
                    free.len() - 1
                });
            free[row] = None;
            rows.insert(number, row + 1);
        }
        let samples = std::mem::take(&mut self.samples).into_iter();
        let moved = samples
            .filter_map(|((step, number), sample)| Some(((step, *rows.get(&number)?), sample)));
        self.samples = moved.collect();
    }

    fn apply_event(&mut self, event: Event) {
        match event {
            Event::Plan(plan) => {
                let earlier = self.plan.as_ref().and_then(Forecast::shares);
                if let Some(shares) = plan.shares() {
                    if self.has_plan && earlier.as_ref() != Some(&shares) {
                        self.note(format!("the run goes on with new shares: {shares}"));
                    }
                } else if self.has_plan {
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
            Event::Notice { message } => _ = self.note(message),
            Event::Progress { task, done, total, unit } => {
                self.task = (done != total).then_some(Task { name: task, done, total, unit });
            }
            Event::Step { step, loss, seconds, seconds_left, .. } => {
                self.seconds_left = seconds_left;
                if !self.has_stepped {
                    self.forget_from(step);
                }
                self.has_stepped = true;
                self.task = None;
                self.steps.push(Step { step, loss, seconds: seconds as f32 });
            }
            Event::HeldOut { step, loss } => _ = self.held_out.insert(step, (loss, self.attempt)),
            Event::Score { step, likeness, copying, copying_limit } => {
                self.scores
                    .insert(step, (Scored { likeness, copying, copying_limit }, self.attempt));
            }
            Event::Recommended { step, path, reason } => {
                self.recommended =
                    Some(Recommended { step, save: self.present_name(&path), reason });
            }
            Event::Saved { path } => self.add_file(&path),
            Event::Done(outcome) => self.outcome = Some(outcome),
        }
    }

    /// Drops what earlier attempts did from `step` on, which this one does again. One that starts
    /// afresh keeps nothing of them.
    fn forget_from(&mut self, step: usize) {
        let current = self.attempt;
        let stays =
            |at_step: usize, attempt: usize| attempt == current || step > 1 && at_step < step;
        self.steps.retain(|earlier| earlier.step < step);
        self.held_out.retain(|at_step, (_, attempt)| stays(*at_step, *attempt));
        self.scores.retain(|at_step, (_, attempt)| stays(*at_step, *attempt));
        self.recommended = None;
        self.samples.retain(|(at_step, _), (_, attempt)| stays(*at_step, *attempt));
        self.saves.retain(|_, (at_step, attempt)| stays(*at_step, *attempt));
        self.notes.retain(|note| note.attempt == current || step > 1 || note.is_failure);

        // This attempt's notices so far were filed under the last step of the earlier attempt.
        for note in self.notes.iter_mut().filter(|note| note.attempt == current) {
            note.step = step.saturating_sub(1);
        }
    }

    /// Only a file's name counts, so a journal can name nothing outside its own folder. A save
    /// that was rescued into another is left out.
    fn add_file(&mut self, path: &Path) {
        let name = self.present_name(path);
        let numbers = |name: &str| {
            let (step, prompt) =
                name.strip_prefix("step")?.strip_suffix(".png")?.split_once('-')?;
            step.parse().ok().zip(prompt.parse().ok())
        };
        if let Some(key) = numbers(&name) {
            // Another prompt may have had this file before.
            self.samples
                .extract_if((key.0, 0)..(key.0, usize::MAX), |_, (known, _)| *known == name)
                .for_each(drop);
            self.samples.insert(key, (name, self.attempt));
        } else if files::extension(path) != "png"
            && self.folder.as_deref() == Some(files::folder(path))
        {
            let step = self.step_of(&name).unwrap_or(self.step());
            self.saves.insert(name, (step, self.attempt));
        }
    }

    /// The name that a file has now that its run may have been set aside, or brought back.
    fn present_name(&self, path: &Path) -> String {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let ending = without_old(&name).strip_prefix(&without_old(&self.name())).map(String::from);
        let ending = ending.filter(|ending| ending.is_empty() || ending.starts_with(['.', '-']));
        ending.map_or(name.into(), |ending| self.name() + &ending)
    }

    /// The step of a numbered save. It may be reported before its step is.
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

    fn note(&mut self, text: String) -> &mut Note {
        let note = Note { step: self.step(), text, is_failure: false, attempt: self.attempt };
        self.notes.push_mut(note)
    }

    /// What tells this run from any other that has had its name, or will have.
    pub fn identity(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        hasher.update(self.path.as_os_str().as_encoded_bytes()).update(&self.head);
        hasher.finalize().to_hex()[..16].into()
    }

    /// The same for one of its saves.
    pub fn identity_of(&self, save: &str) -> Option<SaveIdentity> {
        self.saves.get(save).map(|&(step, attempt)| (self.identity(), step, attempt))
    }

    pub fn name(&self) -> String {
        self.path.file_stem().unwrap_or_default().to_string_lossy().into()
    }

    pub fn step(&self) -> usize {
        self.steps.last().map_or(0, |last| last.step)
    }

    pub fn seconds_spent(&self) -> f64 {
        self.steps.iter().map(|step| f64::from(step.seconds)).sum()
    }

    /// The median of the latest steps, since a worker's first also compiles kernels.
    pub fn seconds_per_step(&self) -> Option<f32> {
        let mut recent: Vec<_> =
            self.steps.iter().rev().take(RECENT_STEPS).map(|step| step.seconds).collect();
        recent.sort_by(f32::total_cmp);
        recent.get(recent.len().checked_sub(1)? / 2).copied()
    }

    /// The training loss in a few hundred points. Each covers a power of two of steps, so that the
    /// early ones hold still as the run goes on.
    pub fn curve(&self) -> Vec<Point> {
        let width = self.steps.len().div_ceil(MAX_POINTS).next_power_of_two();
        let span = MIN_SPAN.max(self.steps.len() / 30).max(width);
        let mut sums = vec![0.0];
        for step in &self.steps {
            sums.push(sums[sums.len() - 1] + f64::from(step.loss));
        }
        let mean =
            |start: usize, end: usize| ((sums[end] - sums[start]) / (end - start) as f64) as f32;
        let point = |(number, steps): (usize, &[Step])| {
            let losses = || steps.iter().map(|step| step.loss);
            let end = number * width + steps.len();
            Point {
                step: steps[steps.len() - 1].step,
                mean: mean(number * width, end),
                smooth: mean(end.saturating_sub(span), end),
                min: losses().fold(f32::MAX, f32::min),
                max: losses().fold(f32::MIN, f32::max),
            }
        };
        self.steps.chunks(width).enumerate().map(point).collect()
    }

    /// The prompts of the sample pictures, as they are drawn, and then any former ones.
    pub fn prompts(&self) -> Vec<String> {
        let Some(config) = &self.config else { return Vec::new() };
        config.drawn_prompts().into_iter().chain(self.former_prompts.iter().cloned()).collect()
    }

    pub fn sample_path(&self, name: &str) -> PathBuf {
        files::beside(&self.path, SAMPLES).join(name)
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
