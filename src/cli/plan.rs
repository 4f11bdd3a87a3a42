//! `plan` in the terminal.

use super::ranks;
use super::terminal::Terminal;
use crate::commands::plan;
use crate::config::TrainConfig;
use crate::error::Result;
use crate::event::Event;
use crate::job::forecast::describe_time;
use crate::run::team::Ranks;
use crate::size::describe;

pub fn run(config: &TrainConfig, measure: bool, terminal: &Terminal) -> Result {
    let report = &|event| match event {
        Event::Plan(forecast) => {
            terminal.long_result(&Event::Plan(forecast.clone()), &forecast.description)
        }
        event => terminal.show(&event),
    };
    let lead = |ranks: Option<&Ranks>| {
        if !measure {
            return plan::forecast_on(config, ranks, report).map(Event::Plan).map(report);
        }
        let measured = plan::measure(config, ranks, report)?;
        let time = describe_time(measured.seconds_per_step, measured.seconds);
        let summary = match measured.peak_vram_bytes {
            0 => format!("Measured: {time}."),
            peak => format!("Measured: {time}, with a peak of {} on the GPU.", describe(peak)),
        };
        terminal.result(&measured, &summary);
        Ok(())
    };
    // Rank 0 tells of any failure, whichever rank met it.
    let follow = |ranks: &Ranks| {
        plan::contribute(config, ranks, measure);
        Ok(())
    };
    ranks::together(config, false, report, lead, follow)
}
