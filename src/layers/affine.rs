//! What linear layers and convolutions share: a weight, a bias, and any LoRA.

use lorakiln_shaders::product::{self, Convolution, Matrix, Product};
use lorakiln_shaders::{DType, Tensor, layout, pointwise};

use super::adapters::Slot;
use super::frozen::{Added, Frozen};
use super::{Bound, Form, Pass, Scope, Sums, Var, dora};

#[derive(Clone, Copy)]
pub(super) struct Affine {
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

    pub fn frozen(self, bound: Bound) -> Frozen {
        let (tensor, storage) = (bound.weights[self.weight].clone(), bound.storage[self.weight]);
        Frozen { tensor, storage, form: self.form, dtype: bound.dtype }
    }

    /// The layer without its LoRA, as a function that holds on to its weights.
    pub fn plain(self, bound: Bound) -> impl Fn(&Tensor, Option<Convolution>) -> Tensor + use<> {
        let (frozen, bias) =
            (self.frozen(bound), self.bias.map(|bias| bound.weights[bias].clone()));
        let dtype = self.dtype(bound);
        move |x, window| frozen.apply(x, window, bias.as_ref(), Added::default(), dtype)
    }

    fn dtype(self, bound: Bound) -> DType {
        if self.wide && bound.dtype == DType::F16 { DType::F32 } else { bound.dtype }
    }

    /// The layer's result, plus any `residual`, which has that result's type.
    pub fn forward(
        self,
        pass: &Pass,
        x: Var,
        window: Option<Convolution>,
        residual: Option<Var>,
    ) -> Var {
        let slot = pass.bound.adapter(self.weight).map(|(_, slot)| slot);
        let Some(Slot { magnitudes: Some(_), strength, .. }) = slot else {
            return self.adapted(pass, x, window, residual);
        };
        let rescaled = dora::rescale(self, pass, x.clone());
        if strength == 1.0 {
            return self.adapted(pass, rescaled, window, residual);
        }
        let ((out, node), (x, _)) =
            (self.adapted(pass, rescaled, window, None).into_parts(), x.into_parts());
        assert!(node.is_none(), "a strength is for drawing");
        let plain = self.plain(pass.bound)(&x, window);
        let mixed = pointwise::combine(strength, &out, 1.0 - strength, &plain, out.dtype());
        pass.add_any(pass.result(mixed, false, |_, _| ()), residual)
    }

    fn adapted(
        self,
        pass: &Pass,
        x: Var,
        window: Option<Convolution>,
        residual: Option<Var>,
    ) -> Var {
        let (bound, (x, node), (earlier, earlier_node)) =
            (pass.bound, x.into_parts(), residual.map(Var::into_parts).unzip());
        let (adapter, earlier_node) = (bound.adapter(self.weight), earlier_node.flatten());
        let hidden =
            adapter.map(|(flat, slot)| bound.thinned(self.hidden(&x, window, flat, slot), slot));
        let up = adapter.map(|(flat, slot)| self.factors(flat, slot).1.t());
        let added = Added { lora: hidden.as_ref().zip(up), earlier: earlier.as_ref() };
        let bias = self.bias.map(|bias| &bound.weights[bias]);
        let out = self.frozen(bound).apply(&x, window, bias, added, self.dtype(bound));
        // Only what is trained needs the input for its gradient. A frozen layer keeps nothing.
        let input = bound.is_tuned.then(|| x.clone());
        let kept = hidden.map(|hidden| (x, hidden));
        pass.result(
            out,
            node.or(earlier_node).is_some() || kept.is_some() || input.is_some(),
            move |grad, backward| {
                let bound = backward.bound;
                backward.add(earlier_node, || grad.clone());
                let grad = pointwise::convert(1.0, &grad, bound.dtype);
                if let Some(x) = input {
                    self.differentiate(&x, &grad, window, &mut backward.sums);
                }
                let through_adapter =
                    kept.zip(bound.adapter(self.weight)).map(|((x, hidden), (flat, slot))| {
                        let (down, up) = self.factors(flat, slot);
                        let pulled = Product::new(Matrix::of(&grad), up)
                            .scaled(slot.scale)
                            .compute(hidden.shape(), DType::F32);
                        let pulled = bound.thinned(pulled, slot);
                        let pulled = window
                            .map_or(pulled.clone(), |window| product::unfold(&pulled, window));
                        if let Some(sum) = backward.sums.adapters.as_deref_mut() {
                            Product::new(Matrix::of(&pulled).t(), Matrix::of(&x))
                                .add_to(sum, slot.down);
                            Product::new(Matrix::of(&grad).t(), Matrix::of(&hidden))
                                .add_to(sum, slot.up);
                        }
                        (pulled, down)
                    });
                backward.add_onto(node, grad.dtype(), |earlier| {
                    let lora = through_adapter.as_ref().map(|(pulled, down)| (pulled, *down));
                    self.frozen(bound).pull(&grad, window, Added { lora, earlier })
                });
            },
        )
    }

    /// Adds to the gradients of the weight and the bias.
    fn differentiate(
        self,
        x: &Tensor,
        grad: &Tensor,
        window: Option<Convolution>,
        sums: &mut Sums,
    ) {
        self.bias.into_iter().for_each(|bias| sums.add_rows(bias, grad, None));
        let zeros = || pointwise::zeros(x.device(), &self.form.device_shape(), DType::F32);
        let (sum, each) = (
            sums.weights[self.weight].get_or_insert_with(zeros),
            self.form.count() / self.form.taps(),
        );
        for tap in 0..self.form.taps() {
            let grad = window.map_or(grad.clone(), |window| product::unfold_tap(grad, window, tap));
            Product::new(Matrix::of(&grad).t(), Matrix::of(x)).add_to(sum, tap * each);
        }
    }

    /// What the LoRA's down matrix makes of `x`, times its scale.
    fn hidden(self, x: &Tensor, window: Option<Convolution>, flat: &Tensor, slot: Slot) -> Tensor {
        let Some(window) = window else {
            let product = Product::new(Matrix::of(x), self.factors(flat, slot).0.t());
            return product.scaled(slot.scale).compute(&x.shape_with_width(slot.rank), DType::F32);
        };
        let shape = [x.shape()[0], window.output[0], window.output[1], slot.rank];
        Product::convolution(x, &self.down(flat, slot), window)
            .scaled(slot.scale)
            .compute(&shape, DType::F32)
    }

    /// A copy of the LoRA's down matrix, [taps, rank, I].
    pub fn down(self, flat: &Tensor, slot: Slot) -> Tensor {
        let shape = [self.form.taps(), slot.rank, self.form.inputs()];
        layout::narrow(flat, 0, slot.down..slot.down + shape.iter().product::<usize>())
            .reshape(&shape)
    }

    /// Down, [taps × rank, I], and up, [O, rank].
    pub fn factors(self, flat: &Tensor, slot: Slot) -> (Matrix<'_>, Matrix<'_>) {
        (
            Matrix::within(flat, slot.down, self.form.taps() * slot.rank, self.form.inputs()),
            Matrix::within(flat, slot.up, self.form.outputs(), slot.rank),
        )
    }
}
