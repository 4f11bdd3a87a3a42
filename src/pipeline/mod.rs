//! One function for each use of a model: encode a text or a picture, denoise, decode, and
//! differentiate.

mod inputs;
mod optimizer;
mod passes;
mod weights;

pub use self::optimizer::DeviceOptimizer;
pub use self::passes::Pipeline;
pub use self::weights::{GUIDANCE_OUTPUT, LiveWeights};
