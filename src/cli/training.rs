//! A run in the terminal, which Ctrl-C stops and saves.

use std::ops::ControlFlow;
use std::process;
use std::sync::atomic::{AtomicBool, Ordering};

use super::terminal::Terminal;
use crate::config::TrainConfig;
use crate::error::Result;
use crate::event::{Event, Outcome};

pub const INTERRUPTED: u8 = 130;

/// Whether there is a run to save before exiting, and whether the user has asked to stop.
static TRAINING: AtomicBool = AtomicBool::new(false);
static STOP: AtomicBool = AtomicBool::new(false);

/// The first request lets a run save itself, and the second does not wait.
pub fn stop() {
    if STOP.swap(true, Ordering::Relaxed) || !TRAINING.load(Ordering::Relaxed) {
        process::exit(INTERRUPTED.into());
    }
}

pub fn train(config: &TrainConfig, terminal: &Terminal) -> Result<Outcome> {
    let mut observe = |event: Option<&Event>| {
        if let Some(event) = event {
            TRAINING.fetch_or(matches!(event, Event::Plan(_)), Ordering::Relaxed);
            terminal.show(event);
        }
        if STOP.load(Ordering::Relaxed) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    };
    let outcome = crate::train::supervise(config, &mut observe, None);
    TRAINING.store(false, Ordering::Relaxed);
    outcome
}
