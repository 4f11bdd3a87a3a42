//! A layer in plain Burn operations that treats some parts of its inputs alone, and so can run in
//! pieces. Its gradient is Burn's autodiff of each piece, computed again.

use std::ops::Range;

use super::pieces::{Grid, LARGE, SMALL, bytes_of, piece_len};
use super::{Plain, Region, Target, differentiate, read};
use crate::Tensor;

/// A tensor, seen as [pictures, tokens, channels]. Either of the first two may be 1, to broadcast.
#[derive(Clone, Copy)]
pub struct Operand<'a> {
    pub tensor: &'a Tensor,
    pub dims: [usize; 3],
}

/// What a layer treats alone.
#[derive(Clone, Copy, Debug)]
pub enum Cut {
    Tokens,
    /// Each of so many equal groups of channels, in each picture.
    Channels(usize),
}

/// From a piece of each input, in f32, to that of the result.
pub type Layer<'a> = &'a (dyn Fn(Vec<Plain<3>>) -> Plain<3> + Sync);

pub struct Piecewise<'a> {
    pub cut: Cut,
    /// The allowance: how many tensors of a piece's size Burn holds at once in the forward pass,
    /// with the inputs and the result. The backward pass is allowed twice as many.
    pub copies: usize,
    pub inputs: Vec<Operand<'a>>,
}

impl<'a> Operand<'a> {
    /// With its rows in so many equal `runs`.
    pub fn in_runs(tensor: &'a Tensor, runs: usize) -> Self {
        Self { tensor, dims: [runs, tensor.rows() / runs, tensor.width()] }
    }
}

impl<'a> Piecewise<'a> {
    /// For a layer that treats each element alone.
    pub fn of_elements(copies: usize, inputs: &[&'a Tensor]) -> Self {
        let flat = |tensor: &&'a Tensor| Operand { tensor, dims: [1, 1, tensor.count()] };
        let cut = Cut::Channels(inputs[0].count());
        Self { cut, copies, inputs: inputs.iter().map(flat).collect() }
    }

    /// For a layer of two inputs, where each of `y`'s rows serves an equal run of `x`'s.
    pub(crate) fn broadcasting(copies: usize, x: &'a Tensor, y: &'a Tensor) -> Self {
        if x.count() == y.count() {
            return Self::of_elements(copies, &[x, y]);
        }
        let inputs = [x, y].map(|tensor| Operand::in_runs(tensor, y.rows())).into();
        Self { cut: Cut::Tokens, copies, inputs }
    }

    /// Fills `out` with the result, or with `grad` the gradient of the first input.
    pub(crate) fn either_way(&self, grad: Option<&Tensor>, out: &mut Tensor, layer: Layer) {
        match grad {
            Some(grad) => self.backward(grad, vec![Some(out)], layer),
            None => self.forward(out, layer),
        }
    }

    /// Fills `out`, which has the pictures and the tokens of the first input.
    pub fn forward(&self, out: &mut Tensor, layer: Layer) {
        let dims = self.result_dims(out);
        self.fill(out, dims, layer);
    }

    /// Fills an `out` of any `dims`. Along an axis of 1, the pieces' results are summed.
    pub(crate) fn fill(&self, out: &mut Tensor, dims: [usize; 3], layer: Layer) {
        self.run(self.copies, None, vec![(out, dims)], &|inputs| vec![layer(inputs)]);
    }

    /// Fills the gradient of each input that has room for one in `outs`, from `grad`, that of the
    /// result.
    pub fn backward(&self, grad: &Tensor, outs: Vec<Option<&mut Tensor>>, layer: Layer) {
        let mut wanted = Vec::from_iter(outs.iter().map(Option::is_some));
        wanted.resize(self.inputs.len(), false);
        let outs = outs.into_iter().zip(&self.inputs).filter_map(|(out, x)| Some((out?, x.dims)));
        let device = grad.device();
        let grad = Operand { tensor: grad, dims: self.result_dims(grad) };
        self.run(2 * self.copies, Some(grad), outs.collect(), &|mut inputs| {
            let grad = inputs.pop().expect("the gradient follows the inputs");
            differentiate(device, inputs, &wanted, grad, layer)
        });
    }

    fn result_dims(&self, result: &Tensor) -> [usize; 3] {
        let [pictures, tokens, _] = self.inputs[0].dims;
        [pictures, tokens, result.count() / (pictures * tokens)]
    }

    fn run(
        &self,
        copies: usize,
        grad: Option<Operand>,
        outs: Vec<(&mut Tensor, [usize; 3])>,
        work: &(dyn Fn(Vec<Plain<3>>) -> Vec<Plain<3>> + Sync),
    ) {
        let inputs = Vec::from_iter(self.inputs.iter().copied().chain(grad));
        let device = inputs[0].tensor.device();
        let all_dims = || inputs.iter().map(|x| x.dims).chain(outs.iter().map(|(_, dims)| *dims));
        let [pictures, tokens, _] = inputs[0].dims;
        let (extent, cell) = match self.cut {
            Cut::Tokens => ([pictures, tokens, 1], all_dims().map(|[_, _, c]| c).max()),
            Cut::Channels(groups) => {
                ([pictures, 1, groups], all_dims().map(|[_, b, c]| b * c / groups).max())
            }
        };
        let cell = cell.unwrap_or(1).max(1);
        // A few channels of each token are slow to gather.
        let is_gathered = matches!(self.cut, Cut::Channels(_)) && tokens > 1;
        let len = piece_len(device, copies, if is_gathered { LARGE / 2 } else { SMALL });
        let grid = Grid::fitting(extent, len / cell);

        let is_summed = |dims: &[usize; 3]| {
            (0..2).any(|axis| dims[axis] == 1 && grid.step[axis] < extent[axis])
        };
        let in_order = outs.iter().any(|(_, dims)| is_summed(dims));
        let outs = Vec::from_iter(outs.into_iter().map(|(out, dims)| (Target::of(out), dims)));
        grid.each(device, bytes_of(copies, grid.cells() * cell), in_order, &|piece| {
            let part = |Operand { tensor, dims }: &Operand| {
                let ranges = self.part(*dims, &piece);
                read(tensor, Region::within(*dims, &ranges))
                    .reshape(ranges.map(|range| range.len()))
            };
            for ((out, dims), values) in outs.iter().zip(work(inputs.iter().map(part).collect())) {
                let region = Region::within(*dims, &self.part(*dims, &piece));
                let has_earlier = (0..2).any(|axis| dims[axis] == 1 && piece[axis].start > 0);
                match has_earlier {
                    true => out.write(region, out.read(region).reshape(values.dims()) + values),
                    false => out.write(region, values),
                }
            }
        });
    }

    /// What a piece takes of a tensor of `dims`.
    fn part(&self, [a, b, c]: [usize; 3], piece: &[Range<usize>; 3]) -> [Range<usize>; 3] {
        let along = |axis: usize, len: usize| if len == 1 { 0..1 } else { piece[axis].clone() };
        match self.cut {
            Cut::Tokens => [along(0, a), along(1, b), 0..c],
            Cut::Channels(groups) => {
                [along(0, a), 0..b, piece[2].start * (c / groups)..piece[2].end * (c / groups)]
            }
        }
    }
}
