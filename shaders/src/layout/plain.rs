//! The Burn engine's form of permuting and upsampling.

use super::reference;
use crate::Tensor;
use crate::plain::{Cut, Operand, Piecewise, Plain, differentiate, fill, view};

/// `arrange` takes all of `x` as one row.
pub fn rearrange(x: &Tensor, out: &mut Tensor, arrange: &dyn Fn(Plain<4>) -> Plain<4>) {
    let device = x.device();
    let _claim = device.claim(2 * out.byte_size());
    device.run_plainly(|| fill(out, arrange(view(x, [1, 1, 1, x.count()]))));
}

/// With `shrink`, `x` is the gradient of an upsampled picture.
pub fn resize(x: &Tensor, shrink: bool, out: &mut Tensor) {
    let [from, to] = [x, &*out].map(|picture| [picture.shape()[1], picture.shape()[2]]);
    let dims = [x.shape()[0], to[0] * to[1], x.width()];
    let inputs = vec![Operand::in_runs(x, x.shape()[0])];
    Piecewise { cut: Cut::Channels(x.width()), copies: 8, inputs }.fill(
        out,
        dims,
        &|mut inputs| {
            let [pictures, _, channels] = inputs[0].dims();
            let picture = inputs.remove(0).reshape([pictures, from[0], from[1], channels]);
            let result = if shrink {
                let small = Plain::zeros([pictures, to[0], to[1], channels], &picture.device());
                let enlarge =
                    |mut inputs: Vec<_>| reference::upsample_nearest(inputs.remove(0), from);
                differentiate(x.device(), vec![small], &[true], picture, &enlarge).remove(0)
            } else {
                reference::upsample_nearest(picture, to)
            };
            result.reshape([pictures, to[0] * to[1], channels])
        },
    );
}
