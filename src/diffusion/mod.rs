//! The maths of diffusion: noise schedules, timesteps, objectives, losses and samplers.

pub mod consistency;
pub mod loss;
pub mod noise;
mod sampler;
mod schedule;
mod shift;
pub mod timesteps;
mod weighting;

pub use self::loss::Example;
pub use self::noise::{Generator, Latents};
pub use self::sampler::{Trajectory, blend};
pub use self::schedule::{Objective, Schedule, Spacing};
pub use self::shift::Shift;
