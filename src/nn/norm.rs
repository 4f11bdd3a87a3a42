//! Group norm, layer norm and RMS norm, and the modulated norm that has no weights.

use lorakiln_shaders::norm::token::TokenNorm;
use lorakiln_shaders::norm::{GroupNorm, Moments};
use lorakiln_shaders::pointwise::{self, Activation};
use lorakiln_shaders::{DType, Tensor, layout, scaling};

use super::ops::sum_broadcast;
use crate::autograd::{Backward, Bindings, Form, Pass, Scope, Var};

#[derive(Clone, Copy)]
pub struct Norm {
    weight: usize,
    /// RMS norm has none, and leaves the mean.
    bias: Option<usize>,
    groups: Option<usize>,
    epsilon: f32,
    silu: bool,
    /// What is added to the weight.
    offset: f32,
}

impl Norm {
    pub fn layer(scope: Scope, channels: usize, epsilon: f32) -> Self {
        let rms = Self::rms_named(&scope, "weight", channels, epsilon);
        Self { bias: Some(scope.declare("bias", Form::Vector(channels))), ..rms }
    }

    pub fn rms(scope: Scope, channels: usize, epsilon: f32) -> Self {
        Self::rms_named(&scope, "weight", channels, epsilon)
    }

    /// An RMS norm whose weight has this `name`.
    pub fn rms_named(scope: &Scope, name: &str, channels: usize, epsilon: f32) -> Self {
        let weight = scope.declare(name, Form::Vector(channels));
        Self { weight, bias: None, groups: None, epsilon, silu: false, offset: 0.0 }
    }

    /// An RMS norm that multiplies by 1 + its weight.
    pub fn zero_centred(scope: Scope, channels: usize, epsilon: f32) -> Self {
        Self { offset: 1.0, ..Self::rms(scope, channels, epsilon) }
    }

    pub fn group(scope: Scope, channels: usize, groups: usize, epsilon: f32) -> Self {
        Self { groups: Some(groups), ..Self::layer(scope, channels, epsilon) }
    }

    /// A group norm and a SiLU after it, in one kernel.
    pub fn then_silu(self) -> Self {
        assert!(self.groups.is_some());
        Self { silu: true, ..self }
    }

    /// The result has the pass's type, also where `x` is wide.
    pub fn forward(self, pass: &Pass, x: Var) -> Var {
        self.run(pass, x, pass.bound.dtype)
    }

    /// The result has `x`'s type.
    pub fn wide(self, pass: &Pass, x: Var) -> Var {
        let dtype = x.clone().into_parts().0.dtype();
        self.run(pass, x, dtype)
    }

    fn run(self, pass: &Pass, x: Var, dtype: DType) -> Var {
        if let Some(groups) = self.groups {
            return self.over_groups(pass, x, groups);
        }
        let kernel = self.for_tokens(pass.bound);
        if let Some(bands) = pass.bands(&x, 0) {
            let channels = bands.shape[3];
            return bands.map(channels, move |band| kernel.apply(&band, dtype)).into();
        }
        let (x, node) = x.into_parts();
        let out = kernel.apply(&x, dtype);
        pass.result(out, node.is_some() || self.is_trained(pass.bound), move |grad, backward| {
            let kernel = self.for_tokens(backward.bound);
            if self.is_trained(backward.bound) {
                let bare = TokenNorm { weight: None, bias: None, ..kernel };
                self.differentiate(&bare.apply(&x, x.dtype()), &grad, backward);
            }
            backward.add_onto(node, x.dtype(), |earlier| kernel.input_gradient(&x, &grad, earlier));
        })
    }

    /// For an RMS norm: its result times `1 + scale`, plus any `shift`, in the pass's type. Those
    /// two have one row for each picture.
    pub fn modulated(self, pass: &Pass, x: Var, scale: Var, shift: Option<Var>) -> Var {
        let factor = self.weigh(pass, pass.one_plus(scale));
        pass.normalize(x, self.bare(), factor, shift, pass.bound.dtype)
    }

    /// For an RMS norm: its result times `gate`, which has one row for each picture, in `x`'s type.
    pub fn gated(self, pass: &Pass, x: Var, gate: Var) -> Var {
        let dtype = x.clone().into_parts().0.dtype();
        pass.normalize(x, self.bare(), self.weigh(pass, gate), None, dtype)
    }

    /// A few `rows` times the weight, so that one kernel applies both to the many tokens.
    fn weigh(self, pass: &Pass, rows: Var) -> Var {
        let weighed = move |bound: Bindings, rows: &Tensor| {
            let product = scaling::multiply(rows, &self.vectors(bound).0, DType::F32);
            pointwise::combine(1.0, &product, self.offset, rows, rows.dtype())
        };
        let (rows, node) = rows.into_parts();
        let tracked = node.is_some() || self.is_trained(pass.bound);
        pass.result(weighed(pass.bound, &rows), tracked, move |grad, backward| {
            let bound = backward.bound;
            if self.is_trained(bound) {
                self.differentiate(&rows, &grad, backward);
            }
            backward.add(node, || weighed(bound, &grad));
        })
    }

    fn bare(self) -> TokenNorm {
        TokenNorm { epsilon: self.epsilon, centred: false, weight: None, bias: None, offset: 0.0 }
    }

