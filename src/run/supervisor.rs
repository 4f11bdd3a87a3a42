//! Keeps a run's last sound state, writes its files, and replaces each worker that fails.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::mpsc::RecvTimeoutError;
use std::thread;
use std::time::{Duration, Instant};

use super::link::{Assignment, Downlink, Ending, Report};
use super::lock::RunLock;
use super::outputs::Outputs;
use super::recovery::{Attempt, FIRST_CAPS_LAST, LONGEST_CAPS_LAST, Recovery};
use super::snapshot::Snapshot;
use super::state::State;
use super::tensorboard::Log;
use crate::config::{Fallback, TrainConfig};
use crate::error::{Error, ErrorKind, Result};
use crate::event::{Event, Outcome};
use crate::hardware::DeviceName;
use crate::job::{Job, PictureCache, full};
use crate::session::Caps;
use crate::subprocess;

const WRITE_EVERY: Duration = Duration::from_secs(600);
/// How often the caller is asked whether to stop.
const POLL: Duration = Duration::from_millis(100);
/// A worker that is silent and idle for this long has hung. It doubles after each such verdict.
const FIRST_PATIENCE: Duration = Duration::from_secs(20);
/// How long a run that is stopped waits for the step under way, if steps would otherwise be lost.
const GRACE: Duration = Duration::from_secs(30);

/// Runs a job to its end. `observe` gets each event, and `None` while nothing happens.
///
/// `refuse_allocation` makes the first worker fail, for tests.
pub fn supervise(
    config: &TrainConfig,
    observe: &mut dyn FnMut(Option<&Event>) -> ControlFlow<()>,
    refuse_allocation: Option<u64>,
) -> Result<Outcome> {
    let observe = RefCell::new(observe);
    let said = RefCell::new(HashSet::new());
    let stopped = Cell::new(false);
    let show = |event: Option<&Event>| {
        stopped.set(observe.borrow_mut()(event).is_break() || stopped.get())
    };
    // Each new worker would repeat the notices of the last.
    let report = |event: Event| match &event {
        Event::Notice { message } if !said.borrow_mut().insert(message.clone()) => {}
        _ => show(Some(&event)),
    };
    let wants_stop = || {
        show(None);
        stopped.get()
    };

    config.check()?;
    let _claim = RunLock::new(config, &report)?;
    let mut outputs = Outputs::new(config, &report);
    // An absent device should not wait for every picture to be read.
    if config.hardware.device.is_some() {
        crate::device::candidates(config.hardware.device)?;
    }
    let mut job = Job::open_sifted(config, &report, |checkpoint, reader, items| {
        let cache = PictureCache::open(checkpoint)?;
        let go_on = || {
            if wants_stop() { Err(interrupted(0)) } else { Ok(()) }
        };
        reader.verify(items, |item| cache.knows(item), go_on)
    })?;

    full::check_output(&job, &report)?;
    let caller =
        Caller { show: &|event| show(Some(&event)), report: &report, wants_stop: &wants_stop };
    if !job.missing_class_pictures().is_empty() {
        outputs.check_room(&job, 0)?;
        let mut drawing =
            Supervisor::new(&job, Outputs::new(config, &report), None, State::default(), caller)?;
        drawing.orders.only_class = true;
        drawing.run()?;
    }
    job.read_class_pictures(&report)?;

    let state = outputs.resume(&job)?;
    outputs.check_room(&job, state.optimizer.step)?;
    let log = config
        .saving
        .log
        .as_ref()
        .map(|root| Log::open(root, config, state.started, state.optimizer.step));
    let mut supervisor = Supervisor::new(&job, outputs, log.transpose()?, state, caller)?;
    supervisor.orders.refuse_allocation = refuse_allocation;
    let outcome = supervisor.run().and_then(|outcome| supervisor.write_lora().map(|()| outcome));
    // The error that ended the run matters more than a state that cannot be written.
    if let Err(error) = supervisor.write_state() {
        report(Event::notice(error));
    }
    outcome.inspect(|outcome| report(Event::Done(outcome.clone())))
}

struct Supervisor<'a> {
    job: &'a Job,
    outputs: Outputs<'a>,
    log: Option<Log>,
    orders: Assignment,
    /// The last sound state. A full fine-tune's worker writes its own files, and sends outlines.
    state: Snapshot,
    /// The step of the state on disk, and when it was written.
    written: (usize, Instant),
    /// The latest step that the caller has been told of.
    reported: usize,
    recovery: Recovery,
    patience: Duration,
    caller: Caller<'a>,
}

