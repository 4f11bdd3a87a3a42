//! Element-wise arithmetic and activations.

mod cpu;
pub(crate) mod gpu;
pub(crate) mod reference;

use crate::device::Engine;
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
}

/// That GELU is `x * sigmoid(x * (TANH_LINEAR + TANH_CUBIC * x²))`.
const TANH_LINEAR: f32 = 1.595_769_2;
const TANH_CUBIC: f32 = 0.044_715 * TANH_LINEAR;

pub fn zeros(device: &Device, shape: &[usize], dtype: DType) -> Tensor {
    let mut out = Tensor::empty(device, shape, dtype);
    clear(&mut out);
    out
}

pub fn clear(x: &mut Tensor) {
    match x.device().clone().run("clearing", 0, x.byte_size()).engine {
        Engine::Cpu => x.bytes_mut().fill(0),
        Engine::Gpu(card) => gpu::clear(card, x),
        Engine::Idle => {}
    }
}

/// The gradient of a loss by `x`. For each element `targets` has three f32 values: a target, a weight
/// w and a stiffness s. With e the distance from the target, the gradient is w e ÷ √(1 + s e²).
pub fn loss_gradient(x: &Tensor, targets: &Tensor) -> Tensor {
    assert!(targets.count() == 3 * x.count() && targets.dtype() == DType::F32);
    let mut out = x.empty_like();
    match x.device().run("the loss", 0, 2 * x.byte_size() + targets.byte_size()).engine {
        Engine::Cpu => out.update(|out| cpu::loss_gradient(x, targets, out)),
        Engine::Gpu(card) => gpu::loss_gradient(card, x, targets, &out),
        Engine::Idle => {}
    }
    out
}

/// `a * x + b * y`, as `dtype`. `y` has `x`'s shape, or one row for each of its pictures.
pub fn combine(a: f32, x: &Tensor, b: f32, y: &Tensor, dtype: DType) -> Tensor {
    assert!(y.count() == x.count() || y.shape() == [x.shape()[0], x.width()]);
    let mut out = Tensor::empty(x.device(), x.shape(), dtype);
    let lanes = lanes([x.width()]);
    x.device().note(Variant::Combine { types: [x.dtype(), y.dtype(), dtype], lanes });
    match x.device().run("sums", 0, x.byte_size() + y.byte_size() + out.byte_size()).engine {
        Engine::Cpu => out.update(|out| cpu::combine(a, x, b, y, out)),
        Engine::Gpu(card) => gpu::combine(card, [a, b], [x, y], &out, lanes),
        Engine::Idle => {}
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
    match x.device().run("activations", 0, 2 * x.byte_size()).engine {
        Engine::Cpu => out.update(|out| cpu::activate(activation, x, grad, out)),
        Engine::Gpu(card) => gpu::activate(card, activation, x, grad, &out, lanes),
        Engine::Idle => {}
    }
    out
}

/// The first half of each row times the GELU of the second, or with `grad` the gradient of `x`.
pub fn geglu(x: &Tensor, grad: Option<&Tensor>) -> Tensor {
    let halved = x.shape_with_width(x.width() / 2);
    assert!(grad.is_none_or(|grad| grad.shape() == halved && grad.dtype() == x.dtype()));
    let mut out =
        Tensor::empty(x.device(), if grad.is_some() { x.shape() } else { &halved }, x.dtype());
    let lanes = lanes([x.width() / 2]);
    x.device().note(Variant::Geglu { dtype: x.dtype(), lanes, backward: grad.is_some() });
    match x.device().run("GEGLU", 0, x.byte_size() + out.byte_size()).engine {
        Engine::Cpu => out.update(|out| cpu::geglu(x, grad, out)),
        Engine::Gpu(card) => gpu::geglu(card, x, grad, &out, lanes),
        Engine::Idle => {}
    }
    out
}
