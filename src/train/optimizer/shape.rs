//! How the flat list of trained values divides into PyTorch's tensors.

use lorakiln_shaders::optimizer::Shape;

use crate::adapters::{Adapters, Side};
use crate::autograd::Form;

/// The least that an optimizer which takes each value by itself gives to one task.
const PIECE: usize = 1 << 16;

/// The trained tensors, in the order of the flat list. A kernel's matrices are its last two axes.
pub fn tensor_shapes(adapters: &Adapters) -> Vec<Shape> {
    let kernel = |groups, side| Shape { groups, rows: side, columns: side };
    let matrix = |rows, columns| Shape { groups: 1, rows, columns };
    let of_modules = adapters.modules.iter().flat_map(|module| {
        module.parameters().map(|(parameter, range)| match module.shape(parameter)[..] {
            _ if parameter.side == Side::Gain => kernel(range.len(), 1),
            [rows, columns] => matrix(rows, columns),
            [outputs, inputs, side, _] => kernel(outputs * inputs, side),
            _ => unreachable!("a parameter is a matrix or a kernel"),
        })
    });
    let whole = adapters.full.weights.iter().map(|(weight, _)| match weight.form {
        Form::Matrix { outputs, inputs, as_convolution: false } => matrix(outputs, inputs),
        Form::Kernel { outputs, inputs } => kernel(outputs * inputs, 3),
        form => kernel(form.count(), 1),
    });
    of_modules.chain(whole).filter(|shape| shape.count() > 0).collect()
}

/// The most values that a step on the host works on at a time.
pub fn window(shapes: &[Shape]) -> usize {
    let counts = || shapes.iter().map(|shape| shape.count());
    counts().max().unwrap_or(0).max(counts().sum::<usize>() / 32).max(32 * PIECE)
}

/// The last takes what is left over, so that 8-bit AdamW treats each as it would the whole.
pub fn pieces(shape: Shape) -> impl Iterator<Item = Shape> {
    let whole = (shape.count() / PIECE).max(1) - 1;
    let counts = std::iter::repeat_n(PIECE, whole).chain([shape.count() - whole * PIECE]);
    counts.map(|columns| Shape { groups: 1, rows: 1, columns })
}
