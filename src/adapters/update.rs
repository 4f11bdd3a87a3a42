//! An adapter's change to its layer's weight, ΔW, and the ways to use it without keeping it.
//!
//! O is the layer's outputs, I its inputs, and R the rank of a product.

use std::ops::Range;

use lorakiln_shaders::DType::{self, F32};
use lorakiln_shaders::layout;
use lorakiln_shaders::matmul::Convolution;

use super::Adapter;
use super::algebra::{self, column_dots, linear, product, recomputed, sides, swap, transposed};
use super::change::{Change, by_rows};
use super::parameter::{LayerSize, Parameter, Side};
use super::svd::Dense;
use crate::autograd::{Affine, Bindings, Limit, Pass, Slot, Storage, Var};

/// The most values of ΔW that are formed at once.
const MAX_FORMED_VALUES: usize = 1 << 22;
/// Runs of fewer values would save little memory, and cost many launches.
const MIN_FORMED_VALUES: usize = 1 << 16;
/// About so many tensors of a run's size are alive while it is differentiated.
const COPIES: usize = 4;

/// How a kind of adapter makes ΔW of its parameters, with its scale.
pub trait Update: Adapter {
    /// ΔW applied to `x`, as `dtype`.
    fn apply(
        &self,
        factors: Factors,
        pass: &Pass,
        x: Var,
        window: Option<Convolution>,
        dtype: DType,
    ) -> Var;

    /// Some rows of ΔW, [taps, rows, I].
    fn form_rows(&self, factors: Factors, pass: &Pass, rows: Range<usize>) -> Var;

    /// ΔW as a product, if its norms cost less that way than by forming it.
    fn as_low_rank(&self, factors: Factors, pass: &Pass) -> Option<LowRank>;

    /// ΔW, on the CPU.
    fn change(&self, factors: Factors, pass: &Pass) -> Change {
        match self.as_low_rank(factors, pass) {
            Some(low_rank) => Change::of_low_rank(low_rank, pass),
            None => factors.formed(pass),
        }
    }

    /// The squared Frobenius norm of ΔW, on the CPU.
    fn squared_norm(&self, factors: Factors, pass: &Pass) -> f32 {
        match self.as_low_rank(factors, pass) {
            Some(low_rank) => {
                let up = (low_rank.up)(factors, pass);
                let of_up = product(pass, transposed(pass, up.clone()), up);
                dot(pass, of_up, low_rank.gram_of_down(pass))
            }
            None => {
                let formed = factors.runs(pass).map(|rows| self.form_rows(factors, pass, rows));
                formed.map(|rows| dot(pass, rows.clone(), rows)).sum()
            }
        }
    }
}

/// The sum of the products of two values on the CPU.
pub fn dot(pass: &Pass, x: Var, y: Var) -> f32 {
    column_dots(pass, x, y).into_parts().0.values().iter().sum()
}

/// The runs of outputs in which ΔW is formed. A packed weight is unpacked from every 256th row.
pub fn runs(layer: Affine, bound: Bindings) -> impl Iterator<Item = Range<usize>> + use<> {
    let form = layer.form;
    let values = match bound.limit {
        Limit::Chunks(bytes) => {
            (bytes / (COPIES * F32.size())).clamp(MIN_FORMED_VALUES, MAX_FORMED_VALUES)
        }
        _ => MAX_FORMED_VALUES,
    };
    let least = bound.storage.get(layer.weight).unwrap_or(&Storage::Plain(F32)).row_multiple();
    let step = (values / (form.taps() * form.inputs() * least)).max(1) * least;
    (0..form.outputs()).step_by(step).map(move |first| first..form.outputs().min(first + step))
}

/// Gives an adapted layer's parameters to whichever pass asks.
#[derive(Clone, Copy)]
pub struct Factors {
    pub kind: &'static dyn Update,
    pub layer: Affine,
}

impl Factors {
    pub fn slot(self, pass: &Pass) -> Slot {
        super::lora::adapter(self.layer, pass.bound).1
    }

    /// The sizes of the module, which may have more outputs than this layer.
    pub fn size(self, pass: &Pass) -> LayerSize {
        let Slot { rank, structure, outputs, .. } = self.slot(pass);
        LayerSize { inputs: self.layer.form.inputs(), outputs, rank, structure }
    }

    /// A copy of a parameter: a matrix, or for one with a kernel's taps [taps, rows, columns].
    pub fn get(self, pass: &Pass, parameter: &'static Parameter) -> Var {
        let weight = self.layer.weight;
        let form = self.layer.form;
        let mut size = self.size(pass);
        if parameter.side == Side::Output {
            size.outputs = form.outputs();
        }
        let parameters = super::parameters(self.kind, size.structure);
        let place = parameters.iter().position(|known| *known == parameter);
        let place = place.expect("its module has this parameter");

        let shape = parameter.flat_shape(form, size);
        let (flat, slot) = super::lora::adapter(self.layer, pass.bound);
        let start = slot.starts[place];
        let values = layout::narrow(flat, 0, start..start + shape.iter().product::<usize>());
        pass.result(values.reshape(&shape), !pass.bound.freezes_adapters, move |grad, backward| {
            let (_, slot) = backward.bound.adapter(weight).expect("the layer is still adapted");
            backward.sums.add_to_adapters(slot.starts[place], 1.0, &grad);
        })
    }

