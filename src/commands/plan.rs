//! Forecasts a run's memory and time, or measures them in a rehearsal.

use std::time::Instant;

use image::RgbImage;
use serde::Serialize;

use crate::cancel;
use crate::config::Start;
use crate::config::TrainConfig;
use crate::error::{Result, from_device};
use crate::event::{Event, Forecast};
use crate::files::run::RunFiles;
use crate::hardware::Hardware;
use crate::job::{Job, duration, forecast, full, workload};
use crate::planner::{Spill, Task};
use crate::run::team::{self, Ranks, Rehearse, Survey, Team};
use crate::run::{Beginning, Stored};
use crate::session::{Request, Session};
use crate::vision::Encoder;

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
    forecast_on(config, None, report)
}

/// The same as rank 0 of any `ranks`.
pub fn forecast_on(
    config: &TrainConfig,
    ranks: Option<&Ranks>,
    report: &dyn Fn(Event),
) -> Result<Forecast> {
    let Opened { job, start, hardware, survey } = Opened::new(config, ranks, false, report)?;
    let (mut forecast, can_be_measured) = match survey {
        Some(survey) => (survey.forecast, true),
        None => {
            let request =
                Request { hardware: &hardware, imagine: true, ..workload::request(&job, report) };
            cancel::check()?;
            let placement = request.place()?;
            cancel::check()?;
            (
                forecast::of(&job, &request, &placement),
                placement.gpu.is_some() || placement.target.is_cpu(),
            )
        }
    };
    forecast.description.extend(start);
    if forecast.seconds.is_none() && can_be_measured {
        let devices = if forecast.replicas.len() > 1 { "each" } else { "this" };
        forecast.description.push(format!(
            "The run's time can be forecast once `lorakiln doctor` or a first run has measured {devices} device."
        ));
    }
    cancel::check().map(|()| forecast)
}

/// Reports the plan, and runs each phase at its largest size, on zeros.
pub fn measure(
    config: &TrainConfig,
    ranks: Option<&Ranks>,
    report: &dyn Fn(Event),
) -> Result<Measured> {
    let Opened { job, start, hardware, survey } = Opened::new(config, ranks, true, report)?;
    let show = |mut forecast: Forecast| {
        forecast.description.extend(start);
        report(Event::Plan(forecast))
    };
    if let Some(Survey { forecast, seconds_per_step, peak_vram_bytes }) = survey {
        let (seconds_per_step, seconds) =
            seconds_per_step.zip(forecast.seconds).unwrap_or_default();
        show(forecast);
        return Ok(Measured { peak_vram_bytes, seconds_per_step, seconds });
    }
    let request = Request { hardware: &hardware, ..workload::request(&job, report) };
    let placement = request.place()?;
    show(forecast::of(&job, &request, &placement));
    rehearse(&job, &Session::for_rehearsal(request, placement)?)
}

/// What a rank other than 0 does for either.
pub fn contribute(config: &TrainConfig, ranks: &Ranks, measures: bool) {
    Opened::new(config, Some(ranks), measures, &|_| ()).ok();
}

struct Opened {
    job: Job,
    /// What `train` would do with a run that is stored under its name.
    start: Vec<String>,
    /// The plan of several devices, or else the `hardware` of the one.
    survey: Option<Survey>,
    hardware: Hardware,
}

impl Opened {
    fn new(
        config: &TrainConfig,
        ranks: Option<&Ranks>,
        measures: bool,
        report: &dyn Fn(Event),
    ) -> Result<Self> {
        let is_first = ranks.is_none_or(|ranks| ranks.world.rank == 0);
        let own = || {
            let (job, start) = if is_first {
                open(config, report)?
            } else {
                (Job::open(config, report)?, Vec::new())
            };
            let mut team = Team::of(&config.hardware, config.fallback, ranks, report)?;
            team.fit(&job, !measures, report).map(|()| (job, start, team))
        };
        let (job, start, team) = own()
            .inspect_err(|error| ranks.into_iter().for_each(|ranks| team::decline(ranks, error)))?;
        let rehearse: Rehearse = &|request, placement| {
            let measured = rehearse(&job, &Session::for_rehearsal(request, placement)?)?;
            Ok((measured.peak_vram_bytes, [measured.seconds_per_step, measured.seconds]))
        };
        let survey = match team.is_shared() {
            true => team::survey(&team, &job, measures.then_some(rehearse), report)?,
            false => None,
        };
        Ok(Self { hardware: team.alone(&config.hardware), job, start, survey })
    }
}

