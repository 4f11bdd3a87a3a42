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
        let Limit::Chunks(limit) = self.bound.limit else { return layers(self, inputs) };
        let tokens = inputs[0].shape().split_last().map_or(vec![], |(_, rest)| rest.to_vec());
        let chunk_rows = (limit / (widest * self.bound.dtype.size())).max(1);
        let total_rows = tokens.iter().product::<usize>();
        if total_rows <= chunk_rows {
            return layers(self, inputs);
        }

        let (wholes, nodes): (Vec<_>, Vec<_>) = inputs.into_iter().map(Var::into_parts).unzip();
        let forward = move |pass: &Pass, inputs: Vec<Var>| match inputs.try_into() {
            Ok(inputs) => layers(pass, inputs),
            Err(_) => unreachable!("each input has its chunk"),
        };
        let out = in_chunks(&tokens, chunk_rows, |rows| {
            let bound = Bindings { chunk: Some((rows.start, total_rows)), ..self.bound };
            let inputs = wholes.iter().map(|whole| chunk(whole, &rows)).collect();
            vec![bound.run(inputs, forward)]
        })
        .remove(0);

        let tracked = nodes.iter().any(Option::is_some)
            || self.bound.adapters.is_some()
            || self.bound.trains_weights;
        self.result(out, tracked, move |grad, backward| {
            let gradients = in_chunks(&tokens, chunk_rows, |rows| {
                let bound = Bindings { chunk: Some((rows.start, total_rows)), ..backward.bound };
                let inputs = wholes.iter().map(|whole| (chunk(whole, &rows), true)).collect();
                let (_, recording) = bound.record(inputs, forward);
                let gradients =
                    recording.backward(chunk(&grad, &rows), bound, backward.sums.reborrow());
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
