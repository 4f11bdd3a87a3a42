//! The networks that families share, each a list of stages. They are maths only, and sized by their configs.

mod causal_lm;
mod clip;
mod embedding;
mod encoder;
mod heads;
mod inputs;
mod mmdit;
mod patches;
mod qwen3;
mod resnet;
mod rope;
mod stage;
mod swiglu;
mod t5;
mod transformer;
mod unet;
mod vae;
pub mod vit;
mod wan_vae;

pub use self::clip::ClipConfig;
pub use self::embedding::{Embedder, sinusoids};
pub use self::encoder::LayerConfig;
pub use self::heads::{Heads, Projections};
pub use self::inputs::{DenoiserInput, Extent, InputTensor, MASKED, Reference, Text, Tokens};
pub use self::mmdit::Mmdit;
pub use self::patches::PatchOrder;
pub use self::qwen3::Qwen3Config;
pub use self::rope::Rope;
pub use self::stage::{Model, Role, Stage, Value};
pub use self::swiglu::SwiGlu;
pub use self::t5::T5Config;
pub use self::unet::UnetConfig;
pub use self::vae::{Scaling, VaeConfig, VaeDesign};

/// A picture's height and width, in pixels.
pub type Size = [usize; 2];
