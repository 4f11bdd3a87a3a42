//! SinGAN (Shaham, Dekel and Michaeli, 2019), which learns a picture's textures from that picture
//! alone, with a small GAN for each scale of a pyramid.
//!
//! Its networks are Burn modules. Each of their layers is a stage, so the planner and the executor
//! recompute and offload them as they do a diffusion model's blocks.

mod drawing;
mod file;
mod networks;
mod parameters;
mod passes;
mod pyramid;
mod stages;
#[cfg(test)]
mod tests;
mod training;
mod workload;

pub use self::drawing::Generators;
pub use self::file::{Trained, is_singan};
pub use self::passes::{Scale, Use};
pub use self::pyramid::{MAX_SIDE, MIN_SIDE, Picture, fitted, sizes};
pub use self::training::{Recipe, Trainer};
pub use self::workload::Workload;

/// What people call it.
pub const NAME: &str = "SinGAN";
