//! LoKr (Yeh et al., 2024): ΔW is the Kronecker product of w1, [a, c], and w2, [b, d], either of
//! which may be a low-rank product. With a token's input as X, [c, d], its change is w1 · X · w2ᵀ.

use std::ops::Range;

use lorakiln_shaders::DType;
use lorakiln_shaders::matmul::Convolution;

use super::adapted::Adapted;
use super::algebra::{linear, pairs_of_rows, product, repeat_rows, sides, swap, transposed};
use super::change::{Change, by_rows};
use super::parameter::{LayerSize, Parameter, Side, Start, Taps};
use super::update::{Factors, LowRank, Update, dot, through_core};
use super::{Adapter, Shapes};
use crate::autograd::{AdapterMaths, Affine, Kronecker, Pass, Structure, Var};
use crate::config::AdapterOptions;

static W1: Parameter = Parameter {
    name: "first matrix",
    side: Side::Inner,
    endings: &[".lokr_w1"],
    matrix: |size| size.structure.kronecker.first,
    taps: Taps::None,
    start: Start::Uniform,
};

static W1_A: Parameter = Parameter {
    name: "first matrix's left factor",
    endings: &[".lokr_w1_a"],
    matrix: |size| [size.structure.kronecker.first[0], size.rank],
    ..W1
};

static W1_B: Parameter = Parameter {
    name: "first matrix's right factor",
    endings: &[".lokr_w1_b"],
    matrix: |size| [size.rank, size.structure.kronecker.first[1]],
    ..W1
};

static W2: Parameter = Parameter {
    name: "second matrix",
    side: Side::Input,
    endings: &[".lokr_w2"],
    matrix: second_sides,
    taps: Taps::Kernel,
    start: Start::Zero,
};

static W2_A: Parameter = Parameter {
    name: "second matrix's left factor",
    endings: &[".lokr_w2_a"],
    matrix: |size| [second_sides(size)[0], size.rank],
    ..W1
};

static W2_B: Parameter = Parameter {
    name: "second matrix's right factor",
    endings: &[".lokr_w2_b"],
    matrix: |size| [size.rank, second_sides(size)[1]],
    taps: Taps::Flattened,
    ..W2
};

static CORE: Parameter = Parameter {
    name: "second matrix's core",
    endings: &[".lokr_t2"],
    matrix: |size| [size.rank; 2],
    taps: Taps::Kernel,
    ..W1
};

static TUCKER_A: Parameter =
    Parameter { matrix: |size| [size.rank, second_sides(size)[0]], ..W2_A };
static TUCKER_B: Parameter = Parameter { taps: Taps::None, ..W2_B };

/// [b, d]
fn second_sides(size: LayerSize) -> [usize; 2] {
    let [a, c] = size.structure.kronecker.first;
    [size.outputs / a, size.inputs / c]
}

/// LyCORIS's two parts of `size`, the smaller first.
fn split(size: usize, factor: Option<usize>) -> [usize; 2] {
    let divides = |part: &usize| size.is_multiple_of(*part);
    let most = size.isqrt().min(factor.unwrap_or(size));
    let part = factor.filter(divides).or((1..=most).rfind(divides)).unwrap_or(1);
    [part.min(size / part), part.max(size / part)]
}

pub struct Lokr;

