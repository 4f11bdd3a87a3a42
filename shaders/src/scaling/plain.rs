//! The Burn engine's form: plain operations, a piece at a time.

use super::{Pairing, reference};
use crate::Tensor;
use crate::plain::{Cut, Operand, Piecewise, Plain, each};

pub fn multiply(x: &Tensor, y: &Tensor, out: &mut Tensor) {
    Piecewise::broadcasting(4, x, y).forward(out, &|inputs| {
        let [x, y] = each(inputs);
        x * y
    });
}

pub fn sum_rows(x: &Tensor, y: Option<&Tensor>, groups: usize, out: &mut Tensor) {
    let dims = [groups, x.rows() / groups, x.width()];
    let inputs = [x].into_iter().chain(y).map(|tensor| Operand { tensor, dims }).collect();
    Piecewise { cut: Cut::Tokens, copies: 4, inputs }.fill(
        out,
        [groups, 1, x.width()],
        &|inputs| inputs.into_iter().reduce(|x, y| x * y).expect("a sum has its terms").sum_dim(1),
    );
}

pub fn rsqrt(x: &Tensor, out: &mut Tensor) {
    let layer = |mut inputs: Vec<Plain<3>>| inputs.remove(0).clamp_min(1e-20).sqrt().recip();
    Piecewise::of_elements(4, &[x]).forward(out, &layer);
}

/// Rotating `back` is the gradient of rotating, which is linear, so any input serves for it.
pub fn rotate(x: &Tensor, cos_sin: &Tensor, pairing: Pairing, back: bool, out: &mut Tensor) {
    let inputs = vec![Operand::in_runs(x, x.shape()[0]), Operand::in_runs(cos_sin, 1)];
    let work = Piecewise { cut: Cut::Tokens, copies: 8, inputs };
    work.either_way(back.then_some(x), out, &|inputs| {
        let [x, cos_sin] = each(inputs);
        reference::rotate(x, cos_sin.squeeze_dim(0), pairing)
    });
}
