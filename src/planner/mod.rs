//! Chooses the fastest plan that fits a budget. It opens no device: costs come from dry runs.

mod cost;
pub mod phases;
mod search;
mod shape;
#[cfg(test)]
mod shape_tests;
mod spill;
mod target;
mod workload;

pub use self::cost::CostRates;
pub use self::phases::Phase;
pub use self::shape::Shape;
pub use self::spill::{Lists, Spill};
pub use self::target::{FIRST_BLOCK, MemorySize, Target};
pub use self::workload::{Task, Workload};