/// The job, and in words what `train` would do with a run that is stored under its name. Only then
/// are the pictures read beyond their headers.
fn open(config: &TrainConfig, report: &dyn Fn(Event)) -> Result<(Job, Vec<String>)> {
    let files = RunFiles::of(&config.out);
    let has_files = [files.state(), files.rescued().state(), config.out.clone()]
        .iter()
        .any(|path| path.exists());
    if config.out.file_name().is_none() || !has_files && files.asides().next().is_none() {
        return Ok((Job::open(config, report)?, Vec::new()));
    }
    if let (Err(error), false) = (Stored::current(&files), config.start == Start::Restart) {
        let line = format!("Start: `train` would refuse, as {error}; {}.", error.remedy());
        return Ok((Job::open(config, report)?, vec![line]));
    }
    let open = |config: &TrainConfig| {
        let mut job = Job::open_verified(config, report, &cancel::check)?;
        if job.missing_class_pictures().is_empty() {
            job.read_class_pictures(report)?;
        }
        Ok(job)
    };
    let beginning = Beginning::decide(config, &open, None, report)?;
    let lines = beginning.forecast();
    Ok((beginning.job, lines))
}

pub fn rehearse(job: &Job, session: &Session) -> Result<Measured> {
    let config = &job.config;
    let phases = &session.placement.phases;
    let mut measured = Measured { peak_vram_bytes: 0, seconds_per_step: 0.0, seconds: 0.0 };
    for (index, phase) in phases.iter().enumerate() {
        (session.request.report)(Event::progress("rehearsing", index, phases.len()));
        if let Some(dinov2) = job.scorer.as_ref().filter(|_| phase.task == Task::See) {
            measured.seconds += rehearse_scoring(job, session, &dinov2.encoder)?;
            continue;
        }
        let start = Instant::now();
        let pictures = phase.plan.micro_batch;
        let pipeline = session.load(phase.task, &|| ());
        let loading = start.elapsed().as_secs_f64();
        let len = if phase.task == Task::Train { job.adapters.len() } else { 0 };
        let mut gradient = full::list(job, len, phase.spill >= Spill::Gradient)?;
        let mut once = || {
            let workload = &session.request.workload;
            workload
                .rehearse(phase.task, &pipeline, &phase.largest, pictures, &mut gradient)
                .map_err(from_device)
        };
        // A GPU's first pass also compiles its kernels.
        let first = once()?;
        let seconds = if session.placement.target.is_cpu() { first } else { once()? };

        let mut each = seconds;
        if phase.task == Task::Train {
            // A full fine-tune's weights change, so each step loads them again.
            each = seconds * (session.request.workload.batch / pictures) as f64
                + duration::host_seconds(job, &session.request.workload, phase)
                + if config.full { loading } else { 0.0 };
            measured.seconds_per_step = each;
        }
        let compiling = (first - seconds).max(0.0);
        measured.seconds += compiling + each * duration::times(job, phase.task) as f64;
        measured.peak_vram_bytes = measured.peak_vram_bytes.max(session.vram_held());
    }
    Ok(measured)
}

/// The seconds that all of a run's scoring takes. The first pass also compiles its kernels.
fn rehearse_scoring(job: &Job, session: &Session, encoder: &Encoder) -> Result<f64> {
    let executor = session.placement.load(Task::See, &encoder.network, &|| ());
    let picture = RgbImage::new(encoder.config.side as u32, encoder.config.side as u32);
    let once = || {
        let start = Instant::now();
        encoder
            .encode(&executor, &picture)
            .map_err(from_device)
            .map(|_| start.elapsed().as_secs_f64())
    };
    Ok(once()? + once()? * (duration::times(job, Task::See) - 1) as f64)
}
