//! What placing and checking need to know of some work, and the same of a diffusion model's.

use super::placement::Placement;
use super::self_check::whole_step;
use crate::device::Demands;
use crate::hardware::Precision;
use crate::planner::{Phase, Plannable, Target, Task, Workload};

pub trait Placeable: Plannable + Clone {
    /// `target` with the type that suits this work, where `precision` leaves the choice.
    fn suit(&self, target: Target, precision: Precision) -> Target;

    /// How to make the work small enough for `ram` bytes, as the end of a remedy.
    fn smaller(&self, target: &Target, ram: u64) -> Option<String>;

    /// What the self-check must cover.
    fn demands<'a>(&self, placement: &'a Placement) -> Demands<'a>;
}

impl Placeable for Workload<'_> {
    fn suit(&self, target: Target, precision: Precision) -> Target {
        target.suiting(self.checkpoint.architecture.family(), precision)
    }

    fn smaller(&self, target: &Target, ram: u64) -> Option<String> {
        let shapes = self.tasks.iter().flat_map(|(_, shapes)| shapes);
        let longest = shapes.map(|shape| (shape.size[0] * shape.size[1]).isqrt()).max()?;
        let mut smaller = [768, 512, 384, 256, 128, 64].into_iter().filter(|side| *side < longest);
        let side = smaller.find(|side| self.at_resolution(*side).min_memory(target).ram <= ram)?;
        Some(format!("use pictures of {side} px, which would fit"))
    }

    fn demands<'a>(&self, placement: &'a Placement) -> Demands<'a> {
        let Placement { device, phases, target, paths, .. } = placement;
        let preset = self.checkpoint.architecture.preset;
        let training = phases.iter().find(|phase| phase.task == Task::Train && !target.is_cpu());
        let is_full = !self.adapters.full.is_empty();
        let step = training.map(|&Phase { types, .. }| {
            let name = format!("{} {types:?}{}", preset.name, if is_full { " full" } else { "" });
            (name, Box::new(move || whole_step(preset, is_full, device, types)) as _)
        });
        Demands {
            dtype: target.dtype,
            needs: self.needs(phases, paths),
            steps: step.into_iter().collect(),
            variants: self.variants(target, phases),
        }
    }
}
