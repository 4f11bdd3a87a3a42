//! Training: a worker that takes the steps, and a supervisor that outlives its failures.

mod encodings;
pub mod gradient;
mod job;
mod link;
mod metadata;
pub mod optimizer;
mod order;
mod outputs;
mod recovery;
mod state;
mod supervisor;
#[cfg(test)]
mod tests;
mod worker;

pub use job::Job;
pub use link::enable_worker_process;
pub use supervisor::supervise;
