//! Follows a run's workers, and replaces each one that fails.

use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};
use std::{fs, thread};

use super::keeper::Keeper;
use super::link::Downlink;
use super::lock::RunLock;
use super::messages::{Assignment, Brief, Ending, Order, Report};
use super::pace::Pace;
use super::recovery::{self, Attempt, Recovery};
use super::silence::{FIRST_HANG_TIMEOUT, HAS_HUNG, POLL, Silence};
use super::subject::Subject;
use super::team::{self, Team};
use super::tensorboard::Log;
use super::{Hooks, journal};
use crate::config::Fallback;
use crate::error::{Error, ErrorKind, Result};
use crate::event::{Event, Outcome};
use crate::files::run::JOURNAL;
use crate::job::state::State;
use crate::subprocess;

/// How long a run that is stopped waits for the step under way, if steps would otherwise be lost.
const GRACE: Duration = Duration::from_secs(30);

pub struct Supervisor<'a> {
    keeper: Keeper<'a>,
    pub log: Option<Log>,
    /// With one, the worker is a thread that leads the team. It has no device, and replaces its
    /// replicas itself.
    pub team: Option<Team>,
    brief: Brief,
    assignment: Assignment,
    /// The latest step that the caller has been told of.
    reported: usize,
    /// Without one, the worker says how long is left.
    pub pace: Option<Pace<'a>>,
    recovery: Recovery,
    hang_timeout: Duration,
    caller: Caller<'a>,
}

