//! The Burn engine's form: the references, a piece at a time.

use super::{Activation, Gate, Glu, reference};
use crate::plain::pieces::{Grid, LARGE, bytes_of, piece_len};
use crate::plain::{Cut, Operand, Piecewise, Plain, Region, Target, differentiate, each, zeros};
use crate::{DType, Tensor};

pub fn clear(x: &mut Tensor) {
    let device = x.device().clone();
    let dims = [1, 1, x.count()];
    let grid = Grid::fitting(dims, piece_len(&device, 2, LARGE));
    let x = Target::of(x);
    grid.each(&device, bytes_of(2, grid.cells()), false, &|piece| {
        x.write(Region::within(dims, &piece), zeros(&device, [piece[2].len()], DType::F32));
    });
}

pub fn loss_gradient(x: &Tensor, targets: &Tensor, out: &mut Tensor) {
    let inputs = [x, targets].map(|tensor| Operand { tensor, dims: [1, 1, tensor.count()] });
    let work = Piecewise { cut: Cut::Channels(x.count()), copies: 8, inputs: inputs.into() };
    work.forward(out, &|inputs| {
        let [values, targets] = each(inputs);
        let count = values.dims()[2];
        let targets = targets.reshape([count, 3]);
        let targets =
            [0, 1, 2].map(|part| targets.clone().narrow(1, part, 1).reshape([1, 1, count]));
        let ones = values.ones_like();
        let loss = |inputs| {
            let [values, target, weight, stiffness] = each(inputs);
            reference::loss(values, [target, weight, stiffness])
        };
        let inputs = [values].into_iter().chain(targets).collect();
        differentiate(x.device(), inputs, &[true, false, false, false], ones, &loss).remove(0)
    });
}

pub fn combine([a, b, c]: [f32; 3], [x, y]: [&Tensor; 2], out: &mut Tensor) {
    let times = |x: Plain<3>, factor: f32| if factor == 1.0 { x } else { x * factor };
    Piecewise::broadcasting(5, x, y).forward(out, &|inputs| {
        let [x, y] = each(inputs);
        let sum = times(x, a) + times(y, b);
        if c == 0.0 { sum } else { sum + c }
    });
}

pub fn activate(activation: Activation, x: &Tensor, grad: Option<&Tensor>, out: &mut Tensor) {
    let layer = |mut inputs: Vec<_>| reference::activate(activation, inputs.remove(0));
    Piecewise::of_elements(10, &[x]).either_way(grad, out, &layer);
}

pub fn glu(glu: Glu, x: &Tensor, grad: Option<&Tensor>, out: &mut Tensor) {
    let reference = if glu.gates_first { reference::swiglu } else { reference::geglu };
    let work = Piecewise { cut: Cut::Tokens, copies: 6, inputs: vec![Operand::in_runs(x, 1)] };
    work.either_way(grad, out, &|mut inputs| reference(inputs.remove(0)));
}

pub fn gate(gate: &Gate, out: &mut Tensor) {
    let layer = |inputs| reference::gate(gate.activation, each(inputs), gate.factor);
    Piecewise::of_elements(12, &[&gate.gates, &gate.values]).forward(out, &layer);
}

pub fn gate_gradients(gate: &Gate, grad: &Tensor, outs: [&mut Tensor; 2]) {
    let layer = |inputs| reference::gate(gate.activation, each(inputs), gate.factor);
    let work = Piecewise::of_elements(12, &[&gate.gates, &gate.values]);
    work.backward(grad, outs.map(Some).into(), &layer);
}
