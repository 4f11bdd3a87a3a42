//! Reverse-mode differentiation within one stage.
//!
//! Burn's autodiff works only within a layer, because it cannot run dry and holds on to frozen
//! weights that may have to leave the device. This tape joins the layers on either engine.

use lorakiln_shaders::{DType, Tensor, layout, pointwise, scaling};

use super::pass::Bindings;

/// A tracked value's place on the tape.
pub type Node = usize;

/// Takes the gradients of a layer's results to the values that they were computed from.
pub type Step = Box<dyn FnOnce(&mut Backward)>;

/// The steps of one stage's forward pass, which own all that its backward pass needs.
pub struct Recording {
    /// An input has no step, and of a layer's several results only the last has one.
    pub steps: Vec<Option<Step>>,
    pub inputs: Vec<Option<Node>>,
    pub output: Option<Node>,
}

/// Where the gradients of what a stage trains are summed.
pub struct Gradients<'a> {
    pub adapters: Option<&'a mut Tensor>,
    /// One for each weight, in f32, from the moment that it has any.
    pub weights: &'a mut [Option<Tensor>],
}

/// A backward pass under way.
pub struct Backward<'a> {
    pub bound: Bindings<'a>,
    pub sums: Gradients<'a>,
    gradients: Vec<Option<Tensor>>,
}

impl Gradients<'_> {
    pub fn reborrow(&mut self) -> Gradients<'_> {
        Gradients { adapters: self.adapters.as_deref_mut(), weights: self.weights }
    }

    /// Adds `scale * values` to the adapters' gradient, from `start` on.
    pub fn add_to_adapters(&mut self, start: usize, scale: f32, values: &Tensor) {
        let Some(sum) = self.adapters.as_deref_mut() else { return };
        let earlier = layout::narrow(sum, 0, start..start + values.count());
        let later = pointwise::combine(1.0, &earlier, scale, values, DType::F32);
        layout::slice_assign(sum, 0, start, &later);
    }

    /// Adds to a vector's gradient the sum of the rows of `grad`, or of `grad * x`.
    pub fn add_rows(&mut self, vector: usize, grad: &Tensor, x: Option<&Tensor>) {
        let rows = scaling::sum_rows(grad, x, 1);
        let sum = &mut self.weights[vector];
        *sum = Some(sum.take().map_or(rows.clone(), |earlier| pointwise::add(&earlier, &rows)));
    }
}

impl Backward<'_> {
    /// The whole gradient of `node`, if the output depends on it.
    pub fn take(&mut self, node: Node) -> Option<Tensor> {
        self.gradients[node].take()
    }

    /// Adds to the gradient of `node`. `gradient` is not computed for an untracked value.
    pub fn add(&mut self, node: Option<Node>, gradient: impl FnOnce() -> Tensor) {
        let Some(node) = node else { return };
        let gradient = gradient();
        self.gradients[node] = Some(match self.gradients[node].take() {
            Some(earlier) => pointwise::add(&earlier, &gradient),
            None => gradient,
        });
    }

    /// The same for a kernel that gives `dtype`, and can add the gradient so far as it goes.
    pub fn add_onto(
        &mut self,
        node: Option<Node>,
        dtype: DType,
        gradient: impl FnOnce(Option<&Tensor>) -> Tensor,
    ) {
        let earlier =
            node.and_then(|node| self.gradients[node].take_if(|earlier| earlier.dtype() == dtype));
        self.add(node, || gradient(earlier.as_ref()));
    }
}

impl Recording {
    /// The gradient of each tracked input, from that of the output. Memory is freed step by step.
    pub fn backward<'a>(
        self,
        grad: Tensor,
        bound: Bindings<'a>,
        sums: Gradients<'a>,
    ) -> Vec<Option<Tensor>> {
        let mut backward = Backward { bound, sums, gradients: vec![None; self.steps.len()] };
        backward.add(self.output, || grad);
        for step in self.steps.into_iter().rev().flatten() {
            step(&mut backward);
        }
        self.inputs.iter().map(|node| backward.gradients[(*node)?].take()).collect()
    }
}
