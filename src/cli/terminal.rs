//! Prints results to stdout, and progress to stderr.

use std::cell::RefCell;
use std::io::{self, Write};
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressStyle};
use serde::Serialize;

use crate::error::Error;
use crate::event::{Event, Forecast, Unit};
use crate::size::describe;

/// Where stderr is not a terminal, progress is a plain line this often.
const LINE_EVERY: Duration = Duration::from_secs(10);
/// The weight of the newest step in the loss and the speed that are shown.
const SMOOTHING: f64 = 0.05;

pub struct Terminal {
    json: bool,
    bar: ProgressBar,
    run: RefCell<Run>,
    /// Notices from before the first plan. On stdout they follow it, so that it is always first.
    early_notices: RefCell<Vec<Event>>,
}

#[derive(Default)]
struct Run {
    forecast: Option<Forecast>,
    /// Steps since the last plan, and their smoothed loss and seconds.
    steps_seen: u32,
    loss: f64,
    seconds: f64,
    last_line: Option<Instant>,
}

impl Terminal {
    pub fn new(json: bool) -> Self {
        let style = ProgressStyle::with_template("{prefix} {bar:12} {wide_msg}")
            .expect("the template is valid");
        Self {
            json,
            bar: ProgressBar::no_length().with_style(style),
            run: RefCell::default(),
            early_notices: RefCell::default(),
        }
    }

    /// Prints a result as JSON or in words.
    pub fn result(&self, value: &impl Serialize, words: &str) {
        let json = serde_json::to_string(value).expect("results are plain data");
        let line = if self.json { &json } else { words };
        // A reader that has gone away must not end a run.
        self.bar.suspend(|| writeln!(io::stdout(), "{line}")).ok();
    }

    pub fn show(&self, event: &Event) {
        match event {
            Event::Plan(forecast) => {
                self.remark(&forecast.description.join("\n"));
                self.run.replace(Run { forecast: Some(forecast.clone()), ..Run::default() });
            }
            Event::Notice { message } => {
                self.remark(&format!("note: {message}"));
                if self.run.borrow().forecast.is_none() {
                    return self.early_notices.borrow_mut().push(event.clone());
                }
            }
            Event::Progress { task, done, total, unit } => {
                let amount = match (unit, total) {
                    (Unit::Bytes, _) => format!("{} of {}", HumanBytes(*done), HumanBytes(*total)),
                    (Unit::Items, 0) => done.to_string(),
                    (Unit::Items, _) => format!("{done}/{total}"),
                };
                return self.progress(task, *done, *total, amount);
            }
            Event::Step { step, loss, seconds, .. } => self.step(*step, *loss, *seconds),
            Event::HeldOut { step, loss } => {
                self.remark(&format!("held-out loss after step {step}: {loss:.5}"))
            }
            Event::Saved { path } => {
                return self.result(event, &format!("Wrote {}", path.display()));
            }
            Event::Done(outcome) => {
                return self.result(
                    event,
                    &format!("Done: {} steps, ending on {}.", outcome.steps, outcome.device),
                );
            }
        }

        if self.json {
            self.result(event, "");
            for notice in self.early_notices.take() {
                self.result(&notice, "");
            }
        }
    }

    pub fn clear(&self) {
        self.bar.finish_and_clear();
    }

    fn step(&self, step: usize, loss: f32, seconds: f64) {
        let mut run = self.run.borrow_mut();
        run.steps_seen += 1;
        run.loss += (f64::from(loss) - run.loss) * SMOOTHING.max(1.0 / f64::from(run.steps_seen));
        // The first step also compiles kernels, so the second replaces it.
        run.seconds +=
            (seconds - run.seconds) * SMOOTHING.max(1.0 / f64::from(run.steps_seen.max(2) - 1));

        let Some(Forecast { steps, device, vram_bytes, ram_bytes, .. }) = run.forecast else {
            return;
        };
        let left = HumanDuration(Duration::from_secs_f64(run.seconds * (steps - step) as f64));
        let memory = describe(if vram_bytes > 0 { vram_bytes } else { ram_bytes });
        let status = format!(
            "{step}/{steps}  loss {:.4}  {:.2} s/step  {left:#} left  {device} {memory}",
            run.loss, run.seconds
        );
        drop(run);
        self.progress("step", step as u64, steps as u64, status);
    }

    fn progress(&self, task: &str, done: u64, total: u64, status: String) {
        if !self.bar.is_hidden() {
            self.bar.update(|state| {
                state.set_len(if total == 0 { u64::MAX } else { total });
                state.set_pos(done);
            });
            self.bar.set_prefix(task.to_owned());
            return self.bar.set_message(status);
        }

        let last = &mut self.run.borrow_mut().last_line;
        if last.is_none_or(|last| last.elapsed() >= LINE_EVERY) || done == total {
            *last = Some(Instant::now());
            self.remark(&format!("{task} {status}"));
        }
    }

    pub fn remark(&self, text: &str) {
        self.bar.suspend(|| writeln!(io::stderr(), "{text}")).ok();
    }
}

pub fn print_error(error: &Error) {
    writeln!(io::stderr(), "error: {error}\n help: {}", error.remedy()).ok();
}
