//! All randomness, keyed by what it is for. Nothing draws from a running stream, so no device,
//! plan, micro-batch size or resume can change what a sample gets.

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;

/// The generator for one purpose at one place, such as a step and a position in its batch.
pub fn generator(seed: u64, purpose: &str, place: &[usize]) -> ChaCha8Rng {
    let mut hasher = blake3::Hasher::new();
    hasher.update(&seed.to_le_bytes());
    for number in place {
        hasher.update(&(*number as u64).to_le_bytes());
    }
    ChaCha8Rng::from_seed(hasher.update(purpose.as_bytes()).finalize().into())
}

pub fn normal(generator: &mut ChaCha8Rng, count: usize) -> Vec<f32> {
    (0..count).map(|_| generator.sample(StandardNormal)).collect()
}

/// Values spread evenly between `-bound` and `bound`.
pub fn uniform(generator: &mut ChaCha8Rng, count: usize, bound: f32) -> Vec<f32> {
    (0..count).map(|_| generator.random_range(-bound..bound)).collect()
}
