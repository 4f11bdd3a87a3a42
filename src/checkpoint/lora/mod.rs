//! Adapters' files, in the namings of kohya's trainer, PEFT, diffusers, ai-toolkit and OneTrainer.

pub mod alphas;
mod base;
mod draft;
pub mod hashes;
mod merged;
pub mod names;
pub mod private;
mod published;
mod read;
mod write;

pub use self::base::{BaseLoras, locate};
pub use self::draft::Draft;
pub use self::names::paths;
pub use self::published::Published;
pub use self::read::{Loaded, LoraFile, common_dtype, open, read};
pub use self::write::{Namer, file_len, is_usual, naming_doubt, write};
