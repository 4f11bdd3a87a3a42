//! Prints results to stdout, and progress to stderr. All of it goes through [`escape`].

use std::cell::RefCell;
use std::io::{self, Write};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressStyle};
use serde::Serialize;
use serde_json::json;

use crate::error::{Error, ErrorKind};
use crate::event::{Event, Forecast, Unit};
use crate::serve::FOLLOWED;
use crate::size::describe;

/// Where stderr is not a terminal, progress is a plain line this often.
const LINE_EVERY: Duration = Duration::from_secs(10);
/// The weight of the newest step in the loss and the speed that are shown.
const SMOOTHING: f64 = 0.05;

/// Whether failures are events on stdout too. A signal or a panic can end the program on any thread.
static PRINTS_EVENTS: AtomicBool = AtomicBool::new(false);

pub struct Terminal {
    json: bool,
    /// Whether the server reads this command's output, and wants progress and notices as they come.
    is_followed: bool,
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
            is_followed: json && std::env::var_os(FOLLOWED).is_some(),
            bar: ProgressBar::no_length().with_style(style),
            run: RefCell::default(),
            early_notices: RefCell::default(),
        }
    }

    /// Prints a result as JSON, or as one line of words.
    pub fn result(&self, value: &impl Serialize, words: &str) {
        self.long_result(value, &[words]);
    }

    /// The same for an event of a command's own, which follows any notices that waited for a plan.
    pub fn event(&self, value: &impl Serialize, words: &str) {
        if self.json {
            self.print_early_notices();
        }
        self.result(value, words);
    }

    /// A result with several lines of words.
    pub fn long_result(&self, value: &impl Serialize, lines: &[impl AsRef<str>]) {
        let text = match self.json {
            true => escape(&serde_json::to_string(value).expect("results are plain data")),
            false => Vec::from_iter(lines.iter().map(|line| escape(line.as_ref()))).join("\n"),
        };
        // A reader that has gone away must not end a run.
        self.bar.suspend(|| writeln!(io::stdout(), "{text}")).ok();
    }

    /// Prints a result that the objects of JSON hold already.
    pub fn words(&self, words: &str) {
        if !self.json {
            self.result(&(), words);
        }
    }

    /// Prints a shell's script, which holds no text of the user's, and whose tabs must stay.
    pub fn script(&self, script: &str) {
        match self.json {
            true => self.result(&script, ""),
            false => _ = writeln!(io::stdout(), "{}", script.trim_end()),
        }
    }

    pub fn show(&self, event: &Event) {
        if self.is_followed {
            return self.result(event, "");
        }
        match event {
            Event::Plan(forecast) => self.plan(forecast),
            Event::Notice { message } => {
                let label = if message.starts_with("warning: ") { "" } else { "note: " };
                self.remark(&format!("{label}{message}"));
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
            Event::Step { step, loss, seconds, epoch, scale, seconds_left, .. } => {
                let place =
                    scale.map_or(format!("epoch {epoch}"), |scale| format!("scale {scale}"));
                self.step(*step, &place, *loss, *seconds, seconds_left.unwrap_or(0.0))
            }
            Event::HeldOut { step, loss } => {
                self.remark(&format!("held-out loss after step {step}: {loss:.5}"))
            }
            Event::Score { step, likeness, copying, copying_limit } => self.remark(&format!(
                "samples of step {step}: likeness {likeness:.3}, copying {copying:.3} (limit {copying_limit:.3})"
            )),
            Event::Recommended { step, path, reason } => {
                let words = format!("Recommended: {}, of step {step}, as {reason}.", path.display());
                return self.result(event, &words);
            }
            Event::Saved { path } => {
                return self.result(event, &format!("Wrote {}", path.display()));
            }
            Event::Done(outcome) => {
                let shares = self.run.borrow().forecast.as_ref().and_then(Forecast::shares);
                let devices = shares.unwrap_or(outcome.device.to_string());
                return self.result(event, &format!("Done: {} steps, ending on {devices}.", outcome.steps));
            }
        }

        if self.json {
            self.result(event, "");
            self.print_early_notices();
        }
    }

    fn print_early_notices(&self) {
        for notice in self.early_notices.take() {
            self.result(&notice, "");
        }
    }

    /// Takes the progress bar away until there is more progress.
    pub fn clear_progress(&self) {
        self.bar.finish_and_clear();
    }

    /// Prints the error that ends a command, after any notices that were waiting for a plan.
    pub fn fail(&self, error: &Error) {
        if PRINTS_EVENTS.load(Ordering::Relaxed) {
            self.print_early_notices();
        }
        print_error(error);
    }

    /// Several devices' shares change more often than the rest of their plan, so only what is new
    /// is printed then, and the running means go on.
    fn plan(&self, forecast: &Forecast) {
        let run = Some(self.run.take()).filter(|_| forecast.replicas.len() > 1).unwrap_or_default();
        let said = run.forecast.as_ref().map_or(&[][..], |earlier| &earlier.description);
        let news = forecast.description.iter().filter(|line| !said.contains(line));
        news.for_each(|line| self.remark(line));
        self.run.replace(Run { forecast: Some(forecast.clone()), ..run });
    }

    fn step(&self, step: usize, place: &str, loss: f32, seconds: f64, seconds_left: f64) {
        let mut run = self.run.borrow_mut();
        run.steps_seen += 1;
        run.loss += (f64::from(loss) - run.loss) * SMOOTHING.max(1.0 / f64::from(run.steps_seen));
        // The first step also compiles kernels, so the second replaces it.
        run.seconds +=
            (seconds - run.seconds) * SMOOTHING.max(1.0 / f64::from(run.steps_seen.max(2) - 1));

        let Some(forecast) = &run.forecast else { return };
        let Forecast { steps, device, vram_bytes, ram_bytes, .. } = *forecast;
        let left = HumanDuration(Duration::try_from_secs_f64(seconds_left).unwrap_or_default());
        let memory = describe(if vram_bytes > 0 { vram_bytes } else { ram_bytes });
        let devices = forecast.shares().unwrap_or(format!("{device} {memory}"));
        let status = format!(
            "{step}/{steps}  {place}  loss {:.4}  {:.2} s/step  {left:#} left  {devices}",
            run.loss, run.seconds
        );
        drop(run);
        self.progress("step", step as u64, steps as u64, status);
    }

    fn progress(&self, task: &str, done: u64, total: u64, status: String) {
        if !self.bar.is_hidden() {
            if self.bar.is_finished() {
                self.bar.reset();
            }
            self.bar.update(|state| {
                state.set_len(if total == 0 { u64::MAX } else { total });
                state.set_pos(done);
            });
            self.bar.set_prefix(escape(task));
            return self.bar.set_message(status);
        }

        let last = &mut self.run.borrow_mut().last_line;
        if last.is_none_or(|last| last.elapsed() >= LINE_EVERY) || done == total {
            *last = Some(Instant::now());
            self.remark(&format!("{task} {status}"));
        }
    }

    /// Prints one line.
    pub fn remark(&self, text: &str) {
        self.bar.suspend(|| writeln!(io::stderr(), "{}", escape(text))).ok();
    }
}

