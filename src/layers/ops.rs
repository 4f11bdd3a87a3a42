//! The operations that have no weights.

use std::ops::Range;

use lorakiln_shaders::attention::Attention;
use lorakiln_shaders::pointwise::{self, Activation};
use lorakiln_shaders::{Tensor, layout};

use super::{Limit, Pass, Var};

impl Pass<'_> {
    pub fn add(&self, x: Var, y: Var) -> Var {
        let either = self.bands(&x, 0).or(self.bands(&y, 0)).is_some();
        let elements = if either { x.shape().iter().product() } else { 0 };
        if let (Some(x), Some(y)) = (self.bands(&x, elements), self.bands(&y, elements)) {
            let shape = x.shape;
            return x
                .derive(shape, move |x, rows| pointwise::add(&x.rows(rows.clone()), &y.rows(rows)))
                .into();
        }
        let ((x, x_node), (y, y_node)) = (x.into_parts(), y.into_parts());
        self.result(pointwise::add(&x, &y), x_node.or(y_node).is_some(), move |grad, backward| {
            backward.add(x_node, || grad.clone());
            backward.add(y_node, || grad);
        })
    }

    /// Adds each row of `shift`, [B, C], to every pixel of one picture of `x`.
    pub fn shift(&self, x: Var, shift: Var) -> Var {
        let ((x, node), (shift, shift_node)) = (x.into_parts(), shift.into_parts());
        assert!(shift_node.is_none(), "nothing before the time embedding is trained");
        self.result(pointwise::add(&x, &shift), node.is_some(), move |grad, backward| {
            backward.add(node, || grad)
        })
    }

    pub fn activate(&self, activation: Activation, x: Var) -> Var {
        let (x, node) = x.into_parts();
        self.result(
            pointwise::activate(activation, &x, None),
            node.is_some(),
            move |grad, backward| {
                backward.add(node, || pointwise::activate(activation, &x, Some(&grad)));
            },
        )
    }

    /// The first half of the channels times the GELU of the second.
    pub fn geglu(&self, x: Var) -> Var {
        let (x, node) = x.into_parts();
        self.result(pointwise::geglu(&x, None), node.is_some(), move |grad, backward| {
            backward.add(node, || pointwise::geglu(&x, Some(&grad)));
        })
    }

    /// The channels of `x`, then those of `y`.
    pub fn join(&self, x: Var, y: Var) -> Var {
        let ((x, x_node), (y, y_node)) = (x.into_parts(), y.into_parts());
        let (last, split) = (x.shape().len() - 1, x.width());
        self.result(layout::join(&x, &y), x_node.or(y_node).is_some(), move |grad, backward| {
            backward.add(x_node, || layout::narrow(&grad, last, 0..split));
            backward.add(y_node, || layout::narrow(&grad, last, split..grad.width()));
        })
    }

    /// Doubles each pixel both ways. A side of `size` may be one less than double.
    pub fn enlarge(&self, x: Var, size: [usize; 2]) -> Var {
        let shape = [x.shape()[0], size[0], size[1], x.shape()[3]];
        if let Some(bands) = self.bands(&x, shape.iter().product()) {
            let bands = bands.derive(shape, move |source, rows| {
                let first = rows.start / 2;
                let doubled = layout::enlarge(
                    &source.rows(first..rows.end.div_ceil(2)),
                    [rows.end - 2 * first, size[1]],
                );
                if rows.start == 2 * first {
                    doubled
                } else {
                    layout::narrow(&doubled, 1, 1..1 + rows.len())
                }
            });
            return bands.into();
        }
        let (x, node) = x.into_parts();
        self.result(layout::enlarge(&x, size), node.is_some(), move |grad, backward| {
            backward.add(node, || layout::enlarge_gradient(&grad));
        })
    }

    /// Tiled attention over queries, keys and values, each [B, …, H × D].
    pub fn attend(&self, qkv: [Var; 3], heads: usize, causal: bool) -> Var {
        let [(q, q_node), (k, k_node), (v, v_node)] = qkv.map(Var::into_parts);
        let attention = Attention { q, k, v, heads, causal, bias: None };
        let attended = attention.forward();
        self.result(
            attended.out.clone(),
            q_node.or(k_node).or(v_node).is_some(),
            move |grad, backward| {
                for (node, gradient) in
                    [q_node, k_node, v_node].into_iter().zip(attention.backward(&attended, &grad))
                {
                    backward.add(node, || gradient);
                }
            },
        )
    }

    /// Applies `layers`, which treat each token alone, keep its width, and are `widest` channels
    /// wide inside. Over the limit they run in chunks, and again for the backward pass.
    pub fn rowwise(
        &self,
        x: Var,
        widest: usize,
        layers: impl Fn(&Pass, Var) -> Var + Copy + 'static,
    ) -> Var {
        let Limit::Chunks(limit) = self.bound.limit else { return layers(self, x) };
        let (whole, node) = x.clone().into_parts();
        let each = (limit / (widest * whole.dtype().size())).max(1);
        if whole.rows() <= each {
            drop(whole);
            return layers(self, x);
        }
        let forward = move |pass: &Pass, mut inputs: Vec<Var>| layers(pass, inputs.remove(0));
        let out =
            in_chunks(&whole, each, |rows| self.bound.run(vec![chunk(&whole, rows)], forward));
        self.result(out, node.is_some() || self.bound.adapters.is_some(), move |grad, backward| {
            let bound = backward.bound;
            let of_x = in_chunks(&whole, each, |rows| {
                let (_, recording) =
                    bound.record(vec![(chunk(&whole, rows.clone()), true)], forward);
                let mut gradients = recording.backward(
                    chunk(&grad, rows),
                    bound,
                    backward.adapter_gradient.as_deref_mut(),
                );
                gradients.remove(0).expect("the layers use their input")
            });
            backward.add(node, || of_x);
        })
    }
}

fn chunk(x: &Tensor, rows: Range<usize>) -> Tensor {
    layout::narrow(&x.clone().reshape(&[x.rows(), x.width()]), 0, rows)
}

/// A tensor shaped `like` another, from `compute` on `each` rows at a time.
fn in_chunks(
    like: &Tensor,
    each: usize,
    mut compute: impl FnMut(Range<usize>) -> Tensor,
) -> Tensor {
    let mut out = Tensor::empty(like.device(), &[like.rows(), like.width()], like.dtype());
    for first in (0..like.rows()).step_by(each) {
        layout::place(&mut out, 0, first, &compute(first..like.rows().min(first + each)));
    }
    out.reshape(like.shape())
}
