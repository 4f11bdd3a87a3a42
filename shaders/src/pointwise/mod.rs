//! Element-wise arithmetic and activations.

mod cpu;
pub(crate) mod gpu;
mod plain;
pub(crate) mod reference;

use crate::device::Runner;
use crate::gpu::stage::lanes;
use crate::{DType, Device, Tensor, Variant};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Activation {
    Silu,
    Gelu,
    /// CLIP's `x * sigmoid(1.702 x)`.
    QuickGelu,
    /// The approximation by tanh, as in T5.
    TanhGelu,
    /// With a slope of [`LEAK`] below zero.
    LeakyRelu,
    Sigmoid,
}

impl Activation {
    pub(crate) const ALL: [Self; 6] =
        [Self::Silu, Self::Gelu, Self::QuickGelu, Self::TanhGelu, Self::LeakyRelu, Self::Sigmoid];
}

/// A gated linear unit whose gates and values are the halves of each row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Glu {
    activation: Activation,
    gates_first: bool,
}

const GEGLU: Glu = Glu { activation: Activation::Gelu, gates_first: false };
const SWIGLU: Glu = Glu { activation: Activation::Silu, gates_first: true };

pub const LEAK: f32 = 0.2;

/// That GELU is `x * sigmoid(x * (TANH_LINEAR + TANH_CUBIC * x²))`.
const TANH_LINEAR: f32 = 1.595_769_2;
const TANH_CUBIC: f32 = 0.044_715 * TANH_LINEAR;

pub fn zeros(device: &Device, shape: &[usize], dtype: DType) -> Tensor {
    let mut out = Tensor::empty(device, shape, dtype);
    clear(&mut out);
    out
}

pub fn clear(x: &mut Tensor) {
    match x.device().clone().run("clearing", 0, x.byte_size()).runner {
        Runner::Cpu => x.bytes_mut().fill(0),
        Runner::Gpu(card) => gpu::clear(card, x),
        Runner::Burn => plain::clear(x),
        Runner::Idle => {}
    }
}

/// The gradient of a loss by `x`. For each element `targets` has three f32 values: a target, a weight
/// w and a stiffness s. With e the distance from the target, the gradient is w e ÷ √(1 + s e²).
pub fn loss_gradient(x: &Tensor, targets: &Tensor) -> Tensor {
    assert!(targets.count() == 3 * x.count() && targets.dtype() == DType::F32);
    let mut out = x.empty_like();
    match x.device().run("the loss", 0, 2 * x.byte_size() + targets.byte_size()).runner {
        Runner::Cpu => out.update(|out| cpu::loss_gradient(x, targets, out)),
        Runner::Gpu(card) => gpu::loss_gradient(card, x, targets, &out),
        Runner::Burn => plain::loss_gradient(x, targets, &mut out),
        Runner::Idle => {}
    }
    out
}

/// `a * x + b * y`, as `dtype`. `y` has `x`'s shape, or one row for each of its pictures.
pub fn combine(a: f32, x: &Tensor, b: f32, y: &Tensor, dtype: DType) -> Tensor {
    // Of the two zeros, only this one leaves the sign of every sum as it is.
    combine_and_offset([a, b, -0.0], [x, y], dtype)
}

/// `x + constant`
pub fn offset(x: &Tensor, constant: f32) -> Tensor {
    combine_and_offset([0.5, 0.5, constant], [x, x], x.dtype())
}

/// `a * x + b * y + c`, where `terms` is `[a, b, c]`.
pub(crate) fn combine_and_offset(terms: [f32; 3], [x, y]: [&Tensor; 2], dtype: DType) -> Tensor {
    assert!(y.count() == x.count() || y.shape() == [x.shape()[0], x.width()]);
    let mut out = Tensor::empty(x.device(), x.shape(), dtype);
    let lanes = lanes([x.width()]);
    x.device().note(Variant::Combine { types: [x.dtype(), y.dtype(), dtype], lanes });
    match x.device().run("sums", 0, x.byte_size() + y.byte_size() + out.byte_size()).runner {
        Runner::Cpu => out.update(|out| cpu::combine(terms, [x, y], out)),
        Runner::Gpu(card) => gpu::combine(card, terms, [x, y], &out, lanes),
        Runner::Burn => plain::combine(terms, [x, y], &mut out),
        Runner::Idle => {}
    }
    out
}

/// `x + y`, in `x`'s type. `y` may be broadcast as in [`combine`].
pub fn add(x: &Tensor, y: &Tensor) -> Tensor {
    combine(1.0, x, 1.0, y, x.dtype())
}

/// `scale * x`, as `dtype`.
pub fn convert(scale: f32, x: &Tensor, dtype: DType) -> Tensor {
    // Halves, as 0 times an infinity would not be 0.
    if scale == 1.0 && x.dtype() == dtype {
        x.clone()
    } else {
        combine(0.5 * scale, x, 0.5 * scale, x, dtype)
    }
}

