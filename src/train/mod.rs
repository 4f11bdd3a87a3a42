//! Training: a worker that takes the steps, and a supervisor that outlives its failures.

mod encodings;
pub mod gradient;
mod job;
pub mod learner;
mod link;
mod metadata;
pub mod optimizer;
mod order;
mod outputs;
mod recovery;
mod settings;
mod snapshot;
mod state;
mod supervisor;
pub mod targets;
#[cfg(test)]
mod tests;
mod timesteps;
mod worker;

pub use job::Job;
pub use link::enable_worker_process;
pub use supervisor::supervise;
