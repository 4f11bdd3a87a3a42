//! One device's place in a team. It follows that device's replica, and replaces each one that
//! fails as a supervisor would, while the other devices go on.

use std::ops::Range;
use std::sync::mpsc::TryRecvError;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::forecast::Offer;
use super::replica::{Answer, ReplicaBrief, ReplicaReport, Task};
use crate::error::{Error, ErrorKind};
use crate::event::Event;
use crate::hardware::{DeviceName, Precision};
use crate::job::state::State;
use crate::run::link::Downlink;
use crate::run::messages::{Assignment, Brief, Ending, Report};
use crate::run::recovery::{Attempt, Recovery};
use crate::run::silence::{FIRST_HANG_TIMEOUT, HAS_HUNG, POLL, Silence};
use crate::run::snapshot::Snapshot;

/// The first and the longest wait before a card is tried again: one that is full, and one that
/// worked and now keeps failing.
const WAITS_FOR_ROOM: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(30)];
const WAITS_FOR_REPAIR: [Duration; 2] = [Duration::from_secs(60), Duration::from_secs(16 * 60)];
/// A replica that takes longer to die is stuck, and its seat is not waited for.
const MAX_DYING: Duration = Duration::from_secs(10);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum Condition {
    /// It will be ready soon, or else out.
    Starting,
    Ready,
    /// It is not waited for, though it may come back.
    Out(Error),
    /// The run cannot go on, on any device.
    Fatal(Error),
    /// The CPU, which stands by for when every card is out.
    Spare,
}

/// What the leader knows of a seat.
#[derive(Clone, Serialize, Deserialize)]
pub struct Status {
    pub device: DeviceName,
    pub condition: Condition,
    /// Its latest plan, and how many it has had.
    pub offer: Option<Offer>,
    pub plans: usize,
    pub peak_vram_bytes: u64,
    /// Whether it has ever been ready.
    pub has_worked: bool,
}

impl Status {
    pub fn new(device: DeviceName, condition: Condition) -> Self {
        Self { device, condition, offer: None, plans: 0, peak_vram_bytes: 0, has_worked: false }
    }
}

pub struct Seat {
    pub status: Status,
    /// Whether that has changed, what its replicas have said and what has become of them, since
    /// these were last taken.
    pub has_changed: bool,
    pub events: Vec<Event>,
    pub remarks: Vec<String>,
    /// Whether it has a task. If it no longer has, and has no answer, the task is lost.
    pub is_busy: bool,
    pub answer: Option<Answer>,
    pub finals: Vec<Range<usize>>,
    /// What comes before its device's name in a notice.
    owner: String,
    brief: Brief,
    assignment: Assignment,
    /// The card's other backends, for one that never passes its self-check.
    others: Vec<DeviceName>,
    link: Option<Downlink>,
    /// The last replica, and since when it has been dying. No other may have its list before it is gone.
    dying: Option<(JoinHandle<()>, Instant)>,
    /// When the next replica is due, if one is.
    start_at: Option<Instant>,
    /// When the present replica started, or the seat was last found to be out.
    since: Instant,
    out_wait: Duration,
    attempt: Attempt,
    recovery: Recovery,
    silence: Silence,
    listened: Instant,
    hang_timeout: Duration,
}

impl Seat {
    /// It is a spare until it is woken.
    pub fn new(
        owner: String,
        card: &[DeviceName],
        brief: ReplicaBrief,
        assignment: Assignment,
    ) -> Self {
        Self {
            status: Status::new(card[0], Condition::Spare),
            has_changed: true,
            events: Vec::new(),
            remarks: Vec::new(),
            is_busy: false,
            answer: None,
            finals: Vec::new(),
            owner,
            brief: Brief::Replica(Box::new(brief)),
            assignment,
            others: card[1..].iter().rev().copied().collect(),
            link: None,
            dying: None,
            start_at: None,
            since: Instant::now(),
            out_wait: Duration::ZERO,
            attempt: Attempt::default(),
            recovery: Recovery::default(),
            silence: Silence::default(),
            listened: Instant::now(),
            hang_timeout: FIRST_HANG_TIMEOUT,
        }
    }

