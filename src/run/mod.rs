//! A training run from start to end: how it starts, a worker that takes the steps, a supervisor that
//! outlives its failures, and the files that they write.

mod advice;
pub mod aside;
mod attempt;
mod difference;
mod diffusion;
mod full_trainer;
mod health;
mod inputs;
pub mod journal;
mod keeper;
mod link;
pub mod lock;
mod messages;
pub mod metadata;
mod outputs;
mod pace;
mod reading;
mod recovery;
mod rescue;
pub mod saves;
mod silence;
mod singan;
mod snapshot;
mod solo;
mod start;
pub mod stored;
mod subject;
mod supervisor;
pub mod team;
mod tensorboard;
#[cfg(test)]
mod tests;
mod training;
mod worker;

pub use self::link::serve;
pub use self::singan::{SinGanConfig, TRAINER, supervise_singan};
pub use self::start::{Beginning, Question};
pub use self::stored::Stored;
pub use self::training::{Hooks, supervise};
