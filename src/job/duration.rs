//! How long a run takes, from the time of one pass of each of its phases.

use std::collections::BTreeSet;

use super::{Job, full, scoring};
use crate::data::Item;
use crate::device::speeds;
use crate::planner::{CostRates, Phase, Task, Workload};
use crate::sample::Drawing;
use crate::session::Placement;

/// How often a task is done, with nothing in the cache. Training is counted in steps.
pub fn times(job: &Job, task: Task) -> usize {
    let config = &job.config;
    let steps = job.steps();
    let due = |is_due: &dyn Fn(usize) -> bool| (0..=steps).filter(|step| is_due(*step)).count();
    let previews = due(&|step| job.calendar().samples_at(step));
    let drawings = job.previews().drawings();
    let class = job.missing_class_pictures();
    let samples = previews * drawings.len() + class.len();
    let redrawn = scoring::redrawn(job).len();
    let seen = steps * config.batch;
    let passes = |drawing: &Drawing| passes(job, drawing);

    match task {
        Task::EncodeText if !job.caches_text() => 2 * samples,
        Task::EncodeText if job.folders.iter().any(|folder| folder.varies_captions()) => {
            2 * samples + seen
        }
        Task::EncodeText => {
            let items = job.dataset.items.iter();
            let captions = items.flat_map(|item| item.plain_captions(&job.folders));
            2 * samples + BTreeSet::from_iter(captions).len()
        }
        Task::EncodeImage => {
            let files = |item: &Item| 1 + item.references.len() + usize::from(config.is_depth());
            let views =
                |item: &Item| files(item) * (1 + usize::from(job.folders[item.folder].flip));
            let all = || job.dataset.all();
            let crops = job.folders.iter().any(|folder| folder.random_crop);
            let shown: usize = drawings.iter().map(|(drawing, _)| drawing.references.len()).sum();
            let most_files = all().map(files).max().unwrap_or(1);
            previews * shown
                + redrawn
                + if crops { seen * most_files } else { all().map(views).sum() }
        }
        Task::Denoise => {
            previews * drawings.iter().map(|(drawing, _)| passes(drawing)).sum::<usize>()
                + class.iter().map(|(_, drawing)| passes(drawing)).sum::<usize>()
                + held_out_passes(job) * due(&|step| job.calendar().measures_at(step))
        }
        Task::Decode => samples + redrawn,
        Task::Train => steps,
        Task::See => job.dataset.items.len() + redrawn + previews * drawings.len(),
        Task::Write => 0,
    }
}

/// The denoiser's passes for one step's sample pictures, each counted by its share of the area that
/// is trained on.
pub fn preview_passes(job: &Job) -> f64 {
    let drawings = job.previews().drawings();
    let pixels = drawings.iter().map(|(drawing, _)| passes(job, drawing) * drawing.shape().area());
    let items = &job.dataset.items;
    let shown = items.iter().flat_map(Item::reference_buckets).map(|[h, w]| h * w).sum::<usize>();
    pixels.sum::<usize>() as f64 / (job.resolution().pow(2) + shown / items.len().max(1)) as f64
}

/// The denoiser's passes for one measurement of the held-out pictures.
pub fn held_out_passes(job: &Job) -> usize {
    4 * job.dataset.held_out.len()
}

fn passes(job: &Job, drawing: &Drawing) -> usize {
    drawing.steps * (1 + usize::from(drawing.cfg_scale(&job.checkpoint.architecture).is_some()))
}

/// What a full fine-tune's step takes on the host: its optimizer, and by the planner's estimate
/// its lists on the disk. A replica has neither.
pub fn host_seconds(job: &Job, workload: &Workload, training: &Phase) -> f64 {
    let on_disk = 2.0 * workload.lists.on_disk(training.spill) as f64 / CostRates::FILE;
    if job.config.full && !workload.is_replica {
        full::optimizer_seconds(job) + on_disk
    } else {
        0.0
    }
}

/// The seconds of a step and of the whole run, if the self-check has measured this device.
pub fn estimate(job: &Job, workload: &Workload, placement: &Placement) -> Option<[f64; 2]> {
    let Placement { gpu, target, phases, .. } = placement;
    if gpu.is_none() && !target.is_cpu() {
        return None;
    }
    let speeds = speeds::measured(gpu.as_ref(), placement.device.is_on_burn(), target.dtype)?;

    let mut step = 0.0;
    let mut whole = 0.0;
    for phase in phases {
        let mut seconds = workload.seconds(target, phase, speeds);
        if phase.task == Task::Train {
            seconds += host_seconds(job, workload, phase);
            step = seconds;
        }
        whole += seconds * times(job, phase.task) as f64;
    }
    Some([step, whole])
}
