//! What every worker does, whatever it trains: it opens a device as its assignment says, tells its
//! supervisor of each step of that, and says how its attempt ended.

use std::cell::Cell;
use std::time::{Duration, Instant};

use super::link::Uplink;
use super::messages::{Assignment, Brief, Ending, Report};
use super::{singan, solo, team};
use crate::error::{ErrorKind, Result};
use crate::event::{Event, Forecast, Outcome};
use crate::hardware::DeviceName;
use crate::job::state::State;
use crate::session::{Placeable, Placement, Request, Session};
use crate::system::Awake;

/// The most work that the supervisor may be behind, apart from the step under way.
pub const MAX_UNSENT: Duration = Duration::from_secs(15);
/// How often to check whether memory has come back.
const CHECK_EVERY: Duration = Duration::from_secs(10);

/// A worker's view of its attempt.
pub struct Attempt<'a> {
    pub assignment: &'a Assignment,
    pub link: &'a Uplink,
    pub report: &'a dyn Fn(Event),
    opening: &'a dyn Fn(DeviceName),
    is_placed: &'a Cell<bool>,
}

pub fn work(brief: Brief, assignment: Assignment, state: State, link: &Uplink) -> Ending {
    let _awake = Awake::keep();
    let is_placed = &Cell::new(false);
    // A GPU that failed its self-check may have been placed before this one.
    let opening = &|name| {
        is_placed.set(false);
        link.send(Report::Opening(name));
    };
    let report = &|event| link.send(Report::Event(event));
    let attempt = Attempt { assignment: &assignment, link, report, opening, is_placed };
    let ending = match brief {
        Brief::Job(brief) => solo::work(&attempt, *brief, state),
        Brief::Replica(brief) => team::serve(&attempt, *brief),
        Brief::SinGan(brief) => singan::work(&attempt, &brief, state),
    };
    ending.unwrap_or_else(|error| match error.kind() {
        ErrorKind::OutOfMemory if !is_placed.get() => Ending::NoRoom(error),
        _ => Ending::Failed(error),
    })
}

impl<'a> Attempt<'a> {
    /// Opens a device for `request`, within what earlier attempts have taught. Each plan that has
    /// a `forecast` is reported.
    pub fn open<W: Placeable>(
        &self,
        request: Request<'a, W>,
        forecast: impl Fn(&Request<'a, W>, &Placement) -> Option<Forecast>,
    ) -> Result<Session<'a, W>> {
        let Self { assignment, link, .. } = *self;
        let request = Request {
            hardware: &assignment.hardware,
            fallback: assignment.fallback,
            caps: assignment.caps,
            avoid: assignment.avoid.clone(),
            on_burn: assignment.on_burn.clone(),
            had_gpu: assignment.had_gpu,
            plain: request.plain || assignment.plain,
            supervised: true,
            opening: self.opening,
            ..request
        };
        let session = Session::open(request, |request, placement| {
            self.is_placed.set(true);
            link.send(Report::Placed {
                device: placement.target.name,
                precision: placement.target.precision(),
                usage: placement.usage,
                slow: placement.is_slow(),
            });
            forecast(request, placement).map(Event::Plan).into_iter().for_each(self.report);
        })?;
        link.send(Report::Trusted);
        if let Some(number) = assignment.refuse_allocation {
            let device = &session.placement.device;
            device.refuse_allocation(device.allocations() + number);
        }
        Ok(session)
    }

    pub fn lookout(&self) -> Lookout {
        let now = Instant::now();
        Lookout { next_check: now + CHECK_EVERY, uncap_at: now + self.assignment.caps_last }
    }
}

/// Watches for memory that has come back.
pub struct Lookout {
    next_check: Instant,
    /// When the memory caps from earlier failures expire.
    uncap_at: Instant,
}

impl Lookout {
    /// The ending that lets a faster plan be tried, if there may be one.
    pub fn ending<W: Placeable>(&mut self, session: &Session<W>) -> Option<Ending> {
        let now = Instant::now();
        (now >= self.next_check).then_some(())?;
        self.next_check = now + CHECK_EVERY;
        session.could_be_faster(now >= self.uncap_at).then_some(Ending::MemoryReturned)
    }
}

pub fn finished<W: Placeable>(session: &Session<W>, steps: usize) -> Ending {
    let device = session.placement.target.name;
    let peak_vram_bytes = session.vram_held();
    Ending::Finished(Outcome { steps, device, peak_vram_bytes })
}
