//! Checkpoints and LoRAs as people keep them.

mod checkpoint;
mod configs;
mod file;
mod folder;
mod hub;
pub mod lora;
mod names;
mod single;
#[cfg(test)]
mod tests;
mod tokenizer;

pub use checkpoint::Checkpoint;
pub use file::{Entry, TensorFile, serialize, widen};
#[cfg(test)]
pub use names::original as original_names;
pub use tokenizer::Tokenizer;

/// The remedy for any model that this version cannot train.
const USE_SD1: &str =
    "this version trains Stable Diffusion 1.x; choose a checkpoint of that family";
