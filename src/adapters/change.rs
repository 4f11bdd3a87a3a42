//! A module's change to its layer, ΔW, on the host, in the form that takes the fewest numbers.
//!
//! A kernel counts as a matrix with a row for each output, and each input's taps side by side.

use super::module::{AdapterSpec, Module};
use super::parameter::transpose;
use super::svd::{Dense, Matrix, Product};
use super::update::LowRank;
use super::{LORA, lora};
use crate::autograd::{Pass, Structure, Var, Weight};
use crate::config::DoraAxis;

/// The rank that is tried first, where only the share to keep is given.
const FIRST_RANK: usize = 32;

pub enum Change {
    Product(Product),
    Dense(Dense),
    Kronecker(Box<[Change; 2]>),
}

/// How far a change is cut down. With both limits, the lower rank holds.
#[derive(Clone, Copy)]
pub struct Truncation {
    pub rank: Option<usize>,
    /// The share of its Frobenius norm that is to be left.
    pub keep: Option<f64>,
}

/// What a truncation has left of a change, and all of it, as squared Frobenius norms.
#[derive(Clone, Copy, Default)]
pub struct Kept {
    pub left: f64,
    pub whole: f64,
}

impl Change {
    pub(super) fn of_low_rank(low_rank: LowRank, pass: &Pass) -> Self {
        let LowRank { factors, down, up } = low_rank;
        let down = by_rows(down(factors, pass), factors.layer.form.taps());
        let up = by_rows(up(factors, pass), 1);
        Self::Product(Product {
            left: Matrix::from_row_slice(up.rows, down.rows, &up.values),
            right: Matrix::from_vec(down.columns(), down.rows, down.values),
        })
    }

    /// The same change as a product, whose rank is at most the matrix's shorter side.
    pub fn exact(&self) -> Product {
        match self {
            Self::Product(product) if product.rank() <= self.max_rank() => product.clone(),
            Self::Product(product) => product.dense().exact(),
            Self::Dense(dense) => dense.exact(),
            Self::Kronecker(factors) => {
                let [first, second] = factors.each_ref().map(Self::exact);
                kronecker(&first, &second, &pairs(&first, &second))
            }
        }
    }

    /// Its best approximation within the limits.
    pub fn truncated(&self, limits: Truncation) -> (Product, Kept) {
        let most = limits.rank.unwrap_or(usize::MAX).min(self.max_rank());
        let is_whole = matches!(self, Self::Product(_));
        let mut rank = if limits.keep.is_none() || is_whole { most } else { most.min(FIRST_RANK) };
        loop {
            let leading = self.leading(rank);
            let spectrum = leading.spectrum();
            let whole = if is_whole { spectrum.squares.iter().sum() } else { self.squared_norm() };
            let sums = spectrum.squares.iter().take(rank).scan(0.0, |sum, square| {
                *sum += square;
                Some(whole.min(*sum))
            });
            let sums = Vec::from_iter(sums);
            let enough = |keep: f64| sums.iter().position(|sum| *sum >= keep * keep * whole);
            if let Some(last) =
                limits.keep.and_then(enough).or((rank == most).then(|| sums.len() - 1))
            {
                return (spectrum.truncated(last + 1), Kept { left: sums[last], whole });
            }
            rank = most.min(2 * rank);
        }
    }

    /// A product that has the same best approximation of this rank.
    fn leading(&self, rank: usize) -> Product {
        match self {
            Self::Product(_) => self.exact(),
            Self::Dense(dense) => dense.leading(rank),
            // Its singular values are the products of each pair of its factors'.
            Self::Kronecker(factors) => {
                let limits = Truncation { rank: Some(rank), keep: None };
                let [first, second] = factors.each_ref().map(|factor| factor.truncated(limits).0);
                let [of_first, of_second] = [&first, &second].map(|factor| {
                    Vec::from_iter(factor.right.column_iter().map(|column| column.norm()))
                });
                let value = |(a, b): &(usize, usize)| of_first[*a] * of_second[*b];
                let mut pairs = pairs(&first, &second);
                pairs.sort_by(|a, b| value(b).total_cmp(&value(a)));
                kronecker(&first, &second, &pairs[..rank.min(pairs.len())])
            }
        }
    }

    fn max_rank(&self) -> usize {
        match self {
            Self::Product(Product { left, right }) => left.nrows().min(right.nrows()),
            Self::Dense(dense) => dense.rows.min(dense.columns()),
            Self::Kronecker(factors) => factors.iter().map(Self::max_rank).product(),
        }
    }

    fn squared_norm(&self) -> f64 {
        match self {
            Self::Product(product) => product.spectrum().squares.iter().sum(),
            Self::Dense(dense) => dense.squared_norm(),
            Self::Kronecker(factors) => factors.iter().map(Self::squared_norm).product(),
        }
    }
}

impl Kept {
    /// The share of the norm that is left. All of no change is left.
    pub fn share(self) -> f64 {
        if self.whole > 0.0 { (self.left / self.whole).sqrt() } else { 1.0 }
    }
}

impl Module {
    /// About the most memory in which its change is found and cut down.
    pub fn work_bytes(&self) -> usize {
        let is_factored = self.spec.kind.name() == LORA.name();
        let whole = self.layers.iter().map(|layer| layer.form.count()).sum();
        32 * self.range().len() + 12 * if is_factored { 0 } else { whole }
    }

    /// Its change, from its own `values`, if it changes a matrix or a kernel. A DoRA's is the one
    /// that its magnitudes then rescale.
    pub fn change(&self, values: &[f32]) -> Option<Change> {
        self.with_factors(values, |factors, pass| factors.kind.change(factors, pass))
    }

