//! What a rank other than 0 does: it proves that it has the same run, and then obeys.

use std::collections::VecDeque;

use super::member::Member;
use super::orders::{News, Order};
use super::seat::Seat;
use super::{Ranks, Team, proof};
use crate::config::TrainConfig;
use crate::error::Result;
use crate::event::Event;
use crate::hardware::Hardware;
use crate::mpi::{Backoff, World};
use crate::run::diffusion::JobBrief;
use crate::run::supervisor::interrupted;

/// Returns once rank 0 has ended the job. That rank tells the user of any failure, unless it is
/// itself lost.
pub fn follow(config: &TrainConfig, ranks: &Ranks) -> Result {
    let world = &*ranks.world;
    match serve(config, ranks) {
        Err(error) if !world.is_over() => world.tell(0, &News::Failed(error)),
        _ => Ok(()),
    }
}

fn serve(config: &TrainConfig, ranks: &Ranks) -> Result {
    let world = &*ranks.world;
    let report = &|event| _ = pass_on(world, event);
    let mut team = Team::of(&config.hardware, config.fallback, Some(ranks), report)?;
    let job = &proof::prove(config, world)?;
    team.fit(job, false, report)?;
    world.tell(0, &News::Reply(Default::default()))?;

    let mut post = Post { team: &team, orders: VecDeque::new() };
    let mut member: Option<Member> = None;
    let mut backoff = Backoff::new();
    loop {
        let has_news = match &mut member {
            Some(member) => member.poll(&mut |seats| post.attend(seats))?,
            None => post.attend(&mut [])?,
        };
        let Some(order) = post.orders.pop_front() else {
            backoff.rest(has_news);
            continue;
        };
        if let Order::Begin(forced) = order {
            drop(member.take());
            let own = &config.hardware;
            let hardware = Hardware { precision: forced.unwrap_or(own.precision), ..own.clone() };
            member = Some(Member::new(job, &team, &JobBrief::of(job), &hardware)?);
        }
        let member = member.as_mut().expect("the first order is to begin");
        let reply = member.obey(&order, None, &mut |seats| post.attend(seats))?;
        // The leader must know of a seat's failure by the time that it finds its answer missing.
        post.attend(&mut member.seats)?;
        world.tell(0, &News::Reply(reply))?;
        backoff.rest(true);
    }
}

fn pass_on(world: &World, event: Event) -> Result {
    if matches!(event, Event::Progress { .. }) {
        Ok(())
    } else {
        world.tell(0, &News::Event(event))
    }
}

struct Post<'a> {
    team: &'a Team,
    orders: VecDeque<Order>,
}

impl Post<'_> {
    /// As [`super::member::Attend`].
    fn attend(&mut self, seats: &mut [Seat]) -> Result<bool> {
        let world = &*self.team.world;
        if world.is_over() {
            return Err(interrupted());
        }
        seats
            .iter_mut()
            .flat_map(|seat| seat.events.drain(..))
            .try_for_each(|event| pass_on(world, event))?;
        let mut remarks = seats.iter_mut().flat_map(|seat| seat.remarks.drain(..));
        remarks.try_for_each(|remark| world.tell(0, &News::Remark(remark)))?;
        drop(remarks);
        if let Some(roll) = self.team.changed_roll(seats) {
            world.tell(0, &News::Roll(roll))?;
        }
        // One at a time, so that a halt does not overtake the order that starts the replicas.
        let order = if self.orders.is_empty() { world.hear(0)? } else { None };
        let has_order = order.is_some();
        match order {
            Some(Order::Halt) => seats.iter_mut().for_each(Seat::dismiss),
            order => self.orders.extend(order),
        }
        Ok(has_order)
    }
}
