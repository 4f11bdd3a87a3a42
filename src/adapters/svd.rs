//! The best approximation of a matrix at a lower rank, by its singular values.
//!
//! O is the matrix's rows, K its columns, and R a rank. Whatever is R × R is computed in f64.

use std::ops::Range;

use nalgebra::{DMatrix, DMatrixView, Dyn};
use rayon::prelude::*;

use crate::random;

pub type Matrix = DMatrix<f32>;
type View<'a> = DMatrixView<'a, f32, Dyn, Dyn>;

/// Added to a Gram matrix's diagonal, as a share of it, so that dependent columns do no harm.
const RIDGE: f64 = 1e-11;
/// The iteration ends once a round takes less than this share off the squared error.
const TOLERANCE: f64 = 1e-3;
const MAX_ROUNDS: usize = 40;
/// The rows of a product that one task computes.
const BLOCK: usize = 1024;

/// `left`, [O, R], times the transpose of `right`, [K, R].
#[derive(Clone)]
pub struct Product {
    pub left: Matrix,
    pub right: Matrix,
}

/// A matrix with all its numbers, row by row.
pub struct Dense {
    pub rows: usize,
    pub values: Vec<f32>,
}

/// The singular values of a [`Product`], and what gives its best approximations.
pub struct Spectrum<'a> {
    product: &'a Product,
    /// The squared singular values, the largest first.
    pub squares: Vec<f64>,
    /// The left factor times each column is a left singular vector, times its value.
    directions: DMatrix<f64>,
    gram_of_left: DMatrix<f64>,
}

impl Product {
    pub fn rank(&self) -> usize {
        self.left.ncols()
    }

    /// The sum of products of one size. Its rank is the sum of theirs, but those with the same
    /// right factor count once.
    pub fn sum(all: &[Self]) -> Self {
        let mut terms = Vec::<Self>::new();
        for term in all {
            match terms.iter_mut().find(|earlier| earlier.right == term.right) {
                Some(earlier) => earlier.left += &term.left,
                None => terms.push(term.clone()),
            }
        }
        let rank = terms.iter().map(Self::rank).sum();
        let beside = |factor: fn(&Self) -> &Matrix| {
            let values = terms.iter().flat_map(|term| factor(term).as_slice()).copied();
            Matrix::from_iterator(factor(&terms[0]).nrows(), rank, values)
        };
        Self { left: beside(|term| &term.left), right: beside(|term| &term.right) }
    }

    /// Some of its rows, times `factor`.
    pub fn scaled_rows(self, rows: Range<usize>, factor: f32) -> Self {
        Self { left: self.left.rows_range(rows) * factor, right: self.right }
    }

    /// A product of so many `rows`, which has its own from `start` on, and zeros in the others.
    pub fn within(self, start: usize, rows: usize) -> Self {
        let below = rows - start - self.left.nrows();
        let left = self.left.insert_rows(0, start, 0.0).insert_rows(rows - below, below, 0.0);
        Self { left, right: self.right }
    }

    pub fn dense(&self) -> Dense {
        let transposed = &self.right * self.left.transpose();
        Dense { rows: self.left.nrows(), values: transposed.data.into() }
    }

    /// With factors of about one size, so that f16 holds both. They change only by powers of 2.
    pub fn balanced(mut self) -> Self {
        for (mut left, mut right) in self.left.column_iter_mut().zip(self.right.column_iter_mut()) {
            let ratio = (0.5 * (left.amax() / right.amax()).log2()).round().exp2();
            if ratio.is_normal() {
                left /= ratio;
                right *= ratio;
            }
        }
        self
    }

    /// With L · Lᵀ as the Gram matrix of `right`, `left` · L has the same singular values and left
    /// vectors, so the product is never formed.
    pub fn spectrum(&self) -> Spectrum<'_> {
        let root = cholesky(gram(&self.right));
        let gram_of_left = gram(&self.left);
        let eigen = (root.transpose() * &gram_of_left * &root).symmetric_eigen();
        let mut order = Vec::from_iter(0..self.rank());
        order.sort_by(|a, b| eigen.eigenvalues[*b].total_cmp(&eigen.eigenvalues[*a]));
        Spectrum {
            product: self,
            squares: order.iter().map(|place| eigen.eigenvalues[*place].max(0.0)).collect(),
            directions: root * eigen.eigenvectors.select_columns(&order),
            gram_of_left,
        }
    }
}

