//! One function for each use of a scale's networks. Dry runs and real ones both go through these.

use lorakiln_shaders::{DType, Device, DeviceError, Tensor};

use super::networks::{MARGIN, Network};
use super::parameters::declare;
use super::pyramid::{self, Picture};
use super::stages::{self, CRITIC, GENERATOR};
use crate::adapters::{Adapters, Dropout, FullWeights, Trainable};
use crate::autograd::{Part, Scope, Storage, Types, Weight, WeightSource};
use crate::executor::{Executor, Plan};
use crate::models::{Model, Size};

type Result<T> = std::result::Result<T, DeviceError>;

pub const F32: Types = Types { activations: DType::F32, native: [true; 3], quantize: None };
/// The weights of the gradient penalty and of the reconstruction loss.
const PENALTY: f32 = 0.1;
const RECONSTRUCTION: f32 = 10.0;

/// Each has a model of its own in [`stages`], and so a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    Draw,
    Score,
    Penalty,
    Adversarial,
    Reconstruction,
}

impl Use {
    pub const ALL: [Self; 5] =
        [Self::Draw, Self::Score, Self::Penalty, Self::Adversarial, Self::Reconstruction];
}

/// The networks of one scale, without their values.
pub struct Scale {
    pub size: Size,
    /// Where each parameter lies in its network's flat list.
    pub generator: Adapters,
    pub critic: Adapters,
    models: [Model; 5],
}

impl Scale {
    /// One for each of `sizes`, from the coarsest on.
    pub fn all(sizes: &[Size]) -> Vec<Self> {
        sizes
            .iter()
            .enumerate()
            .map(|(number, size)| Self::new(*size, pyramid::width(number)))
            .collect()
    }

    pub fn new(size: Size, width: usize) -> Self {
        let generator = Network::generator(width);
        let critic = Network::critic(width);
        let layout = |name: &str, network: &Network| {
            let (_, weights) =
                Scope::collect(Part::Denoiser, name, |scope| declare(network, scope));
            FullWeights::new(weights, false).into()
        };
        let models = [
            stages::drawing(&generator),
            stages::score(&critic),
            stages::penalty(&critic),
            stages::adversarial(&generator, &critic),
            stages::reconstruction(&generator),
        ];
        Self {
            size,
            generator: layout(GENERATOR, &generator),
            critic: layout(CRITIC, &critic),
            models,
        }
    }

    pub fn model(&self, of: Use) -> &Model {
        &self.models[of as usize]
    }
}

/// A scale's networks with their values, on a device.
#[derive(Clone, Copy)]
pub struct Passes<'a> {
    pub scale: &'a Scale,
    /// A dry run has neither, and drawing needs no critic.
    pub generator: &'a [f32],
    pub critic: &'a [f32],
    pub device: &'a Device,
    pub plan: &'a dyn Fn(Use) -> &'a Plan,
    pub tick: &'a dyn Fn(),
}

