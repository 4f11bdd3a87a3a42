//! Runs each compiled variant that a piece of work needs, at a small and ragged size, against its
//! twin on the CPU. Heavy kernels are cut into several launches, as they are at real sizes.

use std::collections::BTreeSet;

use super::trial::{Fault, Trial};
use super::{Rejected, reject};
use crate::attention::{self, Attention};
use crate::matmul::{self, Convolution, Form, Sample};
use crate::norm::token::TokenNorm;
use crate::norm::{GroupNorm, Moments};
use crate::pointwise::Gate;
use crate::scaling::Pairing;
use crate::{Card, DType, Device, FastPath, Tensor, Variant, layout, pointwise, scaling};

/// A variant as one card compiles it, with the paths that it has on.
#[derive(Clone, Copy, Debug)]
enum Case {
    Matmul(Sample),
    /// With its path, and the width of that path's planes.
    Other(Variant, Option<(FastPath, usize)>),
}

/// Checks the variants that `passed` lacks, and adds them to it. A faster path with a wrong one is
/// barred, and then those of its fallback are checked. An error means that a portable one is wrong.
pub fn verify_variants(
    device: &Device,
    variants: &BTreeSet<Variant>,
    passed: &mut BTreeSet<String>,
    tick: &dyn Fn(),
) -> Result<Vec<Rejected>, Fault> {
    let mut rejected = Vec::new();
    let mut seed = 100;
    let Some(card) = device.card() else { return Ok(rejected) };
    'again: loop {
        // Of the kernels that have variants, the Burn engine runs only attention.
        let is_run = |variant: &&Variant| {
            let is_attention =
                matches!(variant, Variant::Attention { .. } | Variant::GroupedAttention { .. });
            !device.is_on_burn() || is_attention && card.uses(FastPath::TiledAttention)
        };
        for case in variants.iter().filter(is_run).map(|variant| Case::of(*variant, card)) {
            let name = case.record_name();
            if passed.contains(&name) {
                continue;
            }
            seed += 1;
            match (case.check(device, seed, tick), case.path()) {
                (Ok(()), _) => _ = passed.insert(name),
                (Err(fault), None) => return Err(fault),
                (Err(fault), Some(path)) => {
                    rejected.push(reject(device, path, fault));
                    continue 'again;
                }
            }
        }
        return Ok(rejected);
    }
}

/// The faster path that a variant takes on `card`.
pub fn path_of(variant: Variant, card: &Card) -> Option<FastPath> {
    Case::of(variant, card).path()
}

/// Whichever kernel takes the largest matmuls, on a small one.
pub(super) fn check_large_matmul(trial: &Trial) -> Result<(), Fault> {
    let card = trial.device.card().expect("only a GPU has a choice of kernels");
    let case = Case::of(Variant::Matmul(Form::plain([4096; 3], trial.dtype)), card);
    case.check(trial.device, 99, &|| ())
}

impl Case {
    fn of(variant: Variant, card: &Card) -> Self {
        match variant {
            Variant::Matmul(form) => Self::Matmul(form.sample(card)),
            Variant::Attention { dtype, head_size, .. }
            | Variant::GroupedAttention { dtype, head_size, .. } => {
                let portable = card.is_on_burn.then_some(FastPath::TiledAttention);
                let path = attention::path(card, head_size, dtype).or(portable);
                Self::Other(variant, path.and_then(|path| Some((path, card.width_of(path)?))))
            }
            _ => Self::Other(variant, None),
        }
    }

    /// What the cache's records of passed variants call it.
    fn record_name(&self) -> String {
        match self {
            Self::Matmul(sample) => format!("Product({sample:?})"),
            Self::Other(..) => format!("{self:?}"),
        }
    }

    fn path(&self) -> Option<FastPath> {
        match self {
            Self::Matmul(sample) => sample.path(),
            Self::Other(_, path) => path.map(|(path, _)| path),
        }
    }

    fn check(&self, device: &Device, seed: u64, tick: &dyn Fn()) -> Result<(), Fault> {
        let narrowest = std::cell::Cell::new(DType::F32);
        let run = |device: &Device| {
            let source = Trial::new(device, DType::F32, seed);
            let random = |shape: &[usize], dtype: DType| {
                narrowest.update(|so_far| so_far.max(dtype));
                source.random(shape, dtype).to(device)
            };
            match self {
                Self::Matmul(sample) => (sample.name(), sample.exercise(&random)),
                Self::Other(variant, _) => exercise(*variant, &random),
            }
        };
        let card = device.card().expect("only a GPU compiles variants");
        let (name, ours) = card.with_max_cubes(1, || run(device));
        let (_, plain) = run(device.host());
        let dtype = ours.iter().map(Tensor::dtype).fold(narrowest.get(), DType::max);
        let trial = Trial::new(device, dtype, seed).ticking(tick);
        ours.iter()
            .zip(&plain)
            .try_for_each(|(ours, plain)| trial.compare_values(name, ours, &plain.values()))
    }
}

