//! How the flat list of trained values divides into PyTorch's tensors.

use lorakiln_shaders::optimizer::Shape;

use crate::adapters::{Adapters, Module, Parameter, Side};
use crate::autograd::Part;

/// The least that an optimizer which takes each value by itself gives to one task.
const PIECE: usize = 1 << 16;

/// One of PyTorch's tensors: a vector, a matrix, or a kernel, whose taps the flat list has first.
#[derive(Clone, Copy, Debug)]
pub struct TensorShape {
    /// Its axes' lengths in PyTorch's order, and then ones.
    lengths: [usize; 4],
    axes: usize,
    pub group: Group,
}

/// What other trainers put a tensor in one of the optimizer's parameter groups by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Group {
    pub is_text: bool,
    /// Whether LoRA+ would speed it up.
    pub is_boosted: bool,
    /// The bits of its module's factor on the rate.
    pub rate: u32,
}

/// One axis of a list of values, along which they lie `stride` apart.
#[derive(Clone, Copy)]
pub struct Axis {
    len: usize,
    stride: usize,
}

impl TensorShape {
    pub fn new(shape: &[usize]) -> Self {
        let mut lengths = [1; 4];
        lengths[..shape.len()].copy_from_slice(shape);
        Self { lengths, axes: shape.len(), group: Group::default() }
    }

    pub fn count(self) -> usize {
        self.lengths.iter().product()
    }

    /// As PyTorch has them.
    pub fn lengths(&self) -> &[usize] {
        &self.lengths[..self.axes]
    }

    /// As the matrices of its last two axes. A vector's are of one value each.
    pub fn matrices(self) -> Shape {
        match self.lengths {
            [rows, columns, ..] if self.axes == 2 => Shape { groups: 1, rows, columns },
            [outputs, inputs, rows, columns] => Shape { groups: outputs * inputs, rows, columns },
        }
    }

    pub fn axis(self, axis: usize) -> Axis {
        let inner = [2, 3, 0, 1].into_iter().skip_while(|outer| *outer != axis).skip(1);
        Axis { len: self.lengths[axis], stride: inner.map(|axis| self.lengths[axis]).product() }
    }

    /// The shape of its means along an axis.
    pub fn reduced(mut self, axis: usize) -> Self {
        self.lengths[axis] = 1;
        self
    }

    /// Where the flat list has the value that PyTorch has at `place`.
    pub fn flat_place(self, place: usize) -> usize {
        let [outputs, inputs, rows, columns] = self.lengths;
        let taps = rows * columns;
        place % taps * outputs * inputs + place / taps
    }
}

impl Axis {
    /// The means of `term` of the `values` along it.
    pub fn means(self, values: &[f32], term: impl Fn(f32) -> f32) -> Vec<f32> {
        let Self { len, stride } = self;
        if stride == 1 {
            return values.chunks(len).map(|line| (sum(line, &term) / len as f64) as f32).collect();
        }
        let mut sums = vec![0.0; values.len() / len];
        for (block, sums) in values.chunks(len * stride).zip(sums.chunks_mut(stride)) {
            for line in block.chunks(stride) {
                sums.iter_mut().zip(line).for_each(|(sum, value)| *sum += term(*value));
            }
        }
        sums.into_iter().map(|sum| sum / len as f32).collect()
    }

    /// Multiplies all the values along it by one of `factors`, which lie as [`Self::means`] do.
    pub fn scale(self, values: &mut [f32], factors: &[f32]) {
        let Self { len, stride } = self;
        for (block, factors) in values.chunks_mut(len * stride).zip(factors.chunks(stride)) {
            match *factors {
                [factor] => block.iter_mut().for_each(|value| *value *= factor),
                _ => block.chunks_mut(stride).for_each(|line| {
                    line.iter_mut().zip(factors).for_each(|(value, factor)| *value *= factor)
                }),
            }
        }
    }
}

/// In lanes, as one running sum would keep the processor waiting.
pub fn sum(values: &[f32], term: impl Fn(f32) -> f32) -> f64 {
    let mut lanes = [0.0; 16];
    for run in values.chunks(16) {
        lanes.iter_mut().zip(run).for_each(|(lane, value)| *lane += f64::from(term(*value)));
    }
    lanes.iter().sum()
}

pub fn root_mean_square(values: &[f32]) -> f32 {
    (sum(values, |value| value * value) / values.len() as f64).sqrt() as f32
}

/// The trained tensors, in the order of the flat list.
pub fn tensor_shapes(adapters: &Adapters) -> Vec<TensorShape> {
    let of_modules = adapters.modules.iter().flat_map(|module| {
        module.parameters().map(|(parameter, range)| of_module(module, parameter, range.len()))
    });
    let whole = adapters.full.weights.iter().map(|(weight, _)| {
        let group = Group { is_text: weight.part != Part::Denoiser, ..Group::default() };
        TensorShape { group, ..TensorShape::new(&weight.form.file_shape()) }
    });
    of_modules.chain(whole).filter(|shape| shape.count() > 0).collect()
}

fn of_module(module: &Module, parameter: &Parameter, count: usize) -> TensorShape {
    let shape = match module.shape(parameter) {
        // Stored runs hold Adafactor's moments of a gain in this shape.
        shape if parameter.side == Side::Gain && shape.len() > 1 => vec![1, count, 1, 1],
        shape => shape,
    };
    let group = Group {
        is_text: module.part() != Part::Denoiser,
        is_boosted: parameter.is_boosted(),
        rate: module.rate.to_bits(),
    };
    TensorShape { group, ..TensorShape::new(&shape) }
}

/// The most values that a step on the host works on at a time.
pub fn window(shapes: &[TensorShape]) -> usize {
    let counts = || shapes.iter().map(|shape| shape.count());
    counts().max().unwrap_or(0).max(counts().sum::<usize>() / 32).max(32 * PIECE)
}

/// The last takes what is left over, so that 8-bit AdamW treats each as it would the whole.
pub fn pieces(shape: TensorShape) -> impl Iterator<Item = TensorShape> {
    let whole = (shape.count() / PIECE).max(1) - 1;
    let counts = std::iter::repeat_n(PIECE, whole).chain([shape.count() - whole * PIECE]);
    counts.map(|count| TensorShape::new(&[count]))
}
