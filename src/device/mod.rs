//! Finding devices, opening them, asking what memory they have free, and checking them.

mod adapter;
mod choice;
mod cuda;
mod free;
mod graphics;
mod host;
pub mod probe;
mod program;
pub mod speeds;
mod trust;

pub use adapter::{Adapter, Kind};
pub use choice::{candidates, cards, discover, select};
pub use cuda::{given_toolkit, toolkit_environment};
pub use host::free_ram;
pub use trust::{Checker, Demands, Records};
