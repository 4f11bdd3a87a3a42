//! Tiled attention with an online softmax, after FlashAttention (Dao et al., 2022).
//!
//! The forward pass keeps one number for each query, the logarithm of its softmax's sum. The
//! backward pass rebuilds each tile of weights from it, so nothing grows with queries × keys.

mod cpu;
mod gpu;
mod plain;
pub(crate) mod reference;

pub(crate) use self::gpu::path;
use crate::device::{Runner, Running};
use crate::plain::Allowance;
use crate::{DType, FastPath, Tensor, Variant};

/// Scores at or below this count as masked. A query with every key masked gives zeros.
const MASKED: f32 = -1e30;

/// `softmax(q kᵀ / √D + bias) v`, for each head.
#[derive(Clone)]
pub struct Attention {
    /// [B, …, H × D]. The axes between the first and the last are the tokens.
    pub q: Tensor,
    /// Keys and values may have fewer heads, each of which then serves an equal group of
    /// neighbouring query heads: grouped-query attention (Ainslie et al., 2023).
    pub k: Tensor,
    pub v: Tensor,
    /// Those of the queries.
    pub heads: usize,
    /// Whether a query sees only the keys up to its own position.
    pub causal: bool,
    /// f32, [B, H, queries, keys], where any axis may be 1.
    pub bias: Option<Tensor>,
}

/// The result, and all that the backward pass needs beside the inputs.
#[derive(Clone)]
pub struct AttentionOutput {
    pub out: Tensor,
    /// [B, H, queries]
    logsumexp: Tensor,
}

#[derive(Clone, Copy)]
struct Sizes {
    batch: usize,
    heads: usize,
    /// The query heads that share a key head.
    group: usize,
    queries: usize,
    keys: usize,
    head_size: usize,
}

impl Sizes {
    fn key_heads(self) -> usize {
        self.heads / self.group
    }

    fn scale(self) -> f32 {
        (self.head_size as f32).sqrt().recip()
    }

    /// The arithmetic in one product of queries with keys.
    fn flops(self) -> usize {
        2 * self.batch * self.heads * self.queries * self.keys * self.head_size
    }
}

impl Attention {
    pub fn forward(&self) -> AttentionOutput {
        let sizes = self.sizes();
        let device = self.q.device();
        let mut out = self.q.empty_like();
        let mut logsumexp =
            Tensor::empty(device, &[sizes.batch, sizes.heads, sizes.queries], DType::F32);
        self.count(false);
        match self.run("attention", 2 * sizes.flops(), self.bytes_accessed()).runner {
            Runner::Cpu => cpu::forward(self, &mut out, &mut logsumexp),
            Runner::Gpu(card) => gpu::forward(card, self, &out, &logsumexp),
            Runner::Burn => self.forward_in_chunks(&mut out),
            Runner::Idle => {}
        }
        AttentionOutput { out, logsumexp }
    }

    /// The gradients of `q`, `k` and `v`, from `grad`, that of the result.
    pub fn backward(&self, output: &AttentionOutput, grad: &Tensor) -> [Tensor; 3] {
        assert!(grad.shape() == self.q.shape() && grad.dtype() == self.q.dtype());
        let device = self.q.device();
        let mut gradients = [&self.q, &self.k, &self.v].map(Tensor::empty_like);
        let row_stats =
            Tensor::empty(device, &[self.bias_len() + 2 * output.logsumexp.count()], DType::F32);
        self.count(true);
        match self
            .run("attention's gradient", 5 * self.sizes().flops(), 2 * self.bytes_accessed())
            .runner
        {
            Runner::Cpu => cpu::backward(self, output, grad, &mut gradients),
            Runner::Gpu(card) => {
                let row_stats = &row_stats;
                let results = &gradients;
                gpu::backward(card, self, &gpu::Gradient { output, grad, row_stats, results })
            }
            Runner::Burn => self.backward_in_chunks(grad, &mut gradients),
            Runner::Idle => {}
        }
        gradients
    }

    /// What it is allowed as an [operation](crate::plain::Operation::attention) of Burn's.
    pub fn allowance(&self) -> Allowance {
        let sizes = self.sizes();
        let statistics = size_of::<f32>() * sizes.batch * sizes.heads * sizes.queries;
        let gradients = self.q.byte_size() + 2 * self.k.byte_size();
        let bias = self.bias.as_ref().map_or(0, Tensor::byte_size);
        // Whether it will run in chunks is known only after the self-check.
        let of_chunks = if self.q.device().is_cpu() { 0 } else { self.chunks().1 };
        Allowance {
            kept: self.q.byte_size() + statistics,
            working: gradients + (2 * statistics + bias).max(of_chunks),
            flops: 2 * sizes.flops(),
        }
    }

    /// The Burn engine uses the tiled kernels too, on a card once they have passed.
    fn run(&self, name: &'static str, flops: usize, bytes_accessed: usize) -> Running<'_> {
        let device = self.q.device();
        match device.card().is_none_or(|card| card.uses(FastPath::TiledAttention)) {
            true => device.run_own(name, flops, bytes_accessed),
            false => device.run(name, flops, bytes_accessed),
        }
    }

    /// Tells the device of the variant, and of attention's share of the arithmetic.
    fn count(&self, backward: bool) {
        let sizes = self.sizes();
        let device = self.q.device();
        let dtype = self.q.dtype();
        let causal = self.causal;
        let biased = self.bias.is_some();
        let head_size = sizes.head_size;
        device.note(match sizes.group {
            1 => Variant::Attention { dtype, head_size, causal, biased, backward },
            _ => Variant::GroupedAttention { dtype, head_size, causal, biased, backward },
        });
        let matmuls = if backward { 5 } else { 2 };
        device.tally(|work| work.attention_flops += (matmuls * sizes.flops()) as f64);
    }

    fn sizes(&self) -> Sizes {
        let Self { q, k, v, heads, .. } = self;
        let batch = q.shape()[0];
        assert!(k.shape() == v.shape() && k.shape()[0] == batch);
        assert!(
            k.dtype() == q.dtype() && v.dtype() == q.dtype() && q.width().is_multiple_of(*heads)
        );
        let head_size = q.width() / heads;
        assert!(k.width().is_multiple_of(head_size) && q.width().is_multiple_of(k.width()));
        Sizes {
            batch,
            heads: *heads,
            group: q.width() / k.width(),
            queries: q.rows() / batch,
            keys: k.rows() / batch,
            head_size,
        }
    }

    fn bias_len(&self) -> usize {
        self.bias.as_ref().map_or(0, Tensor::count)
    }

    /// The bias's strides, with 0 for an axis that is broadcast.
    fn bias_strides(&self) -> [usize; 4] {
        let Some(bias) = &self.bias else { return [0; 4] };
        let Sizes { batch, heads, queries, keys, .. } = self.sizes();
        let dims = bias.dims::<4>();
        assert!(
            dims.iter()
                .zip([batch, heads, queries, keys])
                .all(|(&dim, full)| dim == 1 || dim == full)
        );
        assert_eq!(bias.dtype(), DType::F32);
        std::array::from_fn(
            |axis| if dims[axis] == 1 { 0 } else { dims[axis + 1..].iter().product() },
        )
    }

    fn bytes_accessed(&self) -> usize {
        2 * (self.q.byte_size() + self.k.byte_size())
    }
}
