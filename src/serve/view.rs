//! A run as the page gets it. Its size does not grow with the run's steps.

use serde_json::{Value, json};

use super::run::Run;
use super::runs::Known;
use super::usage;
use crate::files;
use crate::run::journal::{History, columns, report};

const MAX_POINTS: usize = 600;
const MAX_NOTES: usize = 200;

/// The newest first.
pub fn list(known: &Known) -> Vec<Value> {
    let mut runs: Vec<_> = known.runs.iter().collect();
    runs.sort_by_key(|(_, run)| std::cmp::Reverse(run.history.time));
    let queue = known.queue();
    let describe = |(id, run): (&String, &Run)| {
        let mut summary = summary(id, run);
        summary["place"] = json!(queue.iter().position(|own| *own == id).map(|ahead| ahead + 1));
        summary
    };
    runs.into_iter().map(describe).collect()
}

fn summary(id: &str, run: &Run) -> Value {
    let history = &run.history;
    let planned = history.plan.as_ref().map(|plan| plan.steps);
    let given = history.config.as_ref().and_then(|config| config.steps);
    json!({
        "id": id,
        "name": history.name(),
        "state": run.state(),
        "time": history.time,
        "step": history.step(),
        // The plan may be that of a shorter run, which has been given more steps.
        "steps": planned.filter(|_| history.has_plan).or(given).or(planned),
        "folder": files::folder(&history.path).to_string_lossy(),
    })
}

/// The references of the first sample prompt that has any.
fn references(run: &Run) -> Vec<String> {
    let Ok((config, folder)) = run.config_and_folder() else { return Vec::new() };
    let first = config.samples.prompts.iter().find(|sample| !sample.references.is_empty());
    let paths = first.into_iter().flat_map(|sample| &sample.references);
    paths.map(|path| folder.join(path).display().to_string()).collect()
}

/// The save that has the run's own name, once there is one.
fn result(history: &History) -> Option<Value> {
    let out = &history.config.as_ref()?.out;
    let name = out.file_name()?.to_string_lossy();
    let (step, _) = history.saves.get(&*name)?;
    Some(json!({"save": name, "step": step, "is_folder": out.is_dir(), "is_gone": !out.exists()}))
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
        "identity": history.identity(),
        "error": run.error(),
        "out": config.map(|config| config.out.display().to_string()),
        "config": history.spec.as_ref().map(|spec| &spec.config),
        "full": history.is_full(),
        "plan": history.plan,
        "task": history.task.as_ref().filter(|_| run.state().is_live()),
        "ram_bytes": live_spec.and_then(|spec| usage::ram(spec.process)),
        "peak_vram_bytes": history.outcome.as_ref().map(|outcome| outcome.peak_vram_bytes),
        "seconds_per_step": history.seconds_per_step(),
        "seconds_left": history.seconds_left.filter(|_| run.state().is_live()),
        "seconds_spent": history.seconds_spent(),
        "curve": history.curve(),
        "held_out": held_out,
        "notes": history.notes[earlier_notes..],
        "earlier_notes": earlier_notes,
        "origin": history.origin(),
        "prompts": history.prompts(),
        "references": references(run),
        "columns": columns::columns(history),
        "result": result(history),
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
