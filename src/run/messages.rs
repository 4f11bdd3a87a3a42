//! What a supervisor and its worker say to each other.

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::diffusion::JobBrief;
use super::pace::Pause;
use super::recovery::{FIRST_CAPS_DURATION, MAX_CAPS_DURATION};
use super::singan::SinGanBrief;
use super::team::{ReplicaBrief, ReplicaReport};
use crate::config::Fallback;
use crate::error::Error;
use crate::event::{Event, Outcome};
use crate::files::run::RunFiles;
use crate::hardware::{DeviceName, Hardware, Precision};
use crate::planner::MemorySize;
use crate::session::Caps;

/// One attempt at the rest of a run, on the terms that earlier ones have left.
#[derive(Clone, Serialize, Deserialize)]
pub struct Assignment {
    pub files: RunFiles,
    /// The user's, with any precision that a failure has forced.
    pub hardware: Hardware,
    pub fallback: Fallback,
    pub caps: Caps,
    /// How long the caps hold.
    pub caps_last: Duration,
    pub avoid: Vec<DeviceName>,
    /// GPUs on which the native engine has failed.
    pub on_burn: Vec<DeviceName>,
    pub had_gpu: bool,
    /// Whether any worker has failed, after which the riskier fast paths are left out.
    pub plain: bool,
    /// The latest step at which sampling has been tried.
    pub sampled: Option<usize>,
    /// Whether the samples are scored, if the run asks for that.
    pub may_score: bool,
    /// Whether someone is there to make room, if a run that is stopped has no place for its state.
    pub is_attended: bool,
    /// Which allocation is to fail, in tests of recovery.
    pub refuse_allocation: Option<u64>,
}

/// What is trained.
#[derive(Clone, Serialize, Deserialize)]
pub enum Brief {
    Job(Box<JobBrief>),
    SinGan(SinGanBrief),
    Replica(Box<ReplicaBrief>),
}

impl Assignment {
    /// A first attempt, with nobody there.
    pub fn new(files: &RunFiles, hardware: &Hardware, fallback: Fallback) -> Self {
        Self {
            files: files.clone(),
            hardware: hardware.clone(),
            fallback,
            caps: Caps::NONE,
            caps_last: FIRST_CAPS_DURATION,
            avoid: Vec::new(),
            on_burn: Vec::new(),
            had_gpu: false,
            plain: false,
            sampled: None,
            may_score: true,
            is_attended: false,
            refuse_allocation: None,
        }
    }

    /// Lifts the memory caps once they have expired. Any that follow hold four times as long.
    pub fn uncap_after(&mut self, since: Instant) {
        if since.elapsed() >= self.caps_last {
            self.caps = Caps::NONE;
            self.caps_last = (4 * self.caps_last).min(MAX_CAPS_DURATION);
        }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    /// A heartbeat, after a finished stage. The work itself sends it, so that a hang silences it.
    Beat,
    Event(Event),
    /// A notice that is shown even if it has been before.
    Remark(String),
    Opening(DeviceName),
    /// `slow` devices may be busy for many minutes between beats.
    Placed {
        device: DeviceName,
        precision: Precision,
        usage: MemorySize,
        slow: bool,
    },
    /// The device has its memory and has passed its self-check.
    Trusted,
    /// Sampling for a step begins, or with `None` is over.
    Sampling(Option<usize>),
    /// Scoring begins, or is over.
    Scoring(bool),
    /// Long work begins that waits for no device, or is over.
    OnHost(bool),
    /// It comes with the state after so many steps, or with the outline of one that is on disk.
    State(usize),
    /// The last state is the one that [`Order::Save`] asked for.
    Answered,
    /// A pause is over, and took so many seconds.
    Paused(Pause, f64),
    Replica(ReplicaReport),
    End(Ending),
}

#[derive(Serialize, Deserialize)]
pub enum Ending {
    Finished(Outcome),
    MemoryReturned,
    /// It was asked to stop, and has sent its state.
    Dismissed,
    /// No plan fits the GPU now, and the CPU is ruled out.
    NoRoom(Error),
    /// The steps are sound, but they change nothing.
    Stalled(Error),
    Failed(Error),
}

/// What a supervisor tells its worker. Between processes each is one byte.
#[derive(Clone, Copy)]
pub enum Order {
    /// The run's files are its own now, so it may read and write them.
    Proceed,
    /// Save and sample after the step under way.
    Save,
    /// Save after the step under way, and end. It also ends a thread, which cannot be killed.
    Dismiss,
}
