//! Draws with the generators of several scales, each of which refines the last one's picture.

use std::ops::Range;

use lorakiln_shaders::DeviceError;

use super::passes::{Passes, Use};
use super::pyramid::Picture;
use super::workload::Workload;
use crate::session::Session;

/// A pyramid of generators on a device.
#[derive(Clone, Copy)]
pub struct Generators<'a> {
    pub session: &'a Session<'a, Workload<'a>>,
    /// The parameters of each scale's generator, one after another.
    pub values: &'a [f32],
    /// What each scale's noise is multiplied by.
    pub noise_levels: &'a [f32],
    pub tick: &'a dyn Fn(),
}

impl Workload<'_> {
    /// Where a scale's generator lies among the values of all.
    pub fn generator_range(&self, scale: usize) -> Range<usize> {
        let start = self.scales[..scale].iter().map(|coarser| coarser.generator.len()).sum();
        start..start + self.scales[scale].generator.len()
    }
}

impl Generators<'_> {
    /// Takes `start` through `scales`, and gives the last one's picture. `noise` gives a scale's
    /// noise, if it is to have any.
    pub fn draw(
        &self,
        start: Picture,
        scales: Range<usize>,
        noise: &dyn Fn(usize) -> Option<Picture>,
    ) -> Result<Picture, DeviceError> {
        scales.into_iter().try_fold(start, |picture, scale| {
            let coarse = picture.resized(self.session.request.workload.scales[scale].size);
            let noisy = self.noisy(scale, &coarse, noise(scale));
            self.with_passes(scale, &[], |passes| passes.draw(&noisy, &coarse))
        })
    }

    pub fn noisy(&self, scale: usize, coarse: &Picture, noise: Option<Picture>) -> Picture {
        noise.map_or_else(
            || coarse.clone(),
            |noise| coarse.mixed(1.0, &noise, self.noise_levels[scale]),
        )
    }

    /// Gives `work` one scale's generator, with the values of a `critic`.
    pub fn with_passes<R>(
        &self,
        scale: usize,
        critic: &[f32],
        work: impl FnOnce(Passes) -> R,
    ) -> R {
        let Session { request, placement, .. } = self.session;
        let workload = &request.workload;
        work(Passes {
            scale: &workload.scales[scale],
            generator: &self.values[workload.generator_range(scale)],
            critic,
            device: &placement.device,
            plan: &|of: Use| workload.plan_of(placement, scale, of),
            tick: self.tick,
        })
    }
}