    /// [taps, R, I], from a parameter whose file has each input's taps in a row, [R, I × taps].
    pub fn get_by_tap(self, pass: &Pass, parameter: &'static Parameter) -> Var {
        let taps = self.layer.form.taps();
        let flat = self.get(pass, parameter);
        let [rank, width] = sides(&flat);
        swap(pass, flat, [1, rank * width / taps, taps, 1], &[taps, rank, width / taps])
    }

    pub fn runs(self, pass: &Pass) -> impl Iterator<Item = Range<usize>> + use<> {
        runs(self.layer, pass.bound)
    }

    /// All of ΔW, on the CPU.
    pub fn formed(self, pass: &Pass) -> Change {
        let form = self.layer.form;
        let run = |rows| by_rows(self.kind.form_rows(self, pass, rows), form.taps()).values;
        Change::Dense(Dense {
            rows: form.outputs(),
            values: self.runs(pass).flat_map(run).collect(),
        })
    }

    /// The results for each run of outputs, side by side.
    pub fn join_runs(self, pass: &Pass, of_run: impl Fn(Range<usize>) -> Var) -> Var {
        let mut parts = Vec::from_iter(self.runs(pass).map(of_run));
        let last = parts[0].shape().len() - 1;
        if parts.len() == 1 { parts.remove(0) } else { pass.chain(parts, last) }
    }

    /// ΔW applied to `x` by forming it, a run of rows at a time.
    pub fn apply_formed(
        self,
        pass: &Pass,
        x: Var,
        window: Option<Convolution>,
        dtype: DType,
    ) -> Var {
        self.join_runs(pass, |rows| {
            let formed = move |pass: &Pass| self.kind.form_rows(self, pass, rows.clone());
            linear(pass, x.clone(), formed, window, dtype)
        })
    }

    /// `of_run` of each run of outputs, with nothing of it kept for the backward pass.
    pub fn recomputed_run(
        self,
        pass: &Pass,
        rows: Range<usize>,
        of_run: fn(Self, &Pass, Range<usize>) -> Var,
    ) -> Var {
        recomputed(pass, move |pass: &Pass| of_run(self, pass, rows.clone()))
    }
}

/// A matrix or a kernel as the product of `up`, [O, R], and `down`, [taps, R, I].
#[derive(Clone, Copy)]
pub struct LowRank {
    pub factors: Factors,
    pub down: fn(Factors, &Pass) -> Var,
    pub up: fn(Factors, &Pass) -> Var,
}

impl LowRank {
    pub fn apply(self, pass: &Pass, x: Var, window: Option<Convolution>, dtype: DType) -> Var {
        let Self { factors, down, up } = self;
        // With no gradient to take from them, hidden values need only f32's range.
        let is_narrow = pass.bound.freezes_adapters && dtype == DType::BF16;
        let within = if is_narrow { dtype } else { F32 };
        let hidden = linear(pass, x, move |pass: &Pass| down(factors, pass), window, within);
        linear(pass, hidden, move |pass: &Pass| up(factors, pass), None, dtype)
    }

    /// [taps, rows, I]
    pub fn form_rows(self, pass: &Pass, rows: Range<usize>) -> Var {
        let taps = self.factors.layer.form.taps();
        let up = pass.narrow((self.up)(self.factors, pass), 0, rows.clone());
        let formed = product(pass, up, self.down_by_rank(pass));
        let inputs = sides(&formed)[1] / taps;
        swap(pass, formed, [1, rows.len(), taps, inputs], &[taps, rows.len(), inputs])
    }

    /// [R, taps × I]
    pub fn down_by_rank(self, pass: &Pass) -> Var {
        let taps = self.factors.layer.form.taps();
        let down = (self.down)(self.factors, pass);
        let [rows, inputs] = sides(&down);
        swap(pass, down, [1, taps, rows / taps, inputs], &[rows / taps, taps * inputs])
    }

    /// down · downᵀ, [R, R]
    pub fn gram_of_down(self, pass: &Pass) -> Var {
        let down = self.down_by_rank(pass);
        product(pass, down.clone(), transposed(pass, down))
    }
}

/// The down matrix of a Tucker form, [taps, R, I], from its core, [taps, R, R], and `b`, [R, I].
pub fn through_core(factors: Factors, pass: &Pass, [core, b]: [&'static Parameter; 2]) -> Var {
    algebra::product(pass, factors.get(pass, core), factors.get(pass, b))
}
