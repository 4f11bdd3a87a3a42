//! A run on several devices, of one machine or of several.
//!
//! Each device has a *replica*, a worker that computes what it is asked for and keeps nothing. Each
//! rank has a *member*, which touches no device: it gives each replica a *seat*, sums their
//! gradients, and steps its shard of the optimizer. Rank 0's *leader* cuts each batch and runs the
//! training loop, and the other ranks *follow* its orders. Without MPI there is only rank 0.

mod budget;
mod cards;
mod claim;
mod desk;
mod follower;
mod forecast;
mod leader;
mod member;
mod orders;
mod proof;
mod ranks;
mod replica;
mod seat;
mod shares;
mod sum;
mod transfer;

use std::sync::Arc;

use self::budget::Budget;
pub use self::claim::Claim;
pub use self::follower::follow;
pub use self::forecast::{Rehearse, Survey, decline, survey};
pub use self::leader::lead;
pub use self::proof::demand_proof;
pub use self::ranks::{Company, Ranks, meet};
pub use self::replica::{ReplicaBrief, ReplicaReport, Task, serve};
use crate::error::Error;
use crate::hardware::{Choice, DeviceName, Hardware};
use crate::mpi::World;

/// One rank's devices, and its way to the other ranks.
#[derive(Clone)]
pub struct Team {
    pub world: Arc<World>,
    /// For each card, or for the CPU, the backends to try. There are none where one device works
    /// alone and chooses for itself.
    cards: Vec<Vec<DeviceName>>,
    /// The ranks on this machine, with this one.
    neighbours: usize,
    budget: Budget,
}

impl Team {
    pub fn is_shared(&self) -> bool {
        self.cards.len() > 1 || self.world.size > 1
    }

    /// `hardware` for work that the first device does alone.
    pub fn alone(&self, hardware: &Hardware) -> Hardware {
        let first = self.cards.first().map(|card| card[0]);
        hardware.clone().on(first.or(hardware.device).map(Choice::One))
    }

    /// How many devices the whole run has, if each rank has as many as this one.
    fn replicas(&self) -> usize {
        self.cards.len() * self.world.size
    }
}

/// An error that another rank met, as rank 0 tells it.
fn of_rank(world: &World, rank: usize, error: Error) -> Error {
    match rank {
        0 => error,
        _ => Error::new(error.kind(), format!("{}: {error}", world.describe(rank)), error.remedy()),
    }
}
