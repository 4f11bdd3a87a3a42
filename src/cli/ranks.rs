//! `train` and `plan` under `mpirun` or `srun`, where only rank 0 speaks to the user.

use std::sync::OnceLock;

use super::training;
use crate::config::TrainConfig;
use crate::error::Result;
use crate::event::Event;
use crate::run::team::{self, Company, Ranks};

static RANKS: OnceLock<Ranks> = OnceLock::new();

/// Does `lead` on rank 0, or in a task that is alone, and `follow` on any other rank.
pub fn together(
    config: &TrainConfig,
    writes: bool,
    report: &dyn Fn(Event),
    lead: impl FnOnce(Option<&Ranks>) -> Result,
    follow: impl FnOnce(&Ranks) -> Result,
) -> Result {
    let ranks = match team::meet(config, writes, training::is_stop_asked, report)? {
        Company::Alone(_claim) => return lead(None),
        Company::Ranks(ranks) => RANKS.get_or_init(|| ranks),
    };
    let world = &ranks.world;
    if writes {
        training::leave_stop_to_launcher();
    }
    match &ranks.objection {
        Some(objection) if world.rank == 0 => return Err(objection.clone()),
        None if world.rank == 0 => return lead(Some(ranks)),
        None => follow(ranks)?,
        Some(_) => {}
    }
    // A launcher ends the whole job as soon as one rank fails, and rank 0 may still be saving.
    world.wait(|| Ok(world.is_over().then_some(())))
}

/// Leaves MPI, once all has been said. `status` is the one that the program is about to end with.
pub fn close(status: u8) {
    RANKS.get().inspect(|ranks| ranks.world.close(status));
}
