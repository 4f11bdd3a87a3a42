//! Where everything lives: the planner decides, and the executor moves and recomputes.

mod banks;
mod cost;
mod executor;
mod list;
mod plan;
mod planner;
mod run;
mod supply;
#[cfg(test)]
mod tests;

pub use banks::Bank;
pub use cost::{Footprint, Rates, StageCost};
pub use executor::{Executor, Source, Types};
pub use list::{List, PIECE, each_piece, release};
pub use plan::{Activations, Home, Plan, StagePlan};
pub use planner::{Budget, Problem, fastest, leanest};
pub use run::{Lora, Run};
