//! Training: a worker that takes the steps, and a supervisor that outlives its failures.

mod claim;
mod draw;
mod duration;
mod encodings;
mod examples;
mod full;
pub mod gradient;
mod job;
pub mod learner;
mod link;
mod log;
mod metadata;
mod objective;
pub mod optimizer;
mod order;
mod outputs;
mod previews;
mod prior;
mod rate;
mod recovery;
mod settings;
mod snapshot;
mod state;
mod supervisor;
pub mod targets;
#[cfg(test)]
mod tests;
mod timesteps;
mod tuner;
mod worker;

pub use job::Job;
pub use link::serve;
pub use supervisor::supervise;
