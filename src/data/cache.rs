//! Encodings on disk, each named by a hash of all that it was computed from.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use lorakiln_shaders::DType;

use crate::containers::decode_unaligned;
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

    pub fn to_bytes(self) -> [u8; 32] {
        self.0.into()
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

    /// Whether there is an entry, even a damaged one.
    pub fn has(&self, key: Key) -> bool {
        self.path(key).exists()
    }

    pub fn get(&self, key: Key) -> Option<Vec<f32>> {
        let bytes = fs::read(self.path(key)).ok()?;
        let (values, hash) = bytes.split_last_chunk::<32>()?;
        (blake3::hash(values) == *hash).then(|| decode_unaligned(DType::F32, values))
    }

    pub fn put(&self, key: Key, values: &[f32]) -> Result {
        let bytes = bytemuck::cast_slice(values);
        files::write(&self.path(key), &[bytes, blake3::hash(bytes).as_bytes()].concat())
    }

    fn path(&self, key: Key) -> PathBuf {
        self.folder.join(key.0.to_hex())
    }
}

/// Encodings that are used once, in a file that has no name and so outlives no run.
pub struct TemporaryCache {
    folder: PathBuf,
    file: File,
    /// Where each starts, and how many values it has.
    spans: HashMap<Key, (u64, usize)>,
}

impl TemporaryCache {
    pub fn new(folder: &Path) -> Result<Self> {
        let file = tempfile::tempfile_in(folder).map_err(|error| Error::writing(folder, error))?;
        Ok(Self { folder: folder.into(), file, spans: HashMap::new() })
    }

    pub fn get(&self, key: Key) -> Option<Vec<f32>> {
        let &(start, count) = self.spans.get(&key)?;
        let mut file = &self.file;
        let mut values = vec![0.0; count];
        file.seek(SeekFrom::Start(start)).ok()?;
        file.read_exact(bytemuck::cast_slice_mut(&mut values)).ok()?;
        Some(values)
    }

    pub fn put(&mut self, key: Key, values: &[f32]) -> Result {
        let failed = |error| Error::writing(&self.folder, error);
        let start = self.file.seek(SeekFrom::End(0)).map_err(failed)?;
        self.file.write_all(bytemuck::cast_slice(values)).map_err(failed)?;
        self.spans.insert(key, (start, values.len()));
        Ok(())
    }
}