#[derive(Clone, Copy)]
struct Caller<'a> {
    /// Unlike `report`, this repeats a notice.
    show: &'a dyn Fn(Event),
    report: &'a dyn Fn(Event),
    wants_stop: &'a dyn Fn() -> bool,
}

impl<'a> Supervisor<'a> {
    fn new(
        job: &'a Job,
        outputs: Outputs<'a>,
        log: Option<Log>,
        state: State,
        caller: Caller<'a>,
    ) -> Result<Self> {
        let step = state.optimizer.step;
        let orders = Assignment {
            config: job.config.clone(),
            model: job.checkpoint.path.clone(),
            dataset: job.dataset.clone(),
            caps: Caps::NONE,
            caps_last: FIRST_CAPS_LAST,
            avoid: Vec::new(),
            had_gpu: false,
            plain: false,
            sampled: (step > 0).then_some(step),
            only_class: false,
            refuse_allocation: None,
        };
        Ok(Self {
            job,
            outputs,
            log,
            orders,
            state: Snapshot::of(&state, &job.config.out)?,
            written: (step, Instant::now()),
            reported: step,
            recovery: Recovery::default(),
            patience: FIRST_PATIENCE,
            caller,
        })
    }

    fn run(&mut self) -> Result<Outcome> {
        let mut waiting_since = None;
        loop {
            let mut attempt = Attempt::default();
            let began = Instant::now();
            let ending = self.watch(&mut attempt)?;
            self.orders.refuse_allocation = None;
            if !matches!(ending, Ending::NoRoom(_)) {
                waiting_since = None;
            }
            match ending {
                Ending::Finished(outcome) => return Ok(outcome),
                Ending::Dismissed => return Err(interrupted(self.step())),
                _ if (self.caller.wants_stop)() => return Err(interrupted(self.step())),
                Ending::MemoryReturned => {
                    (self.caller.show)(Event::notice(
                        "there may be room for a faster plan now; trying it",
                    ));
                    self.uncap_after(began);
                }
                Ending::NoRoom(error) if self.orders.config.fallback == Fallback::Wait => {
                    if waiting_since.is_none() {
                        (self.caller.show)(Event::notice(format!("{error}; waiting for memory")));
                    }
                    self.uncap_after(*waiting_since.get_or_insert(began));
                    self.write_state()?;
                    self.pause(Duration::from_secs(2))?;
                }
                Ending::NoRoom(error) => return Err(error),
                Ending::Failed(error) => {
                    let cause = error.to_string();
                    self.orders.plain = true;
                    let next = self.recovery.after(error, attempt, &mut self.orders)?;
                    (self.caller.show)(Event::notice(format!(
                        "{cause}; {next}, from step {}",
                        self.step() + 1
                    )));
                    self.pause(self.recovery.rest())?;
                }
            }
        }
    }

    /// Starts a worker and follows it to its end.
    fn watch(&mut self, attempt: &mut Attempt) -> Result<Ending> {
        let mut link = Downlink::start(&self.orders, &mut self.state)?;
        let mut silence = Silence::default();
        let mut stopped = None;
        loop {
            if (self.caller.wants_stop)() {
                if stopped.is_none() {
                    link.dismiss();
                    if self.job.config.full && self.step() < self.reported {
                        (self.caller.show)(Event::notice(
                            "stopping once this step is done and the state is saved",
                        ));
                    }
                    self.write_state()
                        .unwrap_or_else(|error| (self.caller.report)(Event::notice(error)));
                }
                let waited = stopped.get_or_insert_with(Instant::now).elapsed();
                let is_safe = self.step() >= self.reported;
                // A thread cannot be killed, and must not write once the run's claim is gone.
                let leaves = match self.job.config.full || self.orders.only_class {
                    true => is_safe && subprocess::is_enabled(),
                    false => is_safe || waited >= GRACE,
                };
                if leaves {
                    return Ok(Ending::Dismissed);
                }
            }
            let (report, snapshot) = match link.messages.recv_timeout(POLL) {
                Ok(message) => message,
                Err(RecvTimeoutError::Disconnected) => {
                    let cause;
                    (cause, attempt.killed) = link.cause_of_death();
                    return Ok(Ending::Failed(Error::device(cause)));
                }
                Err(RecvTimeoutError::Timeout) if silence.is_a_hang(&link, self.patience) => {
                    self.patience *= 2;
                    return Ok(Ending::Failed(Error::device("the worker stopped answering")));
                }
                Err(RecvTimeoutError::Timeout) => continue,
            };
            silence = Silence { polls: 0, busy_then: None, ..silence };
            match report {
                Report::Beat => {}
                Report::OnHost(is_on_host) => silence.is_on_host = is_on_host,
                Report::Event(Event::Step { step, .. }) if step <= self.reported => {}
                Report::Event(event) => {
                    if let Event::Step { step, .. } = event {
                        self.reported = step;
                    }
                    if let Some(Err(error)) = self.log.as_mut().map(|log| log.add(&event)) {
                        (self.caller.report)(Event::notice(format!("{error}; the log ends here")));
                        self.log = None;
                    }
                    (self.caller.report)(event);
                }
                Report::Opening(device) => (attempt.device, attempt.placed) = (Some(device), None),
                Report::Placed { device, precision, usage, slow } => {
                    attempt.device = Some(device);
                    attempt.placed = Some((precision, usage));
                    silence.slow = slow;
                }
                Report::Trusted => {
                    attempt.trusted = true;
                    self.orders.had_gpu |= attempt.device != Some(DeviceName::CPU);
                }
                Report::Sampling(step) => {
                    attempt.sampling = step.is_some();
                    self.orders.sampled = step.or(self.orders.sampled);
                }
                Report::State(_) => snapshot.into_iter().for_each(|snapshot| self.keep(*snapshot)),
                Report::End(ending) => return Ok(ending),
            }
        }
    }

