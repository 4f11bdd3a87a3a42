//! What to do after a worker fails. These rules touch no device, process or file.

use std::time::Duration;

use super::link::Assignment;
use crate::error::{Error, ErrorKind, Result};
use crate::hardware::{DeviceName, Precision};
use crate::planner::MemorySize;
use crate::session::Caps;

/// Failures in a row with one cause, other than memory, after which a run gives up.
const TRIES: usize = 3;
/// How long the first failure's lesson about memory is heeded.
pub const FIRST_CAPS_LAST: Duration = Duration::from_secs(60);
pub const LONGEST_CAPS_LAST: Duration = Duration::from_secs(16 * 60);

/// What the supervisor knows of one worker.
#[derive(Clone, Copy, Default)]
pub struct Attempt {
    pub device: Option<DeviceName>,
    pub placed: Option<(Precision, MemorySize)>,
    pub trusted: bool,
    pub sampling: bool,
    pub killed: bool,
}

/// The failures since the run last moved on.
#[derive(Default)]
pub struct Recovery {
    causes: Vec<String>,
}

impl Recovery {
    pub fn moved_on(&mut self) {
        self.causes.clear();
    }

    /// How long to wait before the next worker. A driver takes seconds to come back from a reset.
    pub fn rest(&self) -> Duration {
        Duration::from_secs(5) * self.causes.len().saturating_sub(1) as u32
    }

    /// Changes `orders` for the next worker and says what it will do, or returns the error that
    /// ends the run.
    pub fn after(
        &mut self,
        error: Error,
        attempt: Attempt,
        orders: &mut Assignment,
    ) -> Result<&'static str> {
        let gpu = attempt.device.filter(|device| *device != DeviceName::CPU);
        let (precision, usage) = attempt.placed.unwrap_or((Precision::Auto, MemorySize::ENDLESS));
        let less = |bytes: u64| bytes / 4 * 3;
        match error.kind() {
            _ if attempt.sampling => return Ok("going on without these sample pictures"),
            ErrorKind::BadInput | ErrorKind::Interrupted => return Err(error),
            // The CPU would repeat itself exactly. A GPU may have had a passing fault.
            ErrorKind::Unsound if gpu.is_none() || !attempt.trusted => return Err(error),
            ErrorKind::Unsound
                if precision == Precision::F16
                    && orders.config.hardware.precision == Precision::Auto =>
            {
                orders.config.hardware.precision = Precision::F32;
                return Ok("going on in f32");
            }
            ErrorKind::OutOfMemory if gpu.is_some() => {
                // A card that could not even be opened has no room at all.
                orders.caps.vram = if attempt.placed.is_some() { usage.vram - 1 } else { 0 };
                orders.caps.wish.vram = less(usage.vram);
                return Ok("planning again with less memory");
            }
            _ => {}
        }

        self.causes.push(error.to_string());
        // Causes that differ only in a detail must not keep a run going round for ever.
        if self.causes.iter().filter(|cause| **cause == error.to_string()).count() < TRIES
            && self.causes.len() < 3 * TRIES
        {
            if error.kind() != ErrorKind::Unsound && attempt.placed.is_some() {
                let vram = if gpu.is_some() { less(usage.vram) } else { orders.caps.wish.vram };
                // What a leaner GPU plan frees moves to the host, so the host is not squeezed too
                // unless it may have been the cause.
                let ram = if gpu.is_none() || attempt.killed {
                    less(usage.ram)
                } else {
                    orders.caps.wish.ram
                };
                orders.caps.wish = MemorySize { vram, ram };
            }
            return Ok("trying again");
        }
        match gpu.filter(|_| !attempt.trusted && orders.config.hardware.device.is_none()) {
            Some(gpu) => {
                orders.avoid.push(gpu);
                orders.caps = Caps::NONE;
                self.causes = Vec::new();
                Ok("giving up on that device")
            }
            None => Err(error),
        }
    }
}
