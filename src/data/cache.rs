//! Encodings on disk, each named by a hash of all that it was computed from.

use std::fs;
use std::path::{Path, PathBuf};

use lorakiln_shaders::DType;

use crate::error::{Error, Result};
use crate::files;

/// Raise this when an encoding, or the way that a picture is fitted, changes.
const VERSION: &str = "encodings-1";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(blake3::Hash);

impl Key {
    pub fn new(parts: &[&[u8]]) -> Self {
        let mut hasher = blake3::Hasher::new();
        for part in parts {
            hasher.update(&(part.len() as u64).to_le_bytes()).update(part);
        }
        Self(hasher.finalize())
    }
}

/// An entry is f32 values and then their hash, so a damaged one counts as missing.
pub struct Cache {
    folder: PathBuf,
}

impl Cache {
    pub fn open(root: &Path) -> Result<Self> {
        let folder = root.join(VERSION);
        let usable = fs::create_dir_all(&folder).is_ok()
            && files::check_writable(&folder.join("probe"), &[]).is_ok();
        if !usable {
            return Err(Error::file(
                &folder,
                "cannot hold the cache, as it cannot be written",
                "set LORAKILN_CACHE to a folder that you may write to",
            ));
        }
        Ok(Self { folder })
    }

    pub fn get(&self, key: Key) -> Option<Vec<f32>> {
        let bytes = fs::read(self.path(key)).ok()?;
        let (values, hash) = bytes.split_last_chunk::<32>()?;
        (blake3::hash(values) == *hash).then(|| crate::weights::widen(DType::F32, values))
    }

    pub fn put(&self, key: Key, values: &[f32]) -> Result {
        let bytes = bytemuck::cast_slice(values);
        files::write(&self.path(key), &[bytes, blake3::hash(bytes).as_bytes()].concat())
    }

    fn path(&self, key: Key) -> PathBuf {
        self.folder.join(key.0.to_hex())
    }
}
