//! A run from its config to its outcome.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::ops::ControlFlow;

use super::advice::Measurements;
use super::lock::RunLock;
use super::start::{Ask, Beginning};
use super::supervisor::{Caller, interrupted};
use super::team::{self, Ranks, Team};
use super::tensorboard::Log;
use super::{diffusion, outputs, saves};
use crate::config::TrainConfig;
use crate::error::Result;
use crate::event::{Event, Outcome};
use crate::hardware::Hardware;
use crate::job::state::State;
use crate::job::{Job, full};

#[derive(Clone, Copy, Default)]
pub struct Hooks<'a> {
    /// Asks the user, where one is there.
    pub ask: Option<Ask<'a>>,
    /// Is called before the run first touches its files. From then on, ending the program is a kill.
    pub before_writing: Option<&'a dyn Fn()>,
    /// The MPI job of which this process is rank 0.
    pub ranks: Option<&'a Ranks>,
    /// Makes the first worker fail, for tests.
    pub refuse_allocation: Option<u64>,
}

impl Hooks<'_> {
    /// Whether someone is there to make room on a disk.
    pub fn is_attended(&self) -> bool {
        self.ask.is_some()
    }
}

/// Runs a job to its end. `observe` gets each event, and `None` while nothing happens.
pub fn supervise(
    config: &TrainConfig,
    observe: &mut dyn FnMut(Option<&Event>) -> ControlFlow<()>,
    hooks: Hooks,
) -> Result<Outcome> {
    config.check()?;
    observed(
        observe,
        hooks,
        &config.hardware,
        |report| RunLock::new(config, report),
        |caller| {
            let report = caller.report;
            let mut team = Team::of(&config.hardware, config.fallback, hooks.ranks, report)?;
            let mut beginning = Beginning::decide(
                config,
                &|config| open(config, &team, caller),
                hooks.ask,
                report,
            )?;
            // Rank 0 needs the most memory, so its refusal says best what would fit.
            team.fit(&beginning.job, false, report)?;
            team::demand_proof(&team.world, &beginning, caller)?;
            let state = beginning.take_state()?;
            let Beginning { job, course, .. } = &beginning;
            beginning.notices().into_iter().for_each(|notice| report(Event::notice(notice)));
            let step = state.optimizer.step;
            if !saves::is_finished(job, &job.files, &state) {
                outputs::check_disk_space(job, step, team.world.size)?;
            }
            let log = job
                .config
                .saving
                .log
                .as_ref()
                .map(|root| Log::open(root, config, state.started, step));

            let started = state.started;
            let measurements = RefCell::new(Measurements::after(job, step));
            let measure = |event: Event| {
                measurements.borrow_mut().add(&event);
                report(event)
            };
            let caller = Caller { report: &measure, ..caller };
            let mut supervisor = diffusion::supervisor(job, Some(course), &team, state, caller)?;
            supervisor.log = log.transpose()?;
            let outcome = supervisor.run()?;
            measurements.borrow().advice(job, started).into_iter().for_each(report);
            Ok(outcome)
        },
    )
}

/// Takes a run's `lock`, and has `observe` follow the `run` to its end.
pub(super) fn observed(
    observe: &mut dyn FnMut(Option<&Event>) -> ControlFlow<()>,
    hooks: Hooks,
    hardware: &Hardware,
    lock: impl FnOnce(&dyn Fn(Event)) -> Result<RunLock>,
    run: impl FnOnce(Caller) -> Result<Outcome>,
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

    let lock = lock(&report)?;
    // An absent device should not wait for every picture to be read.
    if hardware.device.is_some() {
        crate::device::candidates(hardware.device)?;
    }
    let caller = Caller {
        show: &|event| show(Some(&event)),
        report: &report,
        wants_stop: &wants_stop,
        hooks,
        lock: &lock,
    };
    run(caller).inspect(|outcome| report(Event::Done(outcome.clone())))
}

/// The job, with its pictures verified and any class pictures drawn.
fn open(config: &TrainConfig, team: &Team, caller: Caller) -> Result<Job> {
    let check_stop = || if (caller.wants_stop)() { Err(interrupted()) } else { Ok(()) };
    let mut job = Job::open_verified(config, caller.report, &check_stop)?;
    full::check_output(&job, caller.report)?;
    if !job.missing_class_pictures().is_empty() {
        outputs::check_disk_space(&job, 0, 1)?;
        diffusion::supervisor(&job, None, team, State::default(), caller)?.run()?;
    }
    job.read_class_pictures(caller.report).map(|()| job)
}
