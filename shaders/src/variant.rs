//! What tells the compiled forms of a kernel apart. A dry run lists those that a piece of work
//! needs, and the self-check then runs each one.

use crate::DType;
use crate::matmul::Form;
use crate::pointwise::Activation;

/// `lanes` are the values that a unit moves at a time. Kernels with one form for each precision
/// are not listed, as the self-check always runs them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Variant {
    Matmul(Form),
    Attention {
        dtype: DType,
        head_size: usize,
        causal: bool,
        biased: bool,
        backward: bool,
    },
    Unfold(DType),
    /// The types of both inputs and of the result.
    Combine {
        types: [DType; 3],
        lanes: usize,
    },
    Multiply {
        types: [DType; 3],
        lanes: usize,
    },
    SumRows {
        dtype: DType,
        weights: Option<DType>,
    },
    Activate {
        activation: Activation,
        dtype: DType,
        lanes: usize,
        backward: bool,
    },
    Geglu {
        dtype: DType,
        lanes: usize,
        backward: bool,
    },
    /// RoPE on neighbouring channels.
    Rotate {
        dtype: DType,
        lanes: usize,
    },
    Copy {
        dtype: DType,
        lanes: usize,
    },
    GroupNorm {
        dtype: DType,
        lanes: usize,
        backward: bool,
    },
    /// The types of the tokens, of the weights, and of the result or of its gradient.
    TokenNorm {
        types: [DType; 3],
        lanes: usize,
        backward: bool,
    },
    /// Permuting and repeating.
    Gather(DType),
    /// Attention whose query heads share key heads.
    GroupedAttention {
        dtype: DType,
        head_size: usize,
        causal: bool,
        biased: bool,
        backward: bool,
    },
    Swiglu {
        dtype: DType,
        lanes: usize,
        backward: bool,
    },
    Gate {
        activation: Activation,
        dtype: DType,
        lanes: usize,
        backward: bool,
    },
    /// RoPE on the halves of each head.
    RotateHalves {
        dtype: DType,
        lanes: usize,
    },
}
