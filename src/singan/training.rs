//! Trains the scales in turn, from the coarsest. A step updates the critic three times and then the
//! generator three times, with WGAN-GP's loss and the reconstruction loss.

use std::ops::Range;

use burn::optim::{AdamConfig, AdamState, AdaptiveMomentumState, Optimizer as _};
use burn::tensor::{Device as BurnDevice, Tensor, TensorData};
use rand::RngExt;
use serde::{Deserialize, Serialize};

use super::drawing::Generators;
use super::file::Trained;
use super::passes::Scale;
use super::pyramid::Picture;
use super::workload::Workload;
use crate::adapters::Adapters;
use crate::autograd::Form;
use crate::error::{Error, ErrorKind, Result, from_device};
use crate::random;
use crate::session::Session;
use crate::train::optimizer::Optimizer;

/// Of each network, in a step.
const UPDATES: usize = 3;
/// It falls to a tenth for the last fifth of each scale's steps.
const LEARNING_RATE: f32 = 5e-4;
const BETA_1: f32 = 0.5;
/// A scale's noise is this share of what the coarser scales' reconstruction lacks.
const NOISE_SHARE: f32 = 0.1;
/// The deviation of the first values.
const SPREAD: f32 = 0.02;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Recipe {
    /// At each scale.
    pub steps: usize,
    pub seed: u64,
}

/// Where things lie in the flat list: every scale's generator, every scale's noise level, and then
/// room for the largest critic. Adam's moments are those of one generator and then one critic.
struct Layout {
    generators: usize,
    levels: usize,
    largest: [usize; 2],
}

impl Layout {
    fn of(scales: &[Scale]) -> Self {
        let finest = &scales[scales.len() - 1];
        let generators = scales.iter().map(|scale| scale.generator.len()).sum();
        Self {
            generators,
            levels: scales.len(),
            largest: [finest.generator.len(), finest.critic.len()],
        }
    }

    fn noise_levels(&self) -> Range<usize> {
        self.generators..self.generators + self.levels
    }

    fn critic(&self, scale: &Scale) -> Range<usize> {
        self.noise_levels().end..self.noise_levels().end + scale.critic.len()
    }
}

impl Recipe {
    /// The lengths of a state's lists.
    pub fn lengths(scales: &[Scale]) -> [usize; 5] {
        let layout = Layout::of(scales);
        let [generator, critic] = layout.largest;
        [layout.noise_levels().end + critic, generator + critic, generator + critic, 0, 0]
    }

    /// The scale of the step that follows so many `steps`, and its place within that scale.
    pub fn place(&self, steps: usize) -> [usize; 2] {
        [steps / self.steps, steps % self.steps]
    }

    pub fn learning_rate(&self, within_scale: usize) -> f32 {
        if 5 * within_scale < 4 * self.steps { LEARNING_RATE } else { LEARNING_RATE / 10.0 }
    }

    /// The scales that `optimizer` has finished.
    pub fn trained(&self, scales: &[Scale], picture: &Picture, optimizer: &Optimizer) -> Trained {
        let [finished, _] = self.place(optimizer.step);
        let len = scales[..finished].iter().map(|scale| scale.generator.len()).sum();
        Trained {
            picture: picture.clone(),
            sizes: scales.iter().map(|scale| scale.size).collect(),
            values: optimizer.values[..len].into(),
            noise_levels: optimizer.values[Layout::of(scales).noise_levels()][..finished].into(),
        }
    }
}

/// Takes the steps of one scale.
pub struct Trainer<'a> {
    session: &'a Session<'a, Workload<'a>>,
    tick: &'a dyn Fn(),
    recipe: Recipe,
    layout: Layout,
    scale: usize,
    real: Picture,
    /// The generator's noisy and coarse pictures from which it is to give the real one.
    fixed: [Picture; 2],
}

