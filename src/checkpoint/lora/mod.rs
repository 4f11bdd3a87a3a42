//! Adapters' files, in the namings of kohya's trainer, PEFT, diffusers, ai-toolkit and OneTrainer.

mod alphas;
mod base;
mod magnitudes;
pub mod names;
mod read;
mod write;

pub use self::base::BaseLoras;
pub use self::names::paths;
pub use self::read::{Loaded, open, read};
pub use self::write::{data_hash, file_len, is_usual, naming_doubt, write};
