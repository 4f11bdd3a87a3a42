//! Group norm, with SiLU if wanted. The norms over one token are in [`token`].

mod cpu;
mod gpu;
mod plain;
pub(crate) mod reference;
pub mod token;

use crate::device::Runner;
use crate::{DType, Tensor, Variant};

/// A norm over each group of channels, through all of a picture's pixels. Its weights are f32.
#[derive(Clone)]
pub struct GroupNorm {
    pub groups: usize,
    pub epsilon: f32,
    pub weight: Tensor,
    pub bias: Tensor,
    pub silu: bool,
}

/// The statistics of each set that is normalized: [sets, parts, 3], with the count, mean and sum
/// of squared deviations of each part. Parts merge exactly (Chan, Golub and LeVeque, 1979), so the
/// cubes of one launch, or the bands of a picture, may each measure their own.
#[derive(Clone)]
pub struct Moments(Tensor);

/// A tensor seen as [pictures, pixels, groups, channels].
#[derive(Clone, Copy)]
struct Sets {
    pictures: usize,
    pixels: usize,
    groups: usize,
    channels: usize,
}

impl Sets {
    fn new(x: &Tensor, groups: usize) -> Self {
        let pictures = x.shape()[0];
        assert!(x.width().is_multiple_of(groups));
        Self { pictures, pixels: x.rows() / pictures, groups, channels: x.width() / groups }
    }

    fn count(self) -> usize {
        self.pictures * self.groups
    }

    /// The channels that a GPU's unit moves at a time. A UNet's narrowest groups have ten.
    fn lanes(self) -> usize {
        1 << self.channels.trailing_zeros().min(2)
    }

    fn note(self, x: &Tensor, backward: bool) {
        x.device().note(Variant::GroupNorm { dtype: x.dtype(), lanes: self.lanes(), backward });
    }

    /// How many of a GPU's cubes share one set. None of them is left with nothing.
    fn cubes(self) -> usize {
        (self.pixels * self.channels).div_ceil(2048).min(64)
    }

    /// Room for `each` numbers about every part of every set. On a GPU a part is a cube.
    fn summaries(self, x: &Tensor, each: usize) -> Tensor {
        let parts = if x.device().is_cpu() || x.device().is_on_burn() { 1 } else { self.cubes() };
        Tensor::empty(x.device(), &[self.count(), parts, each], DType::F32)
    }
}

impl Moments {
    pub fn of(x: &Tensor, groups: usize) -> Self {
        let sets = Sets::new(x, groups);
        let mut moments = sets.summaries(x, 3);
        sets.note(x, false);
        match x.device().run("group norm", 0, x.byte_size()).runner {
            Runner::Cpu => moments.update(|moments| cpu::measure(&x.values(), sets, moments)),
            Runner::Gpu(card) => gpu::measure(card, x, sets, &moments),
            Runner::Burn => plain::measure(x, sets, &mut moments),
            Runner::Idle => {}
        }
        Self(moments)
    }

    /// The moments of two bands of a picture together, as a single part.
    pub fn merged(&self, other: &Self) -> Self {
        let sets = self.0.shape()[0];
        // After a failure the values do not matter: the device keeps it for the next read.
        let [a, b] =
            [self, other].map(|moments| moments.0.read().unwrap_or_else(|_| vec![0.0; 3 * sets]));
        let pairs = a.chunks(a.len() / sets).zip(b.chunks(b.len() / sets));
        let merged: Vec<f32> = pairs.flat_map(|(a, b)| cpu::merge(&[a, b].concat())).collect();
        Self(Tensor::from_values(self.0.device(), &[sets, 1, 3], DType::F32, &merged))
    }
}

impl GroupNorm {
    pub fn apply(&self, x: &Tensor, moments: &Moments) -> Tensor {
        let sets = self.sets(x, moments);
        let mut out = x.empty_like();
        match x.device().run("group norm", 0, 2 * x.byte_size()).runner {
            Runner::Cpu => out.update(|out| cpu::apply(self, &x.values(), sets, moments, out)),
            Runner::Gpu(card) => gpu::apply(card, self, x, sets, moments, &out),
            Runner::Burn => plain::apply(self, x, sets, moments, &mut out),
            Runner::Idle => {}
        }
        out
    }

    /// The gradient of `x`, from `grad`, that of the result.
    pub fn input_gradient(&self, x: &Tensor, moments: &Moments, grad: &Tensor) -> Tensor {
        assert!(grad.shape() == x.shape() && grad.dtype() == x.dtype());
        let sets = self.sets(x, moments);
        let mut out = x.empty_like();
        let sums = sets.summaries(x, 2);
        sets.note(x, true);
        match x.device().run("group norm's gradient", 0, 5 * x.byte_size()).runner {
            Runner::Cpu => out
                .update(|out| cpu::backward(self, &x.values(), sets, moments, &grad.values(), out)),
            Runner::Gpu(card) => gpu::backward(card, self, [x, grad], sets, moments, &sums, &out),
            Runner::Burn => plain::backward(self, x, sets, grad, &mut out),
            Runner::Idle => {}
        }
        out
    }

    fn sets(&self, x: &Tensor, moments: &Moments) -> Sets {
        let sets = Sets::new(x, self.groups);
        let fits = |t: &Tensor| t.count() == x.width() && t.dtype() == DType::F32;
        assert!(fits(&self.weight) && fits(&self.bias) && moments.0.shape()[0] == sets.count());
        sets
    }
}