impl<'a> Trainer<'a> {
    /// For the scale of the next step, which is begun if that is its first.
    pub fn new(
        session: &'a Session<'a, Workload<'a>>,
        recipe: Recipe,
        picture: &Picture,
        optimizer: &mut Optimizer,
        tick: &'a dyn Fn(),
    ) -> Result<Self> {
        let scales = session.request.workload.scales;
        let [scale, within] = recipe.place(optimizer.step);
        let real = picture.resized(scales[scale].size);
        let fixed = [(); 2].map(|()| Picture::grey(real.size));
        let mut trainer =
            Self { session, tick, recipe, layout: Layout::of(scales), scale, real, fixed };

        let coarse = trainer.coarse(optimizer, &|scale| trainer.fixed_noise(scale))?;
        if within == 0 {
            let lacking = trainer.real.mixed(1.0, &coarse, -1.0).root_mean_square();
            trainer.begin(optimizer, if scale == 0 { 1.0 } else { NOISE_SHARE * lacking });
        }
        let noisy = trainer.generators(optimizer).noisy(scale, &coarse, trainer.fixed_noise(scale));
        trainer.fixed = [noisy, coarse];
        Ok(trainer)
    }

    /// Returns the mean squared error of the reconstruction. After an error, `optimizer` may be
    /// halfway through the step.
    pub fn step(&self, optimizer: &mut Optimizer) -> Result<f32> {
        let Self { scale, real, .. } = self;
        let step = optimizer.step;
        let workload = &self.session.request.workload;
        let critic = self.layout.critic(&workload.scales[*scale]);
        let mut drawn = None;
        for update in 0..UPDATES {
            // The scale's own noise is drawn once for the step, and the coarser ones' for each update.
            let coarse =
                self.coarse(optimizer, &|coarser| Some(self.noise(coarser, step, update)))?;
            let generators = self.generators(optimizer);
            let noisy = generators.noisy(*scale, &coarse, Some(self.noise(*scale, step, 0)));
            let share =
                random::generator(self.recipe.seed, "singan share", &[step, update]).random();
            let gradient =
                generators.with_passes(*scale, &optimizer.values[critic.clone()], |passes| {
                    passes.critic_gradient(real, &passes.draw(&noisy, &coarse)?, share)
                });
            let moments = self.layout.largest[0];
            self.descend(optimizer, critic.start, moments, gradient.map_err(from_device)?, update)?;
            drawn = Some([noisy, coarse]);
        }

        let drawn = drawn.expect("a step has an update");
        let mut loss = 0.0;
        for update in 0..UPDATES {
            let result = self.generators(optimizer).with_passes(
                *scale,
                &optimizer.values[critic.clone()],
                |passes| passes.generator_gradient(drawn.each_ref(), self.fixed.each_ref(), real),
            );
            let (gradient, error) = result.map_err(from_device)?;
            self.descend(optimizer, workload.generator_range(*scale).start, 0, gradient, update)?;
            loss = error;
        }
        optimizer.step += 1;
        Ok(loss)
    }

    /// A sample of this scale, and its reconstruction of the real picture.
    pub fn pictures(&self, optimizer: &Optimizer) -> Result<[Picture; 2]> {
        let draw = |noise: &dyn Fn(usize) -> Option<Picture>| {
            self.generators(optimizer)
                .draw(Picture::grey([1; 2]), 0..self.scale + 1, noise)
                .map_err(from_device)
        };
        let sample = draw(&|scale| Some(self.noise(scale, 0, UPDATES)))?;
        Ok([sample, draw(&|scale| self.fixed_noise(scale))?])
    }

    /// Starts from the coarser scale's networks where those are as wide, and otherwise afresh.
    fn begin(&self, optimizer: &mut Optimizer, noise_level: f32) {
        let workload = &self.session.request.workload;
        let own = &workload.scales[self.scale];
        let generator = workload.generator_range(self.scale);
        let values = &mut optimizer.values;
        match self.scale.checked_sub(1).map(|coarser| workload.generator_range(coarser)) {
            Some(coarser) if coarser.len() == generator.len() => {
                values.copy_within(coarser, generator.start)
            }
            _ => {
                for (layout, range) in
                    [(&own.generator, generator), (&own.critic, self.layout.critic(own))]
                {
                    values[range].copy_from_slice(&first_values(
                        layout,
                        self.recipe.seed,
                        self.scale,
                    ));
                }
            }
        }
        values[self.layout.noise_levels()][self.scale] = noise_level;
        optimizer.first.fill(0.0);
        optimizer.second.fill(0.0);
    }

