//! The GPU kernels, with one unit for each vector. Rows hold whole vectors.

use cubecl::prelude::*;

use super::{Activation, Gate, Glu, LEAK, TANH_CUBIC, TANH_LINEAR};
use crate::gpu::{Card, elementwise_grid};
use crate::{DType, Tensor};

/// Pairs each of one tensor's rows with one of another's, which has as many or fewer.
#[derive(CubeType, CubeLaunch)]
pub struct Broadcast {
    /// The vectors in a row, and in a run of rows that share a partner.
    width: usize,
    run: usize,
}

#[cube]
impl Broadcast {
    pub fn partner(&self, place: usize) -> usize {
        let mut partner = place;
        if self.run != self.width {
            partner = place / self.run * self.width + place % self.width;
        }
        partner
    }
}

pub fn broadcast(x: &Tensor, y: &Tensor, lanes: usize) -> BroadcastLaunch {
    let width = x.width() / lanes;
    BroadcastLaunch::new(width, x.count() / y.count() * width)
}

#[cube(launch)]
fn clear_element<T: Float>(out: &mut [T], #[define(T)] _type: ElemType) {
    if ABSOLUTE_POS < out.len() {
        out[ABSOLUTE_POS] = T::cast_from(0.0f32);
    }
}

#[cube(launch)]
fn combine_vector<X: Float, Y: Float, O: Float, N: Size>(
    x: &[Vector<X, N>],
    y: &[Vector<Y, N>],
    out: &mut [Vector<O, N>],
    a: f32,
    b: f32,
    c: f32,
    rows: &Broadcast,
    count: usize,
    #[define(X, Y, O)] _types: [ElemType; 3],
) {
    let i = ABSOLUTE_POS;
    if i < count {
        let x = to_f32::<X, N>(x[i]);
        let y = to_f32::<Y, N>(y[rows.partner(i)]);
        let sum = x * Vector::cast_from(a) + y * Vector::cast_from(b);
        out[i] = Vector::cast_from(sum + Vector::cast_from(c));
    }
}

#[cube(launch)]
fn activate_vector<T: Float, N: Size>(
    x: &[Vector<T, N>],
    grad: &[Vector<T, N>],
    out: &mut [Vector<T, N>],
    #[comptime] activation: Activation,
    #[comptime] backward: bool,
    #[define(T)] _type: ElemType,
) {
    let i = ABSOLUTE_POS;
    if i < out.len() {
        let mut result = activated::<N>(to_f32::<T, N>(x[i]), activation, backward);
        if backward {
            result *= to_f32::<T, N>(grad[i]);
        }
        out[i] = Vector::cast_from(result);
    }
}

#[cube(launch)]
fn glu_vector<T: Float, N: Size>(
    x: &[Vector<T, N>],
    grad: &[Vector<T, N>],
    out: &mut [Vector<T, N>],
    half: usize,
    #[comptime] glu: Glu,
    #[comptime] backward: bool,
    #[define(T)] _type: ElemType,
) {
    let i = ABSOLUTE_POS;
    let activation = comptime!(glu.activation);
    if i < x.len() / 2 {
        let first = i + i / half * half;
        let (gate_at, value_at) =
            if comptime!(glu.gates_first) { (first, first + half) } else { (first + half, first) };
        let gate = x[gate_at];
        let value = to_f32::<T, N>(x[value_at]);
        if backward {
            let grad = to_f32::<T, N>(grad[i]);
            out[gate_at] = gated::<T, N>(gate, grad * value, activation, true);
            out[value_at] = gated::<T, N>(gate, grad, activation, false);
        } else {
            out[i] = gated::<T, N>(gate, value, activation, false);
        }
    }
}

