//! The work of each command but `train`. These report events and print nothing.

pub mod bench;
pub mod caption;
pub mod data;
pub mod demo;
pub mod depth;
pub mod devices;
pub mod doctor;
pub mod download;
pub mod helpers;
pub mod inspect;
pub mod kernels;
pub mod likeness;
pub mod lora;
pub mod plan;
pub mod replay;
pub mod sample;
pub mod save;
pub mod singan;

pub use self::bench::{KernelTiming, Timing};
pub use self::depth::DepthRow;
pub use self::devices::Listing;
pub use self::doctor::{Check, Report};
pub use self::inspect::inspect;
pub use self::kernels::Rate;
pub use self::replay::Replay;