    /// One update by Adam of the values from `start` on, whose moments lie from `moments` on.
    fn descend(
        &self,
        optimizer: &mut Optimizer,
        start: usize,
        moments: usize,
        gradient: Vec<f32>,
        update: usize,
    ) -> Result {
        if !gradient.iter().all(|value| value.is_finite()) {
            let remedy = "start again with another --seed, or on another --device";
            return Err(Error::new(ErrorKind::Unsound, "the gradient is not finite", remedy));
        }
        let [_, within] = self.recipe.place(optimizer.step);
        let len = gradient.len();
        let Optimizer { values, first, second, .. } = optimizer;
        let lists = [
            &mut values[start..][..len],
            &mut first[moments..][..len],
            &mut second[moments..][..len],
        ];
        let tensor = |list: &[f32]| {
            Tensor::<1>::from_data(TensorData::new(list.to_vec(), [len]), &BurnDevice::flex())
        };

        let [values, first, second] = lists.each_ref().map(|list| tensor(list));
        let state =
            AdamState::new(AdaptiveMomentumState::new(UPDATES * within + update, first, second));
        let adam = AdamConfig::new().with_beta_1(BETA_1).with_epsilon(1e-8).build();
        let rate = self.recipe.learning_rate(within).into();
        let (values, state) = adam.step(rate, values, tensor(&gradient), Some(state));

        let momentum = state.expect("Adam has a state").momentum;
        for (list, tensor) in lists.into_iter().zip([values, momentum.moment_1, momentum.moment_2])
        {
            list.copy_from_slice(
                &tensor.try_into_vec_as::<f32>().expect("the CPU's tensors can be read"),
            );
        }
        Ok(())
    }

    /// What the coarser scales draw with `noise`, enlarged to this one.
    fn coarse(
        &self,
        optimizer: &Optimizer,
        noise: &dyn Fn(usize) -> Option<Picture>,
    ) -> Result<Picture> {
        let drawn = self.generators(optimizer).draw(Picture::grey([1; 2]), 0..self.scale, noise);
        Ok(drawn.map_err(from_device)?.resized(self.real.size))
    }

    fn generators<'b>(&'b self, optimizer: &'b Optimizer) -> Generators<'b> {
        let values = &optimizer.values[..self.layout.generators];
        let noise_levels = &optimizer.values[self.layout.noise_levels()];
        Generators { session: self.session, values, noise_levels, tick: self.tick }
    }

    fn noise(&self, scale: usize, step: usize, update: usize) -> Picture {
        let mut generator =
            random::generator(self.recipe.seed, "singan noise", &[step, update, scale]);
        Picture::noise(&mut generator, scale, self.session.request.workload.scales[scale].size)
    }

    /// The reconstruction has noise only at the coarsest scale, and always the same.
    fn fixed_noise(&self, scale: usize) -> Option<Picture> {
        (scale == 0).then(|| self.noise(0, 0, UPDATES + 1))
    }
}

/// Kernels start near 0, the norms' weights near 1, and biases at 0.
pub fn first_values(layout: &Adapters, seed: u64, scale: usize) -> Vec<f32> {
    let of_weights = layout.full.weights.iter().flat_map(|(weight, range)| {
        let (mean, spread) = match weight.form {
            Form::Kernel { .. } => (0.0, SPREAD),
            _ if weight.is_bias() => (0.0, 0.0),
            _ => (1.0, SPREAD),
        };
        let drawn =
            random::normal(&mut random::generator(seed, &weight.name, &[scale]), range.len());
        drawn.into_iter().map(move |value| mean + spread * value)
    });
    of_weights.collect()
}
