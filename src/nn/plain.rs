//! Layers that are written in plain Burn operations. They need no kernel, twin or gradient, and run
//! in any stage on either engine. A dry run cannot see into them, so each declares its memory.

use lorakiln_shaders::plain::{Allowance, Cut, Graph, Kernels, Operand, Piecewise, Plain, each};
use lorakiln_shaders::{DType, Tensor, pointwise};

use crate::autograd::{Backward, Node, Pass, Var};

/// What a layer on whole tensors declares.
pub struct Declared {
    /// What profiles call it.
    pub name: &'static str,
    /// Those of its result.
    pub shape: Vec<usize>,
    pub dtype: DType,
    pub allowance: Allowance,
}

impl Pass<'_> {
    /// A layer whose result is like its first input, and that treats alone what `cut` says. It gets
    /// pieces of its inputs in f32, as [pictures, tokens, channels], and may hold so many `copies`
    /// of a piece at once. An input with one row for each picture, or one in all, is broadcast.
    ///
    /// It keeps only its inputs, and runs again under Burn's autodiff for the backward pass.
    pub fn piecewise<const N: usize>(
        &self,
        inputs: [Var; N],
        cut: Cut,
        copies: usize,
        layer: impl Fn([Plain<3>; N]) -> Plain<3> + Sync + 'static,
    ) -> Var {
        fn work(inputs: &[Tensor], cut: Cut, copies: usize) -> Piecewise<'_> {
            let pictures = |x: &Tensor| if x.shape().len() > 1 { x.shape()[0] } else { 1 };
            let inputs = inputs.iter().map(|x| Operand::in_runs(x, pictures(x))).collect();
            Piecewise { cut, copies, inputs }
        }
        let layer = move |inputs| layer(each(inputs));
        let (inputs, nodes): (Vec<_>, Vec<_>) = inputs.into_iter().map(Var::into_parts).unzip();
        let room = |x: &Tensor| Tensor::empty(x.device(), x.shape(), x.dtype());
        let mut out = room(&inputs[0]);
        work(&inputs, cut, copies).forward(&mut out, &layer);

        self.result(out, nodes.iter().any(Option::is_some), move |grad, backward| {
            let wanted = inputs.iter().zip(&nodes).map(|(x, node)| node.map(|_| room(x)));
            let mut gradients = Vec::from_iter(wanted);
            let outs = gradients.iter_mut().map(Option::as_mut).collect();
            work(&inputs, cut, copies).backward(&grad, outs, &layer);
            drop((inputs, grad));
            pass_on(gradients, nodes, backward);
        })
    }

    /// A layer on whole tensors, which it gets in their own types and with `D` axes. It may call
    /// lorakiln's kernels. Burn's graph of it is kept for the backward pass.
    pub fn plain<const D: usize>(
        &self,
        inputs: Vec<Var>,
        Declared { name, shape, dtype, allowance }: Declared,
        layer: impl Fn(&Kernels, Vec<Plain<D>>) -> Plain<D> + 'static,
    ) -> Var {
        let (inputs, nodes): (Vec<_>, Vec<_>) = inputs.into_iter().map(Var::into_parts).unzip();
        let inputs = inputs.into_iter().zip(nodes.iter().map(Option::is_some)).collect();
        let mut out = Tensor::empty(self.bound.device, &shape, dtype);
        let graph = Graph::forward(name, inputs, &mut out, allowance, &layer);
        self.result(out, graph.is_some(), move |grad, backward| {
            let gradients = graph.expect("a tracked layer has its graph").backward(&grad);
            // The graph may have shared the layer's constants, so a dry run holds them as long.
            drop(layer);
            pass_on(gradients, nodes, backward);
        })
    }

    /// One of the stage's weights, as the input of a plain layer. It is in f32, and has no adapter.
    pub fn weight(&self, number: usize) -> Var {
        let weight = self.bound.weights[number].clone();
        self.result(weight, self.bound.trains_weights, move |grad, backward| {
            let sum = &mut backward.sums.weights[number];
            *sum = Some(sum.take().map_or(grad.clone(), |earlier| pointwise::add(&earlier, &grad)));
        })
    }

    pub fn tanh(&self, x: Var) -> Var {
        // Some drivers' tanh overflows far from zero.
        self.piecewise([x], Cut::Tokens, 4, |[x]| x.clamp(-10.0, 10.0).tanh())
    }
}

fn pass_on(gradients: Vec<Option<Tensor>>, nodes: Vec<Option<Node>>, backward: &mut Backward) {
    for (gradient, node) in gradients.into_iter().zip(nodes) {
        backward.add(node, || gradient.expect("a tracked input has its gradient"));
    }
}
