//! A run in the terminal, which Ctrl-C stops and saves.

use std::ops::ControlFlow;
use std::process;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering};

use super::question;
use super::terminal::{self, Terminal};
use crate::cancel::CancelToken;
use crate::config::TrainConfig;
use crate::error::{Error, ErrorKind, Result};
use crate::event::{Event, Outcome};
use crate::run::journal::Recorder;
use crate::run::team::Ranks;
use crate::run::{Hooks, Question};

pub const INTERRUPTED: u8 = 130;

/// Whether there is a run to save before exiting.
static TRAINING: AtomicBool = AtomicBool::new(false);
/// Whether the user has asked to stop.
static STOP: AtomicBool = AtomicBool::new(false);
/// Whether a second request is only the first again, as a scheduler and a launcher each pass it on.
static IS_PATIENT: AtomicBool = AtomicBool::new(false);
/// Cancelled at that request.
static CANCEL: LazyLock<CancelToken> = LazyLock::new(CancelToken::new);

/// The first request lets a run save itself, and the second does not wait.
pub fn stop() {
    let is_urgent = STOP.swap(true, Ordering::Relaxed) || !TRAINING.load(Ordering::Relaxed);
    if is_urgent && !IS_PATIENT.load(Ordering::Relaxed) {
        let message = match TRAINING.load(Ordering::Relaxed) {
            true => "interrupted without waiting to save",
            false => "interrupted",
        };
        let error = Error::new(ErrorKind::Interrupted, message, "run the command again");
        terminal::print_failure_event(&error);
        process::exit(INTERRUPTED.into());
    }
    CANCEL.cancel();
}

/// Keeps the first request to stop from ending the program, and returns a function that says
/// whether that request has come.
pub fn defer_stop() -> impl Fn() -> bool {
    TRAINING.store(true, Ordering::Relaxed);
    is_stop_asked
}

pub fn ask_stop() {
    STOP.store(true, Ordering::Relaxed);
}

pub fn is_stop_asked() -> bool {
    STOP.load(Ordering::Relaxed)
}

/// Has no request to stop end the program. The ranks stop together, or else the launcher kills them.
pub fn leave_stop_to_launcher() {
    IS_PATIENT.store(true, Ordering::Relaxed);
}

/// Has the first request to stop cancel `work`, which then ends by itself and says how far it got.
pub fn cancellable(work: impl FnOnce() -> Result) -> Result {
    TRAINING.store(true, Ordering::Relaxed);
    CANCEL.watch(|| Ok(work()))?
}

/// Shows a `run` in the terminal, and stops it at Ctrl-C or when `follow` returns true. That is
/// given each event, and `None` while nothing happens.
pub fn stoppable(
    terminal: &Terminal,
    mut follow: impl FnMut(Option<&Event>) -> bool,
    run: impl FnOnce(&mut dyn FnMut(Option<&Event>) -> ControlFlow<()>, Hooks) -> Result<Outcome>,
) -> Result<Outcome> {
    let mut observe = |event: Option<&Event>| {
        event.into_iter().for_each(|event| terminal.show(event));
        if follow(event) || is_stop_asked() {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    };
    let ask = |question: &Question| question::ask(question, terminal);
    let hooks = Hooks {
        ask: question::is_possible().then_some(&ask),
        before_writing: Some(&|| TRAINING.store(true, Ordering::Relaxed)),
        ..Hooks::default()
    };
    run(&mut observe, hooks)
}

pub fn train(config: &TrainConfig, ranks: Option<&Ranks>, terminal: &Terminal) -> Result<Outcome> {
    let warn = |error| terminal.show(&Event::notice(error));
    let mut recorder = Recorder::new(config);
    let record = |event: Option<&Event>| {
        event.into_iter().for_each(|event| recorder.add(event).unwrap_or_else(warn));
        recorder.is_stop_requested() || ranks.is_some_and(|ranks| ranks.world.is_stop_asked())
    };
    let outcome = stoppable(terminal, record, |observe, hooks| {
        crate::run::supervise(config, observe, Hooks { ranks, ..hooks })
    });

    // On stdout, `done` stays the last event.
    match recorder.end(outcome.as_ref().err()) {
        Ok(Some(report)) => terminal.remark(&format!("The report is {}", report.display())),
        Ok(None) => {}
        Err(error) => terminal.remark(&format!("note: {error}")),
    }
    TRAINING.store(false, Ordering::Relaxed);
    outcome
}
