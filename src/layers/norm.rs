//! Frozen group norm, layer norm and RMS norm.

use lorakiln_shaders::norm::{self, Moments, Over};

use super::{Bound, Form, Pass, Scope, Var};

#[derive(Clone, Copy)]
pub struct Norm {
    weight: Option<usize>,
    bias: Option<usize>,
    centred: bool,
    over: Over,
    epsilon: f32,
    silu: bool,
}

impl Norm {
    pub fn layer(scope: Scope, channels: usize, epsilon: f32) -> Self {
        let [weight, bias] =
            ["weight", "bias"].map(|name| Some(scope.declare(name, Form::Vector(channels))));
        Self { weight, bias, ..Self::bare(epsilon) }
    }

    /// Layer norm with no weights.
    pub const fn bare(epsilon: f32) -> Self {
        Self { weight: None, bias: None, centred: true, over: Over::Token, epsilon, silu: false }
    }

    pub fn rms(scope: Scope, channels: usize, epsilon: f32) -> Self {
        Self {
            weight: Some(scope.declare("weight", Form::Vector(channels))),
            centred: false,
            ..Self::bare(epsilon)
        }
    }

    pub fn group(scope: Scope, channels: usize, groups: usize, epsilon: f32) -> Self {
        Self { over: Over::Groups(groups), ..Self::layer(scope, channels, epsilon) }
    }

    /// The norm and a SiLU after it, in one kernel.
    pub fn then_silu(self) -> Self {
        Self { silu: true, ..self }
    }

    pub fn forward(self, pass: &Pass, x: Var) -> Var {
        let kernel = self.kernel(pass.bound);
        if let (Some(bands), Over::Groups(_)) = (pass.bands(&x, 0), self.over) {
            let mut moments: Option<Moments> = None;
            let bands = bands.measured(|band| {
                let own = Moments::of(band, self.over);
                moments = Some(moments.take().map_or(own.clone(), |earlier| earlier.merged(&own)));
            });
            let (moments, channels) = (moments.expect("a picture has a band"), bands.shape[3]);
            return bands.map(channels, move |band| kernel.apply(&band, &moments)).into();
        }

        let (x, node) = x.into_parts();
        let moments = Moments::of(&x, self.over);
        pass.result(kernel.apply(&x, &moments), node.is_some(), move |grad, backward| {
            let kernel = self.kernel(backward.bound);
            backward.add(node, || kernel.input_gradient(&x, &moments, &grad));
        })
    }

    fn kernel(self, bound: Bound) -> norm::Norm {
        let [weight, bias] =
            [self.weight, self.bias].map(|index| Some(bound.weights[index?].clone()));
        let Self { over, epsilon, centred, silu, .. } = self;
        norm::Norm { over, epsilon, centred, weight, bias, silu }
    }
}
