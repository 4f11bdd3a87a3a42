//! What `devices` and `doctor` found, in words.

use crate::commands::{Check, Listing, Report};
use crate::size::describe;

/// Each card once, with its backends below it.
pub fn cards(listings: &[Listing]) -> String {
    let card = |ways: &[Listing]| {
        let free = ways.iter().find_map(|way| way.free_bytes);
        let free = free.map_or("unknown memory".into(), describe);
        let head = format!("{} ({}), {free} free", ways[0].name, ways[0].kind);
        let way = |way: &Listing| {
            let remarks = [
                Some(way.driver.clone()).filter(|driver| !driver.is_empty()),
                way.auto.then(|| "chosen by auto".into()),
                way.problem.as_ref().map(|problem| format!("cannot be used: {problem}")),
                way.advice.clone(),
            ];
            let remarks = Vec::from_iter(remarks.into_iter().flatten()).join("; ");
            format!("  {:9} {remarks}", way.device).trim_end().to_owned()
        };
        [head].into_iter().chain(ways.iter().map(way)).collect::<Vec<_>>().join("\n")
    };
    Vec::from_iter(listings.chunk_by(|a, b| a.card == b.card).map(card)).join("\n")
}

pub fn report(report: &Report) -> String {
    let Report { version, system, processor, .. } = report;
    let toolkit = report.cuda_toolkit.as_deref().unwrap_or("none in use");
    let head = [
        format!("lorakiln {version} on {system}"),
        format!("{processor}, {} of memory", describe(report.ram_bytes)),
        format!("CUDA toolkit: {toolkit}"),
    ];
    let check = |check: &Check| {
        let with = |paths: &[String]| match paths {
            [] => String::new(),
            _ => format!(", with {}", paths.join("; ")),
        };
        let verdict = match &check.failure {
            Some(failure) => format!("FAILED: {failure}"),
            None => format!("passed in {:.0} s{}", check.seconds, with(&check.paths)),
        };
        let precision = check.precision.as_deref().unwrap_or("");
        let line = format!("{:9} {precision:5} {verdict}", check.device);
        check.rejected.iter().fold(line, |lines, own| format!("{lines}\n{:16}{own}", ""))
    };
    let devices = [String::new(), cards(&report.devices), String::new()];
    let lines = head.into_iter().chain(report.failures.iter().cloned()).chain(devices);
    Vec::from_iter(lines.chain(report.checks.iter().map(check))).join("\n")
}
