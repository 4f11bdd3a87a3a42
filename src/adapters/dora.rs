//! DoRA (Liu et al., 2024), which goes with any kind of update.
//!
//! With V = W + ΔW, the weight is V with each input's column, or each output's row, scaled to its
//! magnitude. So the layer is the updated one with its input or its output rescaled. As in LyCORIS,
//! the gradient passes through the norm. W is the frozen weight with any base LoRAs.

use std::ops::Range;

use lorakiln_shaders::DType::F32;
use lorakiln_shaders::matmul::{Matmul, Matrix};
use lorakiln_shaders::scaling::{multiply, rsqrt, sum_rows};
use lorakiln_shaders::{Tensor, layout, pointwise};

use super::adapted::Adapted;
use super::algebra::{self, column_dots, combine, constant, of_tap, product, swap, transposed};
use super::base::{merged_pieces, merged_rows};
use super::lora::{self, Lora};
use super::parameter::{Parameter, Side, Start, Taps};
use super::update::{Factors, LowRank};
use crate::autograd::{Affine, LowRankBranch, Pass, Slot, Var};
use crate::config::DoraAxis;

static OF_INPUTS: Parameter = Parameter {
    name: "magnitudes",
    side: Side::Gain,
    endings: &[
        ".dora_scale",
        ".lora_magnitude_vector",
        ".lora_magnitude_vector.weight",
        ".magnitude",
    ],
    matrix: |size| [1, size.inputs],
    taps: Taps::One,
    start: Start::Norms(DoraAxis::Input),
};

static OF_OUTPUTS: Parameter = Parameter {
    side: Side::Output,
    matrix: |size| [size.outputs, 1],
    start: Start::Norms(DoraAxis::Output),
    ..OF_INPUTS
};

pub fn magnitudes(axis: DoraAxis) -> &'static Parameter {
    if axis == DoraAxis::Input { &OF_INPUTS } else { &OF_OUTPUTS }
}

/// The axis of the magnitudes that a file has under `key`. PEFT's, which are of the outputs, are
/// [O], or [1, O, 1, 1] for a convolution.
pub fn axis_in_file(key: &str, shape: &[usize]) -> DoraAxis {
    match shape {
        [1, _, _, _] if !key.ends_with(OF_INPUTS.endings[0]) => DoraAxis::Output,
        // Some linear layers have a single output, and none has a single input.
        [1, 1] => DoraAxis::Output,
        [1, _, ..] => DoraAxis::Input,
        _ => DoraAxis::Output,
    }
}

/// [1, O]: each output's magnitude, divided by its row's norm.
pub fn output_gains(factors: Factors, pass: &Pass) -> Var {
    let squares = match factors.kind.as_low_rank(factors, pass) {
        Some(low_rank) => {
            algebra::recomputed(pass, move |pass: &Pass| low_rank_row_squares(low_rank, pass))
        }
        None => factors.join_runs(pass, |rows| factors.recomputed_run(pass, rows, row_squares)),
    };
    let magnitudes = transposed(pass, factors.get(pass, &OF_OUTPUTS));
    pass.multiply(magnitudes, algebra::rsqrt(pass, squares))
}

/// ‖Vᵢ‖² = ‖Wᵢ‖² + upᵢ · (2 W·downᵀ + up·down·downᵀ)ᵢ
fn low_rank_row_squares(low_rank: LowRank, pass: &Pass) -> Var {
    let LowRank { factors, down, up } = low_rank;
    let up = up(factors, pass);
    let with_frozen = frozen_times(factors.layer, pass, down(factors, pass));
    let with_itself = product(pass, up.clone(), low_rank.gram_of_down(pass));
    let both = combine(pass, (2.0, with_frozen), (1.0, with_itself), F32);
    let change = column_dots(pass, transposed(pass, up), transposed(pass, both));

    let form = factors.layer.form;
    let of_frozen = factors.join_runs(pass, |rows| {
        let dims = [1, form.taps(), rows.len(), form.inputs()];
        let frozen = merged_rows(factors.layer, pass.bound, rows);
        let columns = layout::permute(&frozen, dims, [0, 1, 3, 2]);
        constant(pass, sum_rows(&columns, Some(&columns), 1))
    });
    pass.add(change, of_frozen)
}

/// W·downᵀ, [O, R], for `down` as [taps, R, I].
fn frozen_times(layer: Affine, pass: &Pass, down: Var) -> Var {
    let (down, node) = down.into_parts();
    let taps = layer.form.taps();
    let rank = down.rows() / taps;
    let mut out = pointwise::zeros(down.device(), &[layer.form.outputs(), rank], F32);
    for (rows, weights) in merged_pieces(layer, pass.bound) {
        for tap in 0..taps {
            Matmul::new(of_tap(&weights, tap, rows.len()), of_tap(&down, tap, rank).t())
                .add_to(&mut out, rows.start * rank);
        }
    }
    let shape = down.shape().to_vec();
    pass.result(out, true, move |grad, backward| {
        let mut sum = pointwise::zeros(grad.device(), &shape, F32);
        for (rows, weights) in merged_pieces(layer, backward.bound) {
            let grad = Matrix::within(&grad, rows.start * rank, rows.len(), rank);
            for tap in 0..taps {
                Matmul::new(grad.t(), of_tap(&weights, tap, rows.len()))
                    .add_to(&mut sum, tap * rank * layer.form.inputs());
            }
        }
        backward.add(node, || sum);
    })
}

