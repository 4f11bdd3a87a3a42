//! LoHa (Yeh et al., 2024): ΔW is the element-wise product of two low-rank products of rank r.
//!
//! That equals one product of rank r², whose factors are the products of each pair of theirs. A
//! layer takes that way or forms ΔW for a moment, whichever is less arithmetic.

use std::ops::Range;

use lorakiln_shaders::DType;
use lorakiln_shaders::matmul::Convolution;

use super::adapted::Adapted;
use super::algebra::{pairs_of_rows, sides, swap, transposed};
use super::change::Change;
use super::parameter::{Parameter, Side, Start, Taps};
use super::update::{Factors, LowRank, Update, through_core};
use super::{Adapter, Shapes};
use crate::autograd::{AdapterMaths, Affine, Pass, Structure, Var};

/// Forming a value of ΔW, and its gradient, costs about this many multiply-adds for each rank.
const FORMING: usize = 8;
/// Up to this r², a product with the frozen weight costs less than the passes over a formed ΔW.
const MAX_RANK_FOR_NORMS: usize = 64;

static A1: Parameter = Parameter {
    name: "first product's left factor",
    side: Side::Output,
    endings: &[".hada_w1_a"],
    matrix: |size| [size.outputs, size.rank],
    taps: Taps::None,
    start: Start::Normal(0.1),
};

static B1: Parameter = Parameter {
    name: "first product's right factor",
    side: Side::Input,
    endings: &[".hada_w1_b"],
    matrix: |size| [size.rank, size.inputs],
    taps: Taps::Flattened,
    start: Start::Normal(1.0),
};

static CORE1: Parameter = Parameter {
    name: "first product's core",
    side: Side::Inner,
    endings: &[".hada_t1"],
    matrix: |size| [size.rank; 2],
    taps: Taps::Kernel,
    start: Start::Normal(0.1),
};

static A2: Parameter = Parameter {
    name: "second product's left factor",
    endings: &[".hada_w2_a"],
    start: Start::Zero,
    ..A1
};

static B2: Parameter =
    Parameter { name: "second product's right factor", endings: &[".hada_w2_b"], ..B1 };
static CORE2: Parameter =
    Parameter { name: "second product's core", endings: &[".hada_t2"], ..CORE1 };

static PLAIN: [[&Parameter; 2]; 2] = [[&A1, &B1], [&A2, &B2]];
static TUCKER: [[Parameter; 3]; 2] = [tucker([A1, B1, CORE1]), tucker([A2, B2, CORE2])];

const fn tucker([a, b, core]: [Parameter; 3]) -> [Parameter; 3] {
    let a = Parameter { side: Side::Inner, matrix: |size| [size.rank, size.outputs], ..a };
    [a, Parameter { taps: Taps::None, ..b }, core]
}

pub struct Loha;

impl Adapter for Loha {
    fn all_parameters(&self) -> Vec<&'static Parameter> {
        vec![&A1, &B1, &CORE1, &A2, &B2, &CORE2]
    }

    fn parameters(&self, structure: Structure) -> Vec<&'static Parameter> {
        if structure.tucker { TUCKER.iter().flatten().collect() } else { PLAIN.concat() }
    }

    fn recognize(&self, shapes: Shapes) -> Option<(usize, Structure)> {
        let rank = shapes(&B1).or(shapes(&B2))?.first()?;
        let tucker = shapes(&CORE1).or(shapes(&CORE2)).is_some();
        Some((*rank, Structure { tucker, ..Structure::default() }))
    }

    fn lycoris_name(&self) -> &'static str {
        "loha"
    }

    fn update(&self) -> Option<&'static dyn Update> {
        Some(&Self)
    }
}

impl AdapterMaths for Loha {
    fn name(&self) -> &'static str {
        "LoHa"
    }

    fn forward(
        &self,
        layers: &[Affine],
        pass: &Pass,
        x: Var,
        window: Option<Convolution>,
        residual: Option<Var>,
    ) -> Vec<Var> {
        let factors = Factors { kind: &Self, layer: layers[0] };
        vec![Adapted { factors, window, branch: None }.forward(pass, x, residual)]
    }
}

impl Update for Loha {
    fn apply(
        &self,
        factors: Factors,
        pass: &Pass,
        x: Var,
        window: Option<Convolution>,
        dtype: DType,
    ) -> Var {
        let rank = factors.slot(pass).rank;
        // Each way has one product in the forward pass and two in the backward pass.
        let products = 3 * sides(&x)[0];
        let [of_pairs, of_formed] = sizes(factors, rank);
        if of_pairs * (products + FORMING) < of_formed * (products + FORMING * rank) {
            pairs(factors).apply(pass, x, window, dtype)
        } else {
            factors.apply_formed(pass, x, window, dtype)
        }
    }

    fn form_rows(&self, factors: Factors, pass: &Pass, rows: Range<usize>) -> Var {
        let first = half::<0>(factors).form_rows(pass, rows.clone());
        pass.multiply(first, half::<1>(factors).form_rows(pass, rows))
    }

    fn as_low_rank(&self, factors: Factors, pass: &Pass) -> Option<LowRank> {
        let rank = factors.slot(pass).rank;
        let [of_pairs, of_formed] = sizes(factors, rank);
        (rank * rank <= MAX_RANK_FOR_NORMS && of_pairs < of_formed).then(|| pairs(factors))
    }

    fn change(&self, factors: Factors, pass: &Pass) -> Change {
        match sizes(factors, factors.slot(pass).rank) {
            [of_pairs, of_formed] if of_pairs < of_formed => {
                Change::of_low_rank(pairs(factors), pass)
            }
            _ => factors.formed(pass),
        }
    }
}

/// The numbers in the product of rank r², and in ΔW.
fn sizes(factors: Factors, rank: usize) -> [usize; 2] {
    let form = factors.layer.form;
    [rank * rank * (form.outputs() + form.taps() * form.inputs()), form.count()]
}

/// One of the two products. The first has the scale.
fn half<const WHICH: usize>(factors: Factors) -> LowRank {
    LowRank {
        factors,
        down: |factors, pass| {
            let [_, b, core] = &TUCKER[WHICH];
            match factors.slot(pass).structure.tucker {
                true => through_core(factors, pass, [core, b]),
                false => factors.get_by_tap(pass, PLAIN[WHICH][1]),
            }
        },
        up: |factors, pass| {
            let slot = factors.slot(pass);
            let up = match slot.structure.tucker {
                true => transposed(pass, factors.get(pass, &TUCKER[WHICH][0])),
                false => factors.get(pass, PLAIN[WHICH][0]),
            };
            if WHICH == 0 { pass.scale(slot.scale, up) } else { up }
        },
    }
}

/// The product of rank r².
fn pairs(factors: Factors) -> LowRank {
    LowRank {
        factors,
        down: |factors, pass| {
            let form = factors.layer.form;
            let halves = [half::<0>(factors), half::<1>(factors)];
            let [first, second] = halves.map(|half| half.down_by_rank(pass));
            let down = pairs_of_rows(pass, first, second);
            let [rank, _] = sides(&down);
            let [taps, inputs] = [form.taps(), form.inputs()];
            swap(pass, down, [1, rank, taps, inputs], &[taps, rank, inputs])
        },
        up: |factors, pass| {
            let halves = [half::<0>(factors), half::<1>(factors)];
            let [first, second] = halves.map(|half| transposed(pass, (half.up)(factors, pass)));
            transposed(pass, pairs_of_rows(pass, first, second))
        },
    }
}