#[cube(launch)]
fn gate_vector<T: Float, N: Size>(
    gates: &[Vector<T, N>],
    values: &[Vector<T, N>],
    out: &mut [Vector<T, N>],
    factor: f32,
    #[comptime] activation: Activation,
    #[define(T)] _type: ElemType,
) {
    let i = ABSOLUTE_POS;
    if i < out.len() {
        let value = to_f32::<T, N>(values[i]) * Vector::cast_from(factor);
        out[i] = gated::<T, N>(gates[i], value, activation, false);
    }
}

#[cube(launch)]
fn gate_gradient_vector<T: Float, N: Size>(
    gates: &[Vector<T, N>],
    values: &[Vector<T, N>],
    grad: &[Vector<T, N>],
    of_gates: &mut [Vector<T, N>],
    of_values: &mut [Vector<T, N>],
    factor: f32,
    #[comptime] activation: Activation,
    #[define(T)] _type: ElemType,
) {
    let i = ABSOLUTE_POS;
    if i < grad.len() {
        let gate = gates[i];
        let grad = to_f32::<T, N>(grad[i]) * Vector::cast_from(factor);
        of_gates[i] = gated::<T, N>(gate, grad * to_f32::<T, N>(values[i]), activation, true);
        of_values[i] = gated::<T, N>(gate, grad, activation, false);
    }
}

/// `value` times the activation of `gate`, or times its derivative there.
#[cube]
fn gated<T: Float, N: Size>(
    gate: Vector<T, N>,
    value: Vector<f32, N>,
    #[comptime] activation: Activation,
    #[comptime] derivative: bool,
) -> Vector<T, N> {
    Vector::cast_from(value * activated::<N>(to_f32::<T, N>(gate), activation, derivative))
}

#[cube(launch)]
fn loss_element<T: Float>(x: &[T], targets: &[f32], out: &mut [T], #[define(T)] _type: ElemType) {
    let i = ABSOLUTE_POS;
    if i < targets.len() / 3 {
        let error = f32::cast_from(x[i]) - targets[3 * i];
        let grad = targets[3 * i + 1] * error / (1.0 + targets[3 * i + 2] * error * error).sqrt();
        out[i] = T::cast_from(grad);
    }
}

#[cube]
pub fn to_f32<T: Float, N: Size>(values: Vector<T, N>) -> Vector<f32, N> {
    Vector::cast_from(values)
}

/// The activation of each value, or with `derivative` its derivative there.
#[cube]
fn activated<N: Size>(
    values: Vector<f32, N>,
    #[comptime] activation: Activation,
    #[comptime] derivative: bool,
) -> Vector<f32, N> {
    let mut results = values;
    if comptime!(matches!(activation, Activation::LeakyRelu | Activation::Sigmoid)) {
        #[unroll]
        for lane in 0..values.vector_size() {
            let x = values.extract(lane);
            if comptime!(activation == Activation::LeakyRelu) {
                let slope = select(x > 0.0f32, 1.0f32, LEAK);
                results.insert(lane, if derivative { slope } else { slope * x });
            } else {
                let y = sigmoid(x);
                results.insert(lane, if derivative { y * (1.0 - y) } else { y });
            }
        }
    } else if derivative {
        results = gates::<N>(values, activation, true);
    } else {
        results *= gates::<N>(values, activation, false);
    }
    results
}

/// What a SiLU or a GELU multiplies each value by, or with `derivative` the activation's derivative
/// there.
#[cube]
pub fn gates<N: Size>(
    values: Vector<f32, N>,
    #[comptime] activation: Activation,
    #[comptime] derivative: bool,
) -> Vector<f32, N> {
    let sharpness = comptime!(if activation == Activation::QuickGelu { 1.702f32 } else { 1.0f32 });
    let mut gates = values;
    #[unroll]
    for lane in 0..values.vector_size() {
        let x = values.extract(lane);
        let (gate, growth) = if comptime!(activation == Activation::Gelu) {
            (normal_cdf(x), 0.398_942_3 * (x * x * -0.5f32).exp())
        } else if comptime!(activation == Activation::TanhGelu) {
            let gate = sigmoid(x * (x * x * TANH_CUBIC + TANH_LINEAR));
            (gate, gate * (1.0 - gate) * (x * x * 3.0 * TANH_CUBIC + TANH_LINEAR))
        } else {
            let gate = sigmoid(x * sharpness);
            (gate, gate * (1.0 - gate) * sharpness)
        };
        gates.insert(lane, if derivative { gate + x * growth } else { gate });
    }
    gates
}

