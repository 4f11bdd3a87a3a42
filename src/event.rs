//! What the library reports as it works.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::hardware::{DeviceName, Engine, Precision};

/// News of a run. With `--json` each is one line, with its name under the key `event`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// The plan, at the start and again after each change.
    Plan(Forecast),
    /// Something that the user should know, and that does not stop the work.
    #[non_exhaustive]
    Notice {
        /// One line.
        message: String,
    },
    /// A task other than training has moved on.
    #[non_exhaustive]
    Progress {
        /// What is being done.
        task: String,
        /// How much is done.
        done: u64,
        /// How much there is, or 0 if that is not known.
        total: u64,
        /// What is counted.
        unit: Unit,
    },
    /// An optimizer step was taken. A step that is redone after a failure is not reported again.
    #[non_exhaustive]
    Step {
        /// Counted from 1.
        step: usize,
        /// The loss of this step's batch.
        loss: f32,
        /// The learning rate of this step.
        learning_rate: f32,
        /// How long it took.
        seconds: f64,
        /// The epoch that it is in, counted from 1.
        #[serde(default)]
        epoch: usize,
        /// For a SinGAN, the scale that it trained, counted from 0 at the coarsest.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        scale: Option<usize>,
        /// About how long the rest of the run will take, with its sample pictures.
        #[serde(default)]
        seconds_left: Option<f64>,
        /// With several devices, the part of `seconds` in which they were not computing, on
        /// average: summing the gradients, stepping the optimizer, and waiting for the slowest.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        waiting_seconds: Option<f64>,
        /// Under MPI, what rank 0 sent to the others in this step.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        sent_bytes: Option<u64>,
    },
    /// The loss of the held-out pictures was measured, with the same noise and timesteps as before.
    #[non_exhaustive]
    HeldOut {
        /// The steps taken so far.
        step: usize,
        /// Their mean squared error.
        loss: f32,
    },
    /// A step's sample pictures were compared with the training pictures, by DINOv2's features.
    #[non_exhaustive]
    Score {
        /// The steps that had been taken when they were drawn.
        step: usize,
        /// The mean cosine between the samples and the training pictures.
        likeness: f32,
        /// The greatest cosine between one sample and one training picture, as the VAE gives that back.
        copying: f32,
        /// Above this, that sample counts as a copy.
        copying_limit: f32,
    },
    /// The save of a scored run that is likely to be the best. It is only advice.
    #[non_exhaustive]
    Recommended {
        /// Its step.
        step: usize,
        /// Its file, or its folder.
        #[serde(with = "crate::files::any_path")]
        path: PathBuf,
        /// Why, in one line.
        reason: String,
    },
    /// A LoRA, a checkpoint or a picture was written.
    #[non_exhaustive]
    Saved {
        /// Where.
        #[serde(with = "crate::files::any_path")]
        path: PathBuf,
    },
    /// The run is over, and its LoRA is sound and saved.
    Done(Outcome),
}

impl Event {
    pub(crate) fn notice(message: impl ToString) -> Self {
        Self::Notice { message: message.to_string() }
    }

    pub(crate) fn progress(task: &str, done: usize, total: usize) -> Self {
        Self::Progress {
            task: task.into(),
            done: done as u64,
            total: total as u64,
            unit: Unit::Items,
        }
    }
}

/// What an [`Event::Progress`] counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Unit {
    /// Pictures, captions, kernels or sampling steps.
    Items,
    /// Bytes of a download.
    Bytes,
}

