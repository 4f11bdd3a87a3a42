//! One of an adapter's trained tensors, as the flat list and files hold it.

use crate::autograd::{Form, Structure};
use crate::config::DoraAxis;

#[derive(Clone, Copy)]
pub struct Parameter {
    /// For messages, and to tell it from the others of its module. Its other forms share it.
    pub name: &'static str,
    pub side: Side,
    /// What its keys end in. The first is kohya's, and the second diffusers'.
    pub endings: &'static [&'static str],
    /// Its first two axes in files, without any taps.
    pub matrix: fn(LayerSize) -> [usize; 2],
    pub taps: Taps,
    pub start: Start,
}

/// What a parameter's place in the maths means for layers that are fused.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    /// Its second axis meets the layer's input, and fused layers share it.
    Input,
    /// It has a row for each output, so fused layers each have their run of it.
    Output,
    /// Neither, and fused layers share it.
    Inner,
    /// It has a number for each channel, and is no factor of a product.
    Gain,
}

/// How files shape a parameter of a convolution.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Taps {
    /// As a matrix.
    None,
    /// As a 1 × 1 kernel.
    One,
    /// As a kernel of the layer's size. The flat list has its taps first.
    Kernel,
    /// As a matrix with all of an input's taps in a row, which the flat list has too.
    Flattened,
}

/// A parameter's first values.
#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    /// While it stays there, its module changes nothing.
    Zero,
    /// Within ±1 ÷ √fan-in, as in PyTorch's layers.
    Uniform,
    /// With this deviation.
    Normal(f32),
    /// The norms of the frozen weight.
    Norms(DoraAxis),
}

#[derive(Clone, Copy)]
pub struct LayerSize {
    pub inputs: usize,
    pub outputs: usize,
    pub rank: usize,
    pub structure: Structure,
}

impl Parameter {
    /// Its shape in files, for layers of this `form`.
    pub fn shape(&self, form: Form, size: LayerSize) -> Vec<usize> {
        let [rows, columns] = (self.matrix)(size);
        let kernel = form.file_shape().into_iter().skip(2);
        match self.taps {
            _ if matches!(form, Form::Vector(_)) => vec![rows],
            Taps::None => vec![rows, columns],
            Taps::One => [rows, columns].into_iter().chain(kernel.map(|_| 1)).collect(),
            Taps::Kernel => [rows, columns].into_iter().chain(kernel).collect(),
            Taps::Flattened => vec![rows, columns * form.taps()],
        }
    }

    /// Its shape in the flat list.
    pub fn flat_shape(&self, form: Form, size: LayerSize) -> Vec<usize> {
        let [rows, columns] = (self.matrix)(size);
        match self.taps {
            Taps::None | Taps::One => vec![rows, columns],
            Taps::Kernel => vec![form.taps(), rows, columns],
            Taps::Flattened => vec![rows, columns * form.taps()],
        }
    }

    /// From the flat list, which has a kernel's taps first, to files, which have them last.
    pub fn to_file_order(self, form: Form, values: &[f32]) -> Vec<f32> {
        transpose(values, values.len() / self.leading_taps(form))
    }

    pub fn to_flat_order(self, form: Form, values: &[f32]) -> Vec<f32> {
        transpose(values, self.leading_taps(form))
    }

    /// Whether it rescales the frozen weight itself, and so is never saved in less than f32.
    pub fn is_magnitudes(&self) -> bool {
        matches!(self.start, Start::Norms(_))
    }

    /// Whether it is a LoRA's up matrix.
    pub fn is_up(&self) -> bool {
        *self == super::lora::UP
    }

    /// Whether LoRA+ raises its rate. As in kohya's trainer and in LyCORIS, only an up matrix's is.
    pub fn is_boosted(&self) -> bool {
        self.is_up()
    }

    fn leading_taps(&self, form: Form) -> usize {
        if self.taps == Taps::Kernel { form.taps() } else { 1 }
    }
}

impl PartialEq for Parameter {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

pub fn transpose(matrix: &[f32], columns: usize) -> Vec<f32> {
    if columns == 1 || columns == matrix.len() {
        return matrix.to_vec();
    }
    (0..columns).flat_map(|column| matrix[column..].iter().step_by(columns)).copied().collect()
}
