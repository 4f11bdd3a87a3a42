//! The forecast of a run, and its rehearsal.

use std::collections::BTreeSet;

use serde::Serialize;

use crate::config::TrainConfig;
use crate::error::{Result, from_device};
use crate::event::{Event, Forecast};
use crate::pipeline::{Request, Session, Task};
use crate::sample::Drawing;
use crate::train::Job;

/// What a rehearsal found.
#[derive(Debug, Serialize)]
#[serde(tag = "event", rename = "measured")]
pub struct Measured {
    pub peak_vram_bytes: u64,
    pub seconds_per_step: f64,
    /// The whole run, with nothing in the cache.
    pub seconds: f64,
}

pub fn forecast(config: &TrainConfig, report: &dyn Fn(Event)) -> Result<Forecast> {
    let job = Job::open(config, report)?;
    let request = Request { imagine: true, ..job.request(report) };
    Ok(job.forecast(&request, &request.place()?))
}

/// Reports the plan, then runs each phase at its largest size, on zeros.
pub fn measure(config: &TrainConfig, report: &dyn Fn(Event)) -> Result<Measured> {
    let job = Job::open(config, report)?;
    let request = job.request(report);
    let placement = request.place()?;
    report(Event::Plan(job.forecast(&request, &placement)));
    rehearse(&job, &Session::for_rehearsal(request, placement)?)
}

pub fn rehearse(job: &Job, session: &Session) -> Result<Measured> {
    let (config, phases) = (&job.config, &session.placement.phases);
    let captions =
        job.dataset.items.iter().map(|item| &item.caption).collect::<BTreeSet<_>>().len();
    let between = config.sample_every.map_or(0, |every| (job.steps() - 1) / every);
    let samples = config.sample_prompts.len() * (2 + between);
    let architecture = &job.checkpoint.architecture;
    let drawing = Drawing::new(architecture, "", [0; 2], 0);
    let answers = 1 + usize::from(drawing.push(architecture).is_some());
    let mut measured = Measured { peak_vram_bytes: 0, seconds_per_step: 0.0, seconds: 0.0 };
    for (index, phase) in phases.iter().enumerate() {
        (session.request.report)(Event::progress("rehearsing", index, phases.len()));
        let (passes, pictures) = (session.load(phase.task, &|| ()), phase.plan.micro_batch);
        let once = || {
            session
                .request
                .workload
                .rehearse(phase.task, &passes, phase.largest, pictures)
                .map_err(from_device)
        };
        // A GPU's first pass also compiles its kernels.
        let first = once()?;
        let seconds = if session.placement.target.is_cpu() { first } else { once()? };
        let times = match phase.task {
            Task::ReadText => samples * answers + if job.caches_text() { captions } else { 0 },
            Task::Encode => job.dataset.items.len(),
            Task::Denoise => samples * answers * drawing.steps,
            Task::Decode => samples,
            Task::Train => {
                measured.seconds_per_step = seconds * (config.batch / pictures) as f64;
                job.steps() * (config.batch / pictures)
            }
        };
        measured.seconds += (first - seconds).max(0.0) + seconds * times as f64;
        measured.peak_vram_bytes = measured.peak_vram_bytes.max(session.vram_held());
    }
    Ok(measured)
}
