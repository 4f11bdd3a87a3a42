//! The differentiable operations that adapters' maths is written in, beside those of `nn/`.

use lorakiln_shaders::DType::{self, F32};
use lorakiln_shaders::matmul::{self, Convolution, Matmul, Matrix};
use lorakiln_shaders::{Tensor, layout, pointwise, scaling};

use crate::autograd::{Backward, Pass, Var};

/// A matmul with a side up to this is bound by memory, and gains nothing from half precision.
const NARROW: usize = 32;

/// Makes a value from an adapter's parameters. It is called again for the backward pass, so that
/// the tape holds nothing of it.
pub trait Recipe: Fn(&Pass) -> Var + 'static {}
impl<F: Fn(&Pass) -> Var + 'static> Recipe for F {}

pub fn recomputed(pass: &Pass, recipe: impl Recipe) -> Var {
    let out = pass.bound.run(Vec::new(), |pass, _| recipe(pass));
    pass.result(out, true, move |grad, backward| differentiate(&recipe, backward, |_, _| grad))
}

/// A layer without a bias, whose `weight` is [N, K], or with a window [taps, N, K].
pub fn linear(
    pass: &Pass,
    x: Var,
    weight: impl Recipe,
    window: Option<Convolution>,
    dtype: DType,
) -> Var {
    let (x, node) = x.into_parts();
    let matrix = for_input(pass.bound.run(Vec::new(), |pass, _| weight(pass)), x.dtype());
    let taps = window.map_or(1, |window| window.size * window.size);
    let outputs = matrix.rows() / taps;
    let out = match window {
        Some(window) => Matmul::convolution(&x, &matrix, window)
            .compute(&[x.shape()[0], window.output[0], window.output[1], outputs], dtype),
        None => Matmul::new(Matrix::of(&x), Matrix::of(&matrix).t())
            .compute(&x.shape_with_width(outputs), dtype),
    };

    if pass.bound.freezes_adapters {
        let input = (x.shape().to_vec(), x.dtype());
        return pass.result(out, node.is_some(), move |grad, backward| {
            let matrix = backward.bound.run(Vec::new(), |pass, _| weight(pass));
            let matrix = for_input(matrix, input.1);
            let grad = for_matrix(grad, &matrix);
            backward.add(node, || input_gradient(&grad, &matrix, window, (&input.0, input.1)));
        });
    }
    pass.result(out, true, move |grad, backward| {
        differentiate(&weight, backward, |matrix, backward| {
            let matrix = for_input(matrix, x.dtype());
            let grad = for_matrix(grad, &matrix);
            backward.add(node, || input_gradient(&grad, &matrix, window, (x.shape(), x.dtype())));

            let mut sum = pointwise::zeros(x.device(), matrix.shape(), F32);
            for tap in 0..taps {
                let grad =
                    window.map_or(grad.clone(), |window| matmul::unfold_tap(&grad, window, tap));
                Matmul::new(Matrix::of(&grad).t(), Matrix::of(&x))
                    .add_to(&mut sum, tap * outputs * x.width());
            }
            sum
        })
    })
}

fn input_gradient(
    grad: &Tensor,
    matrix: &Tensor,
    window: Option<Convolution>,
    (shape, dtype): (&[usize], DType),
) -> Tensor {
    let matmul = match window {
        Some(window) => Matmul::input_gradient(grad, matrix, window),
        None => Matmul::new(Matrix::of(grad), Matrix::of(matrix)),
    };
    matmul.compute(shape, dtype)
}

fn for_matrix(grad: Tensor, matrix: &Tensor) -> Tensor {
    match matrix.dtype() {
        F32 => grad,
        half => pointwise::convert(1.0, &grad, half),
    }
}

/// A wide weight takes the type of its input, as under PyTorch's autocast.
fn for_input(weight: Tensor, dtype: DType) -> Tensor {
    let is_narrow = weight.shape().iter().rev().take(2).any(|side| *side <= NARROW);
    if is_narrow { weight } else { pointwise::convert(1.0, &weight, dtype) }
}

/// Makes the recipe's value again, and takes the gradient that `grad` gives it to the parameters.
fn differentiate(
    recipe: &impl Recipe,
    backward: &mut Backward,
    grad: impl FnOnce(Tensor, &mut Backward) -> Tensor,
) {
    let (value, recording) = backward.bound.record(Vec::new(), |pass, _| recipe(pass));
    let grad = grad(value, backward);
    recording.backward(grad, backward.bound, backward.sums.reborrow());
}

