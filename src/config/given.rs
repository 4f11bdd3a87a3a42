//! Hashes all that a config is read from, to tell what the user changed from what lorakiln did.

use std::cell::RefCell;

use super::TrainConfig;
use crate::error::Result;

thread_local! {
    static HASHER: RefCell<blake3::Hasher> = RefCell::default();
}

/// The config that `read` makes from the command's `words`, with its `given` set.
pub fn hashing(
    words: impl IntoIterator<Item = impl AsRef<[u8]>>,
    read: impl FnOnce() -> Result<TrainConfig>,
) -> Result<TrainConfig> {
    HASHER.take();
    words.into_iter().for_each(add);
    let config = read()?;
    Ok(TrainConfig { given: Some(HASHER.take().finalize().to_string()), ..config })
}

/// Whatever reads settings from a file or from the environment passes their text to this.
pub fn add(text: impl AsRef<[u8]>) {
    HASHER.with_borrow_mut(|hasher| _ = hasher.update(blake3::hash(text.as_ref()).as_bytes()));
}
