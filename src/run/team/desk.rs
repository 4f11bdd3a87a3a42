//! Where the leader hears from its own seats and from the other ranks.

use super::orders::{News, Order, Reply, Roll};
use super::seat::Seat;
use super::{Team, of_rank};
use crate::error::Result;
use crate::event::Event;
use crate::run::link::Uplink;
use crate::run::messages::Report;

pub struct Desk<'a> {
    team: &'a Team,
    link: &'a Uplink,
    /// Each rank's.
    pub rolls: Vec<Roll>,
    pub replies: Vec<Option<Reply>>,
    pub is_halted: bool,
}

impl<'a> Desk<'a> {
    pub fn new(team: &'a Team, link: &'a Uplink) -> Self {
        let ranks = team.world.size;
        let replies = (0..ranks).map(|_| None).collect();
        Self { team, link, rolls: vec![team.roll(Vec::new()); ranks], replies, is_halted: false }
    }

    pub fn send(&self, order: &Order) -> Result {
        self.team.world.others().try_for_each(|to| self.team.world.tell(to, order))
    }

    /// Ends every replica of the run, so that any order under way ends soon.
    pub fn halt(&mut self, seats: &mut [Seat]) -> Result {
        seats.iter_mut().for_each(Seat::dismiss);
        if std::mem::replace(&mut self.is_halted, true) { Ok(()) } else { self.send(&Order::Halt) }
    }

    /// As [`super::member::Attend`].
    pub fn attend(&mut self, seats: &mut [Seat]) -> Result<bool> {
        let world = &*self.team.world;
        let report = |event| self.link.send(Report::Event(event));
        // One bar cannot show how far each device is.
        let shown = seats.iter().position(Seat::is_awaited);
        for (place, seat) in seats.iter_mut().enumerate() {
            let is_shown =
                |event: &Event| shown == Some(place) || !matches!(event, Event::Progress { .. });
            seat.events.drain(..).filter(is_shown).for_each(report);
            seat.remarks.drain(..).for_each(|remark| self.link.send(Report::Remark(remark)));
        }
        if let Some(roll) = self.team.changed_roll(seats) {
            self.rolls[0] = roll;
        }

        let mut has_news = false;
        for rank in world.others() {
            while let Some(news) = world.hear(rank)? {
                has_news = true;
                match news {
                    News::Event(event) => report(event),
                    News::Remark(remark) => self.link.send(Report::Remark(remark)),
                    News::Roll(roll) => self.rolls[rank] = roll,
                    News::Reply(reply) => self.replies[rank] = Some(reply),
                    News::Lacks(_) => unreachable!("that is said only during the proof"),
                    News::Failed(error) => return Err(of_rank(world, rank, error)),
                }
            }
        }
        if self.link.is_dismissed() && !self.is_halted {
            self.halt(seats)?;
        }
        Ok(has_news)
    }
}

impl Team {
    /// The roll of these `seats`, if it has changed since this was last called.
    pub(super) fn changed_roll(&self, seats: &mut [Seat]) -> Option<Roll> {
        let has_changed =
            seats.iter_mut().fold(false, |any, seat| std::mem::take(&mut seat.has_changed) | any);
        has_changed.then(|| self.roll(seats.iter().map(|seat| seat.status.clone()).collect()))
    }
}
