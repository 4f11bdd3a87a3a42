//! Chooses the fastest plan that fits a budget. It opens no device: costs come from dry runs.

mod cost;
mod dry_runs;
mod needs;
pub mod phases;
mod rehearsal;
mod search;
mod shape;
#[cfg(test)]
mod shape_tests;
mod spill;
mod target;
mod vision;
mod workload;

pub use self::cost::{CostRates, Footprint, StageCost};
pub use self::needs::needs;
pub use self::phases::{Phase, Plannable};
pub use self::rehearsal::{Meter, Rehearsal};
pub use self::shape::Shape;
pub use self::spill::{Lists, Spill};
pub use self::target::{FIRST_BLOCK, MemorySize, PROGRAM, Target};
pub use self::vision::{VisionRun, VisionWorkload, Writing};
pub use self::workload::{Task, Workload};