impl Passes<'_> {
    /// The picture that the generator makes of the `coarse` one, given that with its noise too.
    pub fn draw(&self, noisy: &Picture, coarse: &Picture) -> Result<Picture> {
        let executor = self.load(Use::Draw);
        let outputs =
            executor.start(None).infer(vec![self.tensor(&noisy.padded()), self.tensor(coarse)]);
        Ok(Picture { size: coarse.size, values: self.read(&outputs[0])? })
    }

    /// The gradient of the critic's loss, with the penalty taken at `real` times `share` plus `fake`
    /// times the rest.
    pub fn critic_gradient(&self, real: &Picture, fake: &Picture, share: f32) -> Result<Vec<f32>> {
        let mut gradient = vec![0.0; self.critic.len()];
        self.score(real, -1.0, &mut gradient)?;
        self.score(fake, 1.0, &mut gradient)?;
        self.penalize(&real.mixed(share, fake, 1.0 - share), &mut gradient)?;
        Ok(gradient)
    }

    /// The gradient of the generator's loss, and the mean squared error of its reconstruction.
    /// `drawn` and `fixed` are each a noisy picture and its coarse one.
    pub fn generator_gradient(
        &self,
        drawn: [&Picture; 2],
        fixed: [&Picture; 2],
        real: &Picture,
    ) -> Result<(Vec<f32>, f32)> {
        let mut gradient = vec![0.0; self.generator.len()];
        self.deceive(drawn, &mut gradient)?;
        let error = self.reconstruct(fixed, real, &mut gradient)?;
        Ok((gradient, error))
    }

    /// Runs one use on a picture without values, on a dry device.
    pub fn rehearse(&self, of: Use) -> Result<()> {
        let blank = &Picture { size: self.scale.size, values: Vec::new() };
        match of {
            Use::Draw => self.draw(blank, blank).map(drop),
            Use::Score => self.score(blank, 1.0, &mut []),
            Use::Penalty => self.penalize(blank, &mut []),
            Use::Adversarial => self.deceive([blank; 2], &mut []),
            Use::Reconstruction => self.reconstruct([blank; 2], blank, &mut []).map(drop),
        }
    }

    fn score(&self, picture: &Picture, sign: f32, gradient: &mut [f32]) -> Result<()> {
        let inputs = || vec![self.tensor(picture)];
        self.differentiate(Use::Score, &inputs, (self.patches(), sign), gradient).map(drop)
    }

    fn penalize(&self, picture: &Picture, gradient: &mut [f32]) -> Result<()> {
        let inputs = || vec![self.tensor(picture), self.filled(self.patches(), 1.0)];
        let map = [1, picture.size[0], picture.size[1], 1];
        self.differentiate(Use::Penalty, &inputs, (map, PENALTY), gradient).map(drop)
    }

    fn deceive(&self, [noisy, coarse]: [&Picture; 2], gradient: &mut [f32]) -> Result<()> {
        let inputs = || vec![self.tensor(&noisy.padded()), self.tensor(coarse)];
        self.differentiate(Use::Adversarial, &inputs, (self.patches(), -1.0), gradient).map(drop)
    }

    fn reconstruct(
        &self,
        [noisy, coarse]: [&Picture; 2],
        real: &Picture,
        gradient: &mut [f32],
    ) -> Result<f32> {
        let inputs = || [&noisy.padded(), coarse, real].map(|picture| self.tensor(picture)).into();
        let map = [1, real.size[0], real.size[1], 3];
        self.differentiate(Use::Reconstruction, &inputs, (map, RECONSTRUCTION), gradient)
    }

    /// Adds to `gradient` that of `weight` times the mean of the model's map, which has `shape`.
    /// Returns that mean.
    fn differentiate(
        &self,
        of: Use,
        inputs: &dyn Fn() -> Vec<Tensor>,
        (shape, weight): ([usize; 4], f32),
        gradient: &mut [f32],
    ) -> Result<f32> {
        let trains_critic = matches!(of, Use::Score | Use::Penalty);
        let adapters = if trains_critic { &self.scale.critic } else { &self.scale.generator };
        let count = shape.iter().product::<usize>();
        let executor = self.load(of);
        let mut run = executor.start_training(Trainable { adapters, values: &[] }, gradient);
        let of_map = self.filled(shape, weight / count as f32);
        let map =
            run.differentiate(inputs(), of_map, |_, of_map| of_map.clone(), &[Dropout::default()])?;
        run.finish()?;
        Ok((self.read(&map)?.into_iter().map(f64::from).sum::<f64>() / count as f64) as f32)
    }

    /// The values change with every update, so they are sent anew for each pass.
    fn load(&self, of: Use) -> Executor<'_> {
        Executor::load(self.scale.model(of), *self, self.device, F32, (self.plan)(of), self.tick)
    }

    /// The shape of the critic's scores.
    fn patches(&self) -> [usize; 4] {
        let [height, width] = self.scale.size.map(|side| side - 2 * MARGIN);
        [1, height, width, 1]
    }

    fn tensor(&self, Picture { size: [height, width], values }: &Picture) -> Tensor {
        Tensor::from_values(self.device, &[1, *height, *width, 3], DType::F32, values)
    }

    fn filled(&self, shape: [usize; 4], value: f32) -> Tensor {
        let fill = |bytes: &mut [u8]| bytemuck::cast_slice_mut(bytes).fill(value);
        Tensor::from_bytes(self.device, &shape, DType::F32, fill)
    }

    /// A dry run need not make the values.
    fn read(&self, x: &Tensor) -> Result<Vec<f32>> {
        if !self.device.is_dry() {
            return x.read();
        }
        x.to(self.device.host());
        self.device.status().map(|()| Vec::new())
    }

    fn bytes(&self, weight: &Weight) -> &[u8] {
        let networks = [(&self.scale.generator, self.generator), (&self.scale.critic, self.critic)];
        let mut found = networks
            .into_iter()
            .filter_map(|(layout, values)| values.get(layout.full.range(weight)?));
        bytemuck::cast_slice(found.next().expect("each weight of a model has its values"))
    }
}

impl WeightSource for Passes<'_> {
    fn storage(&self, _: &Weight, _: Types) -> Storage {
        Storage::Plain(DType::F32)
    }

    fn fill(&self, weight: &Weight, _: Storage, bytes: &mut [u8]) {
        bytes.copy_from_slice(self.bytes(weight));
    }

    fn lend(&self, weight: &Weight, _: Storage, reader: &mut dyn FnMut(&[u8])) -> bool {
        reader(self.bytes(weight));
        true
    }

    fn bytes_read(&self, _: &Weight) -> usize {
        0
    }

    fn read_ahead(&self, _: &[Weight]) {}
}
