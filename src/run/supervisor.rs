//! Keeps a run's last good state, writes its files, and replaces each worker that fails.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::ops::ControlFlow;
use std::sync::mpsc::RecvTimeoutError;
use std::thread;
use std::time::{Duration, Instant};

use super::link::{Assignment, Downlink, Ending, Report};
use super::lock::RunLock;
use super::outputs::Outputs;
use super::recovery::{Attempt, FIRST_CAPS_DURATION, MAX_CAPS_DURATION, Recovery};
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
const FIRST_HANG_TIMEOUT: Duration = Duration::from_secs(20);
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
    let shown_notices = RefCell::new(HashSet::new());
    let stopped = Cell::new(false);
    let show = |event: Option<&Event>| {
        if observe.borrow_mut()(event).is_break() {
            stopped.set(true);
        }
    };
    // Each new worker would repeat the notices of the last.
    let report = |event: Event| match &event {
        Event::Notice { message } if !shown_notices.borrow_mut().insert(message.clone()) => {}
        _ => show(Some(&event)),
    };
    let wants_stop = || {
        show(None);
        stopped.get()
    };

    config.check()?;
    let _lock = RunLock::new(config, &report)?;
    let mut outputs = Outputs::new(config, &report);
    // An absent device should not wait for every picture to be read.
    if config.hardware.device.is_some() {
        crate::device::candidates(config.hardware.device)?;
    }
    let mut job = Job::open_sifted(config, &report, |checkpoint, reader, items| {
        let cache = PictureCache::open(checkpoint)?;
        let check_stop = || {
            if wants_stop() { Err(interrupted(0)) } else { Ok(()) }
        };
        reader.verify(items, |item| cache.knows(item), check_stop)
    })?;

    full::check_output(&job, &report)?;
    let caller =
        Caller { show: &|event| show(Some(&event)), report: &report, wants_stop: &wants_stop };
    if !job.missing_class_pictures().is_empty() {
        outputs.check_disk_space(&job, 0)?;
        let mut drawing =
            Supervisor::new(&job, Outputs::new(config, &report), None, State::default(), caller)?;
        drawing.assignment.only_class = true;
        drawing.run()?;
    }
    job.read_class_pictures(&report)?;

    let state = outputs.resume(&job)?;
    outputs.check_disk_space(&job, state.optimizer.step)?;
    let log = config
        .saving
        .log
        .as_ref()
        .map(|root| Log::open(root, config, state.started, state.optimizer.step));
    let mut supervisor = Supervisor::new(&job, outputs, log.transpose()?, state, caller)?;
    supervisor.assignment.refuse_allocation = refuse_allocation;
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
    assignment: Assignment,
    /// The last good state. A full fine-tune's worker writes its own files, and sends outlines.
    state: Snapshot,
    /// The step of the state on disk.
    written_step: usize,
    /// When writing the state was last tried.
    written_at: Instant,
    /// The latest step that the caller has been told of.
    reported: usize,
    recovery: Recovery,
    hang_timeout: Duration,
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
        let assignment = Assignment {
            config: job.config.clone(),
            model: job.checkpoint.path.clone(),
            dataset: job.dataset.clone(),
            caps: Caps::NONE,
            caps_last: FIRST_CAPS_DURATION,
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
            assignment,
            state: Snapshot::of(&state, &job.config.out)?,
            written_step: step,
            written_at: Instant::now(),
            reported: step,
            recovery: Recovery::default(),
            hang_timeout: FIRST_HANG_TIMEOUT,
            caller,
        })
    }

    fn run(&mut self) -> Result<Outcome> {
        let mut waiting_since = None;
        loop {
            let mut attempt = Attempt::default();
            let began = Instant::now();
            let ending = self.watch(&mut attempt)?;
            self.assignment.refuse_allocation = None;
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
                Ending::NoRoom(error) if self.assignment.config.fallback == Fallback::Wait => {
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
                    self.assignment.plain = true;
                    let next = self.recovery.after(error, attempt, &mut self.assignment)?;
                    (self.caller.show)(Event::notice(format!(
                        "{cause}; {next}, from step {}",
                        self.step() + 1
                    )));
                    self.pause(self.recovery.delay())?;
                }
            }
        }
    }

    /// Starts a worker and follows it to its end.
    fn watch(&mut self, attempt: &mut Attempt) -> Result<Ending> {
        let mut link = Downlink::start(&self.assignment, &mut self.state)?;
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
                // A thread cannot be killed, and must not write once the run's lock is gone.
                let may_leave = match self.job.config.full || self.assignment.only_class {
                    true => is_safe && subprocess::is_enabled(),
                    false => is_safe || waited >= GRACE,
                };
                if may_leave {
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
                Err(RecvTimeoutError::Timeout) if silence.is_a_hang(&link, self.hang_timeout) => {
                    self.hang_timeout *= 2;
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
                Report::Opening(device) => {
                    attempt.device = Some(device);
                    attempt.placed = None;
                }
                Report::Placed { device, precision, usage, slow } => {
                    attempt.device = Some(device);
                    attempt.placed = Some((precision, usage));
                    silence.slow = slow;
                }
                Report::Trusted => {
                    attempt.trusted = true;
                    self.assignment.had_gpu |= attempt.device != Some(DeviceName::CPU);
                }
                Report::Sampling(step) => {
                    attempt.sampling = step.is_some();
                    self.assignment.sampled = step.or(self.assignment.sampled);
                }
                Report::State(_) => {
                    if let Some(snapshot) = snapshot {
                        self.keep(*snapshot);
                    }
                }
                Report::End(ending) => return Ok(ending),
            }
        }
    }

    fn step(&self) -> usize {
        self.state.step
    }

    fn keep(&mut self, state: Snapshot) {
        if state.step > self.step() {
            self.recovery.made_progress();
        }
        self.state = state;
        let step = self.step();
        let saves = self.job.calendar().saves_at(step);
        if saves || step == self.job.steps() || self.written_at.elapsed() >= WRITE_EVERY {
            // A full disk, or a LoRA that has not moved yet, is no reason to end the run here.
            // The LoRA is first, so that a run that is killed between the two does not go on without it.
            let lora = if saves { self.write_lora() } else { Ok(()) };
            let state = self.write_state();
            for error in [lora, state].into_iter().filter_map(Result::err) {
                (self.caller.report)(Event::notice(error));
            }
        }
    }

    fn write_state(&mut self) -> Result {
        self.written_at = Instant::now();
        if self.written_step < self.step() && !self.job.config.full {
            self.outputs.write_state(self.job, |file| self.state.copy(file))?;
            self.written_step = self.step();
        }
        Ok(())
    }

    fn write_lora(&mut self) -> Result {
        if self.job.config.full {
            return Ok(());
        }
        self.outputs.write_lora(self.job, self.state.state(false)?)
    }

    /// Lifts the memory caps once they have expired. Any that follow hold four times as long.
    fn uncap_after(&mut self, since: Instant) {
        if since.elapsed() >= self.assignment.caps_last {
            self.assignment.caps = Caps::NONE;
            self.assignment.caps_last = (4 * self.assignment.caps_last).min(MAX_CAPS_DURATION);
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
    fn is_a_hang(&mut self, link: &Downlink, hang_timeout: Duration) -> bool {
        self.polls += 1;
        if self.polls == 10 {
            self.busy_then = link.busy_milliseconds();
        }
        let length = POLL * self.polls;
        if self.is_on_host || length < hang_timeout || !self.polls.is_multiple_of(10) {
            return false;
        }
        let idle = self
            .busy_then
            .zip(link.busy_milliseconds())
            .is_some_and(|(then, now)| now.saturating_sub(then) < 250);
        idle || length >= hang_timeout * if self.slow { 100 } else { 2 }
    }
}

fn interrupted(step: usize) -> Error {
    Error::new(
        ErrorKind::Interrupted,
        format!("interrupted after step {step}"),
        "run the same command again to resume",
    )
}