impl Adapter for Lokr {
    fn all_parameters(&self) -> Vec<&'static Parameter> {
        vec![&W1, &W1_A, &W1_B, &W2, &W2_A, &W2_B, &CORE]
    }

    fn parameters(&self, structure: Structure) -> Vec<&'static Parameter> {
        let [first, second] = structure.kronecker.is_product;
        let first: &[_] = if first { &[&W1_A, &W1_B] } else { &[&W1] };
        let second: &[_] = match (second, structure.tucker) {
            (false, _) => &[&W2],
            (true, false) => &[&W2_A, &W2_B],
            (true, true) => &[&TUCKER_A, &TUCKER_B, &CORE],
        };
        [first, second].concat()
    }

    fn structure(&self, size: LayerSize, options: &AdapterOptions) -> Structure {
        let options = &options.lokr;
        let [mut a, mut b] = split(size.outputs, options.factor);
        let [c, d] = split(size.inputs, options.factor);
        if options.unbalanced_factorization {
            (a, b) = (b, a);
        }
        let is_product = |longest: usize| !options.full_matrix && 2 * size.rank < longest;
        let is_product = [options.decompose_both && is_product(a.max(c)), is_product(b.max(d))];
        Structure {
            kronecker: Kronecker { first: [a, c], is_product },
            tucker: size.structure.tucker && is_product[1],
            ..size.structure
        }
    }

    fn recognize(&self, shapes: Shapes) -> Option<(usize, Structure)> {
        let side = |parameter, axis: usize| shapes(parameter)?.get(axis).copied();
        let first = [side(&W1, 0).or(side(&W1_A, 0))?, side(&W1, 1).or(side(&W1_B, 1))?];
        let is_product = [shapes(&W1).is_none(), shapes(&W2).is_none()];
        let rank = side(&W2_B, 0).or(side(&W1_B, 0)).unwrap_or(1);
        let structure = Structure {
            kronecker: Kronecker { first, is_product },
            tucker: shapes(&CORE).is_some(),
            ..Structure::default()
        };
        (!first.contains(&0)).then_some((rank, structure))
    }

    fn fits(&self, size: LayerSize) -> bool {
        let [a, c] = size.structure.kronecker.first;
        a > 0 && c > 0 && size.outputs.is_multiple_of(a) && size.inputs.is_multiple_of(c)
    }

    fn has_rank(&self, structure: Structure) -> bool {
        structure.kronecker.is_product.contains(&true)
    }

    fn splits(&self) -> bool {
        false
    }

    fn lycoris_name(&self) -> &'static str {
        "lokr"
    }

    fn update(&self) -> Option<&'static dyn Update> {
        Some(&Self)
    }
}

impl AdapterMaths for Lokr {
    fn name(&self) -> &'static str {
        "LoKr"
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

impl Update for Lokr {
    /// w1 comes first, so that a layer which is one of several fused ones pays only for its rows.
    fn apply(
        &self,
        factors: Factors,
        pass: &Pass,
        x: Var,
        window: Option<Convolution>,
        dtype: DType,
    ) -> Var {
        let outputs = factors.layer.form.outputs();
        let Blocks { of_first, within, sides: [b, d] } = Blocks::of(factors, pass, 0..outputs);
        let a = of_first.len();
        let shape = x.shape().to_vec();
        let [tokens, inputs] = sides(&x);
        let c = inputs / d;

        let columns = swap(pass, x, [tokens, c, d, 1], &[tokens * d, c]);
        let rows_of_first = move |pass: &Pass| first(factors, pass, of_first.clone());
        let mixed = linear(pass, columns, rows_of_first, None, pass.bound.dtype); // [tokens × d, a]

        let Some(Convolution { input: [height, width], output, .. }) = window else {
            let mixed = swap(pass, mixed, [tokens, d, a, 1], &[tokens * a, d]);
            let change = apply_second(factors, pass, mixed, None, dtype);
            let last = shape.len() - 1;
            let change = pass.reshape(change, &[&shape[..last], &[a * b]].concat());
            return if a * b == outputs { change } else { pass.narrow(change, last, within) };
        };
        // Each of w1's rows gives a picture of its own.
        let batch = shape[0];
        let dims = [batch, height * width * d, a, 1];
        let pictures = swap(pass, mixed, dims, &[batch * a, height, width, d]);
        let change = apply_second(factors, pass, pictures, window, dtype);
        let dims = [batch, a, output[0] * output[1], b];
        swap(pass, change, dims, &[batch, output[0], output[1], outputs])
    }

    fn form_rows(&self, factors: Factors, pass: &Pass, rows: Range<usize>) -> Var {
        let form = factors.layer.form;
        let taps = form.taps();
        let Blocks { of_first, within, sides: [b, d] } = Blocks::of(factors, pass, rows.clone());
        // For each row of ΔW, a column with the row of w1 or of w2 that it is made of.
        let by_row = |matrix: Var, times: usize, each: usize| {
            transposed(pass, pass.narrow(repeat_rows(pass, matrix, times, each), 0, within.clone()))
        };
        let second = swap(pass, second(factors, pass), [1, taps, b, d], &[b, taps * d]);
        let second = by_row(second, of_first.len(), 1);
        let first = by_row(first(factors, pass, of_first), 1, b);
        let dims = [form.inputs() / d, taps, d, rows.len()];
        let shape = [taps, rows.len(), form.inputs()];
        pass.permute(pairs_of_rows(pass, first, second), dims, [1, 3, 0, 2], &shape)
    }

