//! The hashes by which other tools and sites know a file.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::ops::Range;

use sha2::{Digest, Sha256};

use crate::containers::{Safetensors, TensorFile};

pub const TENSOR_HASH: &str = "sshs_model_hash";
const LEGACY_HASH: &str = "sshs_legacy_hash";
/// The bytes of a file that its legacy hash is of.
const WINDOW: Range<usize> = 0x10_0000..0x11_0000;

/// Takes a file's bytes as they are written.
#[derive(Default)]
struct Hashes {
    header_len: usize,
    written: usize,
    of_tensors: Sha256,
    of_window: Sha256,
}

impl Write for Hashes {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let within = |place: usize| place.saturating_sub(self.written).min(bytes.len());
        self.of_tensors.update(&bytes[within(self.header_len)..]);
        self.of_window.update(&bytes[within(WINDOW.start)..within(WINDOW.end)]);
        self.written += bytes.len();
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// `file` with `metadata` and its own hashes, and the hash of its tensors.
pub fn with_hashes(
    file: Safetensors<'_>,
    mut metadata: BTreeMap<String, String>,
) -> io::Result<(Safetensors<'_>, String)> {
    // kohya's trainer hashes the file with only its own keys.
    let mut only_training = metadata.clone();
    only_training.retain(|key, _| key.starts_with("ss_"));
    let file = file.with_metadata(&only_training);
    let mut hashes = Hashes { header_len: file.header_len(), ..Hashes::default() };
    file.write(&mut hashes)?;

    let hash = format!("{:x}", hashes.of_tensors.finalize());
    metadata.insert(TENSOR_HASH.into(), hash.clone());
    metadata.insert(LEGACY_HASH.into(), format!("{:x}", hashes.of_window.finalize())[..8].into());
    if metadata.keys().any(|key| key.starts_with("modelspec.")) {
        metadata.insert("modelspec.hash_sha256".into(), format!("0x{hash}"));
    }
    Ok((file.with_metadata(&metadata), hash))
}

/// Whether an entry of the metadata is one of those hashes.
pub fn is_hash(key: &str) -> bool {
    key.starts_with("sshs_") || key.starts_with("modelspec.hash_")
}

/// The SHA-256 of all that follows a file's header.
pub fn tensor_hash(file: &TensorFile) -> String {
    sha256(file.data())
}

/// The SHA-256 of all of it.
pub fn file_hash(file: &TensorFile, mut progress: impl FnMut(usize)) -> String {
    sha256(file.pieces(0).inspect(|piece| progress(piece.len())))
}

fn sha256<'a>(pieces: impl Iterator<Item = &'a [u8]>) -> String {
    format!("{:x}", pieces.fold(Sha256::new(), Sha256::chain_update).finalize())
}