    fn over_groups(self, pass: &Pass, x: Var, groups: usize) -> Var {
        let kernel = self.for_groups(pass.bound, groups);
        if let Some(bands) = pass.bands(&x, 0) {
            let mut moments: Option<Moments> = None;
            let bands = bands.measured(|band| {
                let of_band = Moments::of(band, groups);
                moments = Some(
                    moments.take().map_or(of_band.clone(), |earlier| earlier.merged(&of_band)),
                );
            });
            let moments = moments.expect("a picture has a band");
            let channels = bands.shape[3];
            return bands.map(channels, move |band| kernel.apply(&band, &moments)).into();
        }

        let (x, node) = x.into_parts();
        let moments = Moments::of(&x, groups);
        let tracked = node.is_some() || self.is_trained(pass.bound);
        pass.result(kernel.apply(&x, &moments), tracked, move |grad, backward| {
            let kernel = self.for_groups(backward.bound, groups);
            if self.is_trained(backward.bound) {
                let linear = GroupNorm { silu: false, ..kernel.clone() };
                let inner = match self.silu {
                    true => pointwise::activate(
                        Activation::Silu,
                        &linear.apply(&x, &moments),
                        Some(&grad),
                    ),
                    false => grad.clone(),
                };
                let filled = |value: f32| {
                    Tensor::from_values(
                        x.device(),
                        &[x.width()],
                        DType::F32,
                        &vec![value; x.width()],
                    )
                };
                let weight = filled(1.0);
                let bias = filled(0.0);
                let normalized = GroupNorm { weight, bias, ..linear }.apply(&x, &moments);
                self.differentiate(&normalized, &inner, backward);
            }
            backward.add(node, || kernel.input_gradient(&x, &moments, &grad));
        })
    }

    /// Adds to the gradients of the weight and the bias.
    /// `grad` is that of `normalized * weight + bias`.
    fn differentiate(self, normalized: &Tensor, grad: &Tensor, backward: &mut Backward) {
        let sums = &mut backward.sums;
        if let Some((_, slot)) = backward.bound.adapter(self.weight) {
            let of_weight = scaling::sum_rows(grad, Some(normalized), 1);
            sums.add_to_adapters(slot.starts[0], slot.scale, &of_weight);
            if slot.structure.has_bias {
                sums.add_to_adapters(slot.starts[1], slot.scale, &scaling::sum_rows(grad, None, 1));
            }
            return;
        }
        sums.add_rows(self.weight, grad, Some(normalized));
        if let Some(bias) = self.bias {
            sums.add_rows(bias, grad, None);
        }
    }

    fn is_trained(self, bound: Bindings) -> bool {
        bound.trains_weights || bound.adapter(self.weight).is_some()
    }

    /// The weight and any bias, each with what an adapter adds to it.
    fn vectors(self, bound: Bindings) -> (Tensor, Option<Tensor>) {
        let adapted = |vector: usize, place: usize| {
            let frozen = &bound.weights[vector];
            let adapter = bound.adapter(self.weight);
            let Some((flat, slot)) =
                adapter.filter(|(_, slot)| place == 0 || slot.structure.has_bias)
            else {
                return frozen.clone();
            };
            let start = slot.starts[place];
            let change = layout::narrow(flat, 0, start..start + frozen.count());
            pointwise::combine(1.0, frozen, slot.scale, &change, DType::F32)
        };
        (adapted(self.weight, 0), self.bias.map(|bias| adapted(bias, 1)))
    }

    fn for_groups(self, bound: Bindings, groups: usize) -> GroupNorm {
        let (weight, bias) = self.vectors(bound);
        let bias = bias.expect("a group norm has a bias");
        GroupNorm { groups, epsilon: self.epsilon, weight, bias, silu: self.silu }
    }

    fn for_tokens(self, bound: Bindings) -> TokenNorm {
        let (weight, bias) = self.vectors(bound);
        let centred = bias.is_some();
        TokenNorm { centred, weight: Some(weight), bias, offset: self.offset, ..self.bare() }
    }
}

impl Pass<'_> {
    /// The layer norm of `x`, times `1 + scale`, plus any `shift`, in the pass's type. Those two have
    /// one row for each picture.
    pub fn modulate(&self, x: Var, epsilon: f32, scale: Var, shift: impl Into<Option<Var>>) -> Var {
        let norm = TokenNorm { epsilon, centred: true, weight: None, bias: None, offset: 1.0 };
        self.normalize(x, norm, scale, shift.into(), self.bound.dtype)
    }

    /// The `bare` norm of `x` with this weight and bias, as `result`.
    fn normalize(
        &self,
        x: Var,
        bare: TokenNorm,
        weight: Var,
        bias: Option<Var>,
        result: DType,
    ) -> Var {
        let (x, node) = x.into_parts();
        let (weight, weight_node) = weight.into_parts();
        let (bias, bias_node) = bias.map(Var::into_parts).unzip();
        let bias_node = bias_node.flatten();
        let shape = weight.shape().to_vec();
        let dtype = weight.dtype();
        let norm = TokenNorm { weight: Some(weight), bias, ..bare };
        let out = norm.apply(&x, result);
        self.result(out, node.or(weight_node).or(bias_node).is_some(), move |grad, backward| {
            backward.add(bias_node, || sum_broadcast(&grad, None, &shape, dtype));
            backward.add(weight_node, || {
                let normalized = bare.apply(&x, grad.dtype());
                sum_broadcast(&grad, Some(&normalized), &shape, dtype)
            });
            backward.add_onto(node, x.dtype(), |earlier| norm.input_gradient(&x, &grad, earlier));
        })
    }
}
