//! Hands the largest products to cuBLASLt.

use super::{Matrix, Product, gpu};
use crate::gpu::cublas::Operand;
use crate::gpu::{Card, Forced, Path};
use crate::{DType, Tensor};

/// Below this, ordering the two streams would cost too much of the gain, and a pass is better off
/// as a recording, which cannot hold a library's call. SDXL at batch 1 stays below it.
const LEAST_FLOPS: usize = 1 << 35;

pub fn suits(card: &Card, product: &Product) -> bool {
    let Product { a, b, window, scale, .. } = *product;
    let is_large = product.flops() >= LEAST_FLOPS || card.forced() == Some(Forced::Cublas);
    let is_plain = window.is_none() && !a.transposed && (a.offset, b.offset, scale) == (0, 0, 1.0);
    let is_half = a.tensor.dtype() == b.tensor.dtype() && a.tensor.dtype() != DType::F32;
    is_large && is_plain && is_half && card.uses(Path::Cublas) && card.cublas().is_some()
}

pub fn multiply(card: &Card, product: &Product, out: &Tensor) {
    let Product { a, b, tail, bias, earlier, .. } = *product;
    let has_more = tail.is_some() || bias.is_some() || earlier.is_some();
    if has_more {
        // With nothing to sum over, our own kernel writes just the other terms.
        let rest = Product { a: Matrix { columns: 0, ..a }, ..*product };
        gpu::multiply(card, &rest, None, out, 0);
    }
    // Read column by column, a matrix is its transpose. So the library computes outᵀ = b aᵀ.
    let operands = [b, a, Matrix::within(out, 0, a.rows, b.rows)].map(|matrix| Operand {
        memory: matrix.tensor.handle(),
        dtype: matrix.tensor.dtype(),
        rows: matrix.pitch(),
        columns: matrix.rows * matrix.columns / matrix.pitch(),
    });
    card.detour();
    let library = card.cublas().expect("only a card that has the library suits");
    if let Err(error) = library.multiply(card.launch(), operands, !b.transposed, has_more) {
        out.device().fail(error);
    }
}
