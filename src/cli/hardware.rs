//! What `devices` and `doctor` found, in words.

use crate::commands::{Check, Listing, Report};
use crate::hardware::Engine;
use crate::size::describe;

/// Each card once, with its backends below it.
pub fn cards(listings: &[Listing]) -> Vec<String> {
    let mut lines = Vec::new();
    for backends in listings.chunk_by(|a, b| a.card == b.card) {
        let free = backends.iter().find_map(|backend| backend.free_bytes);
        let free = free.map_or("unknown memory".into(), describe);
        lines.push(format!("{} ({}), {free} free", backends[0].name, backends[0].kind));
        lines.extend(backends.iter().map(describe_backend));
    }
    lines
}

fn describe_backend(backend: &Listing) -> String {
    let remarks = [
        Some(backend.driver.clone()).filter(|driver| !driver.is_empty()),
        backend.auto.then(|| "chosen by auto".into()),
        backend.problem.as_ref().map(|problem| format!("cannot be used: {problem}")),
        backend.advice.clone(),
    ];
    let remarks = Vec::from_iter(remarks.into_iter().flatten()).join("; ");
    format!("  {:9} {remarks}", backend.device).trim_end().to_owned()
}

pub fn report(report: &Report) -> Vec<String> {
    let Report { version, system, processor, .. } = report;
    let toolkit = report.cuda_toolkit.as_deref().unwrap_or("none in use");
    let mut lines = vec![
        format!("lorakiln {version} on {system}"),
        format!("{processor}, {} of memory", describe(report.ram_bytes)),
        format!("CUDA toolkit: {toolkit}"),
    ];
    lines.extend(report.failures.iter().cloned());
    lines.extend([vec![String::new()], cards(&report.devices), vec![String::new()]].concat());
    lines.extend(report.checks.iter().flat_map(describe_check));
    lines
}

fn describe_check(check: &Check) -> Vec<String> {
    let verdict = match &check.failure {
        Some(failure) => format!("FAILED: {failure}"),
        None if check.paths.is_empty() => format!("passed in {:.0} s", check.seconds),
        None => format!("passed in {:.0} s, with {}", check.seconds, check.paths.join("; ")),
    };
    let precision = check.precision.as_deref().unwrap_or("");
    let engine = if check.engine == Engine::Burn { "on Burn: " } else { "" };

    let mut lines = vec![format!("{:9} {precision:5} {engine}{verdict}", check.device)];
    lines.extend(check.rejected.iter().map(|rejected| format!("{:16}{rejected}", "")));
    lines
}
