//! The maths of base LoRAs, which act as if they were merged into the frozen weights, in turn.
//!
//! They are never merged in fact. A small change would be lost to the rounding of 16-bit or packed
//! weights, and a weight that is read from the disk would be merged again for each pass.
//!
//! In place of its magnitudes, a DoRA has its gains: each magnitude divided by its norm.

use std::ops::Range;

use lorakiln_shaders::DType::F32;
use lorakiln_shaders::matmul::Convolution;
use lorakiln_shaders::scaling::multiply;
use lorakiln_shaders::{Device, Tensor, layout, pointwise};

use super::algebra::{constant, linear};
use super::update::{self, Factors};
use super::{KINDS, dora};
use crate::autograd::{Affine, Base, Bindings, Form, Gradients, Limit, Pass, Slot, Storage, Var};
use crate::config::DoraAxis;

/// About the most that [`norms`] takes beside the weight itself.
pub const NORMS_WORK_BYTES: usize = 128 << 20;

/// A stage's share, from each LoRA's slots in a list of `len` numbers.
pub fn share(len: usize, slots: Vec<Vec<Option<Slot>>>) -> Base {
    Base { len, slots, change }
}

fn change(layer: Affine, pass: &Pass, x: Var, window: Option<Convolution>) -> Var {
    let dtype = layer.dtype(pass.bound);
    let loras = Vec::from_iter(pass.bound.base_loras(layer.weight));
    // A DoRA rescales all that came before it, so the whole change is formed.
    if loras.iter().any(|bound| slot(layer, *bound).structure.dora.is_some()) {
        return within(0, layer, pass, x, |pass, x| {
            factors(layer, pass.bound).join_runs(pass, |rows| {
                let formed = move |pass: &Pass| {
                    let merged = merged_rows(layer, pass.bound, rows.clone());
                    let frozen = layer.frozen(pass.bound).run(rows.clone());
                    constant(pass, pointwise::combine(1.0, &merged, -1.0, &frozen, F32))
                };
                linear(pass, x.clone(), formed, window, dtype)
            })
        });
    }
    let each = (0..loras.len()).map(|place| {
        within(place, layer, pass, x.clone(), |pass, x| {
            let factors = factors(layer, pass.bound);
            factors.kind.apply(factors, pass, x, window, dtype)
        })
    });
    each.reduce(|sum, change| pass.add(sum, change)).expect("the layer has a base LoRA")
}

/// Runs `forward`, and its backward pass, with one of the layer's base LoRAs as the adapter.
fn within(
    place: usize,
    layer: Affine,
    pass: &Pass,
    x: Var,
    forward: impl FnOnce(&Pass, Var) -> Var,
) -> Var {
    fn bindings(bound: Bindings, layer: Affine, place: usize) -> Bindings {
        bound.base_loras(layer.weight).nth(place).expect("the layer has this base LoRA")
    }
    let (x, node) = x.into_parts();
    let (out, recording) = bindings(pass.bound, layer, place)
        .record(vec![(x, node.is_some())], |pass, mut inputs| forward(pass, inputs.remove(0)));
    pass.result(out, node.is_some(), move |grad, backward| {
        let bound = bindings(backward.bound, layer, place);
        let sums = Gradients { adapters: None, weights: &mut [] };
        let gradient = recording.backward(grad, bound, sums).remove(0);
        backward.add(node, || gradient.expect("the change depends on the input"));
    })
}

/// Some rows of a layer's weight with its base LoRAs. If it is packed, they start at a multiple of 256.
pub fn merged_rows(layer: Affine, bound: Bindings, rows: Range<usize>) -> Tensor {
    let shape = [layer.form.taps(), rows.len(), layer.form.inputs()];
    let mut merged = layer.frozen(bound).run(rows.clone());
    for bound in bound.base_loras(layer.weight) {
        let factors = factors(layer, bound);
        let Slot { structure, strength, .. } = slot(layer, bound);
        let change =
            bound.run(Vec::new(), |pass, _| factors.kind.form_rows(factors, pass, rows.clone()));
        let updated = pointwise::combine(1.0, &change, 1.0, &merged.clone().reshape(&shape), F32);
        let Some(axis) = structure.dora else {
            merged = updated;
            continue;
        };
        let gains = bound.run(Vec::new(), |pass, _| factors.get(pass, dora::magnitudes(axis)));
        let scaled = match axis {
            DoraAxis::Input => multiply(&updated, &gains, F32),
            DoraAxis::Output => scale_rows(&updated, &layout::narrow(&gains, 0, rows.clone())),
        };
        merged = pointwise::combine(strength, &scaled, 1.0 - strength, &merged, F32);
    }
    merged
}

