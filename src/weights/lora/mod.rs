//! LoRA files, in the namings of kohya's trainer, PEFT, diffusers, ai-toolkit and OneTrainer.

mod keys;
mod read;
mod write;

use std::ops::Range;

pub use self::keys::{Piece, is_adapter, parse, paths};
pub use self::read::{Loaded, open, read};
pub use self::write::{data_hash, write};
use crate::layers::{Form, Module};

impl Piece {
    /// Where one of a module's tensors lies in the flat list, and its shape in files.
    pub fn of(self, module: &Module) -> (Range<usize>, Vec<usize>) {
        let (rank, inputs) = (module.choice.rank, module.form().inputs());
        let kernel = module.form().file_shape().split_off(2);
        let ones = vec![1; kernel.len()];
        match self {
            Self::Down => (module.down.clone(), [vec![rank, inputs], kernel].concat()),
            Self::Up => (module.up.clone(), [vec![module.outputs(), rank], ones].concat()),
            Self::Magnitudes => (module.magnitudes.clone(), [vec![1, inputs], ones].concat()),
            Self::Alpha => (0..0, Vec::new()),
        }
    }

    /// The tensor in the order of files, from the flat list. Files have a kernel's taps last.
    pub fn values(self, module: &Module, flat: &[f32]) -> Vec<f32> {
        let own = &flat[self.of(module).0];
        match (self, module.form()) {
            (Self::Down, Form::Kernel { .. }) => transpose(own, own.len() / 9),
            _ => own.to_vec(),
        }
    }
}

pub fn transpose(matrix: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| matrix[column..].iter().step_by(columns)).copied().collect()
}