/// The kernel's name, and its results from what `random` gives.
fn exercise(
    variant: Variant,
    random: &dyn Fn(&[usize], DType) -> Tensor,
) -> (&'static str, Vec<Tensor>) {
    // Rows whose widest vectors have this many lanes.
    let shape = |lanes: usize| [2, 23, 13 * lanes];
    let rows = |lanes: usize, dtype: DType| random(&shape(lanes), dtype);
    match variant {
        Variant::Matmul(_) => unreachable!("a product has a sample"),
        Variant::Attention { dtype, head_size, causal, biased, backward }
        | Variant::GroupedAttention { dtype, head_size, causal, biased, backward } => {
            // Both sides have whole tiles and a ragged one.
            let key_heads = if head_size > 64 { 1 } else { 2 };
            let is_grouped = matches!(variant, Variant::GroupedAttention { .. });
            let heads = if is_grouped { 2 * key_heads } else { key_heads };
            let queries = 139;
            let keys = 75;
            let [q, grad] = [(); 2].map(|()| random(&[1, queries, heads * head_size], dtype));
            let [k, v] = [(); 2].map(|()| random(&[1, keys, key_heads * head_size], dtype));
            let bias = biased.then(|| random(&[1, heads, queries, keys], DType::F32));
            let attention = Attention { q, k, v, heads, causal, bias };
            let output = attention.forward();
            let gradients = backward.then(|| attention.backward(&output, &grad));
            let k = with_a_late_peak(&attention.k, head_size);
            let results = [output.out, Attention { k, ..attention }.forward().out];
            ("attention", gradients.into_iter().flatten().chain(results).collect())
        }
        Variant::Unfold(dtype) => {
            let shape @ Convolution { output: [height, width], .. } = super::CONVOLUTION;
            ("unfolding", vec![matmul::unfold(&random(&[2, height, width, 6], dtype), shape)])
        }
        Variant::Combine { types: [x, y, out], lanes } => {
            let x = rows(lanes, x);
            let each = random(&[2, 13 * lanes], y);
            let sum = |y| pointwise::combine_and_offset([0.5, -3.0, 1.0], [&x, &y], out);
            ("a weighted sum", [rows(lanes, y), each].map(sum).into())
        }
        Variant::Multiply { types: [x, y, out], lanes } => {
            let x = rows(lanes, x);
            let each = random(&[2, 13 * lanes], y);
            ("a gate", [rows(lanes, y), each].map(|y| scaling::multiply(&x, &y, out)).into())
        }
        Variant::SumRows { dtype, weights } => {
            let weights = weights.map(|dtype| rows(1, dtype));
            ("a sum of rows", vec![scaling::sum_rows(&rows(1, dtype), weights.as_ref(), 2)])
        }
        Variant::Activate { activation, dtype, lanes, backward } => {
            let grad = backward.then(|| rows(lanes, dtype));
            (
                "an activation",
                vec![pointwise::activate(activation, &rows(lanes, dtype), grad.as_ref())],
            )
        }
        Variant::Geglu { dtype, lanes, backward } => {
            let grad = backward.then(|| rows(lanes, dtype));
            ("GEGLU", vec![pointwise::geglu(&rows(2 * lanes, dtype), grad.as_ref())])
        }
        Variant::Swiglu { dtype, lanes, backward } => {
            let grad = backward.then(|| rows(lanes, dtype));
            ("SwiGLU", vec![pointwise::swiglu(&rows(2 * lanes, dtype), grad.as_ref())])
        }
        Variant::Gate { activation, dtype, lanes, backward } => {
            let [gates, values, grad] = [(); 3].map(|()| rows(lanes, dtype));
            let gate = Gate { activation, gates, values, factor: 0.75 };
            let results = if backward { gate.backward(&grad).into() } else { vec![gate.forward()] };
            ("an activated gate", results)
        }
        Variant::RotateHalves { dtype, lanes } => {
            let x = rows(6 * lanes, dtype);
            let cos_sin = random(&[23, 6 * lanes], DType::F32);
            ("rotation", vec![scaling::rotate(&x, &cos_sin, Pairing::Halves, true)])
        }
        Variant::Rotate { dtype, lanes } => {
            let x = rows(3 * lanes, dtype);
            let cos_sin = random(&[23, 3 * lanes], DType::F32);
            ("rotation", vec![scaling::apply_rope(&x, &cos_sin, true)])
        }
        Variant::Copy { dtype, lanes } => {
            ("cutting", vec![layout::narrow(&rows(lanes, dtype), 2, lanes..8 * lanes)])
        }
        Variant::Gather(dtype) => {
            let x = rows(3, dtype);
            let permuted = layout::permute(&x, [2, 23, 13, 3], [2, 0, 3, 1]);
            ("permuting", vec![permuted, layout::repeat_rows(&x, 2, 3)])
        }
        Variant::GroupNorm { dtype, lanes, backward } => {
            let [x, grad] = [(); 2].map(|()| random(&[2, 700, 6 * lanes], dtype));
            let [weight, bias] = [(); 2].map(|()| random(&[6 * lanes], DType::F32));
            let norm = GroupNorm { groups: 2, epsilon: 1e-2, weight, bias, silu: true };
            let moments = Moments::of(&x, 2);
            let result = if backward {
                norm.input_gradient(&x, &moments, &grad)
            } else {
                norm.apply(&x, &moments)
            };
            ("group norm", vec![result])
        }
        Variant::TokenNorm { types: [dtype, weights, result], lanes, backward } => {
            let [weight, bias] = [(); 2].map(|()| Some(random(&[2, 13 * lanes], weights)));
            let norm = TokenNorm { epsilon: 1e-2, centred: true, weight, bias, offset: 1.0 };
            let x = rows(lanes, dtype);
            let result = match backward {
                true => norm.input_gradient(&x, &rows(lanes, result), Some(&rows(lanes, dtype))),
                false => norm.apply(&x, result),
            };
            ("token norm", vec![result])
        }
    }
}

/// Keys like `keys`, of which the last scores about 12 with a random query and the others 0. Most
/// rows must then rescale what they have summed, which random keys never ask of them.
fn with_a_late_peak(keys: &Tensor, head_size: usize) -> Tensor {
    let mut values = vec![0.0; keys.count()];
    values[keys.count() - keys.shape()[2]..].fill(48.0 / (head_size as f32).sqrt());
    Tensor::from_values(keys.device(), keys.shape(), keys.dtype(), &values)
}
