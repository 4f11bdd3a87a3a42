//! What linear layers and convolutions share: a weight, a bias, and any adapter.

use lorakiln_shaders::matmul::{self, Convolution, Matmul, Matrix};
use lorakiln_shaders::{DType, Tensor, pointwise};

use super::frozen::{Added, Frozen};
use super::pass::{Bindings, Pass, Var};
use super::slot::{LowRankBranch, Reached, Slot};
use super::tape::Gradients;
use super::weight::{Form, Scope};

#[derive(Clone, Copy)]
pub struct Affine {
    pub weight: usize,
    pub bias: Option<usize>,
    pub form: Form,
    /// Whether its result is in f32 where the pass is in f16.
    pub wide: bool,
}

impl Affine {
    pub fn new(scope: &Scope, form: Form, biased: bool) -> Self {
        let weight = scope.declare("weight", form);
        let bias = biased.then(|| scope.declare("bias", Form::Vector(form.outputs())));
        Self { weight, bias, form, wide: false }
    }

    pub fn frozen(self, bound: Bindings) -> Frozen {
        let storage = bound.storage[self.weight];
        Frozen {
            tensors: bound.tensors_of(self.weight),
            rows_per_tensor: storage.rows_per_tensor(self.form, bound.device.largest_buffer()),
            storage,
            form: self.form,
            dtype: bound.dtype,
        }
    }

    /// The layer without its adapter, as a function that holds on to its weights.
    pub fn plain(self, bound: Bindings) -> impl Fn(&Tensor, Option<Convolution>) -> Tensor + use<> {
        let frozen = self.frozen(bound);
        let bias = self.bias.map(|bias| bound.weights[bias].clone());
        let dtype = self.dtype(bound);
        move |x, window| frozen.apply(x, window, bias.as_ref(), Added::default(), dtype)
    }

    /// The layer's result, plus any `residual`, which has that result's type.
    pub fn forward(
        self,
        pass: &Pass,
        x: Var,
        window: Option<Convolution>,
        residual: Option<Var>,
    ) -> Var {
        Self::forward_each(&[self], pass, x, window, residual).remove(0)
    }

    /// Whether the two can share their launches.
    pub fn is_like(self, other: Self, bound: Bindings) -> bool {
        let signature = |layer: Self| {
            let adapter =
                layer.slot(bound).map(|slot| (slot.maths.name(), slot.rank, slot.structure));
            (layer.form, layer.wide, adapter)
        };
        signature(self) == signature(other)
            && !bound.has_base_lora(self.weight)
            && self.slot(bound).is_none_or(|slot| slot.maths.shares_launches(slot.structure))
    }

    /// The results of layers that are alike and share their input. Only a single layer may have a
    /// window, a residual or a base LoRA.
    pub fn forward_each(
        layers: &[Self],
        pass: &Pass,
        x: Var,
        window: Option<Convolution>,
        residual: Option<Var>,
    ) -> Vec<Var> {
        match layers[0].slot(pass.bound) {
            Some(slot) => slot.maths.forward(layers, pass, x, window, residual),
            None => Self::with_branch(layers, None, pass, x, window, residual),
        }
    }

    /// The same with `branch`, or with nothing, in place of the layers' adapters.
    pub fn with_branch(
        layers: &[Self],
        branch: Option<&'static dyn LowRankBranch>,
        pass: &Pass,
        x: Var,
        window: Option<Convolution>,
        residual: Option<Var>,
    ) -> Vec<Var> {
        let bound = pass.bound;
        let residual = match bound.base.filter(|_| bound.has_base_lora(layers[0].weight)) {
            Some((_, base)) => {
                Some(pass.add_any((base.change)(layers[0], pass, x.clone(), window), residual))
            }
            None => residual,
        };
        let (x, node) = x.into_parts();
        let (residual, residual_node) = residual.map(Var::into_parts).unzip();
        let residual_node = residual_node.flatten();

        let hiddens = branch.map_or(Vec::new(), |branch| branch.hidden(layers, &x, window, bound));
        let operands = layers.iter().enumerate().map(|(index, layer)| {
            let up = branch.map(|branch| branch.factors(*layer, bound).1.t());
            let added = Added { lora: hiddens.get(index).zip(up), earlier: residual.as_ref() };
            (layer.frozen(bound), layer.bias.map(|bias| &bound.weights[bias]), added)
        });
        let outs =
            Frozen::apply_each(&Vec::from_iter(operands), &x, window, layers[0].dtype(bound));

        // Only what is trained needs the input for its gradient. A frozen layer keeps nothing.
        let x = (bound.trains_weights || branch.is_some()).then_some(x);
        let tracked = node.or(residual_node).is_some() || x.is_some();
        let layers = layers.to_vec();
        pass.results(outs, tracked, move |grads, backward| {
            let bound = backward.bound;
            let mut hiddens = hiddens.into_iter();
            let mut reached = Vec::new();
            for (layer, grad) in layers.into_iter().zip(grads) {
                let hidden = hiddens.next();
                let Some(grad) = grad else { continue };
                backward.add(residual_node, || grad.clone());
                reached.push(Reached {
                    layer,
                    grad: pointwise::convert(1.0, &grad, bound.dtype),
                    hidden,
                });
            }

            if let Some(x) = x.as_ref().filter(|_| bound.trains_weights) {
                for Reached { layer, grad, .. } in &reached {
                    layer.differentiate(x, grad, window, &mut backward.sums);
                }
            }
            let hidden_grads = match x.zip(branch) {
                Some((x, branch)) => branch.backward(&mut reached, &x, window, backward),
                None => Vec::new(),
            };

            backward.add_onto(node, bound.dtype, |earlier| {
                let operands =
                    reached.iter().enumerate().map(|(index, Reached { layer, grad, .. })| {
                        let down = branch.map(|branch| branch.factors(*layer, bound).0);
                        (layer.frozen(bound), grad, hidden_grads.get(index).zip(down))
                    });
                Frozen::shared_input_gradient(&Vec::from_iter(operands), window, earlier)
            });
        })
    }

    /// Adds to the gradients of the weight and the bias.
    fn differentiate(
        self,
        x: &Tensor,
        grad: &Tensor,
        window: Option<Convolution>,
        sums: &mut Gradients,
    ) {
        if let Some(bias) = self.bias {
            sums.add_rows(bias, grad, None);
        }

        let zeros = || pointwise::zeros(x.device(), &self.form.device_shape(), DType::F32);
        let sum = sums.weights[self.weight].get_or_insert_with(zeros);
        let per_tap = self.form.count() / self.form.taps();
        for tap in 0..self.form.taps() {
            let grad = window.map_or(grad.clone(), |window| matmul::unfold_tap(grad, window, tap));
            Matmul::new(Matrix::of(&grad).t(), Matrix::of(x)).add_to(sum, tap * per_tap);
        }
    }

    /// The type of its result.
    pub fn dtype(self, bound: Bindings) -> DType {
        if self.wide && bound.dtype == DType::F16 { DType::F32 } else { bound.dtype }
    }

    fn slot(self, bound: Bindings) -> Option<Slot> {
        bound.adapter(self.weight).map(|(_, slot)| slot)
    }
}
