//! Work that treats each token alone, cut into runs of tokens.

use std::ops::Range;

use lorakiln_shaders::{Tensor, layout};

use crate::autograd::{Bindings, Limit, Pass, Var};

impl Pass<'_> {
    /// Applies `layers`, which treat each token alone and are `widest` channels wide inside.
    /// Over the limit they run in chunks, and again for the backward pass.
    pub fn rowwise<const N: usize>(
        &self,
        inputs: [Var; N],
        widest: usize,
        layers: impl Fn(&Pass, [Var; N]) -> Var + Copy + 'static,
    ) -> Var {
        match self.chunk_rows(&inputs[0], widest) {
            Some(chunk_rows) => self.chunked(inputs, chunk_rows, None, layers).remove(0),
            None => layers(self, inputs),
        }
    }

    /// The same with the result's channels in parts of these `widths`, which must all be used.
    /// Over the limit the whole result is never formed.
    pub fn rowwise_cut<const N: usize, const M: usize>(
        &self,
        inputs: [Var; N],
        widths: [usize; M],
        layers: impl Fn(&Pass, [Var; N]) -> Var + Copy + 'static,
    ) -> [Var; M] {
        let parts = match self.chunk_rows(&inputs[0], widths.iter().sum()) {
            Some(chunk_rows) => self.chunked(inputs, chunk_rows, Some(&widths), layers),
            None => {
                let (whole, node) = layers(self, inputs).into_parts();
                self.results(cut(&whole, &widths), node.is_some(), move |grads, backward| {
                    backward.add(node, || joined(grads.into_iter()));
                })
            }
        };
        parts.try_into().unwrap_or_else(|_| unreachable!("each width has its part"))
    }

    /// The rows of a chunk, if those of `x` are too many to take at once.
    fn chunk_rows(&self, x: &Var, widest: usize) -> Option<usize> {
        let Limit::Chunks(limit) = self.bound.limit else { return None };
        let chunk_rows = (limit / (widest * self.bound.dtype.size())).max(1);
        (tokens(x).iter().product::<usize>() > chunk_rows).then_some(chunk_rows)
    }

    fn chunked<const N: usize>(
        &self,
        inputs: [Var; N],
        chunk_rows: usize,
        widths: Option<&[usize]>,
        layers: impl Fn(&Pass, [Var; N]) -> Var + Copy + 'static,
    ) -> Vec<Var> {
        let tokens = tokens(&inputs[0]);
        let total_rows = tokens.iter().product::<usize>();
        let (wholes, nodes): (Vec<_>, Vec<_>) = inputs.into_iter().map(Var::into_parts).unzip();
        let forward = move |pass: &Pass, inputs: Vec<Var>| match inputs.try_into() {
            Ok(inputs) => layers(pass, inputs),
            Err(_) => unreachable!("each input has its chunk"),
        };
        let outs = in_chunks(&tokens, chunk_rows, |rows| {
            let bound = Bindings { chunk: Some((rows.start, total_rows)), ..self.bound };
            let inputs = wholes.iter().map(|whole| chunk(whole, &rows)).collect();
            let out = bound.run(inputs, forward);
            widths.map_or_else(|| vec![out.clone()], |widths| cut(&out, widths))
        });

        let tracked = nodes.iter().any(Option::is_some)
            || self.bound.adapters.is_some()
            || self.bound.trains_weights;
        self.results(outs, tracked, move |grads, backward| {
            let gradients = in_chunks(&tokens, chunk_rows, |rows| {
                let bound = Bindings { chunk: Some((rows.start, total_rows)), ..backward.bound };
                let inputs = wholes.iter().map(|whole| (chunk(whole, &rows), true)).collect();
                let (_, recording) = bound.record(inputs, forward);
                let grad = joined(grads.iter().map(|grad| Some(chunk(grad.as_ref()?, &rows))));
                let gradients = recording.backward(grad, bound, backward.sums.reborrow());
                gradients
                    .into_iter()
                    .map(|gradient| gradient.expect("the layers use their inputs"))
                    .collect()
            });
            for (node, gradient) in nodes.into_iter().zip(gradients) {
                backward.add(node, || gradient);
            }
        })
    }
}

/// All axes but the channels.
fn tokens(x: &Var) -> Vec<usize> {
    x.shape().split_last().map_or(vec![], |(_, rest)| rest.to_vec())
}

fn cut(x: &Tensor, widths: &[usize]) -> Vec<Tensor> {
    let mut end = 0;
    let part = |width: &usize| {
        end += width;
        layout::narrow(x, x.shape().len() - 1, end - width..end)
    };
    widths.iter().map(part).collect()
}

/// The gradient of what was cut, from those of its parts.
fn joined(grads: impl Iterator<Item = Option<Tensor>>) -> Tensor {
    let mut grads = Vec::from_iter(grads.map(|grad| grad.expect("each part is used")));
    let last = grads[0].shape().len() - 1;
    if grads.len() == 1 { grads.remove(0) } else { layout::concatenate(&grads, last) }
}

fn chunk(x: &Tensor, rows: &Range<usize>) -> Tensor {
    layout::narrow(&x.clone().reshape(&[x.rows(), x.width()]), 0, rows.clone())
}

/// Tensors with the axes `tokens` and then their channels, from `compute` on each chunk.
fn in_chunks(
    tokens: &[usize],
    chunk_rows: usize,
    mut compute: impl FnMut(Range<usize>) -> Vec<Tensor>,
) -> Vec<Tensor> {
    let rows = tokens.iter().product::<usize>();
    let mut wholes = Vec::new();
    for first in (0..rows).step_by(chunk_rows) {
        for (index, part) in compute(first..rows.min(first + chunk_rows)).into_iter().enumerate() {
            if first == 0 {
                wholes.push(Tensor::empty(part.device(), &[rows, part.width()], part.dtype()));
            }
            layout::slice_assign(&mut wholes[index], 0, first, &part);
        }
    }
    let shaped = |whole: Tensor| {
        let shape = [tokens, &[whole.width()]].concat();
        whole.reshape(&shape)
    };
    wholes.into_iter().map(shaped).collect()
}
