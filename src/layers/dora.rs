//! DoRA (Liu et al., 2024), along the input axis, where ComfyUI and LyCORIS agree.
//!
//! With V = W + s·up·down, the weight is V with each input's column scaled to its magnitude. So
//! the layer is its LoRA on a rescaled input. V is never formed: with P = upᵀ·W and Q = upᵀ·V, a
//! column's squared norm is W's plus s times the column's sum of down ⊙ (P + Q). As in LyCORIS,
//! the gradient passes through the norm.

use lorakiln_shaders::DType::F32;
use lorakiln_shaders::product::{Matrix, Product};
use lorakiln_shaders::scaling::{inverse_root, multiply, sum_rows};
use lorakiln_shaders::{Tensor, layout, pointwise};

use super::affine::Affine;
use super::{Pass, Var};

/// `x`, with each channel multiplied by its magnitude and divided by its column's norm.
pub(super) fn rescale(layer: Affine, pass: &Pass, x: Var) -> Var {
    let (flat, slot) = pass.bound.adapter(layer.weight).expect("a DoRA is an adapter");
    let at = slot.magnitudes.expect("a DoRA has magnitudes");
    let (taps, rank, inputs) = (layer.form.taps(), slot.rank, layer.form.inputs());
    let (down, (_, up)) = (layer.down(flat, slot), layer.factors(flat, slot));

    let mut p = pointwise::zeros(flat.device(), down.shape(), F32);
    let mut squares = pointwise::zeros(flat.device(), &[1, inputs], F32);
    for (rows, weights) in layer.frozen(pass.bound).pieces() {
        squares = pointwise::add(&squares, &sum_rows(&weights, Some(&weights), 1));
        let up = Matrix::within(flat, slot.up + rows.start * rank, rows.len(), rank);
        for tap in 0..taps {
            Product::new(up.t(), of_tap(&weights, tap, rows.len()))
                .add_to(&mut p, tap * rank * inputs);
        }
    }
    let gram = Product::new(up.t(), up).scaled(slot.scale).compute(&[rank, rank], F32);
    let mut q = layout::narrow(&p, 0, 0..taps);
    for tap in 0..taps {
        Product::new(Matrix::of(&gram), of_tap(&down, tap, rank))
            .add_to(&mut q, tap * rank * inputs);
    }
    let change = sum_rows(&down, Some(&pointwise::add(&p, &q)), 1);
    let inverse = inverse_root(&pointwise::combine(1.0, &squares, slot.scale, &change, F32));
    let gains = times(&inverse, &layout::narrow(flat, 0, at..at + inputs));

    let (x, node) = x.into_parts();
    pass.result(times(&x, &gains), true, move |grad, backward| {
        let bound = backward.bound;
        if let Some(sum) = backward.sums.adapters.as_deref_mut() {
            let (flat, _) = bound.adapter(layer.weight).expect("a DoRA is an adapter");
            let of_magnitudes = times(&sum_rows(&grad, Some(&x), 1), &inverse);
            add_at(sum, at, 1.0, &of_magnitudes);
            // V's gradient through the norm is −V, with each column times its `slopes`.
            let slopes = times(&times(&of_magnitudes, &gains), &inverse);
            add_at(sum, slot.down, -slot.scale, &times(&q, &slopes));
            let sloped = times(&down, &slopes);
            for (rows, weights) in layer.frozen(bound).pieces() {
                for tap in 0..taps {
                    Product::new(of_tap(&weights, tap, rows.len()), of_tap(&sloped, tap, rank).t())
                        .scaled(-slot.scale)
                        .add_to(sum, slot.up + rows.start * rank);
                }
            }
            let mut inner = pointwise::zeros(flat.device(), &[rank, rank], F32);
            for tap in 0..taps {
                Product::new(of_tap(&down, tap, rank), of_tap(&sloped, tap, rank).t())
                    .add_to(&mut inner, 0);
            }
            Product::new(layer.factors(flat, slot).1, Matrix::of(&inner))
                .scaled(-slot.scale * slot.scale)
                .add_to(sum, slot.up);
        }
        backward.add(node, || times(&grad, &gains));
    })
}

fn of_tap(all: &Tensor, tap: usize, rows: usize) -> Matrix<'_> {
    Matrix::within(all, tap * rows * all.width(), rows, all.width())
}

fn times(x: &Tensor, row: &Tensor) -> Tensor {
    multiply(x, row, x.dtype())
}

fn add_at(sum: &mut Tensor, start: usize, scale: f32, values: &Tensor) {
    let earlier = layout::narrow(sum, 0, start..start + values.count());
    layout::place(sum, 0, start, &pointwise::combine(1.0, &earlier, scale, values, F32));
}
