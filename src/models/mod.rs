//! The networks that families share, each a list of stages. They are maths only, and sized by their configs.

mod clip;
mod embedding;
mod inputs;
mod resnet;
mod stage;
mod t5;
mod transformer;
mod unet;
mod vae;

pub use self::clip::ClipConfig;
pub use self::embedding::{Embedder, sinusoids};
pub use self::inputs::{DenoiserInput, Extent, InputTensor, Reference, Text, Tokens};
pub use self::stage::{Model, Role, Stage, Value};
pub use self::t5::T5Config;
pub use self::unet::UnetConfig;
pub use self::vae::VaeConfig;

/// A picture's height and width, in pixels.
pub type Size = [usize; 2];