/// Some rows of V, [taps, rows, I]. A norm must read all of W anyway, so this costs little more.
fn updated_rows(factors: Factors, pass: &Pass, rows: Range<usize>) -> Var {
    let frozen = constant(pass, merged_rows(factors.layer, pass.bound, rows.clone()));
    pass.add(factors.kind.form_rows(factors, pass, rows), frozen)
}

fn row_squares(factors: Factors, pass: &Pass, rows: Range<usize>) -> Var {
    let form = factors.layer.form;
    let dims = [form.taps(), rows.len(), form.inputs(), 1];
    let shape = [form.taps() * form.inputs(), rows.len()];
    let columns = swap(pass, updated_rows(factors, pass, rows), dims, &shape);
    column_dots(pass, columns.clone(), columns)
}

fn column_squares(factors: Factors, pass: &Pass, rows: Range<usize>) -> Var {
    let updated = updated_rows(factors, pass, rows);
    column_dots(pass, updated.clone(), updated)
}

/// `x`, with each channel multiplied by its magnitude and divided by its column's norm.
pub fn rescale_input(Adapted { factors, branch, .. }: Adapted, pass: &Pass, x: Var) -> Var {
    if branch.is_some() {
        return rescale_for_lora(factors.layer, pass, x);
    }
    let runs = factors.runs(pass).map(|rows| factors.recomputed_run(pass, rows, column_squares));
    let squares = runs.reduce(|sum, run| pass.add(sum, run)).expect("a layer has outputs");
    let gains = pass.multiply(factors.get(pass, &OF_INPUTS), algebra::rsqrt(pass, squares));
    pass.multiply(x, gains)
}

/// The same for a plain LoRA, with few launches. With P = upᵀ·W and Q = upᵀ·V, a column's squared
/// norm is W's plus the scale times the column's sum of down ⊙ (P + Q).
fn rescale_for_lora(layer: Affine, pass: &Pass, x: Var) -> Var {
    let (flat, slot) = lora::adapter(layer, pass.bound);
    let Slot { starts: [down_start, up_start, magnitudes_start, ..], rank, .. } = slot;
    let taps = layer.form.taps();
    let inputs = layer.form.inputs();
    let down = lora::down_by_tap(layer, pass.bound);
    let (_, up) = Lora.factors(layer, pass.bound);

    let mut p = pointwise::zeros(flat.device(), down.shape(), F32);
    let mut squares = pointwise::zeros(flat.device(), &[1, inputs], F32);
    for (rows, weights) in merged_pieces(layer, pass.bound) {
        squares = pointwise::add(&squares, &sum_rows(&weights, Some(&weights), 1));
        let up = Matrix::within(flat, up_start + rows.start * rank, rows.len(), rank);
        for tap in 0..taps {
            Matmul::new(up.t(), of_tap(&weights, tap, rows.len()))
                .add_to(&mut p, tap * rank * inputs);
        }
    }

    let gram = Matmul::new(up.t(), up).scaled(slot.scale).compute(&[rank, rank], F32);
    let mut q = layout::narrow(&p, 0, 0..taps);
    for tap in 0..taps {
        Matmul::new(Matrix::of(&gram), of_tap(&down, tap, rank))
            .add_to(&mut q, tap * rank * inputs);
    }
    let change = sum_rows(&down, Some(&pointwise::add(&p, &q)), 1);
    let inverse = rsqrt(&pointwise::combine(1.0, &squares, slot.scale, &change, F32));
    let gains =
        times(&inverse, &layout::narrow(flat, 0, magnitudes_start..magnitudes_start + inputs));

    let (x, node) = x.into_parts();
    pass.result(times(&x, &gains), true, move |grad, backward| {
        let bound = backward.bound;
        let of_magnitudes = times(&sum_rows(&grad, Some(&x), 1), &inverse);
        backward.sums.add_to_adapters(magnitudes_start, 1.0, &of_magnitudes);

        // V's gradient through the norm is −V, with each column times its `slopes`.
        let slopes = times(&times(&of_magnitudes, &gains), &inverse);
        backward.sums.add_to_adapters(down_start, -slot.scale, &times(&q, &slopes));
        if let Some(sum) = backward.sums.adapters.as_deref_mut() {
            let sloped = times(&down, &slopes);
            for (rows, weights) in merged_pieces(layer, bound) {
                for tap in 0..taps {
                    Matmul::new(of_tap(&weights, tap, rows.len()), of_tap(&sloped, tap, rank).t())
                        .scaled(-slot.scale)
                        .add_to(sum, up_start + rows.start * rank);
                }
            }

            let mut inner = pointwise::zeros(bound.device, &[rank, rank], F32);
            for tap in 0..taps {
                Matmul::new(of_tap(&down, tap, rank), of_tap(&sloped, tap, rank).t())
                    .add_to(&mut inner, 0);
            }
            Matmul::new(Lora.factors(layer, bound).1, Matrix::of(&inner))
                .scaled(-slot.scale * slot.scale)
                .add_to(sum, up_start);
        }
        backward.add(node, || times(&grad, &gains));
    })
}

fn times(x: &Tensor, row: &Tensor) -> Tensor {
    multiply(x, row, x.dtype())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_layer_with_one_output_is_read_on_either_axis() {
        assert_eq!(axis_in_file("a.dora_scale", &[1, 1]), DoraAxis::Output);
        assert_eq!(axis_in_file("a.dora_scale", &[1, 12]), DoraAxis::Input);
    }
}
