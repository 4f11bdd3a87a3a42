//! How long a run takes, from the time of one pass of each of its phases.

use std::collections::BTreeSet;

use super::Job;
use crate::device::speeds;
use crate::memory::Rates;
use crate::pipeline::{Phase, Placement, Task, Workload};
use crate::sample::Drawing;

impl Job {
    /// How often a task is done, with nothing in the cache. Training is counted in steps.
    pub fn times(&self, task: Task) -> usize {
        let (config, steps) = (&self.config, self.steps());
        let due = |is_due: &dyn Fn(usize) -> bool| (0..=steps).filter(|step| is_due(*step)).count();
        let (previews, drawings, class) =
            (due(&|step| self.samples_at(step)), self.drawings(), self.missing_class_pictures());
        let (samples, seen) = (previews * drawings.len() + class.len(), steps * config.batch);
        let passes = |drawing: &Drawing| {
            drawing.steps * (1 + usize::from(drawing.push(&self.checkpoint.architecture).is_some()))
        };
        match task {
            Task::ReadText if !self.caches_text() => 2 * samples,
            Task::ReadText if self.folders.iter().any(|own| own.mixes_tags()) => 2 * samples + seen,
            Task::ReadText => {
                2 * samples
                    + BTreeSet::from_iter(self.dataset.items.iter().map(|item| &item.caption)).len()
            }
            Task::Encode => {
                let views =
                    self.dataset.all().map(|item| 1 + usize::from(self.folders[item.folder].flip));
                let crops = self.folders.iter().any(|own| own.random_crop);
                (1 + usize::from(config.is_depth())) * if crops { seen } else { views.sum() }
            }
            Task::Denoise => {
                previews * drawings.iter().map(|(drawing, _)| passes(drawing)).sum::<usize>()
                    + class.iter().map(|(_, drawing)| passes(drawing)).sum::<usize>()
                    + 4 * self.dataset.held_out.len() * due(&|step| self.measures_at(step))
            }
            Task::Decode => samples,
            Task::Train => steps,
        }
    }

    /// What a full fine-tune's step takes on the host: its optimizer, and by the planner's estimate
    /// its lists on the disk.
    pub fn host_seconds(&self, workload: &Workload, training: &Phase) -> f64 {
        let on_disk = 2.0 * workload.lists.on_disk(training.spill) as f64 / Rates::FILE;
        if self.config.full { self.optimizer_seconds() + on_disk } else { 0.0 }
    }

    /// The seconds of a step and of the whole run, if the self-check has measured this device.
    pub(super) fn estimate(&self, workload: &Workload, placement: &Placement) -> Option<[f64; 2]> {
        let Placement { adapter, target, phases, .. } = placement;
        (adapter.is_some() || target.is_cpu()).then_some(())?;
        let speeds = speeds::measured(adapter.as_ref(), target.dtype)?;
        let [mut step, mut whole] = [0.0; 2];
        for phase in phases {
            let mut seconds = workload.seconds(target, phase, speeds);
            if phase.task == Task::Train {
                seconds += self.host_seconds(workload, phase);
                step = seconds;
            }
            whole += seconds * self.times(phase.task) as f64;
        }
        Some([step, whole])
    }
}
