//! The optimizers, the moving average and a gradient's norm, for lists of f32 that stay on a device.
//!
//! Each optimizer follows its library in PyTorch, step for step. Its twin also serves lists on the
//! host, and both store their state alike, so that where a list lives changes only rounding.

mod adafactor;
mod adamw;
mod buffer;
pub(crate) mod eight_bit;
pub mod ema;
mod lion;
mod norm;
mod prodigy;
mod rates;
mod state;
mod table;

pub use adafactor::Adafactor;
pub use adamw::AdamW;
pub use buffer::ParamBuffer;
pub use lion::Lion;
pub use norm::{PARTIAL_SUMS, add_squares};
pub use prodigy::Prodigy;
pub use state::{OptimizerSpec, State};

/// What the optimizers' kernels are called in a profile.
const NAME: &str = "the optimizer";

/// What would be one tensor in PyTorch: `groups` matrices, whose elements lie side by side.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub groups: usize,
    pub rows: usize,
    pub columns: usize,
}

impl Shape {
    pub fn count(self) -> usize {
        self.groups * self.rows * self.columns
    }
}

/// What differs from one step to the next.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    /// Counted from 1.
    pub number: usize,
    pub learning_rate: f32,
    /// What the gradient is multiplied by first.
    pub grad_scale: f32,
}

/// An optimizer's update rule, with its settings.
#[derive(Clone, Copy, Debug)]
pub enum Algorithm {
    AdamW(AdamW),
    AdamW8bit(AdamW),
    Adafactor(Adafactor),
    Lion(Lion),
    Prodigy(Prodigy),
}

impl Algorithm {
    /// How much of the lists of first and of second moments a tensor takes.
    pub fn moments(self, shape: Shape) -> [usize; 2] {
        match self {
            Self::AdamW(_) | Self::Prodigy(_) => [shape.count(); 2],
            Self::AdamW8bit(_) => [eight_bit::words(shape.count()); 2],
            Self::Adafactor(adafactor) => adafactor.moments(shape),
            Self::Lion(_) => [shape.count(), 0],
        }
    }

    /// Changes one tensor's values and its two moments, and spends its gradient. Prodigy changes
    /// nothing here, as it must take all tensors at once: see [`Prodigy::apply_on_host`].
    pub fn apply_on_host(
        self,
        step: Step,
        shape: Shape,
        lists: [&mut [f32]; 3],
        gradient: &mut [f32],
    ) {
        match self {
            Self::AdamW(adamw) => adamw.apply_on_host(step, lists, gradient),
            Self::AdamW8bit(adamw) => eight_bit::apply_on_host(adamw, step, lists, gradient),
            Self::Adafactor(adafactor) => adafactor.apply_on_host(step, shape, lists, gradient),
            Self::Lion(lion) => lion.apply_on_host(step, lists, gradient),
            Self::Prodigy(_) => {}
        }
    }
}
