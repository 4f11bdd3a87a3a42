//! What linear layers and convolutions share: a weight, a bias, and any LoRA.

use lorakiln_shaders::product::{self, Convolution, Matrix, Product};
use lorakiln_shaders::{DType, Tensor, layout, pointwise};

use super::adapters::Slot;
use super::frozen::{Added, Frozen};
use super::tape::Backward;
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
        let adapted = |x, residual| {
            let [out] = Self::adapted([self], pass, x, window, residual);
            out
        };
        let Some(Slot { magnitudes: Some(_), strength, .. }) = self.slot(pass.bound) else {
            return adapted(x, residual);
        };
        let rescaled = dora::rescale(self, pass, x.clone());
        if strength == 1.0 {
            return adapted(rescaled, residual);
        }
        let ((out, node), (x, _)) = (adapted(rescaled, None).into_parts(), x.into_parts());
        assert!(node.is_none(), "a strength is for drawing");
        let plain = self.plain(pass.bound)(&x, window);
        let mixed = pointwise::combine(strength, &out, 1.0 - strength, &plain, out.dtype());
        pass.add_any(pass.result(mixed, false, |_, _| ()), residual)
    }

    /// Whether the two can share their launches. A DoRA rescales the input, and so cannot.
    pub fn is_like(self, other: Self, bound: Bound) -> bool {
        let outline =
            |layer: Self| (layer.form, layer.wide, layer.slot(bound).map(|slot| slot.rank));
        outline(self) == outline(other)
            && self.slot(bound).is_none_or(|slot| slot.magnitudes.is_none())
    }

    /// The results of layers that are alike and share their input, with any LoRA but no DoRA's
    /// rescaling. Only a single layer may have a window or a residual.
    pub fn adapted<const N: usize>(
        layers: [Self; N],
        pass: &Pass,
        x: Var,
        window: Option<Convolution>,
        residual: Option<Var>,
    ) -> [Var; N] {
        let (bound, (x, node), (earlier, earlier_node)) =
            (pass.bound, x.into_parts(), residual.map(Var::into_parts).unzip());
        let (earlier_node, hiddens) =
            (earlier_node.flatten(), Self::hiddens(&layers, &x, window, bound));
        let uses = layers.iter().enumerate().map(|(index, layer)| {
            let up =
                bound.adapter(layer.weight).map(|(flat, slot)| layer.factors(flat, slot).1.t());
            let added = Added { lora: hiddens.get(index).zip(up), earlier: earlier.as_ref() };
            (layer.frozen(bound), layer.bias.map(|bias| &bound.weights[bias]), added)
        });
        let outs = Frozen::apply_each(&Vec::from_iter(uses), &x, window, layers[0].dtype(bound));
        // Only what is trained needs the input for its gradient. A frozen layer keeps nothing.
        let x = (bound.is_tuned || !hiddens.is_empty()).then_some(x);
        let Ok(outs) = outs.try_into() else { unreachable!("each layer has a result") };
        pass.results(
            outs,
            node.or(earlier_node).is_some() || x.is_some(),
            move |grads, backward| {
                let (bound, mut hiddens) = (backward.bound, hiddens.into_iter());
                let mut reached = Vec::new();
                for (layer, grad) in layers.into_iter().zip(grads) {
                    let (hidden, Some(grad)) = (hiddens.next(), grad) else { continue };
                    backward.add(earlier_node, || grad.clone());
                    reached.push((layer, pointwise::convert(1.0, &grad, bound.dtype), hidden));
                }
                if let Some(x) = x.as_ref().filter(|_| bound.is_tuned) {
                    for (layer, grad, _) in &reached {
                        layer.differentiate(x, grad, window, &mut backward.sums);
                    }
                }
                let pulled = x.map_or(Vec::new(), |x| {
                    Self::through_adapters(&mut reached, &x, window, backward)
                });
                backward.add_onto(node, bound.dtype, |earlier| {
                    let uses = reached.iter().enumerate().map(|(index, (layer, grad, _))| {
                        let down = bound
                            .adapter(layer.weight)
                            .map(|(flat, slot)| layer.factors(flat, slot).0);
                        (layer.frozen(bound), grad, pulled.get(index).zip(down))
                    });
                    Frozen::pull_all(&Vec::from_iter(uses), window, earlier)
                });
            },
        )
    }

    /// Adds to the gradients of the adapters' matrices, from each layer's gradient and its hidden
    /// values, which are spent. Returns the gradients of those, laid out by tap.
    fn through_adapters(
        layers: &mut [(Self, Tensor, Option<Tensor>)],
        x: &Tensor,
        window: Option<Convolution>,
        backward: &mut Backward,
    ) -> Vec<Tensor> {
        let bound = backward.bound;
        let adapted = layers.iter_mut().filter_map(|(layer, grad, hidden)| {
            let (flat, slot) = bound.adapter(layer.weight)?;
            Some((Matrix::of(grad), hidden.take()?, layer.factors(flat, slot).1, slot))
        });
        let adapted: Vec<_> = adapted.collect();
        let Some((_, hidden, ..)) = adapted.first() else { return Vec::new() };
        let products =
            adapted.iter().map(|(grad, _, up, slot)| Product::new(*grad, *up).scaled(slot.scale));
        let pulled = product::compute_each(&Vec::from_iter(products), hidden.shape(), DType::F32);
        let by_tap = |(pulled, (.., slot)): (Tensor, &(_, _, _, Slot))| {
            let pulled = bound.thinned(pulled, *slot);
            window.map_or(pulled.clone(), |window| product::unfold(&pulled, window))
        };
        let pulled: Vec<_> = pulled.into_iter().zip(&adapted).map(by_tap).collect();
        if let Some(sum) = backward.sums.adapters.as_deref_mut() {
            let products =
                pulled.iter().zip(&adapted).flat_map(|(pulled, (grad, hidden, _, slot))| {
                    [
                        (Product::new(Matrix::of(pulled).t(), Matrix::of(x)), slot.down),
                        (Product::new(grad.t(), Matrix::of(hidden)), slot.up),
                    ]
                });
            product::add_each(&Vec::from_iter(products), sum);
        }
        pulled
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

    /// What each LoRA's down matrix makes of `x`, times its scale. Layers without any have none.
    fn hiddens(
        layers: &[Self],
        x: &Tensor,
        window: Option<Convolution>,
        bound: Bound,
    ) -> Vec<Tensor> {
        let adapters: Vec<_> =
            layers.iter().filter_map(|layer| bound.adapter(layer.weight)).collect();
        let Some(&(flat, first)) = adapters.first() else { return Vec::new() };
        let hiddens = match window {
            Some(window) => {
                let shape = [x.shape()[0], window.output[0], window.output[1], first.rank];
                let down = layers[0].down(flat, first);
                vec![
                    Product::convolution(x, &down, window)
                        .scaled(first.scale)
                        .compute(&shape, DType::F32),
                ]
            }
            None => {
                let products = layers.iter().zip(&adapters).map(|(layer, (_, slot))| {
                    Product::new(Matrix::of(x), layer.factors(flat, *slot).0.t()).scaled(slot.scale)
                });
                product::compute_each(
                    &Vec::from_iter(products),
                    &x.shape_with_width(first.rank),
                    DType::F32,
                )
            }
        };
        hiddens
            .into_iter()
            .zip(adapters)
            .map(|(hidden, (_, slot))| bound.thinned(hidden, slot))
            .collect()
    }

    fn slot(self, bound: Bound) -> Option<Slot> {
        bound.adapter(self.weight).map(|(_, slot)| slot)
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
