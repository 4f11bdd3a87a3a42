//! Keeps a run's last good state, writes its files, and replaces each worker that fails.

use std::sync::mpsc::RecvTimeoutError;
use std::time::{Duration, Instant};
use std::{fs, thread};

use super::link::{Assignment, Downlink, Ending, Order, Report};
use super::lock::RunLock;
use super::outputs::Outputs;
use super::pace::Pace;
use super::recovery::{Attempt, FIRST_CAPS_DURATION, MAX_CAPS_DURATION, Recovery};
use super::silence::{POLL, Silence};
use super::snapshot::Snapshot;
use super::start::Course;
use super::tensorboard::Log;
use super::{aside, journal, rescue};
use crate::config::{Fallback, Start};
use crate::error::{Error, ErrorKind, Result};
use crate::event::{Event, Outcome};
use crate::files::run::JOURNAL;
use crate::hardware::DeviceName;
use crate::job::Job;
use crate::job::state::State;
use crate::session::Caps;
use crate::subprocess;

const WRITE_EVERY: Duration = Duration::from_secs(600);

/// A worker that is silent and idle for this long has hung. It doubles after each such verdict.
const FIRST_HANG_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a run that is stopped waits for the step under way, if steps would otherwise be lost.
const GRACE: Duration = Duration::from_secs(30);

pub struct Supervisor<'a> {
    job: &'a Job,
    outputs: Outputs<'a>,
    pub log: Option<Log>,
    pub assignment: Assignment,
    /// How the run starts, until its files have been made ready for that.
    course: Option<&'a Course>,
    started: u64,
    /// The last good state. A full fine-tune's worker writes its own files, and sends outlines.
    state: Snapshot,
    /// Whether the state on disk is to be written again even at the same step.
    is_stored_stale: bool,
    /// When writing the state was last tried.
    written_at: Instant,
    /// The latest step that the caller has been told of.
    reported: usize,
    pace: Pace<'a>,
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
    /// Whether someone is there to make room on a disk.
    pub is_attended: bool,
    pub lock: &'a RunLock,
}

impl<'a> Supervisor<'a> {
    /// Without a `course` it only draws the class pictures that are missing.
    pub fn new(
        job: &'a Job,
        course: Option<&'a Course>,
        state: State,
        caller: Caller<'a>,
    ) -> Result<Self> {
        let step = state.optimizer.step;
        let assignment = Assignment {
            config: job.config.clone(),
            model: job.checkpoint.path.clone(),
            model_files: job.model_files.clone(),
            files: job.files.clone(),
            dataset: job.dataset.clone(),
            shift: job.shift,
            caps: Caps::NONE,
            caps_last: FIRST_CAPS_DURATION,
            avoid: Vec::new(),
            had_gpu: false,
            plain: false,
            sampled: (step > 0).then_some(step),
            only_class: course.is_none(),
            is_attended: caller.is_attended,
            refuse_allocation: None,
        };
        Ok(Self {
            job,
            outputs: Outputs::new(job, step, caller.report),
            log: None,
            assignment,
            course,
            started: state.started,
            state: Snapshot::of(&state, &job.files)?,
            is_stored_stale: false,
            written_at: Instant::now(),
            reported: step,
            pace: Pace::new(job, step),
            recovery: Recovery::default(),
            hang_timeout: FIRST_HANG_TIMEOUT,
            caller,
        })
    }

    /// Runs the job to its end. However it ends, all that can be saved is.
    pub fn run(&mut self) -> Result<Outcome> {
        let Caller { report, wants_stop, is_attended, .. } = self.caller;
        let warn = |error| report(Event::notice(error));
        let outcome = self.follow_workers().and_then(|outcome| {
            match rescue::persist(report, wants_stop, || self.write_lora()) {
                Err(error) if error.kind() == ErrorKind::BadInput => Err(interrupted()),
                written => written.map(|()| outcome),
            }
        });
        let error = match outcome {
            Ok(outcome) => {
                self.write_state().unwrap_or_else(warn);
                return Ok(outcome);
            }
            Err(error) => error,
        };
        // The state is first, as time may be short. The error that ended the run matters more
        // than any of these.
        rescue::persist(report, &|| !is_attended, || self.write_state()).unwrap_or_else(warn);
        if error.kind() != ErrorKind::Unsound {
            self.write_lora().unwrap_or_else(warn);
        }
        Err(self.explain(error))
    }

    /// Says truly how much of a run that ended early is on the disk.
    fn explain(&self, error: Error) -> Error {
        let kept = if self.course.is_some() {
            self.step()
        } else {
            self.outputs.stored_step(self.started)
        };
        let lost = (kept < self.reported)
            .then(|| format!("steps {} to {} could not be saved", kept + 1, self.reported));
        if error.kind() == ErrorKind::Unsound {
            return error.saved_at(kept);
        } else if error.kind() != ErrorKind::Interrupted {
            let saved = format!("the run is saved after step {kept}");
            lost.or((kept > 0).then_some(saved))
                .into_iter()
                .for_each(|text| (self.caller.report)(Event::notice(text)));
            return error.saved_at(kept);
        }
        let is_restart = self.job.config.start == Start::Restart && self.course.is_none();
        let again = format!(
            "run the same command again{}",
            if is_restart { ", without --restart," } else { "" }
        );
        let (message, remedy) = match (lost, kept) {
            (None, 0) => return interrupted().saved_at(0),
            (None, _) => (format!("interrupted after step {kept}"), format!("{again} to resume")),
            (Some(lost), 0) => {
                (format!("interrupted, and {lost}"), format!("{again} to start over"))
            }
            (Some(lost), _) => {
                (format!("interrupted, and {lost}"), format!("{again} to resume after step {kept}"))
            }
        };
        Error::new(ErrorKind::Interrupted, message, remedy).saved_at(kept)
    }

