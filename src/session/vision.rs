//! Places and loads the networks that look at pictures.

use lorakiln_shaders::DType;

use super::placement::Placement;
use super::work::Placeable;
use crate::autograd::WeightSource;
use crate::device::Demands;
use crate::event::Forecast;
use crate::executor::{Executor, Home};
use crate::hardware::{Hardware, Precision};
use crate::planner::{Phase, Plannable, Target, Task, VisionRun, VisionWorkload, needs};
use crate::vision::Network;

impl Placeable for VisionWorkload<'_> {
    fn suit(&self, target: Target, _: Precision) -> Target {
        Target { dtype: DType::F32, ..target }
    }

    fn smaller(&self, _: &Target, _: u64) -> Option<String> {
        self.writing.as_ref().map(|_| "use a smaller --model, or fewer --tiles".into())
    }

    fn demands<'a>(&self, placement: &'a Placement) -> Demands<'a> {
        let Placement { phases, target, paths, .. } = placement;
        let networks = Vec::from_iter(self.runs().iter().map(VisionRun::network));
        let models = networks.iter().zip(phases);
        let models = models
            .map(|(network, phase)| (&network.model, network as &dyn WeightSource, phase.types));
        Demands {
            dtype: DType::F32,
            needs: needs(models, paths),
            steps: Vec::new(),
            variants: self.variants(target, phases),
        }
    }
}

impl Placement {
    /// Loads the network of a task. Drop it before loading another.
    pub fn load<'a>(
        &'a self,
        task: Task,
        network: &'a Network,
        tick: &'a dyn Fn(),
    ) -> Executor<'a> {
        let Phase { types, plan, .. } = self.phase(task);
        Executor::load(&network.model, network, &self.device, *types, plan, tick)
    }

    /// The forecast for so many `pictures`, whose description starts with `about`.
    pub fn vision_forecast(
        &self,
        hardware: &Hardware,
        pictures: usize,
        about: Vec<String>,
    ) -> Forecast {
        let mut description = about;
        description.extend(self.device_lines(hardware));
        for Phase { task, plan, .. } in &self.phases {
            let weights = match plan.count(|stage| stage.weights != Home::Device) {
                0 if self.target.is_cpu() => "everything stays in memory".into(),
                0 => "everything stays on the GPU".into(),
                count => format!(
                    "{count} of {} stages stream their weights (block swap)",
                    plan.stages.len()
                ),
            };
            description.push(match task {
                Task::Write => format!("Writing, in batches of {}: {weights}.", plan.micro_batch),
                _ => format!("Looking at pictures: {weights}."),
            });
        }
        description.extend(self.memory_lines());
        let batch = self.phases.last().map_or(1, |phase| phase.plan.micro_batch);
        Forecast { batch, micro_batch: batch, ..self.bare_forecast(pictures, description) }
    }
}
