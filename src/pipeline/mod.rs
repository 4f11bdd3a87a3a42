//! What every command shares: the passes through each model, and a device planned for them.

#[cfg(test)]
mod coverage;
mod current;
mod describe;
mod inputs;
pub mod passes;
mod phases;
mod placement;
mod proof;
mod resident;
mod session;
mod spill;
mod target;
mod workload;

pub use inputs::{Question, Text};
pub use phases::Phase;
pub use placement::{Caps, Placement, Request};
pub use proof::whole_step;
pub use resident::Resident;
pub use session::Session;
pub use spill::{Lists, Spill};
pub use target::{Room, Target};
pub use workload::{Task, Workload};