/// From now on a failure is an event on stdout too, or is not.
pub fn print_failures_as_events(prints: bool) {
    PRINTS_EVENTS.store(prints, Ordering::Relaxed);
}

pub fn print_error(error: &Error) {
    let [message, remedy] = [&error.to_string(), error.remedy()].map(escape);
    writeln!(io::stderr(), "error: {message}\n help: {remedy}").ok();
    print_failure_event(error);
}

pub fn print_failure_event(error: &Error) {
    if PRINTS_EVENTS.swap(false, Ordering::Relaxed) {
        let mut event = json!(error);
        event["event"] =
            if error.kind() == ErrorKind::Interrupted { "interrupted" } else { "error" }.into();
        writeln!(io::stdout(), "{}", escape(&event.to_string())).ok();
    }
}

/// Spells out each character that a terminal would obey rather than show, as a file's name, a
/// caption or a config may hold any. The spelling is JSON's, so a line of JSON keeps its meaning.
pub fn escape(text: &str) -> String {
    let turns_text = |c: char| matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    let mut escaped = String::with_capacity(text.len());
    for c in text.chars() {
        match c.is_control() || turns_text(c) {
            true => escaped += &format!("\\u{:04x}", u32::from(c)),
            false => escaped.push(c),
        }
    }
    escaped
}
