//! Puts a workload on a device: picks the device, plans for its free memory, and checks it.

mod describe;
mod open;
mod placement;
mod self_check;
mod vision;
mod work;

pub use self::open::{ON_BURN, Session};
pub use self::placement::{Caps, Placement, Request};
pub use self::self_check::{compare_with_burn, whole_step};
pub use self::work::Placeable;
