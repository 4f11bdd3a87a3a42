//! Where this user's journals are, so that a server sees a new run at once.
//!
//! It is part of the cache: a server that finds it gone searches its folders instead.

use std::fs;
use std::path::{Path, PathBuf};

use crate::files;

/// The same for each spelling of a journal's path. `None` if it is not there.
pub fn id(journal: &Path) -> Option<String> {
    let real = journal.canonicalize().ok()?;
    Some(blake3::hash(real.as_os_str().as_encoded_bytes()).to_hex()[..16].into())
}

/// A failure only leaves the run to be searched for.
pub fn add(journal: &Path) -> Option<()> {
    let entry = folder().join(id(journal)?);
    let absolute = std::path::absolute(journal).ok()?;
    fs::create_dir_all(folder()).ok()?;
    files::write(&entry, absolute.to_str()?.as_bytes()).ok()
}

pub fn remove(id: &str) {
    fs::remove_file(folder().join(id)).ok();
}

/// The ids of the runs, some of which may be gone.
pub fn ids() -> impl Iterator<Item = String> {
    let entries = fs::read_dir(folder()).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| entry.file_name().into_string().ok())
        .filter(|id| !id.starts_with('.'))
}

pub fn journal(id: &str) -> Option<PathBuf> {
    fs::read_to_string(folder().join(id)).ok().map(PathBuf::from)
}

fn folder() -> PathBuf {
    files::cache_folder().join("runs-1")
}