/// All of that weight, as runs of outputs with their rows.
pub fn merged_pieces(
    layer: Affine,
    bound: Bindings,
) -> impl Iterator<Item = (Range<usize>, Tensor)> {
    let runs = match bound.has_base_lora(layer.weight) {
        true => Vec::from_iter(update::runs(layer, bound)),
        false => Vec::from_iter(layer.frozen(bound).piece_ranges()),
    };
    runs.into_iter().map(move |rows| (rows.clone(), merged_rows(layer, bound, rows)))
}

/// For each input or each output of a `weight` on the CPU, its norm once each of `modules` is
/// merged into it. A module is its slot and its numbers.
pub fn norms(
    weight: (Tensor, Storage, Form),
    modules: &[(Slot, Vec<f32>)],
    axis: DoraAxis,
) -> Vec<f32> {
    let form = weight.2;
    let mut squares =
        vec![0.0; if axis == DoraAxis::Input { form.inputs() } else { form.outputs() }];
    each_merged_row(weight, modules, |_, row, values| {
        let values = values.iter().map(|value| f64::from(value * value));
        match axis {
            DoraAxis::Input => squares.iter_mut().zip(values).for_each(|(sum, x)| *sum += x),
            DoraAxis::Output => squares[row] += values.sum::<f64>(),
        }
    });
    squares.into_iter().map(|sum: f64| sum.sqrt() as f32).collect()
}

/// That merged weight itself, [taps, O, I].
pub fn merged(weight: (Tensor, Storage, Form), modules: &[(Slot, Vec<f32>)]) -> Vec<f32> {
    let form = weight.2;
    let mut merged = vec![0.0; form.count()];
    each_merged_row(weight, modules, |tap, row, values| {
        merged[(tap * form.outputs() + row) * form.inputs()..][..values.len()]
            .copy_from_slice(values)
    });
    merged
}

/// Gives `take` each of its rows, after the row's tap and its output.
fn each_merged_row(
    (weight, storage, form): (Tensor, Storage, Form),
    modules: &[(Slot, Vec<f32>)],
    mut take: impl FnMut(usize, usize, &[f32]),
) {
    let device: Device = weight.device().clone();
    let mut values = Vec::new();
    let mut slots = Vec::new();
    for (slot, numbers) in modules {
        slots.push(vec![Some(slot.offset_by(values.len()))]);
        values.extend(numbers);
    }
    let flat =
        (!modules.is_empty()).then(|| Tensor::from_values(&device, &[values.len()], F32, &values));
    let base = share(values.len(), slots);
    let bound = Bindings {
        weights: &[weight],
        storage: &[storage],
        base: flat.as_ref().map(|flat| (flat, &base)),
        limit: Limit::Chunks(NORMS_WORK_BYTES / 8),
        ..Bindings::empty(&device)
    };

    let layer = Affine { weight: 0, bias: None, form, wide: false };
    for rows in update::runs(layer, bound) {
        let merged = pointwise::convert(1.0, &merged_rows(layer, bound, rows.clone()), F32);
        for (place, values) in merged.values().chunks(form.inputs()).enumerate() {
            take(place / rows.len(), rows.start + place % rows.len(), values);
        }
    }
}

/// `weights`, [taps, rows, I], with each row multiplied by its gain.
fn scale_rows(weights: &Tensor, gains: &Tensor) -> Tensor {
    let [taps, rows, inputs] = weights.dims();
    let columns = layout::permute(weights, [1, taps, rows, inputs], [0, 1, 3, 2]);
    let scaled = multiply(&columns, &gains.clone().reshape(&[1, rows]), F32);
    layout::permute(&scaled, [1, taps, inputs, rows], [0, 1, 3, 2]).reshape(weights.shape())
}

fn slot(layer: Affine, bound: Bindings) -> Slot {
    super::lora::adapter(layer, bound).1
}

fn factors(layer: Affine, bound: Bindings) -> Factors {
    let name = slot(layer, bound).maths.name();
    let kind = KINDS.iter().find(|kind| kind.name() == name).and_then(|kind| kind.update());
    Factors { kind: kind.expect("a matrix's adapter has an update"), layer }
}