    fn follow_workers(&mut self) -> Result<Outcome> {
        let mut waiting_since = None;
        loop {
            let mut attempt = Attempt::default();
            let began = Instant::now();
            self.job.model_files.check_present()?;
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
                    self.uncap_after(began);
                }
                Ending::NoRoom(error) if self.assignment.config.fallback == Fallback::Wait => {
                    if waiting_since.is_none() {
                        (self.caller.show)(Event::notice(format!("{error}; waiting for memory")));
                    }
                    self.uncap_after(*waiting_since.get_or_insert(began));
                    self.write_state()
                        .unwrap_or_else(|error| (self.caller.report)(Event::notice(error)));
                    self.pause(Duration::from_secs(2))?;
                }
                Ending::NoRoom(error) => return Err(error),
                Ending::Failed(error) => {
                    // A file that is overwritten under its map gives wrong numbers, or kills the worker.
                    self.job.model_files.check()?;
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
        let request = journal::save_path(&self.job.files.with(JOURNAL));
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
                    if self.job.config.full && is_at_work {
                        (self.caller.show)(Event::notice(
                            "stopping once this step is done and the model is saved",
                        ));
                    }
                    self.write_state()
                        .unwrap_or_else(|error| (self.caller.report)(Event::notice(error)));
                }
                let waited = stopped.get_or_insert_with(Instant::now).elapsed();
                let is_safe = self.step() >= self.reported;
                // A thread cannot be killed, and must not write once the run's lock is gone.
                let may_leave = match self.job.config.full || self.assignment.only_class {
                    true => !is_at_work && subprocess::is_enabled(),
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
            silence.end();

            match report {
                Report::Beat => {}
                Report::OnHost(is_on_host) => silence.is_on_host = is_on_host,
                Report::Event(event) => {
                    is_at_work |= matches!(event, Event::Step { .. });
                    self.pass_on(event);
                }
                Report::Opening(device) => {
                    attempt.device = Some(device);
                    attempt.placed = None;
                }
                Report::Placed { device, precision, usage, slow } => {
                    attempt.device = Some(device);
                    attempt.placed = Some((precision, usage));
                    silence.slow = slow;
                    self.pace.replan();
                    if stopped.is_some() && self.course.is_some() && subprocess::is_enabled() {
                        return Ok(Ending::Dismissed);
                    }
                    if stopped.is_none() {
                        self.take_name()?;
                        link.order(Order::Proceed);
                    }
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
                Report::Answered => {
                    self.write(true);
                    // One that cannot be removed would be answered at every step.
                    is_asked = fs::remove_file(&request).is_err() && request.exists();
                }
                Report::Paused(pause, seconds) => self.pace.paused(pause, seconds),
                Report::End(ending) => return Ok(ending),
            }
        }
    }

    /// Makes the run's files its own. That waits for a plan, so that a run that cannot even start
    /// moves nothing.
    fn take_name(&mut self) -> Result {
        let Some(course) = self.course else { return Ok(()) };
        aside::make_way(self.job, course, self.caller.report)?;
        self.course = None;
        match course {
            Course::Afresh(_) => return self.outputs.write_config(&self.job.files),
            // A change is recorded at once, and a rescued state comes home.
            Course::Continue(..) => self.is_stored_stale = true,
            Course::Resume(stored) => {
                self.is_stored_stale = stored.files == self.job.files.rescued()
            }
        }
        self.write(false);
        Ok(())
    }

    /// Gives the caller an event of the worker's, unless it is a step that was taken again.
    fn pass_on(&mut self, mut event: Event) {
        if let Event::Step { step, seconds, seconds_left, .. } = &mut event {
            if *step <= self.reported {
                return;
            }
            self.reported = *step;
            *seconds_left = Some(self.pace.after_step(*step, *seconds));
        }
        if let Some(Err(error)) = self.log.as_mut().map(|log| log.add(&event)) {
            (self.caller.report)(Event::notice(format!("{error}; the log ends here")));
            self.log = None;
        }
        (self.caller.report)(event);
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
        let is_due =
            self.job.calendar().samples_at(step) || self.written_at.elapsed() >= WRITE_EVERY;
        if saves || is_due || step == self.job.steps() {
            self.write(saves);
        }
    }

    /// A full disk, or a LoRA that has not moved yet, is no reason to end the run here.
    fn write(&mut self, with_lora: bool) {
        // The LoRA is first, so that a run that is killed between the two does not go on without it.
        let lora = if with_lora { self.write_lora() } else { Ok(()) };
        let state = self.write_state();
        for error in [lora, state].into_iter().filter_map(Result::err) {
            (self.caller.report)(Event::notice(error));
        }
        self.caller.lock.renew();
    }

    fn write_state(&mut self) -> Result {
        self.written_at = Instant::now();
        if self.job.config.full || self.course.is_some() {
            return Ok(());
        }
        if self.is_stored_stale || self.outputs.stored_step(self.started) < self.step() {
            self.outputs.write_state(self.started, |file| self.state.copy(file))?;
            self.is_stored_stale = false;
        }
        Ok(())
    }

    fn write_lora(&mut self) -> Result {
        if self.job.config.full || self.course.is_some() || !self.outputs.lacks_save(self.step()) {
            return Ok(());
        }
        self.outputs.write_lora(self.state.state(false)?)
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
