//! What rank 0 and the other ranks say to each other, apart from numbers.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::replica::{Answer, Task};
use super::seat::Status;
use crate::error::Error;
use crate::event::Event;
use crate::hardware::Precision;
use crate::planner::Spill;

/// Every rank carries out each of these together, and then replies. What is given for each seat is
/// listed rank by rank.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Start the replicas, in place of any there are. A stall may have forced a precision.
    Begin(Option<Precision>),
    /// Take the values, and a shard of the other lists, of the state after so many steps.
    Scatter(usize),
    /// Send the shards back.
    Gather,
    /// Have each seat take its places of a step's batch, and sum their gradients. Those that compute
    /// in f16 scale their loss by the factor.
    Differentiate { step: usize, factor: f32, places: Vec<Vec<Range<usize>>> },
    /// Step down that sum, which has this norm.
    Update { norm: f32, rates: Vec<(Range<usize>, f32)> },
    /// Tasks that use the result so far.
    Assign(Vec<Vec<Option<Task>>>),
    /// End the replicas at once, even in the middle of another order. It has no reply.
    Halt,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Reply {
    /// For each seat. One that had a task and has no answer has failed.
    pub answers: Vec<Option<Answer>>,
    /// Those of the rank's shard of the gradient.
    pub squares: f64,
    /// Whether what the order made of the rank's shard is not finite.
    pub has_diverged: bool,
}

/// A rank's seats, and the host memory that it takes beside them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Roll {
    pub seats: Vec<Status>,
    pub ram_bytes: u64,
    pub ram_budget_bytes: u64,
    pub spill: Spill,
    pub written_bytes: u64,
}

/// From a follower to rank 0.
#[derive(Serialize, Deserialize)]
pub enum News {
    Event(Event),
    Remark(String),
    Roll(Roll),
    Reply(Reply),
    /// It asks for the class picture of this name, which rank 0 has drawn on a disk of its own.
    Lacks(String),
    /// It takes no further part.
    Failed(Error),
}
