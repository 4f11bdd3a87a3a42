//! `train` and `plan` under `mpirun` or `srun`, where only rank 0 speaks to the user.

use std::sync::OnceLock;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::Duration;

use super::training;
use crate::config::TrainConfig;
use crate::error::Result;
use crate::event::Event;
use crate::run::team::{self, Claim, Company, Ranks};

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
        Company::Alone(None) => return lead(None),
        Company::Alone(Some(claim)) => return while_unopposed(&claim, || lead(None)),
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

/// Stops a `run`, saved, if a task that started later has the same `--out`.
fn while_unopposed(claim: &Claim, run: impl FnOnce() -> Result) -> Result {
    let (is_running, has_ended) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let watcher = scope.spawn(move || {
            while has_ended.recv_timeout(Duration::from_millis(500))
                == Err(RecvTimeoutError::Timeout)
            {
                claim.check().inspect_err(|_| training::ask_stop())?;
            }
            Ok(())
        });
        let result = run();
        drop(is_running);
        result.or_else(|error| watcher.join().unwrap_or(Ok(())).and(Err(error)))
    })
}

/// Leaves MPI, once all has been said. `status` is the one that the program is about to end with.
pub fn close(status: u8) {
    RANKS.get().inspect(|ranks| ranks.world.close(status));
}
