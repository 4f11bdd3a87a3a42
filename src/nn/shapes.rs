//! The operations that only move values.

use std::ops::Range;

use lorakiln_shaders::matmul::{Matmul, Matrix};
use lorakiln_shaders::{layout, pointwise};

use crate::autograd::{Pass, Var};

impl Pass<'_> {
    pub fn reshape(&self, x: Var, shape: &[usize]) -> Var {
        let before = x.shape().to_vec();
        let (x, node) = x.into_parts();
        self.result(x.reshape(shape), node.is_some(), move |grad, backward| {
            backward.add(node, || grad.reshape(&before));
        })
    }

    /// See [`layout::permute`]. The result is given `shape`.
    pub fn permute(&self, x: Var, dims: [usize; 4], order: [usize; 4], shape: &[usize]) -> Var {
        let before = x.shape().to_vec();
        let (x, node) = x.into_parts();
        let out = layout::permute(&x, dims, order).reshape(shape);
        self.result(out, node.is_some(), move |grad, backward| {
            let mut back = [0; 4];
            order.iter().enumerate().for_each(|(place, axis)| back[*axis] = place);
            let permuted = order.map(|axis| dims[axis]);
            backward.add(node, || layout::permute(&grad, permuted, back).reshape(&before));
        })
    }

    /// Part of `x` along one axis.
    pub fn narrow(&self, x: Var, axis: usize, range: Range<usize>) -> Var {
        let whole = x.shape().to_vec();
        let start = range.start;
        let (x, node) = x.into_parts();
        self.result(layout::narrow(&x, axis, range), node.is_some(), move |grad, backward| {
            let mut of_x = pointwise::zeros(grad.device(), &whole, grad.dtype());
            layout::slice_assign(&mut of_x, axis, start, &grad);
            backward.add(node, || of_x);
        })
    }

    /// The channels of `x` in equal parts.
    pub fn split<const N: usize>(&self, x: Var) -> [Var; N] {
        let last = x.shape().len() - 1;
        let width = x.shape()[last] / N;
        std::array::from_fn(|part| self.narrow(x.clone(), last, part * width..(part + 1) * width))
    }

    /// `factor * x` in the pass's type, for an `x` that may be wide.
    pub fn narrowed(&self, factor: f32, x: Var) -> Var {
        let (x, node) = x.into_parts();
        let dtype = x.dtype();
        let out = pointwise::convert(factor, &x, self.bound.dtype);
        self.result(out, node.is_some(), move |grad, backward| {
            backward.add(node, || pointwise::convert(factor, &grad, dtype));
        })
    }

    /// `parts`, one after another along an axis.
    pub fn chain(&self, parts: impl IntoIterator<Item = Var>, axis: usize) -> Var {
        let parts: Vec<_> = parts.into_iter().map(Var::into_parts).collect();
        let mut places = Vec::new();
        let mut end = 0;
        for (part, node) in &parts {
            places.push((*node, end..end + part.shape()[axis]));
            end += part.shape()[axis];
        }
        let out = layout::concatenate(&Vec::from_iter(parts.into_iter().map(|part| part.0)), axis);
        self.result(out, places.iter().any(|(node, _)| node.is_some()), move |grad, backward| {
            for (node, place) in places {
                backward.add(node, || layout::narrow(&grad, axis, place));
            }
        })
    }

    /// A key-value `cache`, [B, capacity, C], with `tokens` after those that it holds. It is changed
    /// in place, so nothing else may hold it, and it has no gradient.
    pub fn append(&self, cache: Var, tokens: Var) -> Var {
        let (mut cache, _) = cache.into_parts();
        layout::slice_assign(&mut cache, 1, self.bound.cached_tokens, &tokens.into_parts().0);
        self.result(cache, false, |_, _| ())
    }

    /// The channels of `x`, then those of `y`.
    pub fn join(&self, x: Var, y: Var) -> Var {
        let last = x.shape().len() - 1;
        self.chain([x, y], last)
    }

    /// [B, C]: the rows of `x` that `marks`, [B, rows], picks with its ones.
    pub fn pick(&self, x: Var, marks: Var) -> Var {
        let whole = x.shape().to_vec();
        let (x, node) = x.into_parts();
        let (marks, _) = marks.into_parts();
        let out = Matmul::new(Matrix::of(&marks), Matrix::of(&x))
            .compute(&[marks.rows(), x.width()], x.dtype());
        self.result(out, node.is_some(), move |grad, backward| {
            backward.add(node, || {
                Matmul::new(Matrix::of(&marks).t(), Matrix::of(&grad)).compute(&whole, grad.dtype())
            });
        })
    }

    /// Nearest-neighbour upsampling by 2. A side of `size` may be one less than double.
    pub fn upsample(&self, x: Var, size: [usize; 2]) -> Var {
        let shape = [x.shape()[0], size[0], size[1], x.shape()[3]];
        if let Some(bands) = self.bands(&x, shape.iter().product()) {
            let bands = bands.derive(shape, move |source, rows| {
                let first = rows.start / 2;
                let doubled = layout::upsample_nearest(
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
        self.result(layout::upsample_nearest(&x, size), node.is_some(), move |grad, backward| {
            backward.add(node, || layout::upsample_nearest_gradient(&grad));
        })
    }
}
