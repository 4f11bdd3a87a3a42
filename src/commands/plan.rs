//! The forecast of a run, and its rehearsal.

use std::collections::BTreeSet;
use std::time::Instant;

use serde::Serialize;

use crate::config::TrainConfig;
use crate::error::{Result, from_device};
use crate::event::{Event, Forecast};
use crate::memory::Rates;
use crate::pipeline::{Request, Session, Spill, Task};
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
    let times =
        |is_due: &dyn Fn(usize) -> bool| (0..=job.steps()).filter(|step| is_due(*step)).count();
    let (previews, drawings) = (times(&|step| job.samples_at(step)), job.drawings());
    let answers =
        |drawing: &Drawing| 1 + usize::from(drawing.push(&job.checkpoint.architecture).is_some());
    let asked: usize = drawings.iter().map(|(drawing, _)| answers(drawing) * drawing.steps).sum();
    let class = job.missing_class_pictures();
    let asked_once: usize = class.iter().map(|(_, drawing)| answers(drawing) * drawing.steps).sum();
    let measures = 4 * job.dataset.held_out.len() * times(&|step| job.measures_at(step));
    let (samples, seen) = (previews * drawings.len() + class.len(), job.steps() * config.batch);
    let captions = if job.folders.iter().any(|own| own.mixes_tags()) { seen } else { captions };
    let views = job.dataset.all().map(|item| 1 + usize::from(job.folders[item.folder].flip)).sum();
    let mut measured = Measured { peak_vram_bytes: 0, seconds_per_step: 0.0, seconds: 0.0 };
    for (index, phase) in phases.iter().enumerate() {
        (session.request.report)(Event::progress("rehearsing", index, phases.len()));
        let (start, pictures) = (Instant::now(), phase.plan.micro_batch);
        let passes = session.load(phase.task, &|| ());
        let (loading, len) = (
            start.elapsed().as_secs_f64(),
            if phase.task == Task::Train { job.adapters.len() } else { 0 },
        );
        let mut gradient = job.list(len, phase.spill >= Spill::Gradient)?;
        let mut once = || {
            let workload = &session.request.workload;
            workload
                .rehearse(phase.task, &passes, phase.largest, pictures, &mut gradient)
                .map_err(from_device)
        };
        // A GPU's first pass also compiles its kernels.
        let first = once()?;
        let seconds = if session.placement.target.is_cpu() { first } else { once()? };
        let times = match phase.task {
            Task::ReadText => 2 * samples + if job.caches_text() { captions } else { 0 },
            Task::Encode => {
                let crops = job.folders.iter().any(|own| own.random_crop);
                (1 + usize::from(config.is_depth())) * if crops { seen } else { views }
            }
            Task::Denoise => previews * asked + asked_once + measures,
            Task::Decode => samples,
            Task::Train => {
                // The disk's part is the planner's estimate.
                let on_disk =
                    2.0 * session.request.workload.lists.on_disk(phase.spill) as f64 / Rates::FILE;
                let besides =
                    if config.full { loading + job.optimizer_seconds() + on_disk } else { 0.0 };
                measured.seconds_per_step = seconds * (config.batch / pictures) as f64 + besides;
                measured.seconds += besides * job.steps() as f64;
                job.steps() * (config.batch / pictures)
            }
        };
        measured.seconds += (first - seconds).max(0.0) + seconds * times as f64;
        measured.peak_vram_bytes = measured.peak_vram_bytes.max(session.vram_held());
    }
    Ok(measured)
}