impl Spectrum<'_> {
    /// The product's projection on its first `rank` left singular vectors.
    pub fn truncated(&self, rank: usize) -> Product {
        let mut to_left = self.directions.columns(0, rank).into_owned();
        for (mut direction, square) in to_left.column_iter_mut().zip(&self.squares) {
            let is_rounding = *square <= 1e-13 * self.squares[0];
            direction *= if is_rounding { 0.0 } else { square.sqrt().recip() };
        }
        let to_right = &self.gram_of_left * &to_left;
        Product {
            left: mixed(&self.product.left, &to_left),
            right: mixed(&self.product.right, &to_right),
        }
    }
}

impl Dense {
    pub fn columns(&self) -> usize {
        self.values.len() / self.rows
    }

    pub fn squared_norm(&self) -> f64 {
        self.values.iter().map(|value| f64::from(*value).powi(2)).sum()
    }

    /// As a product with the identity.
    pub fn exact(&self) -> Product {
        let [rows, columns] = [self.rows, self.columns()];
        let [matrix, transposed] = self.views();
        match rows <= columns {
            true => Product { left: Matrix::identity(rows, rows), right: transposed.into_owned() },
            false => {
                Product { left: matrix.into_owned(), right: Matrix::identity(columns, columns) }
            }
        }
    }

    /// Its projection on a space that holds its first `rank` singular vectors, which randomized
    /// subspace iteration finds (Halko, Martinsson and Tropp, 2011).
    pub fn leading(&self, rank: usize) -> Product {
        let [matrix, transposed] = self.views();
        let width = rank.saturating_add((rank / 2).max(16));
        if width >= self.rows.min(self.columns()) {
            return self.exact();
        }
        let start =
            random::normal(&mut random::generator(0, "subspace", &[]), width * self.columns());
        let mut right = Matrix::from_vec(self.columns(), width, start);
        let whole = self.squared_norm();
        let mut earlier = 0.0;
        for round in 1.. {
            let left = orthonormal(&times(matrix, &orthonormal(&right)));
            right = times(transposed, &left);

            let mut squares: Vec<f64> = gram(&right).symmetric_eigenvalues().data.into();
            squares.sort_by(|a, b| b.total_cmp(a));
            let found: f64 = squares[..rank].iter().sum();
            // The last term is what f32 cannot tell apart.
            let has_settled = found - earlier <= TOLERANCE * (whole - found).max(1e-5 * whole);
            if has_settled || round == MAX_ROUNDS {
                return Product { left, right };
            }
            earlier = found;
        }
        unreachable!("the rounds are limited")
    }

    /// It and its transpose.
    fn views(&self) -> [View<'_>; 2] {
        let [rows, columns] = [self.rows, self.columns()];
        [
            View::from_slice_with_strides(&self.values, rows, columns, columns, 1),
            View::from_slice_with_strides(&self.values, columns, rows, 1, columns),
        ]
    }
}

fn times(tall: View, thin: &Matrix) -> Matrix {
    let rows = tall.nrows();
    let block = |start| tall.rows(start, BLOCK.min(rows - start)) * thin;
    let blocks: Vec<Matrix> = (0..rows).into_par_iter().step_by(BLOCK).map(block).collect();
    Matrix::from_fn(rows, thin.ncols(), |row, column| blocks[row / BLOCK][(row % BLOCK, column)])
}

/// Columns that span the same space, by Cholesky's QR.
fn orthonormal(columns: &Matrix) -> Matrix {
    let mut inverse = DMatrix::identity(columns.ncols(), columns.ncols());
    cholesky(gram(columns)).solve_lower_triangular_unchecked_mut(&mut inverse);
    mixed(columns, &inverse.transpose())
}

/// Sums of `columns`, whose terms may nearly cancel.
fn mixed(columns: &Matrix, weights: &DMatrix<f64>) -> Matrix {
    (columns.map(f64::from) * weights).map(|value| value as f32)
}

fn gram(columns: &Matrix) -> DMatrix<f64> {
    let wide = columns.map(f64::from);
    wide.transpose() * wide
}

fn cholesky(mut gram: DMatrix<f64>) -> DMatrix<f64> {
    for place in 0..gram.nrows() {
        gram[(place, place)] = gram[(place, place)] * (1.0 + RIDGE) + 1e-100;
    }
    gram.cholesky().expect("finite columns and a ridge make it positive definite").unpack()
}