#[derive(Clone, Copy)]
pub struct Caller<'a> {
    /// Unlike `report`, this repeats a notice.
    pub show: &'a dyn Fn(Event),
    pub report: &'a dyn Fn(Event),
    pub wants_stop: &'a dyn Fn() -> bool,
    pub hooks: Hooks<'a>,
    pub lock: &'a RunLock,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        subject: Box<dyn Subject + 'a>,
        brief: Brief,
        assignment: Assignment,
        state: &State,
        caller: Caller<'a>,
    ) -> Result<Self> {
        Ok(Self {
            keeper: Keeper::new(subject, state, caller)?,
            log: None,
            team: None,
            brief,
            assignment,
            reported: state.optimizer.step,
            pace: None,
            recovery: Recovery::default(),
            hang_timeout: FIRST_HANG_TIMEOUT,
            caller,
        })
    }

    /// Runs the job to its end. However it ends, all that can be saved is.
    pub fn run(&mut self) -> Result<Outcome> {
        let outcome =
            self.follow_workers().and_then(|outcome| self.keeper.finish().map(|()| outcome));
        outcome.map_err(|error| self.keeper.end_early(error, self.reported))
    }

    fn follow_workers(&mut self) -> Result<Outcome> {
        let mut waiting_since = None;
        loop {
            let mut attempt = Attempt::default();
            let began = Instant::now();
            self.keeper.subject.check_present()?;
            let ending = self.watch(&mut attempt)?;
            self.assignment.refuse_allocation = None;
            if !matches!(ending, Ending::NoRoom(_)) {
                waiting_since = None;
            }
            match ending {
                Ending::Finished(outcome) => return Ok(outcome),
                Ending::Dismissed => return Err(interrupted()),
                _ if (self.caller.wants_stop)() => return Err(interrupted()),
                Ending::MemoryReturned => {
                    (self.caller.show)(Event::notice(
                        "there may be room for a faster plan now; trying it",
                    ));
                    self.assignment.uncap_after(began);
                }
                Ending::NoRoom(error) if self.assignment.fallback == Fallback::Wait => {
                    if waiting_since.is_none() {
                        (self.caller.show)(Event::notice(format!("{error}; waiting for memory")));
                    }
                    self.assignment.uncap_after(*waiting_since.get_or_insert(began));
                    self.keeper.write(false);
                    self.pause(Duration::from_secs(2))?;
                }
                Ending::NoRoom(error) => return Err(error),
                Ending::Stalled(error) => {
                    let cause = error.to_string();
                    let next = recovery::after_stall(error, attempt, &mut self.assignment)?;
                    self.tell_of_retry(&cause, next);
                }
                Ending::Failed(error) => {
                    // A file that is overwritten under its map gives wrong numbers, or kills the worker.
                    self.keeper.subject.check_unchanged()?;
                    if self.team.is_some() {
                        return Err(error);
                    }
                    let cause = error.to_string();
                    self.assignment.plain = true;
                    let next = self.recovery.after(error, attempt, &mut self.assignment)?;
                    self.tell_of_retry(&cause, next);
                    self.pause(self.recovery.delay())?;
                }
            }
        }
    }

    fn tell_of_retry(&self, cause: &str, next: &str) {
        let step = self.keeper.step() + 1;
        (self.caller.show)(Event::notice(format!("{cause}; {next}, from step {step}")));
    }

    fn start(&mut self) -> Result<Downlink> {
        let (Some(team), Brief::Job(brief)) = (self.team.clone(), self.brief.clone()) else {
            return Downlink::start(&self.brief, &self.assignment, &mut self.keeper.state);
        };
        let assignment = self.assignment.clone();
        let state = self.keeper.state.state(true)?;
        Ok(Downlink::on_thread(assignment.files.clone(), move |link| {
            team::lead(&team, *brief, &assignment, state, link).unwrap_or_else(Ending::Failed)
        }))
    }

    /// Starts a worker and follows it to its end.
    fn watch(&mut self, attempt: &mut Attempt) -> Result<Ending> {
        let mut link = self.start()?;
        let is_team = self.team.is_some();
        let mut silence = Silence::default();
        let mut stopped = None;
        let request = journal::save_path(&self.assignment.files.with(JOURNAL));
        let is_written_by_worker = self.keeper.subject.is_written_by_worker();
        let is_only_class = matches!(&self.brief, Brief::Job(job) if job.only_class);
        let mut is_asked = false;
        let mut is_at_work = false;
        loop {
            if !is_asked && request.exists() {
                is_asked = true;
                link.order(Order::Save);
            }
            if (self.caller.wants_stop)() {
                if stopped.is_none() {
                    link.order(Order::Dismiss);
                    if is_written_by_worker && is_at_work {
                        let first = if is_team { "" } else { "this step is done and " };
                        (self.caller.show)(Event::notice(format!(
                            "stopping once {first}the model is saved"
                        )));
                    }
                    self.keeper.write(false);
                }
                let waited = stopped.get_or_insert_with(Instant::now).elapsed();
                let is_safe = self.keeper.step() >= self.reported;
                // A thread cannot be killed, and must not write once the run's lock is gone.
                let may_leave = match is_written_by_worker || is_only_class {
                    true => !is_at_work && subprocess::is_enabled(),
                    false => is_safe || waited >= GRACE,
                };
                // A team drops the step under way, and so is quick to end by itself.
                if may_leave && !is_team {
                    return Ok(Ending::Dismissed);
                }
            }

            let (report, snapshot) = match link.messages.recv_timeout(POLL) {
                Ok(message) => message,
                Err(RecvTimeoutError::Disconnected) => {
                    let (cause, killed) = link.cause_of_death();
                    attempt.killed = killed;
                    return Ok(Ending::Failed(Error::device(cause)));
                }
                Err(RecvTimeoutError::Timeout)
                    if !is_team && silence.is_a_hang(&link, self.hang_timeout) =>
                {
                    self.hang_timeout *= 2;
                    return Ok(Ending::Failed(Error::device(HAS_HUNG)));
                }
                Err(RecvTimeoutError::Timeout) => continue,
            };
            silence.end();
            attempt.note(&report, &mut self.assignment);

            match report {
                Report::Beat | Report::Opening(_) | Report::Trusted | Report::Replica(_) => {}
                Report::Sampling(_) | Report::Scoring(_) => {}
                Report::Remark(message) => (self.caller.show)(Event::Notice { message }),
                Report::OnHost(is_on_host) => silence.is_on_host = is_on_host,
                Report::Event(event) => {
                    is_at_work |= matches!(event, Event::Step { .. });
                    self.pass_on(event);
                }
                Report::Placed { slow, .. } => {
                    silence.slow = slow;
                    self.pace.iter_mut().for_each(Pace::replan);

                    if stopped.is_none() {
                        self.keeper.take_name()?;
                        link.order(Order::Proceed);
                    }
                }
                Report::State(_) => {
                    if let Some(snapshot) = snapshot {
                        if snapshot.step > self.keeper.step() {
                            self.recovery.made_progress();
                        }
                        self.keeper.keep(*snapshot);
                    }
                }
                Report::Answered => {
                    self.keeper.write(true);
                    // One that cannot be removed would be answered at every step.
                    is_asked = fs::remove_file(&request).is_err() && request.exists();
                }
                Report::Paused(pause, seconds) => {
                    self.pace.iter_mut().for_each(|pace| pace.paused(pause, seconds))
                }
                Report::End(ending) => return Ok(ending),
            }
        }
    }

    /// Gives the caller an event of the worker's, unless it is a step that was taken again.
    fn pass_on(&mut self, mut event: Event) {
        if let Event::Step { step, seconds, seconds_left, .. } = &mut event {
            if *step <= self.reported {
                return;
            }
            self.reported = *step;
            if let Some(pace) = &mut self.pace {
                *seconds_left = Some(pace.after_step(*step, *seconds));
            }
        }
        if let Some(Err(error)) = self.log.as_mut().map(|log| log.add(&event)) {
            (self.caller.report)(Event::notice(format!("{error}; the log ends here")));
            self.log = None;
        }
        (self.caller.report)(event);
    }

    fn pause(&self, length: Duration) -> Result {
        let start = Instant::now();
        while start.elapsed() < length {
            if (self.caller.wants_stop)() {
                return Err(interrupted());
            }
            thread::sleep(POLL);
        }
        Ok(())
    }
}

pub fn interrupted() -> Error {
    Error::new(
        ErrorKind::Interrupted,
        "interrupted before any step was taken",
        "run the same command again",
    )
}
