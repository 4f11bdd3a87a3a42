//! A run as the page gets it. Its size does not grow with the run's steps.

use serde_json::{Value, json};

use super::runs::{Known, Run};
use super::usage;
use crate::run::journal::{columns, report};

const MAX_POINTS: usize = 600;
const MAX_NOTES: usize = 200;

/// The newest first.
pub fn list(known: &Known) -> Vec<Value> {
    let mut runs: Vec<_> = known.runs.iter().collect();
    runs.sort_by_key(|(_, run)| std::cmp::Reverse(run.history.time));
    runs.into_iter().map(|(id, run)| summary(id, run)).collect()
}

fn summary(id: &str, run: &Run) -> Value {
    let history = &run.history;
    let steps = history.plan.as_ref().map(|plan| plan.steps);
    json!({
        "id": id,
        "name": history.name(),
        "state": run.state(),
        "time": history.time,
        "step": history.step(),
        "steps": steps.or(history.config.as_ref().and_then(|config| config.steps)),
    })
}

/// The references of the first sample prompt that has any.
fn references(run: &Run) -> Vec<String> {
    let Ok((config, folder)) = run.config_and_folder() else { return Vec::new() };
    let first = config.samples.prompts.iter().find(|sample| !sample.references.is_empty());
    let paths = first.into_iter().flat_map(|sample| &sample.references);
    paths.map(|path| folder.join(path).display().to_string()).collect()
}

pub fn detail(id: &str, run: &Run, trials: Value) -> Value {
    let history = &run.history;
    let config = history.config.as_ref();
    let earlier_notes = history.notes.len().saturating_sub(MAX_NOTES);
    let stride = history.held_out.len().div_ceil(MAX_POINTS).max(1);
    let held_out = history.held_out.iter().rev().step_by(stride);
    let mut held_out: Vec<_> =
        held_out.map(|(step, (loss, _))| json!({"step": step, "loss": loss})).collect();
    held_out.reverse();
    let live_spec = history.spec.as_ref().filter(|_| run.state().is_live() && history.has_plan);

    let rest = json!({
        "error": run.error(),
        "out": config.map(|config| config.out.display().to_string()),
        "config": history.spec.as_ref().map(|spec| &spec.config),
        "full": history.is_full(),
        "plan": history.plan,
        "task": history.task.as_ref().filter(|_| run.state().is_live()),
        "ram_bytes": live_spec.and_then(|spec| usage::ram(spec.process)),
        "peak_vram_bytes": history.outcome.as_ref().map(|outcome| outcome.peak_vram_bytes),
        "seconds_per_step": history.seconds_per_step(),
        "seconds_left": history.seconds_left,
        "seconds_spent": history.seconds_spent(),
        "curve": history.curve(MAX_POINTS),
        "held_out": held_out,
        "notes": history.notes[earlier_notes..],
        "earlier_notes": earlier_notes,
        "origin": history.origin(),
        "prompts": history.prompts(),
        "references": references(run),
        "columns": columns::columns(history),
        "recommended": history.recommended,
        "trials": trials,
        "has_report": history.outcome.is_some() && report::path(&history.path).is_file(),
    });
    let fields = [summary(id, run), rest].into_iter().filter_map(|part| match part {
        Value::Object(fields) => Some(fields),
        _ => None,
    });
    Value::Object(fields.flatten().collect())
}
