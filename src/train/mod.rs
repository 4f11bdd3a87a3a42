//! One training step: its gradient, the optimizers, and the learning rate.

pub mod gradient;
pub mod lr_schedule;
pub mod optimizer;
mod rates;
#[cfg(test)]
mod rates_tests;
mod step;
pub mod targets;

pub use self::gradient::{Gradient, LossScale};
pub use self::lr_schedule::warmup;
pub use self::rates::PeakRates;
pub use self::step::{AdapterTrainer, diverged};
