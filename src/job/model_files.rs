//! Notices when the files of a run's model are replaced under it.
//!
//! Weights are read from the files for as long as a run lasts, and again by each new worker.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use walkdir::WalkDir;

use crate::checkpoint::Checkpoint;
use crate::error::{Error, Result};
use crate::files::any_path;

/// A file is hashed in so many evenly spaced pieces of this size, which is all of a small one.
const PIECES: u64 = 256;
const PIECE_BYTES: u64 = 64 << 10;

#[derive(Default, Serialize, Deserialize)]
pub struct ModelFiles(Mutex<Vec<Watched>>);

#[derive(Clone, Serialize, Deserialize)]
struct Watched {
    #[serde(with = "any_path")]
    path: PathBuf,
    stamp: Stamp,
    hash: [u8; 32],
}

/// What changes whenever a file may have, and is quick to look up.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Stamp {
    len: u64,
    modified: Option<SystemTime>,
    /// On Unix, the inode and its time of change, which no copy preserves.
    inode: Option<(u64, i64, i64)>,
}

impl ModelFiles {
    /// The files of weights, and a folder's configs and tokenizers.
    pub fn of(checkpoint: &Checkpoint) -> Result<Self> {
        let weights = checkpoint.networks.iter().flat_map(|network| &network.files);
        let mut paths = Vec::from_iter(weights.map(|file| file.path.clone()));
        for root in checkpoint.options.files().iter().chain([&checkpoint.path]) {
            let inner = WalkDir::new(root).max_depth(2).into_iter().flatten();
            let inner = inner.map(walkdir::DirEntry::into_path);
            paths.extend(inner.filter(|path| is_settings(path) && path.is_file()));
        }
        paths.extend(checkpoint.base.files());
        paths.sort();
        paths.dedup();
        let watch = |path: PathBuf| {
            let look = || Ok((Stamp::of(&path.metadata()?), hash(&path)?));
            let (stamp, hash) = look().map_err(|error| Error::reading(&path, &error))?;
            Ok(Watched { path, stamp, hash })
        };
        Ok(Self(Mutex::new(paths.into_iter().map(watch).collect::<Result<_>>()?)))
    }

    /// Fails if a file now holds something else. One that is gone does no harm while it is open.
    pub fn check(&self) -> Result {
        for watched in self.files().iter_mut() {
            let Ok(stamp) = watched.path.metadata().map(|now| Stamp::of(&now)) else { continue };
            if stamp == watched.stamp {
                continue;
            }
            // It may only have been touched, or replaced by a copy of itself.
            if stamp.len != watched.stamp.len || hash(&watched.path).ok() != Some(watched.hash) {
                return Err(changed(&watched.path, "is not the file that the run began with"));
            }
            watched.stamp = stamp;
        }
        Ok(())
    }

    /// The same for a worker that is to open them.
    pub fn check_present(&self) -> Result {
        let gone =
            self.files().iter().find(|file| !file.path.exists()).map(|file| file.path.clone());
        gone.map_or_else(|| self.check(), |path| Err(changed(&path, "is gone")))
    }

    fn files(&self) -> std::sync::MutexGuard<'_, Vec<Watched>> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

impl Clone for ModelFiles {
    fn clone(&self) -> Self {
        Self(Mutex::new(self.files().clone()))
    }
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        let inode = {
            use std::os::unix::fs::MetadataExt;
            Some((metadata.ino(), metadata.ctime(), metadata.ctime_nsec()))
        };
        #[cfg(not(unix))]
        let inode = None;
        Self { len: metadata.len(), modified: metadata.modified().ok(), inode }
    }
}

fn is_settings(path: &Path) -> bool {
    let names =
        ["config.json", "scheduler_config.json", "tokenizer.json", "vocab.json", "merges.txt"];
    names.iter().any(|name| path.ends_with(name))
}

/// It is read and not mapped, as a file that is being overwritten may shrink.
fn hash(path: &Path) -> io::Result<[u8; 32]> {
    if !path.is_file() {
        return Err(io::ErrorKind::InvalidInput.into());
    }
    let mut file = File::open(path)?;
    let len = file.metadata()?.len();
    let stride = (len.saturating_sub(PIECE_BYTES) / (PIECES - 1)).max(PIECE_BYTES);
    let mut hasher = blake3::Hasher::new();
    for start in (0..len).step_by(stride as usize) {
        file.seek(SeekFrom::Start(start))?;
        hasher.update_reader(file.by_ref().take(PIECE_BYTES))?;
    }
    Ok(hasher.finalize().into())
}

fn changed(path: &Path, cause: &str) -> Error {
    Error::input(
        format!("the model changed while the run was going: `{}` {cause}", path.display()),
        "put the model back, and run the same command again to resume",
    )
}
