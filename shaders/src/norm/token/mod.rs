//! Layer norm and RMS norm, with fixed weights or modulated, each way in one launch.

mod cpu;
mod gpu;

use super::plain;
use crate::device::Runner;
use crate::gpu::stage::lanes;
use crate::{DType, Tensor, Variant};

/// Each token's channels normalized, times `offset + weight`, plus `bias`.
#[derive(Clone)]
pub struct TokenNorm {
    pub epsilon: f32,
    /// Whether the mean is taken off. RMS norm leaves it.
    pub centred: bool,
    /// Both have one row, or one for each picture. Without a weight the factor is 1.
    pub weight: Option<Tensor>,
    pub bias: Option<Tensor>,
    pub offset: f32,
}

impl TokenNorm {
    pub fn apply(&self, x: &Tensor, dtype: DType) -> Tensor {
        let mut out = Tensor::empty(x.device(), x.shape(), dtype);
        self.note(x, dtype, false);
        match x.device().run("token norm", 0, x.byte_size() + out.byte_size()).runner {
            Runner::Cpu => out.update(|out| cpu::apply(self, x, out)),
            Runner::Gpu(card) => gpu::apply(card, self, x, &out),
            Runner::Burn => plain::tokens(self, x, [None; 2], &mut out),
            Runner::Idle => {}
        }
        out
    }

    /// The gradient of `x`, from `grad`, that of the result, plus any `addend` one of `x`'s type.
    pub fn input_gradient(&self, x: &Tensor, grad: &Tensor, addend: Option<&Tensor>) -> Tensor {
        assert_eq!(grad.count(), x.count());
        assert!(
            addend.is_none_or(|tensor| (tensor.count(), tensor.dtype()) == (x.count(), x.dtype()))
        );
        let mut out = x.empty_like();
        let bytes_accessed =
            2 * x.byte_size() + grad.byte_size() + addend.map_or(0, Tensor::byte_size);
        self.note(x, grad.dtype(), true);
        match x.device().run("token norm's gradient", 0, bytes_accessed).runner {
            Runner::Cpu => out.update(|out| cpu::backward(self, x, grad, addend, out)),
            Runner::Gpu(card) => gpu::backward(card, self, [x, grad], addend, &out),
            Runner::Burn => plain::tokens(self, x, [Some(grad), addend], &mut out),
            Runner::Idle => {}
        }
        out
    }

    fn note(&self, x: &Tensor, result: DType, backward: bool) {
        let types = [x.dtype(), self.sharing(x).1, result];
        let lanes = lanes([x.width()]);
        x.device().note(Variant::TokenNorm { types, lanes, backward });
    }

    /// How many of `x`'s tokens share a row of the weights, and the weights' type.
    fn sharing(&self, x: &Tensor) -> (usize, DType) {
        let all =
            || self.weight.iter().chain(&self.bias).map(|tensor| (tensor.count(), tensor.dtype()));
        let (count, dtype) = all().next().unwrap_or((x.width(), DType::F32));
        assert!(all().all(|other| other == (count, dtype)));
        assert!(count.is_multiple_of(x.width()) && x.count().is_multiple_of(count));
        (x.count() / count, dtype)
    }
}
