//! DoRA (Liu et al., 2024), along the input axis, where ComfyUI and LyCORIS agree.
//!
//! With V = W + s·up·down, the weight is V with each input's column scaled to its magnitude. So
//! the layer is its LoRA on a rescaled input. V is never formed: with P = upᵀ·W and Q = upᵀ·V, a
//! column's squared norm is W's plus s times the column's sum of down ⊙ (P + Q). As in LyCORIS,
//! the gradient passes through the norm.

use crate::autograd::LowRankBranch;
use crate::error::Result;
use lorakiln_shaders::DType::F32;
use lorakiln_shaders::matmul::{Convolution, Matmul, Matrix};
use lorakiln_shaders::scaling::{multiply, rsqrt, sum_rows};
use lorakiln_shaders::{Tensor, layout, pointwise};
use serde_json::json;

use super::layout::Module;
use super::lora::{self, Lora};
use super::parameter::{Parameter, Side};
use super::{Adapter, ColumnNorms};
use crate::autograd::{AdapterMaths, Affine, Pass, Slot, Var};
use crate::config::{AdapterOptions, Naming};
use crate::error::Error;

static MAGNITUDES: Parameter = Parameter {
    name: "magnitudes",
    side: Side::Gain,
    endings: &[".dora_scale", ".lora_magnitude_vector", ".lora_magnitude_vector.weight"],
    matrix: |size| [1, size.inputs],
};

pub struct Dora;

impl Adapter for Dora {
    fn parameters(&self) -> &'static [&'static Parameter] {
        static PARAMETERS: [&Parameter; 3] = [&lora::DOWN, &lora::UP, &MAGNITUDES];
        &PARAMETERS
    }

    fn is_asked_for(&self, options: &AdapterOptions) -> bool {
        options.dora
    }

    /// Each layer needs its own norms.
    fn fuses(&self) -> bool {
        false
    }

    fn initialize(&self, module: &Module, values: &mut [f32], seed: u64, base: ColumnNorms) {
        Lora.initialize(module, values, seed, base);
        values[module.range(&MAGNITUDES)].copy_from_slice(&base(&module.layers[0]));
    }

    /// The change is not linear in the LoRA's scale, so the two results are mixed instead.
    fn scale_change(&self, slot: &mut Slot, strength: f32) {
        slot.strength *= strength;
    }

    fn check(&self, options: &AdapterOptions) -> Result {
        if options.naming == Naming::Diffusers {
            return Err(Error::input(
                "diffusers' naming has no place for a DoRA along the input axis",
                "leave --naming out",
            ));
        }
        if options.dropouts() != [0.0; 3] {
            return Err(Error::input("a DoRA has no dropout", "leave one of them out"));
        }
        Ok(())
    }

    fn refusal(
        &self,
        module: &Module,
        parameter: &Parameter,
        shape: &[usize],
    ) -> Option<(String, &'static str)> {
        let variant = match shape {
            _ if *parameter != MAGNITUDES => return None,
            _ if module.layers.len() > 1 => "of fused layers",
            [1, ..] => return None,
            _ => "along the output axis, on which tools disagree,",
        };
        Some((
            format!("a DoRA {variant} is not supported"),
            "give a DoRA along the input axis, as lorakiln and OneTrainer write",
        ))
    }

    fn kohya_network(&self) -> Option<(&'static str, serde_json::Value)> {
        Some((
            "lycoris.kohya",
            json!({ "algo": "locon", "dora_wd": "True", "wd_on_output": "False" }),
        ))
    }
}

impl AdapterMaths for Dora {
    fn name(&self) -> &'static str {
        "DoRA"
    }

    /// Each layer rescales the input in its own way.
    fn shares_launches(&self) -> bool {
        false
    }

    fn forward(
        &self,
        layers: &[Affine],
        pass: &Pass,
        x: Var,
        window: Option<Convolution>,
        residual: Option<Var>,
    ) -> Vec<Var> {
        let layer = layers[0];
        let strength = lora::adapter(layer, pass.bound).1.strength;
        let rescaled = rescale(layer, pass, x.clone());
        if strength == 1.0 {
            return Lora.forward(layers, pass, rescaled, window, residual);
        }
        let (adapted, node) =
            Lora.forward(layers, pass, rescaled, window, None).remove(0).into_parts();
        assert!(node.is_none(), "a strength is for drawing");
        let (x, _) = x.into_parts();
        let plain = layer.plain(pass.bound)(&x, window);
        let mixed = pointwise::combine(strength, &adapted, 1.0 - strength, &plain, adapted.dtype());
        vec![pass.add_any(pass.result(mixed, false, |_, _| ()), residual)]
    }
}

