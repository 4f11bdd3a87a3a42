//! Puts a workload on a device: picks the device, plans for its free memory, and checks it.

mod describe;
mod open;
mod placement;
mod self_check;

pub use self::open::Session;
pub use self::placement::{Caps, Placement, Request};
pub use self::self_check::whole_step;
