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
}

impl Norm {
    pub fn layer(scope: Scope, channels: usize, epsilon: f32) -> Self {
        let weight = scope.declare("weight", Form::Vector(channels));
        let bias = scope.declare("bias", Form::Vector(channels));
        Self { weight, bias: Some(bias), groups: None, epsilon, silu: false }
    }

    pub fn rms(scope: Scope, channels: usize, epsilon: f32) -> Self {
        let weight = scope.declare("weight", Form::Vector(channels));
        Self { weight, bias: None, groups: None, epsilon, silu: false }
    }

    pub fn group(scope: Scope, channels: usize, groups: usize, epsilon: f32) -> Self {
        Self { groups: Some(groups), ..Self::layer(scope, channels, epsilon) }
    }

    /// A group norm and a SiLU after it, in one kernel.
    pub fn then_silu(self) -> Self {
        assert!(self.groups.is_some());
        Self { silu: true, ..self }
    }

    pub fn forward(self, pass: &Pass, x: Var) -> Var {
        if let Some(groups) = self.groups {
            return self.over_groups(pass, x, groups);
        }
        let (x, node) = x.into_parts();
        let out = self.for_tokens(pass.bound).apply(&x, x.dtype());
        pass.result(out, node.is_some() || self.is_trained(pass.bound), move |grad, backward| {
            let kernel = self.for_tokens(backward.bound);
            if self.is_trained(backward.bound) {
                let bare = TokenNorm { weight: None, bias: None, ..kernel };
                self.differentiate(&bare.apply(&x, x.dtype()), &grad, backward);
            }
            backward.add_onto(node, x.dtype(), |earlier| kernel.input_gradient(&x, &grad, earlier));
        })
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
        TokenNorm { epsilon: self.epsilon, centred, weight: Some(weight), bias, offset: 0.0 }
    }
}

impl Pass<'_> {
    /// The layer norm of `x`, times `1 + scale`, plus `shift`, in the pass's type. Those two have
    /// one row for each picture.
    pub fn modulate(&self, x: Var, epsilon: f32, scale: Var, shift: Var) -> Var {
        let (x, node) = x.into_parts();
        let (scale, scale_node) = scale.into_parts();
        let (shift, shift_node) = shift.into_parts();
        let shape = scale.shape().to_vec();
        let dtype = scale.dtype();
        let norm = TokenNorm {
            epsilon,
            centred: true,
            weight: Some(scale),
            bias: Some(shift),
            offset: 1.0,
        };
        let out = norm.apply(&x, self.bound.dtype);
        self.result(out, node.or(scale_node).or(shift_node).is_some(), move |grad, backward| {
            backward.add(shift_node, || sum_broadcast(&grad, None, &shape, dtype));
            backward.add(scale_node, || {
                let normalized =
                    TokenNorm { weight: None, bias: None, ..norm }.apply(&x, grad.dtype());
                sum_broadcast(&grad, Some(&normalized), &shape, dtype)
            });
            backward.add_onto(node, x.dtype(), |earlier| norm.input_gradient(&x, &grad, earlier));
        })
    }
}