    pub fn wake(&mut self) {
        self.leave(Condition::Starting, Some(Duration::ZERO));
    }

    /// Ends its replica, with any task, and starts no other.
    pub fn dismiss(&mut self) {
        self.leave(Condition::Spare, None);
    }

    pub fn is_in_f16(&self) -> bool {
        matches!(self.attempt.placed, Some((Precision::F16, _)))
    }

    /// Whether the run is waiting for it, so that its progress is worth showing.
    pub fn is_awaited(&self) -> bool {
        self.is_busy || self.status.condition == Condition::Starting && !self.status.has_worked
    }

    /// A seat that has failed since the leader last heard of it loses the task.
    pub fn assign(&mut self, task: Task) {
        self.answer = None;
        self.finals.clear();
        if let (Condition::Ready, Some(link)) = (&self.status.condition, &mut self.link) {
            link.assign(task);
            self.is_busy = true;
            self.silence.end();
        }
    }

    /// Takes in what has happened, and says whether anything has.
    pub fn poll(&mut self) -> bool {
        if self.is_stuck() && self.status.condition == Condition::Starting {
            self.step_out(
                Error::device("its last worker is stuck in the driver"),
                Some(WAITS_FOR_ROOM),
            );
        }
        if self.dying.is_none() && self.start_at.take_if(|time| *time <= Instant::now()).is_some() {
            self.start();
        }
        let Some(link) = &mut self.link else { return false };
        match link.messages.try_recv() {
            Ok((report, _)) => {
                self.silence.end();
                return self.hear(report);
            }
            Err(TryRecvError::Disconnected) => {
                let (cause, killed) = link.cause_of_death();
                self.attempt.killed = killed;
                self.fail(Error::device(cause));
            }
            Err(TryRecvError::Empty) if self.listened.elapsed() >= POLL => {
                self.listened = Instant::now();
                let is_at_work = self.is_busy || self.status.condition != Condition::Ready;
                if is_at_work && self.silence.is_a_hang(link, self.hang_timeout) {
                    self.hang_timeout *= 2;
                    self.fail(Error::device(HAS_HUNG));
                }
            }
            Err(TryRecvError::Empty) => {}
        }
        false
    }

    /// It also forgets a replica that is gone.
    fn is_stuck(&mut self) -> bool {
        self.dying.take_if(|(reaper, _)| reaper.is_finished());
        self.dying.as_ref().is_some_and(|(_, since)| since.elapsed() >= MAX_DYING)
    }

    fn start(&mut self) {
        if !matches!(self.status.condition, Condition::Out(_)) {
            self.since = Instant::now();
        }
        self.attempt = Attempt::default();
        self.silence = Silence::default();
        let nothing = Snapshot::of(&State::default(), &self.assignment.files);
        match nothing
            .and_then(|mut nothing| Downlink::start(&self.brief, &self.assignment, &mut nothing))
        {
            Ok(link) => self.link = Some(link),
            Err(error) => self.fail(error),
        }
    }

