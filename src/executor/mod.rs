//! Runs any model's stages as a plan says. Gradient checkpointing, activation offload and block
//! swap all happen here, and nowhere else.

mod buffers;
mod load;
mod passes;
mod plan;
mod prefetch;

pub use self::buffers::ParameterBuffer;
pub use self::load::Executor;
pub use self::passes::Run;
pub use self::plan::{Activations, Home, Plan, StagePlan};
