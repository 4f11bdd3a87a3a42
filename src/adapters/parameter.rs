//! One of an adapter's trained tensors, as the flat list and files hold it.

use crate::autograd::Form;

pub struct Parameter {
    /// For messages, and to tell it from the others.
    pub name: &'static str,
    pub side: Side,
    /// What its keys end in. The first is kohya's, and the second diffusers'.
    pub endings: &'static [&'static str],
    /// Its first two axes in files. Those of a convolution's kernel follow them.
    pub matrix: fn(LayerSize) -> [usize; 2],
}

/// What a parameter's place in the maths means for its storage.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Side {
    /// It meets the layer's input, so it has a kernel's taps, and fused layers share it.
    Input,
    /// It has a row for each output, so fused layers each have their run of it. It starts at zero.
    Output,
    /// It rescales the frozen weight itself, so it is never saved in less than f32.
    Gain,
}

#[derive(Clone, Copy)]
pub struct LayerSize {
    pub inputs: usize,
    pub outputs: usize,
    pub rank: usize,
}

impl Parameter {
    /// Its shape in files, for layers of this `form`.
    pub fn shape(&self, form: Form, size: LayerSize) -> Vec<usize> {
        let mut kernel = form.file_shape().split_off(2);
        if self.side != Side::Input {
            kernel.fill(1);
        }
        [(self.matrix)(size).into(), kernel].concat()
    }

    /// From the flat list, which has a kernel's taps first, to files, which have them last.
    pub fn to_file_order(&self, form: Form, values: &[f32]) -> Vec<f32> {
        transpose(values, values.len() / self.taps(form))
    }

    pub fn to_flat_order(&self, form: Form, values: &[f32]) -> Vec<f32> {
        transpose(values, self.taps(form))
    }

    fn taps(&self, form: Form) -> usize {
        if self.side == Side::Input { form.taps() } else { 1 }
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