/// The activation of `x`, or with `grad`, that of its result, the gradient of `x`.
pub fn activate(activation: Activation, x: &Tensor, grad: Option<&Tensor>) -> Tensor {
    assert!(grad.is_none_or(|grad| grad.shape() == x.shape() && grad.dtype() == x.dtype()));
    let mut out = x.empty_like();
    let dtype = x.dtype();
    let lanes = lanes([x.count()]);
    let backward = grad.is_some();
    x.device().note(Variant::Activate { activation, dtype, lanes, backward });
    match x.device().run("activations", 0, 2 * x.byte_size()).runner {
        Runner::Cpu => out.update(|out| cpu::activate(activation, x, grad, out)),
        Runner::Gpu(card) => gpu::activate(card, activation, x, grad, &out, lanes),
        Runner::Burn => plain::activate(activation, x, grad, &mut out),
        Runner::Idle => {}
    }
    out
}

/// The first half of each row times the GELU of the second, or with `grad` the gradient of `x`.
pub fn geglu(x: &Tensor, grad: Option<&Tensor>) -> Tensor {
    let lanes = lanes([x.width() / 2]);
    x.device().note(Variant::Geglu { dtype: x.dtype(), lanes, backward: grad.is_some() });
    glu("GEGLU", GEGLU, x, grad, lanes)
}

/// The SiLU of the first half of each row times the second, or with `grad` the gradient of `x`.
pub fn swiglu(x: &Tensor, grad: Option<&Tensor>) -> Tensor {
    let lanes = lanes([x.width() / 2]);
    x.device().note(Variant::Swiglu { dtype: x.dtype(), lanes, backward: grad.is_some() });
    glu("SwiGLU", SWIGLU, x, grad, lanes)
}

fn glu(name: &'static str, glu: Glu, x: &Tensor, grad: Option<&Tensor>, lanes: usize) -> Tensor {
    let halved = x.shape_with_width(x.width() / 2);
    assert!(grad.is_none_or(|grad| grad.shape() == halved && grad.dtype() == x.dtype()));
    let mut out =
        Tensor::empty(x.device(), if grad.is_some() { x.shape() } else { &halved }, x.dtype());
    match x.device().run(name, 0, x.byte_size() + out.byte_size()).runner {
        Runner::Cpu => out.update(|out| cpu::glu(glu, x, grad, out)),
        Runner::Gpu(card) => gpu::glu(card, glu, x, grad, &out, lanes),
        Runner::Burn => plain::glu(glu, x, grad, &mut out),
        Runner::Idle => {}
    }
    out
}

/// `factor * activation(gates) * values`, rounded only once, so that a small factor can keep a
/// product within f16.
#[derive(Clone)]
pub struct Gate {
    pub activation: Activation,
    pub gates: Tensor,
    pub values: Tensor,
    pub factor: f32,
}

impl Gate {
    pub fn forward(&self) -> Tensor {
        let mut out = self.values.empty_like();
        let lanes = self.note(false);
        match self.values.device().run("gates", 0, 3 * out.byte_size()).runner {
            Runner::Cpu => out.update(|out| cpu::gate(self, out)),
            Runner::Gpu(card) => gpu::gate(card, self, &out, lanes),
            Runner::Burn => plain::gate(self, &mut out),
            Runner::Idle => {}
        }
        out
    }

    /// The gradients of the gates and of the values, from `grad`, that of the result.
    pub fn backward(&self, grad: &Tensor) -> [Tensor; 2] {
        assert!(grad.count() == self.values.count() && grad.dtype() == self.values.dtype());
        let [mut of_gates, mut of_values] = [&self.gates, &self.values].map(Tensor::empty_like);
        let lanes = self.note(true);
        match grad.device().run("gates", 0, 5 * grad.byte_size()).runner {
            Runner::Cpu => of_gates.update(|of_gates| {
                of_values.update(|of_values| cpu::gate_gradients(self, grad, [of_gates, of_values]))
            }),
            Runner::Gpu(card) => {
                gpu::gate_gradients(card, self, grad, [&of_gates, &of_values], lanes)
            }
            Runner::Burn => plain::gate_gradients(self, grad, [&mut of_gates, &mut of_values]),
            Runner::Idle => {}
        }
        [of_gates, of_values]
    }

    /// Tells the device of the variant, and returns its lanes.
    fn note(&self, backward: bool) -> usize {
        let Self { activation, gates, values, .. } = self;
        let dtype = values.dtype();
        assert!(gates.count() == values.count() && gates.dtype() == dtype);
        let lanes = lanes([values.count()]);
        values.device().note(Variant::Gate { activation: *activation, dtype, lanes, backward });
        lanes
    }
}