    fn step(&self) -> usize {
        self.state.step
    }

    fn keep(&mut self, state: Snapshot) {
        if state.step > self.step() {
            self.recovery.moved_on();
        }
        self.state = state;
        let step = self.step();
        let saves = self.job.calendar().saves_at(step);
        if saves || step == self.job.steps() || self.written.1.elapsed() >= WRITE_EVERY {
            // A full disk, or a LoRA that has not moved yet, is no reason to end the run here.
            // The LoRA is first, so that a run that is killed between the two does not go on without it.
            let results = [if saves { self.write_lora() } else { Ok(()) }, self.write_state()];
            results
                .into_iter()
                .filter_map(Result::err)
                .for_each(|error| (self.caller.report)(Event::notice(error)));
        }
    }

    fn write_state(&mut self) -> Result {
        self.written.1 = Instant::now();
        if self.written.0 < self.step() && !self.job.config.full {
            self.outputs.write_state(self.job, |file| self.state.copy(file))?;
            self.written.0 = self.step();
        }
        Ok(())
    }

    fn write_lora(&mut self) -> Result {
        if self.job.config.full {
            return Ok(());
        }
        self.outputs.write_lora(self.job, self.state.state(false)?)
    }

    /// Forgets old lessons about memory. If they were still true, the next are heeded for longer.
    fn uncap_after(&mut self, since: Instant) {
        if since.elapsed() >= self.orders.caps_last {
            self.orders.caps = Caps::NONE;
            self.orders.caps_last = (4 * self.orders.caps_last).min(LONGEST_CAPS_LAST);
        }
    }

    fn pause(&self, length: Duration) -> Result {
        let start = Instant::now();
        while start.elapsed() < length {
            if (self.caller.wants_stop)() {
                return Err(interrupted(self.step()));
            }
            thread::sleep(POLL);
        }
        Ok(())
    }
}

/// Time without a message. It is counted in polls, so that a computer's sleep adds nothing.
#[derive(Default)]
struct Silence {
    polls: u32,
    /// The worker's processor time after the first second.
    busy_then: Option<u64>,
    slow: bool,
    is_on_host: bool,
}

impl Silence {
    /// A worker that waits for a lost device is idle. One that is busy may be compiling, or have a
    /// long stage on a slow device, and gets longer.
    fn is_a_hang(&mut self, link: &Downlink, patience: Duration) -> bool {
        self.polls += 1;
        if self.polls == 10 {
            self.busy_then = link.busy_milliseconds();
        }
        let length = POLL * self.polls;
        if self.is_on_host || length < patience || !self.polls.is_multiple_of(10) {
            return false;
        }
        let idle = self
            .busy_then
            .zip(link.busy_milliseconds())
            .is_some_and(|(then, now)| now.saturating_sub(then) < 250);
        idle || length >= patience * if self.slow { 100 } else { 2 }
    }
}

fn interrupted(step: usize) -> Error {
    Error::new(
        ErrorKind::Interrupted,
        format!("interrupted after step {step}"),
        "run the same command again to resume",
    )
}
