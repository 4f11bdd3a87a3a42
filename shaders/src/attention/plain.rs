//! Attention in chunks of plain Burn operations, for a card on which the tiled kernels are wrong.
//! Each chunk has some queries and all the keys, so no N × N matrix is held here either.

use std::ops::Range;

use super::{Attention, Sizes, reference};
use crate::Tensor;
use crate::plain::pieces::{Grid, LARGE, bytes_of, piece_len};
use crate::plain::{Plain, Region, Target, differentiate, each, read};

/// The tensors of the size of a chunk's scores that its backward pass holds at once.
const COPIES: usize = 16;

/// Pictures, key heads and queries.
type Chunk = [Range<usize>; 3];

impl Attention {
    pub(super) fn forward_in_chunks(&self, out: &mut Tensor) {
        let out = Target::of(out);
        let (grid, bytes) = self.chunks();
        grid.each(self.q.device(), bytes, false, &|chunk| {
            out.write(self.regions(&chunk)[0], self.attend(&chunk, self.inputs(&chunk)));
        });
    }

    pub(super) fn backward_in_chunks(&self, grad: &Tensor, gradients: &mut [Tensor; 3]) {
        let outs = gradients.each_mut().map(Target::of);
        let (grid, bytes) = self.chunks();
        // A piece takes all its queries in turn, so that its keys' sums stay in f32.
        let whole = Grid { step: [grid.step[0], grid.step[1], grid.extent[2]], ..grid };
        whole.each(self.q.device(), bytes, false, &|[pictures, heads, all]| {
            let mut sums: Option<[Plain<3>; 2]> = None;
            for first in all.clone().step_by(grid.step[2]) {
                let chunk =
                    [pictures.clone(), heads.clone(), first..all.end.min(first + grid.step[2])];
                let [of_queries, of_keys] = self.regions(&chunk);
                let inputs = self.inputs(&chunk);
                let grad = read(grad, of_queries).reshape(inputs[0].dims());
                let layer = |inputs| self.attend(&chunk, inputs);
                let [dq, dk, dv] =
                    each(differentiate(self.q.device(), inputs, &[true; 3], grad, &layer));
                outs[0].write(of_queries, dq);
                sums = Some(match sums {
                    Some([keys, values]) => [keys + dk, values + dv],
                    None => [dk, dv],
                });
                if chunk[2].end == all.end {
                    let finished = outs[1..].iter().zip(sums.take().into_iter().flatten());
                    finished.for_each(|(out, sum)| out.write(of_keys, sum));
                }
            }
        });
    }

    /// How it is cut, and the allowance of a chunk.
    pub(super) fn chunks(&self) -> (Grid, usize) {
        let sizes @ Sizes { batch, group, queries, keys, head_size, .. } = self.sizes();
        let of_query = group * keys.max(head_size);
        let of_keys = group * keys * head_size;
        // With few queries, a head's keys are more than its scores.
        let cell = of_query.max(of_keys.div_ceil(queries));
        let len = piece_len(self.q.device(), COPIES, LARGE);
        let grid = Grid::fitting([batch, sizes.key_heads(), queries], len / cell);
        (grid, bytes_of(COPIES, (grid.cells() * cell).max(of_keys)))
    }

    /// A chunk's part of the queries, and of the keys or the values.
    fn regions(&self, [pictures, heads, queries]: &Chunk) -> [Region; 2] {
        let sizes = self.sizes();
        let of = |x: &Tensor, tokens: usize, own: Range<usize>| {
            let size = x.width() / sizes.key_heads();
            let part = [pictures.clone(), own, heads.start * size..heads.end * size];
            Region::within([sizes.batch, tokens, x.width()], &part)
        };
        [of(&self.q, sizes.queries, queries.clone()), of(&self.k, sizes.keys, 0..sizes.keys)]
    }

    fn inputs(&self, chunk: &Chunk) -> Vec<Plain<3>> {
        let [of_queries, of_keys] = self.regions(chunk);
        let pictures = chunk[0].len();
        let all = [(&self.q, of_queries), (&self.k, of_keys), (&self.v, of_keys)];
        all.map(|(x, part)| read(x, part).reshape([pictures, part.rows / pictures, part.len]))
            .into()
    }

    fn attend(&self, [pictures, key_heads, queries]: &Chunk, inputs: Vec<Plain<3>>) -> Plain<3> {
        let group = self.sizes().group;
        let heads = key_heads.start * group..key_heads.end * group;
        let bias = self.bias.as_ref().map(|bias| {
            let dims @ [.., keys] = bias.dims::<4>();
            let own = [pictures, &heads, queries];
            let [a, b, c] =
                [0, 1, 2].map(|axis| if dims[axis] == 1 { 0..1 } else { own[axis].clone() });
            let shape = [a.len(), b.len(), c.len(), keys];
            let part = [a, b, c.start * keys..c.end * keys];
            read(bias, Region::within([dims[0], dims[1], dims[2] * keys], &part)).reshape(shape)
        });
        let causal = self.causal.then_some(queries.start);
        reference::attention(each(inputs), heads.len(), causal, bias)
    }
}
