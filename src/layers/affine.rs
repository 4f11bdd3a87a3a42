//! What linear layers and convolutions share: a frozen weight, a bias, and any LoRA.

use lorakiln_shaders::product::{self, Convolution, Matrix, Product};
use lorakiln_shaders::{DType, Tensor, layout, pointwise};

use super::adapters::Slot;
use super::frozen::Frozen;
use super::{Bound, Form, Pass, Scope, Var, dora};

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
        let dtype = if self.wide && bound.dtype == DType::F16 { DType::F32 } else { bound.dtype };
        move |x, window| frozen.apply(x, window, bias.as_ref(), dtype)
    }

    pub fn forward(self, pass: &Pass, x: Var, window: Option<Convolution>) -> Var {
        let slot = pass.bound.adapter(self.weight).map(|(_, slot)| slot);
        let Some(Slot { magnitudes: Some(_), strength, .. }) = slot else {
            return self.adapted(pass, x, window);
        };
        let out = self.adapted(pass, dora::rescale(self, pass, x.clone()), window);
        if strength == 1.0 {
            return out;
        }
        let ((out, node), (x, _)) = (out.into_parts(), x.into_parts());
        assert!(node.is_none(), "a strength is for drawing");
        let plain = self.plain(pass.bound)(&x, window);
        pass.result(
            pointwise::combine(strength, &out, 1.0 - strength, &plain, out.dtype()),
            false,
            |_, _| (),
        )
    }

    fn adapted(self, pass: &Pass, x: Var, window: Option<Convolution>) -> Var {
        let (x, node) = x.into_parts();
        let mut out = self.plain(pass.bound)(&x, window);
        // Only an adapter needs the input for its gradient. A frozen layer keeps nothing.
        let kept = pass.bound.adapter(self.weight).map(|(flat, slot)| {
            let ((down, up), shape) = (self.factors(flat, slot), out.shape_with_width(slot.rank));
            let hidden = match window {
                None => Product::new(Matrix::of(&x), down.t())
                    .scaled(slot.scale)
                    .compute(&shape, DType::F32),
                Some(window) => {
                    let kernel = self.down(flat, slot);
                    Product::convolution(&x, &kernel, window)
                        .scaled(slot.scale)
                        .compute(&shape, DType::F32)
                }
            };
            Product::new(Matrix::of(&hidden), up.t()).add_to(&mut out, 0);
            (x, hidden)
        });
        pass.result(out, node.is_some() || kept.is_some(), move |grad, backward| {
            let bound = backward.bound;
            let grad = pointwise::convert(1.0, &grad, bound.dtype);
            let through_adapter =
                kept.zip(bound.adapter(self.weight)).map(|((x, hidden), (flat, slot))| {
                    let (down, up) = self.factors(flat, slot);
                    let pulled = Product::new(Matrix::of(&grad), up)
                        .scaled(slot.scale)
                        .compute(hidden.shape(), DType::F32);
                    let pulled =
                        window.map_or(pulled.clone(), |window| product::unfold(&pulled, window));
                    if let Some(sum) = backward.adapter_gradient.as_deref_mut() {
                        Product::new(Matrix::of(&pulled).t(), Matrix::of(&x))
                            .add_to(sum, slot.down);
                        Product::new(Matrix::of(&grad).t(), Matrix::of(&hidden))
                            .add_to(sum, slot.up);
                    }
                    (pulled, down)
                });
            backward.add(node, || {
                let mut of_x = self.frozen(bound).pull(&grad, window);
                if let Some((pulled, down)) = &through_adapter {
                    Product::new(Matrix::of(pulled), *down).add_to(&mut of_x, 0);
                }
                of_x
            });
        })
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
