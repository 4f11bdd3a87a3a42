//! Checkpoints and LoRAs as people keep them.

mod checkpoint;
mod configs;
#[cfg(test)]
mod damage;
mod depth;
mod file;
mod folder;
mod holder;
pub mod hub;
pub mod inspect;
mod layout;
pub mod lora;
pub mod names;
mod options;
pub mod save;
mod single;
mod sizes;
mod source;
#[cfg(test)]
mod tests;
mod tokenizer;

pub use checkpoint::Checkpoint;
pub use depth::DepthHabits;
#[cfg(test)]
pub use file::{Entry, View, serialize};
pub use file::{Lazy, TensorFile, stream, widen};
pub use tokenizer::Tokenizer;

/// The remedy for any model that this version cannot train.
const USE_KNOWN: &str =
    "choose a Stable Diffusion 1.x, Stable Diffusion 2, SDXL or FLUX.1 checkpoint";

/// What files and folders alike are refused as.
const INPAINTING: &str = "is an inpainting model, which is not supported";
const CONDITIONED: &str = "is conditioned on pictures, which is not supported";
const REFINER: &str = "is an SDXL refiner, which is not supported";
