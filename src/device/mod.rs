//! Finding devices, opening them, asking what memory they have free, and checking them.

mod adapter;
mod cuda;
mod free;
mod graphics;
mod host;
mod program;
mod trust;

pub use adapter::{Adapter, Kind, candidates, discover, select};
pub use host::free_ram;
pub use trust::check;
