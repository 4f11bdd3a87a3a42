//! Divides one `--ram` among a machine's ranks, and each rank's among its lists and its replicas.

use super::Team;
use crate::device;
use crate::error::{Error, Result};
use crate::event::Event;
use crate::hardware::DeviceName;
use crate::job::forecast::plural;
use crate::job::{Job, full, workload};
use crate::planner::{Lists, MemorySize, PROGRAM, Plannable, Spill, Target};
use crate::session::Request;
use crate::size::{MIB, describe};

/// What MPI is allowed for itself, and for the messages to and from each other rank.
const MPI: u64 = 64 * MIB;
const MAIL: u64 = 4 * MIB;

/// Bytes of host memory.
#[derive(Clone, Default)]
pub struct Budget {
    /// All that the rank may take.
    pub whole: u64,
    /// What its member takes, and for rank 0 the supervisor.
    pub own: u64,
    /// What each card's replica may.
    pub replicas: Vec<u64>,
    pub spill: Spill,
    /// What each step writes to the disk.
    pub written: u64,
}

impl Team {
    /// Leaves out the last cards if the host has no room to serve them all. `imagine` is as in
    /// [`Request`].
    pub fn fit(&mut self, job: &Job, imagine: bool, report: &dyn Fn(Event)) -> Result {
        if !self.is_shared() {
            return Ok(());
        }
        let request = Request { imagine, ..workload::of_replica(job, self.replicas(), report) };
        let whole =
            request.available(None, MemorySize { vram: 0, ram: 0 }).ram / self.neighbours as u64;
        let mut needs = self.needs(&request)?;
        let levels =
            if full::can_spill(job) { full::lists(job).levels() } else { &[Spill::Nothing] };

        loop {
            let lists = self.lists(job);
            let own = |spill| self.held(job) + lists.in_memory(spill);
            let surplus = |spill| whole.checked_sub(own(spill) + needs.iter().sum::<u64>());
            let fitting = levels.iter().find_map(|spill| Some((*spill, surplus(*spill)?)));
            if fitting.is_none() && needs.len() > 1 {
                needs.pop();
                let card = self.cards.pop().expect("each card has its need")[0];
                report(Event::notice(format!(
                    "{card} is left out, as {} of host memory is too little to serve it beside the others; close other programs or raise --ram",
                    describe(whole)
                )));
                continue;
            }
            // A last card that is alone no longer needs these lists, and plans for itself.
            let Some((spill, surplus)) = fitting else {
                let needed = own(levels[levels.len() - 1]) + needs[0];
                return if self.is_shared() { Err(self.too_small(needed, whole)) } else { Ok(()) };
            };
            let replicas = needs.iter().map(|need| need + surplus / needs.len() as u64).collect();
            self.budget =
                Budget { whole, own: own(spill), replicas, spill, written: lists.on_disk(spill) };
            return Ok(());
        }
    }

    fn too_small(&self, needed: u64, whole: u64) -> Error {
        let ranks = self.neighbours;
        let [needed, whole, all] = [needed, whole, needed * ranks as u64].map(describe);
        Error::input(
            format!(
                "a rank needs at least {needed} of host memory, and may have {whole}, as its machine has {}",
                plural(ranks, "rank")
            ),
            format!(
                "they would fit in {all}: close other programs, raise --ram, or start fewer ranks there"
            ),
        )
    }

    /// The least that each card's replica can work in. Like cards are planned for once.
    fn needs(&self, request: &Request) -> Result<Vec<u64>> {
        let mut known: Vec<(Target, u64)> = Vec::new();
        let need = |card: &Vec<DeviceName>| {
            let target = match device::candidates(Some(card[0]))?.0.first() {
                Some(gpu) => request.target(gpu, None)?,
                None => Target::cpu(request.hardware.precision),
            };
            let is_alike = |other: &Target| target == Target { name: target.name, ..other.clone() };
            let earlier = known.iter().find(|(other, _)| is_alike(other)).map(|(_, need)| *need);
            let need = earlier.unwrap_or_else(|| request.workload.min_memory(&target).ram);
            known.push((target, need));
            Ok(need)
        };
        self.cards.iter().map(need).collect()
    }

    /// A rank has all the values, a gradient for each replica, and its shard of the rest.
    fn lists(&self, job: &Job) -> Lists {
        let whole = full::lists(job);
        let ranks = self.world.size as u64;
        let gradient = whole.gradient * self.cards.len() as u64 + whole.gradient.div_ceil(ranks);
        Lists { moments: whole.moments.div_ceil(ranks), gradient, ..whole }
    }

    fn held(&self, job: &Job) -> u64 {
        let lists = full::lists(job);
        let ranks = self.world.size as u64;
        let states = match (self.world.rank, job.config.full) {
            (_, true) => full::temporary_bytes(job) as u64,
            (0, false) => workload::held_for_states(job),
            (_, false) => 0,
        };
        let mail = MPI + MAIL * ranks + (lists.gradient / 2).min(6 * MAIL * ranks);
        // A full fine-tune's shards are put together on the disk, a window at a time.
        let gathering = if job.config.full { lists.window.min(lists.moments) } else { 0 };
        let listings = (4 + self.cards.len()) * workload::listing_bytes(job);
        PROGRAM + states + listings as u64 + if ranks > 1 { mail + gathering } else { 0 }
    }
}