    fn as_low_rank(&self, _: Factors, _: &Pass) -> Option<LowRank> {
        None
    }

    fn change(&self, factors: Factors, pass: &Pass) -> Change {
        let [a, _] = factors.slot(pass).structure.kronecker.first;
        let second = match second_as_product(factors, pass) {
            Some(product) => Change::of_low_rank(product, pass),
            None => Change::Dense(by_rows(factors.get(pass, &W2), factors.layer.form.taps())),
        };
        Change::Kronecker([Change::Dense(by_rows(first(factors, pass, 0..a), 1)), second].into())
    }

    fn squared_norm(&self, factors: Factors, pass: &Pass) -> f32 {
        let [a, _] = factors.slot(pass).structure.kronecker.first;
        let both = [first(factors, pass, 0..a), second(factors, pass)];
        both.into_iter().map(|matrix| dot(pass, matrix.clone(), matrix)).product()
    }
}

/// Where some of a layer's outputs lie in the product, which has b rows for each row of w1.
struct Blocks {
    /// The rows of w1 that they are made of.
    of_first: Range<usize>,
    /// Their place among all that those make.
    within: Range<usize>,
    /// w2's.
    sides: [usize; 2],
}

impl Blocks {
    fn of(factors: Factors, pass: &Pass, rows: Range<usize>) -> Self {
        let sides @ [b, _] = second_sides(factors.size(pass));
        let start = factors.slot(pass).first_output + rows.start;
        let of_first = start / b..(start + rows.len()).div_ceil(b);
        Self { of_first, within: start % b..start % b + rows.len(), sides }
    }
}

/// Some rows of w1, with the scale.
fn first(factors: Factors, pass: &Pass, rows: Range<usize>) -> Var {
    let slot = factors.slot(pass);
    let mut matrix = match slot.structure.kronecker.is_product {
        [true, _] => product(pass, factors.get(pass, &W1_A), factors.get(pass, &W1_B)),
        [false, _] => factors.get(pass, &W1),
    };
    if rows.len() < matrix.shape()[0] {
        matrix = pass.narrow(matrix, 0, rows);
    }
    pass.scale(slot.scale, matrix)
}

/// w2, [taps, b, d].
fn second(factors: Factors, pass: &Pass) -> Var {
    match second_as_product(factors, pass) {
        Some(product) => product.form_rows(pass, 0..second_sides(factors.size(pass))[0]),
        None => factors.get(pass, &W2),
    }
}

fn apply_second(
    factors: Factors,
    pass: &Pass,
    x: Var,
    window: Option<Convolution>,
    dtype: DType,
) -> Var {
    match second_as_product(factors, pass) {
        Some(product) => product.apply(pass, x, window, dtype),
        None => linear(pass, x, move |pass: &Pass| factors.get(pass, &W2), window, dtype),
    }
}

fn second_as_product(factors: Factors, pass: &Pass) -> Option<LowRank> {
    let structure = factors.slot(pass).structure;
    structure.kronecker.is_product[1].then_some(match structure.tucker {
        true => LowRank {
            factors,
            down: |factors, pass| through_core(factors, pass, [&CORE, &TUCKER_B]),
            up: |factors, pass| transposed(pass, factors.get(pass, &TUCKER_A)),
        },
        false => LowRank {
            factors,
            down: |factors, pass| factors.get_by_tap(pass, &W2_B),
            up: |factors, pass| factors.get(pass, &W2_A),
        },
    })
}

#[cfg(test)]
mod tests {
    use super::split;

    #[test]
    fn a_size_splits_as_in_lycoris() {
        let cases = [
            (3072, None, [48, 64]),
            (3072, Some(8), [8, 384]),
            (3072, Some(7), [6, 512]),
            (128, Some(64), [2, 64]),
            (250, Some(16), [10, 25]),
            (127, None, [1, 127]),
            (4, Some(8), [2, 2]),
        ];
        for (size, factor, parts) in cases {
            assert_eq!(split(size, factor), parts, "{size} by {factor:?}");
        }
    }
}