/// `x`, with each channel multiplied by its magnitude and divided by its column's norm.
fn rescale(layer: Affine, pass: &Pass, x: Var) -> Var {
    let (flat, slot) = lora::adapter(layer, pass.bound);
    let Slot { starts: [down_start, up_start, magnitudes_start, ..], rank, .. } = slot;
    let taps = layer.form.taps();
    let inputs = layer.form.inputs();
    let down = lora::down_by_tap(layer, pass.bound);
    let (_, up) = Lora.factors(layer, pass.bound);

    let mut p = pointwise::zeros(flat.device(), down.shape(), F32);
    let mut squares = pointwise::zeros(flat.device(), &[1, inputs], F32);
    for (rows, weights) in layer.frozen(pass.bound).pieces() {
        squares = pointwise::add(&squares, &sum_rows(&weights, Some(&weights), 1));
        let up = Matrix::within(flat, up_start + rows.start * rank, rows.len(), rank);
        for tap in 0..taps {
            Matmul::new(up.t(), of_tap(&weights, tap, rows.len()))
                .add_to(&mut p, tap * rank * inputs);
        }
    }

    let gram = Matmul::new(up.t(), up).scaled(slot.scale).compute(&[rank, rank], F32);
    let mut q = layout::narrow(&p, 0, 0..taps);
    for tap in 0..taps {
        Matmul::new(Matrix::of(&gram), of_tap(&down, tap, rank))
            .add_to(&mut q, tap * rank * inputs);
    }
    let change = sum_rows(&down, Some(&pointwise::add(&p, &q)), 1);
    let inverse = rsqrt(&pointwise::combine(1.0, &squares, slot.scale, &change, F32));
    let gains =
        times(&inverse, &layout::narrow(flat, 0, magnitudes_start..magnitudes_start + inputs));

    let (x, node) = x.into_parts();
    pass.result(times(&x, &gains), true, move |grad, backward| {
        let bound = backward.bound;
        if let Some(sum) = backward.sums.adapters.as_deref_mut() {
            let of_magnitudes = times(&sum_rows(&grad, Some(&x), 1), &inverse);
            add_at(sum, magnitudes_start, 1.0, &of_magnitudes);

            // V's gradient through the norm is −V, with each column times its `slopes`.
            let slopes = times(&times(&of_magnitudes, &gains), &inverse);
            add_at(sum, down_start, -slot.scale, &times(&q, &slopes));
            let sloped = times(&down, &slopes);
            for (rows, weights) in layer.frozen(bound).pieces() {
                for tap in 0..taps {
                    Matmul::new(of_tap(&weights, tap, rows.len()), of_tap(&sloped, tap, rank).t())
                        .scaled(-slot.scale)
                        .add_to(sum, up_start + rows.start * rank);
                }
            }

            let mut inner = pointwise::zeros(bound.device, &[rank, rank], F32);
            for tap in 0..taps {
                Matmul::new(of_tap(&down, tap, rank), of_tap(&sloped, tap, rank).t())
                    .add_to(&mut inner, 0);
            }
            Matmul::new(Lora.factors(layer, bound).1, Matrix::of(&inner))
                .scaled(-slot.scale * slot.scale)
                .add_to(sum, up_start);
        }
        backward.add(node, || times(&grad, &gains));
    })
}

fn of_tap(all: &Tensor, tap: usize, rows: usize) -> Matrix<'_> {
    Matrix::within(all, tap * rows * all.width(), rows, all.width())
}

fn times(x: &Tensor, row: &Tensor) -> Tensor {
    multiply(x, row, x.dtype())
}

fn add_at(sum: &mut Tensor, start: usize, scale: f32, values: &Tensor) {
    let earlier = layout::narrow(sum, 0, start..start + values.count());
    layout::slice_assign(sum, 0, start, &pointwise::combine(1.0, &earlier, scale, values, F32));
}
