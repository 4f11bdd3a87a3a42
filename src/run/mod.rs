//! A training run from start to end: a worker that takes the steps, a supervisor that outlives its
//! failures, and the files that they write.

pub mod clock;
mod full_trainer;
pub mod journal;
mod link;
mod lock;
mod metadata;
mod outputs;
mod recovery;
mod snapshot;
mod state;
mod supervisor;
mod tensorboard;
#[cfg(test)]
mod tests;
mod worker;

pub use self::link::serve;
pub use self::supervisor::supervise;
