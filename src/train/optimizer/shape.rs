//! How the flat list of trained values divides into PyTorch's tensors.

use crate::layers::{Adapters, Form};

/// The least that an optimizer which takes each value by itself gives to one task.
const PIECE: usize = 1 << 16;

/// What would be one tensor in PyTorch: `groups` matrices, whose elements lie side by side.
#[derive(Clone, Copy)]
pub struct Shape {
    pub(super) groups: usize,
    pub(super) rows: usize,
    pub(super) columns: usize,
}

impl Shape {
    pub fn len(self) -> usize {
        self.groups * self.rows * self.columns
    }

    /// The trained tensors, in the order of the flat list. A kernel's matrices are its last two axes.
    pub fn all(adapters: &Adapters) -> Vec<Self> {
        let kernel = |groups, side| Self { groups, rows: side, columns: side };
        let matrix = |rows, columns| Self { groups: 1, rows, columns };
        let of_modules = adapters.modules.iter().flat_map(|module| {
            let (form, rank) = (module.form(), module.choice.rank);
            let [down, up] = match form {
                Form::Matrix { inputs, as_convolution: false, .. } => {
                    [matrix(rank, inputs), matrix(module.outputs(), rank)]
                }
                _ => {
                    [kernel(rank * form.inputs(), form.taps().isqrt()), kernel(module.up.len(), 1)]
                }
            };
            [down, up, kernel(module.magnitudes.len(), 1)]
        });
        let whole = adapters.tuned.weights.iter().map(|(weight, _)| match weight.form {
            Form::Matrix { outputs, inputs, as_convolution: false } => matrix(outputs, inputs),
            Form::Kernel { outputs, inputs } => kernel(outputs * inputs, 3),
            form => kernel(form.count(), 1),
        });
        of_modules.chain(whole).filter(|shape| shape.len() > 0).collect()
    }

    /// The most values that a step of the optimizer works on at a time.
    pub fn window(all: &[Self]) -> usize {
        let lens = || all.iter().map(|shape| shape.len());
        lens().max().unwrap_or(0).max(lens().sum::<usize>() / 32).max(32 * PIECE)
    }

    /// The last takes what is left over, so that 8-bit AdamW treats each as it would the whole.
    pub(super) fn pieces(self) -> impl Iterator<Item = Self> {
        let whole = (self.len() / PIECE).max(1) - 1;
        let lens = std::iter::repeat_n(PIECE, whole).chain([self.len() - whole * PIECE]);
        lens.map(|columns| Self { groups: 1, rows: 1, columns })
    }
}
