//! The settings with which kohya's trainers ask `accelerate launch` for several GPUs.

use super::settings::Settings;
use crate::config::TrainConfig;
use crate::hardware::{Devices, MAX_DEVICES};

/// It follows the batch and the schedule, as it changes both.
pub fn read(settings: &mut Settings, config: &mut TrainConfig) {
    let processes = settings.count("num_processes").unwrap_or(1);
    let machines = settings.count("num_machines").unwrap_or(1);
    let is_multi = settings.is_on("multi_gpu");
    let each = processes.div_ceil(machines).min(MAX_DEVICES);
    config.hardware.devices = match gpu_ids(settings) {
        Some(mut ids) if is_multi || processes > 1 => {
            ids.truncate(if processes > 1 { each } else { MAX_DEVICES });
            Some(Devices::Cards(ids))
        }
        // One process takes the first that is listed.
        Some(ids) => (ids[0] > 0).then(|| Devices::Cards(vec![ids[0]])),
        // Under MPI each rank takes its own.
        None if machines > 1 => Some(Devices::All),
        None if processes > 1 => Some(Devices::Cards((0..each).collect())),
        None => is_multi.then_some(Devices::All),
    };

    if processes > 1 {
        config.correct(|config| for_processes(config, processes));
        settings.remark(format!(
            "each of kohya's {processes} processes takes a batch of its own, so a step has {} pictures",
            config.batch
        ));
    } else if is_multi {
        settings.remark("`multi_gpu` is on without `num_processes`, so the cards share one batch; kohya gives each its own");
    }
    if machines > 1 {
        settings
            .remark(format!("to train on {machines} machines, start lorakiln with mpirun or srun"));
    }
}

/// `None` for all of them.
fn gpu_ids(settings: &mut Settings) -> Option<Vec<usize>> {
    let text = settings.texts("gpu_ids").join(",");
    let words = text.split([',', ' ']).filter(|word| !word.is_empty() && *word != "all");
    let ids = words.take(MAX_DEVICES + 1).map(str::parse).collect::<Result<Vec<usize>, _>>().ok();
    let is_sound = |ids: &Vec<usize>| {
        ids.len() <= MAX_DEVICES && (1..ids.len()).all(|place| !ids[..place].contains(&ids[place]))
    };
    let ids = ids.filter(is_sound);
    if ids.is_none() {
        settings.remark(format!(
            "`gpu_ids` is left out, as `{text}` is not a list of different numbers such as 0,1"
        ));
    }
    ids.filter(|ids| !ids.is_empty())
}

/// accelerate also steps the schedule once for each process. kohya stretches the run's length to
/// match, and leaves as it is whatever is given in steps.
fn for_processes(config: &mut TrainConfig, processes: usize) {
    config.batch = config.batch.saturating_mul(processes);
    let schedule = &mut config.schedule;
    let lengths = [&mut schedule.warmup, &mut schedule.cooldown].into_iter().flatten();
    // A schedule-free optimizer counts its own warm-up.
    for steps in lengths.filter(|steps| **steps >= 1.0 && !config.optimizer.kind.is_schedule_free())
    {
        *steps = (*steps / processes as f32).ceil();
    }
    schedule.period = schedule.period.map(|steps| steps.div_ceil(processes));
}