    /// Says whether it was more than a beat.
    fn hear(&mut self, report: Report) -> bool {
        self.attempt.note(&report, &mut self.assignment);
        match report {
            Report::Beat => return false,
            Report::Event(Event::Progress { .. }) if !self.is_awaited() => {}
            Report::Event(event) => self.events.push(event),
            Report::Placed { slow, .. } => self.silence.slow = slow,
            Report::Replica(ReplicaReport::Planned(offer)) => {
                self.status.offer = Some(*offer);
                self.status.plans += 1;
                self.has_changed = true;
            }
            Report::Replica(ReplicaReport::Ready(times)) => {
                self.status.offer.iter_mut().for_each(|offer| offer.times = times);
                if self.status.has_worked || self.status.condition != Condition::Starting {
                    self.tell("it is ready to take its share".into());
                }
                self.status.condition = Condition::Ready;
                self.since = Instant::now();
                self.has_changed = true;
                self.status.has_worked = true;
            }
            Report::Replica(ReplicaReport::Final(parts)) => self.finals.extend(parts),
            Report::Replica(ReplicaReport::Done(answer, vram_bytes)) => {
                self.has_changed |= vram_bytes != self.status.peak_vram_bytes;
                self.status.peak_vram_bytes = vram_bytes;
                self.answer = Some(answer);
                self.is_busy = false;
            }
            Report::End(Ending::MemoryReturned) => {
                self.tell("there may be room for a faster plan now; trying it".into());
                self.assignment.uncap_after(self.since);
                self.wake();
            }
            Report::End(Ending::NoRoom(error)) => {
                self.assignment.uncap_after(self.since);
                self.step_out(error, Some(WAITS_FOR_ROOM));
            }
            Report::End(Ending::Failed(error)) => self.fail(error),
            _ => {}
        }
        true
    }

    /// Its gradient has been found sound, so its earlier failures no longer count.
    pub fn has_delivered(&mut self) {
        self.recovery.made_progress();
        self.out_wait = Duration::ZERO;
    }

    pub fn fail(&mut self, error: Error) {
        self.answer = None;
        self.assignment.plain = true;
        let cause = error.to_string();
        let was_aside = self.attempt.sampling || self.attempt.scoring;
        match self.recovery.after(error, self.attempt, &mut self.assignment) {
            Ok(_) if matches!(self.status.condition, Condition::Out(_)) => {
                self.leave(self.status.condition.clone(), Some(self.out_wait))
            }
            Ok(next) => {
                let next = if self.attempt.sampling { "trying again" } else { next };
                let meanwhile =
                    if was_aside { "" } else { ", while any other devices take its share" };
                self.tell(format!("{cause}; {next}{meanwhile}"));
                self.leave(Condition::Starting, Some(self.recovery.delay()));
            }
            Err(error) if error.kind() == ErrorKind::BadInput && self.attempt.placed.is_some() => {
                self.leave(Condition::Fatal(error), None)
            }
            Err(_)
                if !self.status.has_worked
                    && let Some(other) = self.others.pop() =>
            {
                self.tell(format!("{cause}; trying the same card as {other}"));
                self.status.device = other;
                self.assignment.hardware.device = Some(other);
                self.recovery = Recovery::default();
                self.wake();
            }
            Err(error) => {
                let may_mend = self.status.has_worked && error.kind() == ErrorKind::Device;
                self.recovery = Recovery::default();
                self.step_out(error, may_mend.then_some(WAITS_FOR_REPAIR));
            }
        }
    }

    fn step_out(&mut self, error: Error, waits: Option<[Duration; 2]>) {
        if !matches!(self.status.condition, Condition::Out(_)) {
            let until = if waits.is_some() { "until it is back" } else { "in this run" };
            self.tell(format!("{error}; it has no share {until}"));
            self.since = Instant::now();
        }
        let wait = waits.map(|[first, longest]| (2 * self.out_wait).clamp(first, longest));
        self.out_wait = wait.unwrap_or_default();
        self.leave(Condition::Out(error), wait);
    }

    /// Ends the replica, and has the next start after a `delay`.
    fn leave(&mut self, condition: Condition, delay: Option<Duration>) {
        if let Some(link) = self.link.take() {
            self.dying = Some((link.abandon(), Instant::now()));
        }
        self.is_busy = false;
        self.start_at = delay.map(|delay| Instant::now() + delay);
        self.status.condition = condition;
        self.has_changed = true;
    }

    fn tell(&mut self, news: String) {
        self.remarks.push(format!("{}{}: {news}", self.owner, self.status.device));
    }
}

impl Drop for Seat {
    /// Whatever follows the run may need the card's memory.
    fn drop(&mut self) {
        self.dismiss();
        while !self.is_stuck() && self.dying.is_some() {
            thread::sleep(Duration::from_millis(1));
        }
    }
}
