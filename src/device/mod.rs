//! Finding devices, opening them, asking what memory they have free, and checking them.

mod choice;
mod cuda;
mod free;
mod gpu;
mod graphics;
mod host;
pub mod probe;
mod program;
pub mod speeds;
mod trust;

pub use self::choice::{candidates, cards, discover, no_gpu, select, usable_cards};
pub use self::cuda::{given_toolkit, toolkit_environment};
pub use self::gpu::{Gpu, Kind};
pub use self::host::free_ram;
pub use self::trust::{Checker, Demands, Records};