    /// A LoRA's module of `layers` whose change is `product`, and its numbers. A file's modules
    /// should share one `alpha`, as diffusers misreads a UNet's where they differ.
    pub fn of_product(
        layers: Vec<Weight>,
        mut product: Product,
        alpha: f32,
        magnitudes: Option<(DoraAxis, &[f32])>,
    ) -> (Self, Vec<f32>) {
        let rank = product.rank();
        product.left *= rank as f32 / alpha;
        let Product { left, right } = product.balanced();
        let mut values = lora::DOWN.to_flat_order(layers[0].form, right.as_slice());
        values.extend(left.transpose().as_slice());
        values.extend(magnitudes.into_iter().flat_map(|(_, values)| values));
        let structure =
            Structure { dora: magnitudes.map(|(axis, _)| axis), ..Structure::default() };
        let name = layers[0].layer().into();
        let spec = AdapterSpec { name, kind: LORA, structure, rank, alpha };
        (Self::new(spec, layers, 0), values)
    }
}

/// From a value on the CPU of [taps, rows, columns].
pub(super) fn by_rows(x: Var, taps: usize) -> Dense {
    let columns = x.shape()[x.shape().len() - 1];
    let (tensor, ..) = x.into_parts();
    let values = tensor.values();
    let of_tap = values.len() / taps;
    Dense { rows: of_tap / columns, values: transpose(&values, of_tap) }
}

fn pairs(first: &Product, second: &Product) -> Vec<(usize, usize)> {
    (0..first.rank()).flat_map(|a| (0..second.rank()).map(move |b| (a, b))).collect()
}

/// The terms of a Kronecker product that come from these `pairs` of its factors' terms.
fn kronecker(first: &Product, second: &Product, pairs: &[(usize, usize)]) -> Product {
    let columns = |outer: &Matrix, inner: &Matrix| {
        let rows = inner.nrows();
        Matrix::from_fn(outer.nrows() * rows, pairs.len(), |row, column| {
            let (a, b) = pairs[column];
            outer[(row / rows, a)] * inner[(row % rows, b)]
        })
    };
    Product {
        left: columns(&first.left, &second.left),
        right: columns(&first.right, &second.right),
    }
}

#[cfg(test)]
mod tests {
    use nalgebra::DMatrix;

    use super::*;
    use crate::random;

    /// With singular values that fall by about `decay` each.
    fn product(seed: u64, [rows, columns, rank]: [usize; 3], decay: f32) -> Product {
        let normal = |rows, purpose| {
            let values = random::normal(&mut random::generator(seed, purpose, &[]), rows * rank);
            Matrix::from_vec(rows, rank, values)
        };
        let left = normal(rows, "left").map_with_location(|_, term, x| x * decay.powi(term as i32));
        Product { left, right: normal(columns, "right") }
    }

    fn whole(product: &Product) -> DMatrix<f64> {
        product.left.map(f64::from) * product.right.map(f64::from).transpose()
    }

    fn forms(seed: u64, decay: f32) -> [Change; 5] {
        let narrow = product(seed, [70, 90, 12], decay);
        let dense = |sides| Change::Dense(product(seed, sides, decay).dense());
        [
            Change::Product(Product::sum(&[
                narrow.clone(),
                Product { right: &narrow.right * 2.0, ..narrow.clone() },
            ])),
            Change::Product(product(seed, [9, 30, 20], decay)),
            dense([80, 120, 80]),
            dense([110, 60, 5]),
            Change::Kronecker([dense([4, 3, 3]), Change::Product(narrow)].into()),
        ]
    }

    #[test]
    fn each_form_is_cut_with_the_least_error_that_its_rank_allows() {
        for (seed, decay) in [(1, 1.0), (2, 0.97), (3, 0.7)] {
            for (form, change) in forms(seed, decay).iter().enumerate() {
                let exact = whole(&change.exact());
                let values = exact.singular_values();
                for rank in [1, 4, 8, 20] {
                    let (cut, kept) = change.truncated(Truncation { rank: Some(rank), keep: None });
                    let least = values.iter().skip(rank).map(|x| x * x).sum::<f64>().sqrt();
                    let error = (&exact - whole(&cut.clone().balanced())).norm();
                    let case = format!("form {form}, decay {decay}, rank {rank}");
                    assert!(cut.rank() <= rank, "{case}");
                    assert!(
                        error <= 1.002 * least + 2e-6 * exact.norm(),
                        "{case}: {error} {least}"
                    );
                    assert!(
                        (kept.share() - whole(&cut).norm() / exact.norm()).abs() < 1e-5,
                        "{case}"
                    );
                }
            }
        }
    }

    #[test]
    fn a_share_is_kept_with_the_lowest_rank_that_has_it() {
        for change in forms(4, 1.0) {
            let (cut, kept) = change.truncated(Truncation { rank: None, keep: Some(0.95) });
            let values = whole(&change.exact()).singular_values();
            let with_one_less = values.rows(0, cut.rank() - 1).norm() / values.norm();
            assert!(kept.share() >= 0.95 && with_one_less < 0.951);
        }
    }

    #[test]
    fn no_change_stays_none() {
        let zeros = Product { left: Matrix::zeros(40, 3), right: Matrix::zeros(50, 3) };
        for change in [Change::Dense(zeros.dense()), Change::Product(zeros)] {
            let (cut, kept) = change.truncated(Truncation { rank: Some(2), keep: Some(0.9) });
            assert_eq!((whole(&cut.balanced()).norm(), kept.share()), (0.0, 1.0));
        }
    }
}
