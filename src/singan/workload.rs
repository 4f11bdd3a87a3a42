//! SinGAN's passes as tasks, for the planner and the self-check.

use std::slice;

use lorakiln_shaders::check::{Fault, Needs};
use lorakiln_shaders::{DType, Device, DeviceError};

use super::NAME;
use super::passes::{F32, Passes, Scale, Use};
use super::pyramid::{self, Picture};
use super::training::first_values;
use crate::autograd::{Limit, Types};
use crate::device::Demands;
use crate::error::{Error, Result};
use crate::event::{Event, Forecast};
use crate::executor::{Activations, Plan, StagePlan};
use crate::hardware::{Hardware, Precision};
use crate::planner::{
    Footprint, Meter, Plannable, Rehearsal, Shape, Spill, StageCost, Target, Task,
};
use crate::random;
use crate::session::{Placeable, Placement, Request, compare_with_burn};

/// The pictures of the finest scale that the host holds at once, and the copies of all the values,
/// in the worker and the supervisor together.
const PICTURES: usize = 24;
const COPIES: usize = 8;

#[derive(Clone, Copy)]
pub struct Workload<'a> {
    pub scales: &'a [Scale],
    /// Each is planned at each scale.
    pub uses: &'static [Use],
}

struct DryRun<'a> {
    scale: &'a Scale,
    of: Use,
    shape: Shape,
}

impl<'a> Workload<'a> {
    pub fn request(self, hardware: &'a Hardware, report: &'a dyn Fn(Event)) -> Request<'a, Self> {
        // cuBLASLt takes no f32, and no pass lasts long enough to be recorded.
        Request { plain: true, ..Request::new(self, hardware, report) }
    }

    pub fn check(hardware: &Hardware) -> Result {
        match hardware.precision {
            Precision::Auto | Precision::F32 => Ok(()),
            _ => Err(Error::input(format!("{NAME} computes only in f32"), "leave --precision out")),
        }
    }

    /// The plan of one use at one scale.
    pub fn plan_of<'p>(&self, placement: &'p Placement, scale: usize, of: Use) -> &'p Plan {
        let place = self.uses.iter().position(|planned| *planned == of).expect("it is planned");
        &placement.phases[scale * self.uses.len() + place].plan
    }

    /// What a step at `scale` costs beside one at any other.
    pub fn cost(&self, placement: &Placement, scale: usize) -> f64 {
        let phases = &placement.phases[scale * self.uses.len()..][..self.uses.len()];
        phases.iter().map(|phase| phase.footprint.seconds).sum()
    }

    pub fn forecast(&self, placement: &Placement, hardware: &Hardware, steps: usize) -> Forecast {
        let count = self.scales.len();
        let [coarsest, finest] = [0, count - 1].map(|scale| {
            let [height, width] = self.scales[scale].size;
            format!("{width}x{height}")
        });
        let mut description = vec![
            match count {
                1 => format!("Model: {NAME}, with one scale of {finest}."),
                _ => format!("Model: {NAME}, with {count} scales from {coarsest} to {finest}."),
            },
            format!("Run: {} steps, which is {steps} at each scale.", count * steps),
        ];
        description.extend(placement.device_lines(hardware));
        description.push(format!("Training: {}.", self.techniques(placement)));
        description.extend(placement.memory_lines());
        placement.bare_forecast(count * steps, description)
    }

    fn techniques(&self, placement: &Placement) -> String {
        let first = |matches: fn(&StagePlan) -> bool| {
            let place = placement.phases.iter().position(|phase| phase.plan.count(matches) > 0);
            place.map(|place| place / self.uses.len())
        };
        let techniques = [
            (
                first(|stage| stage.activations != Activations::Keep),
                "are recomputed (gradient checkpointing)",
            ),
            (
                first(|stage| stage.activations == Activations::Offload),
                "keep their inputs in RAM (activation offload)",
            ),
        ];
        let used = techniques.into_iter().filter_map(|(scale, what)| {
            Some(format!("from scale {} on, some layers {what}", scale?))
        });
        let used = Vec::from_iter(used).join("; ");
        let home = if placement.target.is_cpu() { "in memory" } else { "on the GPU" };
        if used.is_empty() { format!("every layer's values stay {home}") } else { used }
    }
}

impl Plannable for Workload<'_> {
    fn rehearsals(&self) -> Vec<Box<dyn Rehearsal + '_>> {
        let all = self.scales.iter().flat_map(|scale| self.uses.iter().map(move |of| (scale, *of)));
        all.map(|(scale, of)| Box::new(DryRun { scale, of, shape: scale.size.into() }) as _)
            .collect()
    }

    fn fixed_bytes(&self, _: Spill) -> u64 {
        let pixels =
            self.scales.iter().map(|scale| scale.size[0] * scale.size[1]).max().unwrap_or(0);
        let values: usize =
            self.scales.iter().map(|scale| scale.generator.len() + scale.critic.len()).sum();
        (size_of::<f32>() * (PICTURES * 3 * pixels + COPIES * values)) as u64
    }
}

