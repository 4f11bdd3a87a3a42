//! What to do after a worker fails. These rules touch no device, process or file.

use std::time::Duration;

use super::messages::{Assignment, Report};
use crate::error::{Error, ErrorKind, Result};
use crate::hardware::{DeviceName, Engine, Precision};
use crate::planner::MemorySize;
use crate::session::{Caps, ON_BURN};

/// Failures in a row with one cause, other than memory, after which a run gives up.
const MAX_TRIES: usize = 3;
/// How long the memory caps from the first failure hold, and the most that later ones do.
pub const FIRST_CAPS_DURATION: Duration = Duration::from_secs(60);
pub const MAX_CAPS_DURATION: Duration = Duration::from_secs(16 * 60);
const IN_F32: &str = "going on in f32";
const NOT_SCORING: &str = "going on without scoring the samples";

/// What the supervisor knows of one worker.
#[derive(Clone, Copy, Default)]
pub struct Attempt {
    pub device: Option<DeviceName>,
    pub placed: Option<(Precision, MemorySize)>,
    pub trusted: bool,
    pub sampling: bool,
    pub scoring: bool,
    pub killed: bool,
}

impl Attempt {
    /// Takes in what a `report` says of the worker's device and its work.
    pub fn note(&mut self, report: &Report, assignment: &mut Assignment) {
        match *report {
            Report::Opening(device) => (self.device, self.placed) = (Some(device), None),
            Report::Placed { device, precision, usage, .. } => {
                (self.device, self.placed) = (Some(device), Some((precision, usage)))
            }
            Report::Trusted => {
                self.trusted = true;
                assignment.had_gpu |= self.device != Some(DeviceName::CPU);
            }
            Report::Sampling(step) => {
                self.sampling = step.is_some();
                assignment.sampled = step.or(assignment.sampled);
            }
            Report::Scoring(is_scoring) => self.scoring = is_scoring,
            _ => {}
        }
    }
}

/// The failures since the run last made progress.
#[derive(Default)]
pub struct Recovery {
    causes: Vec<String>,
    /// This is remembered for the whole run.
    has_failed_scoring: bool,
}

impl Recovery {
    pub fn made_progress(&mut self) {
        self.causes.clear();
    }

    /// How long to wait before the next worker. A driver takes seconds to come back from a reset.
    pub fn delay(&self) -> Duration {
        Duration::from_secs(5) * self.causes.len().saturating_sub(1) as u32
    }

    /// Changes `assignment` for the next worker and says what it will do, or returns the error that
    /// ends the run.
    pub fn after(
        &mut self,
        error: Error,
        attempt: Attempt,
        assignment: &mut Assignment,
    ) -> Result<&'static str> {
        let gpu = attempt.device.filter(|device| *device != DeviceName::CPU);
        let usage = attempt.placed.map_or(MemorySize::ENDLESS, |(_, usage)| usage);
        let less = |bytes: u64| bytes / 4 * 3;
        match error.kind() {
            _ if attempt.sampling => return Ok("going on without these sample pictures"),
            // Advice is not worth a slower plan or another device, so it gets only a second try.
            _ if attempt.scoring => {
                assignment.may_score = !std::mem::replace(&mut self.has_failed_scoring, true);
                return Ok(if assignment.may_score { "scoring again" } else { NOT_SCORING });
            }
            ErrorKind::BadInput | ErrorKind::Interrupted => return Err(error),
            // The CPU would repeat itself exactly. A GPU's fault may have been transient.
            ErrorKind::Unsound if gpu.is_none() || !attempt.trusted => return Err(error),
            ErrorKind::Unsound if widen(attempt, assignment) => return Ok(IN_F32),
            ErrorKind::OutOfMemory if gpu.is_some() => {
                // A card that could not even be opened has no room at all.
                assignment.caps.vram = if attempt.placed.is_some() { usage.vram - 1 } else { 0 };
                assignment.caps.soft_limit.vram = less(usage.vram);
                return Ok("planning again with less memory");
            }
            _ => {}
        }

        self.causes.push(error.to_string());
        let repeats = self.causes.iter().filter(|cause| **cause == error.to_string()).count();
        // Causes that differ only in a detail must not keep a run going round for ever.
        if repeats < MAX_TRIES && self.causes.len() < 3 * MAX_TRIES {
            if error.kind() != ErrorKind::Unsound && attempt.placed.is_some() {
                let vram =
                    if gpu.is_some() { less(usage.vram) } else { assignment.caps.soft_limit.vram };
                // What a leaner GPU plan frees moves to the host, so the host is not squeezed too
                // unless it may have been the cause.
                let ram = if gpu.is_none() || attempt.killed {
                    less(usage.ram)
                } else {
                    assignment.caps.soft_limit.ram
                };
                assignment.caps.soft_limit = MemorySize { vram, ram };
            }
            return Ok("trying again");
        }

        let hardware = &assignment.hardware;
        let next = match gpu.filter(|_| !attempt.trusted) {
            // A driver may crash on lorakiln's kernels, and not only get them wrong.
            Some(gpu)
                if attempt.placed.is_some()
                    && hardware.engine == Engine::Auto
                    && !assignment.on_burn.contains(&gpu) =>
            {
                assignment.on_burn.push(gpu);
                ON_BURN
            }
            Some(gpu) if hardware.device.is_none() => {
                assignment.avoid.push(gpu);
                "giving up on that device"
            }
            _ => return Err(error),
        };
        assignment.caps = Caps::NONE;
        self.causes = Vec::new();
        Ok(next)
    }
}

/// As [`Recovery::after`], for a run that cannot move. Only gradients that were lost in f16 could
/// come out otherwise in another try.
pub fn after_stall(
    error: Error,
    attempt: Attempt,
    assignment: &mut Assignment,
) -> Result<&'static str> {
    widen(attempt, assignment).then_some(IN_F32).ok_or(error)
}

/// Goes from f16 to f32 where the user has left the choice open, and says whether it did.
fn widen(attempt: Attempt, assignment: &mut Assignment) -> bool {
    let asked = &mut assignment.hardware.precision;
    let can_widen =
        matches!(attempt.placed, Some((Precision::F16, _))) && *asked == Precision::Auto;
    if can_widen {
        *asked = Precision::F32;
    }
    can_widen
}