/// WGSL leaves overflow undefined, so the exponent is bounded.
#[cube]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + min(-x, 80.0f32).exp())
}

#[cube]
fn normal_cdf(x: f32) -> f32 {
    0.5 + 0.5 * Erf::erf(x * comptime!(std::f32::consts::FRAC_1_SQRT_2))
}

pub fn clear(card: &Card, out: &Tensor) {
    let (count, dim) = elementwise_grid(out.count());
    clear_element::launch(card.launch(), count, dim, out.arg(), out.dtype().elem());
}

pub fn combine(card: &Card, [a, b, c]: [f32; 3], [x, y]: [&Tensor; 2], out: &Tensor, lanes: usize) {
    let (count, dim) = elementwise_grid(out.count() / lanes);
    combine_vector::launch(
        card.launch(),
        count,
        dim,
        lanes,
        x.arg(),
        y.arg(),
        out.arg(),
        a,
        b,
        c,
        broadcast(x, y, lanes),
        out.count() / lanes,
        [x, y, out].map(Tensor::dtype).map(DType::elem),
    );
}

pub fn activate(
    card: &Card,
    activation: Activation,
    x: &Tensor,
    grad: Option<&Tensor>,
    out: &Tensor,
    lanes: usize,
) {
    let (count, dim) = elementwise_grid(x.count() / lanes);
    activate_vector::launch(
        card.launch(),
        count,
        dim,
        lanes,
        x.arg(),
        grad.unwrap_or(x).arg(),
        out.arg(),
        activation,
        grad.is_some(),
        x.dtype().elem(),
    );
}

pub fn glu(card: &Card, glu: Glu, x: &Tensor, grad: Option<&Tensor>, out: &Tensor, lanes: usize) {
    let (count, dim) = elementwise_grid(x.count() / 2 / lanes);
    glu_vector::launch(
        card.launch(),
        count,
        dim,
        lanes,
        x.arg(),
        grad.unwrap_or(x).arg(),
        out.arg(),
        x.width() / 2 / lanes,
        glu,
        grad.is_some(),
        x.dtype().elem(),
    );
}

pub fn gate(card: &Card, gate: &Gate, out: &Tensor, lanes: usize) {
    let (count, dim) = elementwise_grid(out.count() / lanes);
    gate_vector::launch(
        card.launch(),
        count,
        dim,
        lanes,
        gate.gates.arg(),
        gate.values.arg(),
        out.arg(),
        gate.factor,
        gate.activation,
        out.dtype().elem(),
    );
}

pub fn gate_gradients(
    card: &Card,
    gate: &Gate,
    grad: &Tensor,
    [of_gates, of_values]: [&Tensor; 2],
    lanes: usize,
) {
    let (count, dim) = elementwise_grid(grad.count() / lanes);
    gate_gradient_vector::launch(
        card.launch(),
        count,
        dim,
        lanes,
        gate.gates.arg(),
        gate.values.arg(),
        grad.arg(),
        of_gates.arg(),
        of_values.arg(),
        gate.factor,
        gate.activation,
        grad.dtype().elem(),
    );
}

pub fn loss_gradient(card: &Card, x: &Tensor, targets: &Tensor, out: &Tensor) {
    let (count, dim) = elementwise_grid(x.count());
    let dtype = x.dtype().elem();
    loss_element::launch(card.launch(), count, dim, x.arg(), targets.arg(), out.arg(), dtype);
}
