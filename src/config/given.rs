//! Hashes all that a config is read from, to tell what the user changed from what lorakiln did.

use std::cell::RefCell;
use std::collections::BTreeSet;

use super::TrainConfig;
use crate::error::Result;

thread_local! {
    /// A set, as another release may read the texts in another order, or one of them twice. It is
    /// `None` while nobody is collecting.
    static TEXTS: RefCell<Option<BTreeSet<[u8; 32]>>> = const { RefCell::new(None) };
}

/// The config that `read` makes from the command's `words`, with its `given` set.
pub fn hashing(
    words: impl Iterator<Item = Vec<u8>>,
    read: impl FnOnce() -> Result<TrainConfig>,
) -> Result<TrainConfig> {
    TEXTS.set(Some(BTreeSet::new()));
    let config = read();
    let texts = TEXTS.take().unwrap_or_default();
    let hashes = Vec::from_iter(words.map(|word| blake3::hash(&word).into()).chain(texts));
    Ok(TrainConfig { given: Some(blake3::hash(hashes.as_flattened()).to_string()), ..config? })
}

/// Whatever reads settings from a file or from the environment passes their text to this.
pub fn add(text: impl AsRef<[u8]>) {
    TEXTS.with_borrow_mut(|texts| {
        texts.as_mut().map(|texts| texts.insert(blake3::hash(text.as_ref()).into()))
    });
}