/// What will run where, and in how much memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Forecast {
    /// The device, or the first of the `replicas` that has a share.
    pub device: DeviceName,
    /// The engine, never `Auto`. A plan that was recorded without one was the native engine's.
    #[serde(default = "native")]
    pub engine: Engine,
    /// The denoiser's precision, never `Auto`.
    pub precision: Precision,
    /// The peak of the GPU's memory, with the driver's overhead. On the CPU it is 0.
    pub vram_bytes: u64,
    /// The peak of the host's memory, for all the devices of the first machine together.
    pub ram_bytes: u64,
    /// The most of the GPU's memory that the plan was allowed, if that is known.
    #[serde(default)]
    pub vram_budget_bytes: Option<u64>,
    /// The same of the host's.
    #[serde(default)]
    pub ram_budget_bytes: Option<u64>,
    /// Bytes of weights that each step reads from the model's files, as memory has no room for them.
    #[serde(default)]
    pub disk_bytes_per_step: u64,
    /// Bytes that each step of a full fine-tune writes to the disk, for the same reason.
    #[serde(default)]
    pub disk_bytes_written_per_step: u64,
    /// Optimizer steps in the whole run.
    pub steps: usize,
    /// Pictures in each step.
    pub batch: usize,
    /// Pictures that go through the model together.
    pub micro_batch: usize,
    /// About how long the whole run takes, once the self-check has measured the device.
    #[serde(default)]
    pub seconds: Option<f64>,
    /// The plan in plain words, a line for each fact.
    pub description: Vec<String>,
    /// Each device that trains, with its share. A plan of any other work has none.
    #[serde(default)]
    pub replicas: Vec<Replica>,
    /// The stages of a training step, in order. Only the web page shows them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) stages: Vec<PlacedStage>,
}

impl Forecast {
    /// Who takes how many pictures, in a few words, if the run has several devices.
    pub(crate) fn shares(&self) -> Option<String> {
        const MAX_LISTED: usize = 4;
        let working = || self.replicas.iter().filter(|replica| replica.share > 0);
        let share = |replica: &Replica| format!("{} ({})", replica.label(), replica.share);
        (self.replicas.len() > 1).then(|| match working().count() {
            ..=MAX_LISTED => Vec::from_iter(working().map(share)).join(" + "),
            count => format!("{count} devices"),
        })
    }
}

/// One device of a run, which has the whole model and takes a share of each batch.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Replica {
    /// The device, as its own machine names it.
    pub device: DeviceName,
    /// The card's model, or the CPU's threads. It is empty for a device that has had no plan.
    pub name: String,
    /// Its MPI rank, which is 0 without MPI.
    pub rank: usize,
    /// Under MPI, its machine.
    pub host: Option<String>,
    /// The engine, which is `Auto` only for such a device.
    pub engine: Engine,
    /// The same of the denoiser's precision.
    pub precision: Precision,
    /// The pictures of each step that it takes. It is 0 while it is idle, or has failed.
    pub share: usize,
    /// Pictures that go through the model together.
    pub micro_batch: usize,
    /// The peak of its GPU's memory. On the CPU it is 0.
    pub vram_bytes: u64,
    /// The most of that which its plan was allowed, if that is known.
    pub vram_budget_bytes: Option<u64>,
    /// The peak of the host's memory that it takes for itself.
    pub ram_bytes: u64,
    /// Its speed: by the self-check at first, and with several devices then by the run's own steps.
    pub seconds_per_picture: Option<f64>,
    /// How its training saves memory, in words.
    pub techniques: String,
    /// Why it can take no share, if it cannot.
    pub problem: Option<String>,
}

impl Replica {
    pub(crate) fn without_plan(device: DeviceName) -> Self {
        Self {
            device,
            name: String::new(),
            rank: 0,
            host: None,
            engine: Engine::Auto,
            precision: Precision::Auto,
            share: 0,
            micro_batch: 0,
            vram_bytes: 0,
            vram_budget_bytes: None,
            ram_bytes: 0,
            seconds_per_picture: None,
            techniques: String::new(),
            problem: None,
        }
    }

    /// Its device, and under MPI its rank.
    pub(crate) fn label(&self) -> String {
        match self.host {
            Some(_) => format!("rank {}'s {}", self.rank, self.device),
            None => self.device.to_string(),
        }
    }
}

fn native() -> Engine {
    Engine::Native
}

/// Where one stage of a step has its weights and activations.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PlacedStage {
    pub name: String,
    pub weight_bytes: u64,
    /// Where its weights wait, and what it keeps for the backward pass, as the plan spells them.
    pub weights: String,
    pub activations: String,
}

/// How a run ended.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Outcome {
    /// Optimizer steps in the whole run.
    pub steps: usize,
    /// The device that took the last of them. Of several, it is the first.
    pub device: DeviceName,
    /// The most GPU memory that the run held under its last plan.
    pub peak_vram_bytes: u64,
}
