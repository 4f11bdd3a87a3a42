//! Where everything lives: the planner decides, and the executor moves and recomputes.

mod cost;
mod executor;
mod plan;
mod planner;
mod run;
mod supply;
#[cfg(test)]
mod tests;

pub use cost::{Footprint, Rates, StageCost};
pub use executor::{Executor, Source, Types};
pub use plan::{Activations, Home, Plan};
pub use planner::{Budget, Problem, fastest, leanest};
pub use run::{Lora, Run};
