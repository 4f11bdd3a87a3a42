//! A language model with its weights, and the passes that continue some prompts.

use lorakiln_shaders::{DType, DeviceError, Tensor, pointwise};

use super::files::Network;
use crate::containers::StoredTensor;
use crate::executor::Executor;
use crate::models::{MASKED, Qwen3Config};

pub struct Decoder {
    pub config: Qwen3Config,
    pub network: Network,
    /// [vocabulary, C]. Only the rows that are asked for are read.
    pub(super) embeddings: StoredTensor,
}

/// Texts of one length, which grow together.
pub struct Generation<'a> {
    config: &'a Qwen3Config,
    executor: &'a Executor<'a>,
    count: usize,
    capacity: usize,
    /// The tokens of each that the caches hold.
    len: usize,
    caches: Vec<Tensor>,
}

impl Decoder {
    /// Begins `count` texts, which may grow to `capacity` tokens each.
    pub fn begin<'a>(
        &'a self,
        executor: &'a Executor<'a>,
        count: usize,
        capacity: usize,
    ) -> Generation<'a> {
        let config = &self.config;
        let shape = [count, capacity, config.heads.keys * config.heads.size];
        // A masked place has the weight 0, which would not hide a NaN.
        let empty = |_| pointwise::zeros(executor.device, &shape, DType::F32);
        let caches = (0..2 * config.layers).map(empty).collect();
        Generation { config, executor, count, capacity, len: 0, caches }
    }
}

impl Generation<'_> {
    /// Reads `embeddings`, [texts, `tokens`, C], and returns each text's logits for the next token.
    /// The first call takes the prompts, and each later one a single token.
    pub fn feed(&mut self, tokens: usize, embeddings: &[f32]) -> Result<Vec<f32>, DeviceError> {
        assert!(self.len == 0 || tokens == 1);
        let Self { config, executor, count, capacity, len, .. } = *self;
        let tensor = |shape: &[usize], values: &[f32]| {
            Tensor::from_values(executor.device, shape, DType::F32, values)
        };
        let end = len + tokens;
        let angles = config.rope().angles(len..end);
        let mask =
            Vec::from_iter((0..capacity).map(|place| if place < end { 0.0 } else { MASKED }));
        let mut inputs = vec![
            tensor(&[count, tokens, config.width], embeddings),
            tensor(&[tokens, config.heads.size], &angles),
            tensor(&[1, 1, 1, capacity], &mask),
        ];
        inputs.append(&mut self.caches);

        self.caches = executor.start(None).after_cached(len).infer(inputs);
        self.len = end;
        self.caches.pop().expect("the logits are the last output").read()
    }
}