impl Placeable for Workload<'_> {
    fn suit(&self, target: Target, _: Precision) -> Target {
        Target { dtype: DType::F32, ..target }
    }

    fn smaller(&self, target: &Target, ram: u64) -> Option<String> {
        if self.uses == [Use::Draw] {
            return Some("draw a smaller --size".into());
        }
        let finest = self.scales.last()?.size;
        let fits = |side: &usize| {
            let sizes = pyramid::sizes(pyramid::fitted(finest, *side));
            sizes[0].iter().all(|side| *side >= pyramid::MIN_SIDE)
                && Workload { scales: &Scale::all(&sizes), ..*self }.min_memory(target).ram <= ram
        };
        let side = [2048, 1024, 768, 512, 384, 250, 128, 64].into_iter().find(fits)?;
        Some(format!("use --max-size {side}, which would fit"))
    }

    fn demands<'a>(&self, placement: &'a Placement) -> Demands<'a> {
        let Placement { device, phases, target, paths, .. } = placement;
        let dtype = DType::F32;
        let needs =
            vec![Needs { dtype, weights: dtype, formats: Vec::new(), paths: paths.clone() }];
        let step = (!target.is_cpu()).then(|| (NAME.into(), Box::new(|| whole_step(device)) as _));
        let tasks = self.rehearsals();
        let variants =
            tasks.iter().zip(phases).filter(|_| !target.is_cpu()).flat_map(|(task, phase)| {
                let dry = target.dry();
                dry.variants(|| drop(task.measure(&phase.largest, target, &phase.plan, &dry)))
            });
        Demands { dtype, needs, steps: step.into_iter().collect(), variants: variants.collect() }
    }
}

impl DryRun<'_> {
    fn run(&self, device: &Device, plan: &Plan, tick: &dyn Fn()) -> Result<(), DeviceError> {
        let passes = Passes {
            scale: self.scale,
            generator: &[],
            critic: &[],
            device,
            plan: &|_| plan,
            tick,
        };
        passes.rehearse(self.of)
    }
}

impl Rehearsal for DryRun<'_> {
    fn task(&self) -> Task {
        if self.of == Use::Draw { Task::Decode } else { Task::Train }
    }

    fn shapes(&self) -> &[Shape] {
        slice::from_ref(&self.shape)
    }

    fn types(&self, _: &Target) -> Types {
        F32
    }

    fn batch(&self) -> Option<usize> {
        (self.of != Use::Draw).then_some(1)
    }

    fn has_plain_layers(&self) -> bool {
        true
    }

    fn stage_costs(&self, _: &Shape, target: &Target, _: usize, _: Limit) -> Vec<StageCost> {
        let stages = &self.scale.model(self.of).stages;
        let meter = Meter::new(target);
        let plan = Plan::all_on_device(stages.len(), 1);
        let costs = meter.costs(|| self.run(&meter.device, &plan, &|| meter.tick()));
        // The first tick of each stage is that of loading it, which keeps just its weights.
        let (loading, passes) = costs.split_at(stages.len());
        let cost = |(loaded, pass): (&StageCost, &StageCost)| StageCost {
            weight_bytes: loaded.kept_bytes,
            ..*pass
        };
        loading.iter().zip(passes).map(cost).collect()
    }

    fn measure(
        &self,
        _: &Shape,
        target: &Target,
        plan: &Plan,
        device: &Device,
    ) -> Result<Footprint, DeviceError> {
        self.run(device, plan, &|| ())?;
        Ok(Footprint {
            seconds: target.rates.seconds(device.take_work()),
            ..target.footprint(device)
        })
    }
}

/// The self-check's last part: both gradients of a small scale, against Burn on the CPU.
pub fn whole_step(device: &Device) -> Result<(), Fault> {
    let scale = &Scale::new([17, 14], 8);
    let [generator, critic] =
        &[&scale.generator, &scale.critic].map(|layout| first_values(layout, 0, 0));
    let [real, coarse, noisy] = &[0, 1, 2]
        .map(|place| Picture::noise(&mut random::generator(0, "proof", &[place]), 1, scale.size));
    let plans = Use::ALL.map(|of| Plan::all_on_device(scale.model(of).stages.len(), 1));
    compare_with_burn(device, F32, |device, _| {
        let passes = Passes {
            scale,
            generator,
            critic,
            device,
            plan: &|of| &plans[of as usize],
            tick: &|| (),
        };
        let of_critic = passes.critic_gradient(real, &passes.draw(noisy, coarse)?, 0.3)?;
        Ok([of_critic, passes.generator_gradient([noisy, coarse], [coarse; 2], real)?.0])
    })
}