/// […, K] times [K, N], in f32.
pub fn product(pass: &Pass, a: Var, b: Var) -> Var {
    let (a, a_node) = a.into_parts();
    let (b, b_node) = b.into_parts();
    let out = Matmul::new(Matrix::of(&a), Matrix::of(&b));
    pass.result(out.compute(&a.shape_with_width(b.width()), F32), true, move |grad, backward| {
        let grad = Matrix::of(&grad);
        backward.add(a_node, || Matmul::new(grad, Matrix::of(&b).t()).compute(a.shape(), F32));
        backward.add(b_node, || Matmul::new(Matrix::of(&a).t(), grad).compute(b.shape(), F32));
    })
}

/// `x`, taken as a row of blocks `[outer, first, second, inner]`, with its middle axes swapped.
pub fn swap(pass: &Pass, x: Var, dims: [usize; 4], shape: &[usize]) -> Var {
    pass.permute(x, dims, [0, 2, 1, 3], shape)
}

/// [rows, C] to [C, rows].
pub fn transposed(pass: &Pass, x: Var) -> Var {
    let [rows, columns] = sides(&x);
    swap(pass, x, [1, rows, columns, 1], &[columns, rows])
}

/// See [`layout::repeat_rows`]. `x` is in f32.
pub fn repeat_rows(pass: &Pass, x: Var, times: usize, each: usize) -> Var {
    let before = x.shape().to_vec();
    let (x, node) = x.into_parts();
    let (rows, count) = (x.rows(), x.count());
    pass.result(layout::repeat_rows(&x, times, each), true, move |mut grad, backward| {
        if each > 1 {
            grad = scaling::sum_rows(&grad, None, times * rows);
        }
        if times > 1 {
            grad = scaling::sum_rows(&grad.reshape(&[times, count]), None, 1);
        }
        backward.add(node, || grad.reshape(&before));
    })
}

/// The Khatri-Rao product: each row of `a`, [M, C], times each row of `b`, [N, C]. It is [M × N, C].
pub fn pairs_of_rows(pass: &Pass, a: Var, b: Var) -> Var {
    let [rows, _] = sides(&a);
    pass.multiply(repeat_rows(pass, b, rows, 1), a)
}

/// [1, C]: the dot product of each column of `x` with that of `y`. Both are in f32.
pub fn column_dots(pass: &Pass, x: Var, y: Var) -> Var {
    let (x, x_node) = x.into_parts();
    let (y, y_node) = y.into_parts();
    pass.result(scaling::sum_rows(&x, Some(&y), 1), true, move |grad, backward| {
        backward.add(x_node, || scaling::multiply(&y, &grad, F32));
        backward.add(y_node, || scaling::multiply(&x, &grad, F32));
    })
}

/// 1 ÷ √x.
pub fn rsqrt(pass: &Pass, x: Var) -> Var {
    let (x, node) = x.into_parts();
    let out = scaling::rsqrt(&x);
    pass.result(out.clone(), true, move |grad, backward| {
        let cubed = (0..3).fold(grad, |grad, _| scaling::multiply(&grad, &out, F32));
        backward.add(node, || pointwise::convert(-0.5, &cubed, F32));
    })
}

/// `a * x + b * y`, as `dtype`.
pub fn combine(pass: &Pass, (a, x): (f32, Var), (b, y): (f32, Var), dtype: DType) -> Var {
    let (x, x_node) = x.into_parts();
    let (y, y_node) = y.into_parts();
    let [x_dtype, y_dtype] = [x.dtype(), y.dtype()];
    pass.result(pointwise::combine(a, &x, b, &y, dtype), true, move |grad, backward| {
        backward.add(x_node, || pointwise::convert(a, &grad, x_dtype));
        backward.add(y_node, || pointwise::convert(b, &grad, y_dtype));
    })
}

/// A value that has no gradient.
pub fn constant(pass: &Pass, x: Tensor) -> Var {
    pass.result(x, false, |_, _| ())
}

/// The rows and the columns of `x` as a matrix.
pub fn sides(x: &Var) -> [usize; 2] {
    let (columns, rest) = x.shape().split_last().expect("a matrix has axes");
    [rest.iter().product(), *columns]
}

/// One tap's matrix in `all`, which is [taps, rows, C].
pub fn of_tap(all: &Tensor, tap: usize, rows: usize) -> Matrix<'_> {
    Matrix::within(all, tap * rows * all.width(), rows, all.width())
}
